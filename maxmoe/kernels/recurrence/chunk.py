"""The recurrence over one chunk of one head's tokens, as matrix products. XLA and the GPU's kernels both run this.

It takes only vectors and matrices, as Triton needs. A decay is always the exponential of a sum that is at most 0, and
never a quotient of two exponentials, which would overflow. Axes: C and c tokens of the chunk, K key size, V value size.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# A stronger decay leaves less than 1e-8 of the state. It would only cost the sums of later decays their last digits.
STRONGEST_DECAY = -20.0
# The axes that a product contracts.
_PLAIN = (1, 0)
_ROWS_WITH_ROWS = (1, 1)
_COLUMNS_WITH_COLUMNS = (0, 0)


class Chunk(NamedTuple):
    """One head's inputs for a number of tokens that is a power of two."""

    query_CK: jax.Array
    key_CK: jax.Array
    value_CV: jax.Array
    log_decay: jax.Array  # [C], or [C, K] where each row of the state has its own.
    strength_C: jax.Array


class _Decayed(NamedTuple):
    """What the decays leave of each thing that a token reads. All of it is 0 across the start of a document."""

    scores_Cc: jax.Array  # Each query times each key up to its own.
    overlaps_Cc: jax.Array  # The same for each key.
    from_state: jax.Array  # Of the first state at each token, as [C, 1 or K].
    to_end: jax.Array  # Of each token at the chunk's end, likewise.
    kept: jax.Array  # Of the first state at the end.


def chunk_length(decays_by_row: bool) -> int:
    """Gives the tokens of a chunk. A decay for each row of the state costs products for each halving of it."""
    return 32 if decays_by_row else 64


def documents_in_chunks(starts_BL: jax.Array, length: int) -> jax.Array:
    """Numbers the documents within each chunk. 0 is the one that goes on from the chunk before."""
    return jnp.cumsum(starts_BL.reshape(len(starts_BL), -1, length), axis=2, dtype=jnp.int32).reshape(starts_BL.shape)


def run_chunk(
    corrects: bool, operand_type: str, documents_C: jax.Array, chunk: Chunk, state_KV: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Gives the outputs and the last state. All is float32, but products round their operands to `operand_type`."""
    product = functools.partial(_product, operand_type)
    query, key, value, log_decay, strength = chunk = Chunk(*(x.astype(jnp.float32) for x in chunk))
    decayed = (_decayed_alike if log_decay.ndim == 1 else _decayed_by_row)(product, chunk, documents_C)
    if corrects:  # Each token's error depends on the writes before it, which is a triangular system.
        errors = value - product(_PLAIN, key * decayed.from_state, state_KV)
        inverse = _inverse_of_unit_triangle(operand_type, decayed.overlaps_Cc * strength[:, None])
        writes = product(_PLAIN, inverse, errors * strength[:, None])
    else:
        writes = value * strength[:, None]
    outputs = product(_PLAIN, query * decayed.from_state, state_KV) + product(_PLAIN, decayed.scores_Cc, writes)
    return outputs, state_KV * decayed.kept + product(_COLUMNS_WITH_COLUMNS, key * decayed.to_end, writes)


def _places(length: int) -> tuple[jax.Array, jax.Array]:
    """Gives the row and the column of each entry of a square."""
    rows, columns = (jax.lax.broadcasted_iota(jnp.int32, (length, length), axis) for axis in range(2))
    return rows, columns


def _halvings(length: int) -> Iterator[tuple[int, jax.Array]]:
    """Cuts a square's entries below the diagonal into blocks of 1, 2, 4 and so on. It gives each size with its mask.

    In a block, the rows are the second half of a run of tokens, and the columns are its first half.
    """
    rows, columns = _places(length)
    for half in (1 << bit for bit in range(length.bit_length() - 1)):
        yield half, (rows > columns) & (rows ^ columns >= half) & (rows ^ columns < 2 * half)


def _decayed_alike(product: Any, chunk: Chunk, documents_C: jax.Array) -> _Decayed:
    """With one decay for a whole state, the decays between tokens are a square that multiplies their products."""
    rows, columns = _places(len(documents_C))
    sees = (documents_C[:, None] == documents_C[None, :]) & (rows >= columns)
    log_decay = jnp.where(chunk.log_decay < STRONGEST_DECAY, STRONGEST_DECAY, chunk.log_decay)
    # Summed within each document, so that none can change even the rounding of another.
    so_far = jnp.sum(jnp.where(sees, log_decay[None, :], 0), axis=1)
    to_come = jnp.sum(jnp.where(rows < columns, log_decay[None, :], 0), axis=1)
    between = jnp.exp(jnp.where(sees, so_far[:, None] - so_far[None, :], -jnp.inf))
    return _Decayed(
        product(_ROWS_WITH_ROWS, chunk.query_CK, chunk.key_CK) * between,
        product(_ROWS_WITH_ROWS, chunk.key_CK, chunk.key_CK) * between,
        *_across_chunks(so_far[:, None], to_come[:, None], jnp.sum(log_decay), documents_C),
    )


def _decayed_by_row(product: Any, chunk: Chunk, documents_C: jax.Array) -> _Decayed:
    """With a decay for each row of the state, the decays must go into the operands.

    So each block of `_halvings` is a product of its own. Its earlier tokens decay up to the middle of its run, and its
    later ones take the decay from there on.
    """
    query, key, _, log_decay, _ = chunk
    rows, columns = _places(len(documents_C))
    is_same = documents_C[:, None] == documents_C[None, :]

    def summed(mask_Cc: jax.Array) -> jax.Array:
        return product(_PLAIN, jnp.where(mask_Cc, 1.0, 0.0), log_decay)

    scores = jnp.where(rows == columns, jnp.sum(query * key, axis=1)[:, None], 0)
    overlaps = jnp.zeros_like(scores)
    for half, is_in_block in _halvings(len(documents_C)):
        is_later = rows & half != 0
        is_to_middle = (rows ^ columns < half) & (is_later ^ (columns > rows))
        left = jnp.exp(summed(is_to_middle))
        scores += jnp.where(is_in_block & is_same, product(_ROWS_WITH_ROWS, query * left, key * left), 0)
        overlaps += jnp.where(is_in_block & is_same, product(_ROWS_WITH_ROWS, key * left, key * left), 0)
    total = jnp.sum(log_decay, axis=0)[:, None]
    return _Decayed(
        scores, overlaps, *_across_chunks(summed(rows >= columns), summed(rows < columns), total, documents_C)
    )


def _across_chunks(
    so_far: jax.Array, to_come: jax.Array, total: jax.Array, documents_C: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gives the last three fields of `_Decayed`, from the sums of log-decays up to a token, after it, and in all."""
    last = jnp.max(documents_C)
    return (
        jnp.where(documents_C[:, None] == 0, jnp.exp(so_far), 0),
        jnp.where(documents_C[:, None] == last, jnp.exp(to_come), 0),
        jnp.where(last == 0, jnp.exp(total), 0),
    )


def _dot(first: jax.Array, second: jax.Array, contracted: tuple[int, int], precision: str | None) -> jax.Array:
    axes = ((contracted[:1], contracted[1:]), ((), ()))
    return jax.lax.dot_general(first, second, axes, precision=precision, preferred_element_type=jnp.float32)


def _rounded_dot(operand_type: str, contracted: tuple[int, int], first: jax.Array, second: jax.Array) -> jax.Array:
    precision = "highest" if operand_type == "float32" else None
    return _dot(first.astype(operand_type), second.astype(operand_type), contracted, precision)


def _product_forward(operand_type: str, contracted: tuple[int, int], *operands: jax.Array) -> tuple[jax.Array, Any]:
    return _rounded_dot(operand_type, contracted, *operands), [x.astype(operand_type) for x in operands]


def _product_backward(
    operand_type: str, contracted: tuple[int, int], operands: Any, gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Rounds the gradient as it does the operands. JAX's own rule would multiply two unlike types."""
    dot = functools.partial(_rounded_dot, operand_type)
    first, second = operands
    first_free, second_free = (1 - axis for axis in contracted)
    return (
        dot((1, second_free), gradient, second) if contracted[0] else dot((second_free, 1), second, gradient),
        dot((0, first_free), gradient, first) if contracted[1] else dot((first_free, 0), first, gradient),
    )


_product = jax.custom_vjp(_rounded_dot, nondiff_argnums=(0, 1))
_product.defvjp(_product_forward, _product_backward)


def _precise_dot(operand_type: str, contracted: tuple[int, int], first: jax.Array, second: jax.Array) -> jax.Array:
    """Multiplies float32 operands, with more digits than `operand_type` has, since an inverse's errors compound."""
    return _dot(first, second, contracted, "highest" if operand_type == "float32" else "high")


def _invert(operand_type: str, below_Cc: jax.Array) -> jax.Array:
    """Inverts the matrix that has ones on its diagonal, and below it what `below_Cc` has there, block by block."""
    dot = functools.partial(_precise_dot, operand_type, _PLAIN)
    rows, columns = _places(len(below_Cc))
    inverse = jnp.where(rows == columns, 1.0, 0.0).astype(jnp.float32)
    for half, is_in_block in _halvings(len(below_Cc)):
        blocks = jnp.where(is_in_block, below_Cc, 0)
        inverse -= blocks if half == 1 else dot(dot(inverse, blocks), inverse)
    return inverse


def _inverse_gradient(operand_type: str, inverse: jax.Array, gradient: jax.Array) -> tuple[jax.Array]:
    """Takes the gradient by two products, where differentiating the blocks would take twenty."""
    dot = functools.partial(_precise_dot, operand_type)
    rows, columns = _places(len(inverse))
    return (
        jnp.where(rows > columns, -dot(_ROWS_WITH_ROWS, dot(_COLUMNS_WITH_COLUMNS, inverse, gradient), inverse), 0),
    )


_inverse_of_unit_triangle = jax.custom_vjp(_invert, nondiff_argnums=(0,))
_inverse_of_unit_triangle.defvjp(lambda *given: (_invert(*given),) * 2, _inverse_gradient)
