"""The gated delta rule (arXiv:2412.06464), a token at a time and in chunks. XLA compiles both, on every platform.

Each head has a state S of [key size, value size]. A token decays it, corrects what it holds for the token's key, and
reads it with the query:

    S = exp(log_decay) S;  S += key (strength (value - key S));  output = query S

Axes: B rows, L length, N chunks, C and c tokens of a chunk, H heads of keys, G heads of values for each of those,
K key size, V value size.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

CHUNK = 64
# A stronger decay leaves less than 1e-8 of the state. It would only cost the sums of later decays their last digits.
_STRONGEST_DECAY = -20.0


class Tokens(NamedTuple):
    """The delta rule's inputs for each token."""

    query_BLHK: jax.Array
    key_BLHK: jax.Array
    value_BLHGV: jax.Array
    log_decay_BLHG: jax.Array  # At most 0.
    strength_BLHG: jax.Array  # From 0 to 1. With this and the last at 0, a token leaves the state as it is.


def one_step(token: Tokens, state_BHGKV: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gives the output for rows of one token, and the new state. Both are float32."""
    query, key, value, log_decay, strength = (x[:, 0].astype(jnp.float32) for x in token)
    query, key = query[:, :, None, :, None], key[:, :, None, :, None]
    state = state_BHGKV * jnp.exp(log_decay)[..., None, None]
    correction = strength[..., None] * (value - jnp.sum(key * state, axis=-2))
    state += key * correction[..., None, :]
    return jnp.sum(query * state, axis=-2)[:, None], state


def in_chunks(
    tokens: Tokens, starts_BL: jax.Array, state_BHGKV: jax.Array, operand_type: DTypeLike, chunk: int = CHUNK
) -> tuple[jax.Array, jax.Array]:
    """Gives the outputs and the last state, in float32. The state is emptied before each token that `starts_BL` marks.

    Within a chunk, the tokens' corrections depend on one another through a triangular system. Those are solved for
    all chunks at once, so that only two products a chunk are left for the loop that carries the state.
    """
    length = starts_BL.shape[1]
    chunk = min(chunk, length)
    product = functools.partial(_product, operand_type)
    query, key, value, log_decay, strength, starts = (_chunked(x, chunk) for x in (*tokens, starts_BL))
    query, key = (x.transpose(0, 1, 3, 2, 4) for x in (query, key))  # N B H C K
    value = value.transpose(0, 1, 3, 4, 2, 5)  # N B H G C V
    log_decay, strength = (x.transpose(0, 1, 3, 4, 2) for x in (log_decay, strength))  # N B H G C
    between, from_state, to_end = _decays(log_decay, starts)

    overlaps = product("nbhCk,nbhck->nbhCc", key, key)[:, :, :, None] * between * strength[..., None]
    solution = _inverse_of_unit_triangle(overlaps) * strength[..., None, :]
    # A token's correction is the first of these, less the second times the state that the chunk starts with.
    fresh = product("nbhgCc,nbhgcv->nbhgCv", solution, value)
    recalling = product("nbhgCc,nbhck->nbhgCk", solution * from_state[..., None, :], key)

    def carry_over(state: jax.Array, of_chunk: Any) -> tuple[jax.Array, Any]:
        fresh, recalling, key, to_end, kept = of_chunk
        corrections = fresh - product("bhgCk,bhgkv->bhgCv", recalling, state)
        added = product("bhgCk,bhgCv->bhgkv", key[:, :, None] * to_end[..., None], corrections)
        return state * kept[..., None, None] + added, (state.astype(operand_type), corrections.astype(operand_type))

    by_chunk = (fresh, recalling.astype(operand_type), key, to_end, from_state[..., -1])
    last_state, (states, corrections) = jax.lax.scan(carry_over, state_BHGKV, by_chunk)

    scores = product("nbhCk,nbhck->nbhCc", query, key)[:, :, :, None] * between
    outputs = product("nbhgCk,nbhgkv->nbhgCv", query[:, :, :, None] * from_state[..., None], states)
    outputs += product("nbhgCc,nbhgcv->nbhgCv", scores, corrections)
    return jax.lax.collapse(outputs.transpose(1, 0, 4, 2, 3, 5), 1, 3)[:, :length], last_state


def multiply_adds(key_size: int, value_size: int) -> int:
    """Counts those of one token and one head of values in the recurrence: two reads of the state, and one write."""
    return 3 * key_size * value_size


def backward_bytes(key_size: int, value_size: int, item_bytes: int, lanes: int) -> tuple[int, int]:
    """Counts what `in_chunks` keeps for its backward pass, and the gradients that are alive beside that at the peak.

    Both are for one token and one head of values. Each array's last axis is padded to a multiple of `lanes`.
    """
    key, value, square = (-(-size // lanes) * lanes for size in (key_size, value_size, CHUNK))
    state = key_size * value // CHUNK
    # A chunk's first state is kept in float32 and twice as an operand. Of its squares, three are operands too.
    kept = state * (4 + 2 * item_bytes) + square * (5 * 4 + 3 * item_bytes) + (4 * key + 3 * value) * item_bytes
    return kept, 4 * (2 * state + 4 * value)


def _chunked(x_BL: jax.Array, chunk: int) -> jax.Array:
    """Cuts rows into [N, B, C, ...]. The zeros that fill the last chunk leave the state as it is."""
    padded = jnp.pad(x_BL, [(0, 0), (0, -x_BL.shape[1] % chunk)] + [(0, 0)] * (x_BL.ndim - 2))
    return padded.reshape(len(x_BL), -1, chunk, *x_BL.shape[2:]).swapaxes(0, 1)


def _decays(log_decay_NBHGC: jax.Array, starts_NBC: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gives what is left of token c at token C, of the chunk's first state at each token, and of each token at the
    chunk's end. All are 0 across the start of a document.

    Each is the exponential of a sum that is at most 0. Written as a quotient of two exponentials, it would overflow.
    """
    documents = jnp.cumsum(starts_NBC, axis=-1)
    sees_NBCc = (documents[..., :, None] == documents[..., None, :]) & np.tri(documents.shape[-1], dtype=bool)
    # Summed within each document, so that none can change even the rounding of another.
    log_decay = jnp.maximum(log_decay_NBHGC, _STRONGEST_DECAY)
    totals = jnp.einsum("nbCc,nbhgc->nbhgC", sees_NBCc.astype(jnp.float32), log_decay, precision="highest")
    sees = sees_NBCc[:, :, None, None]
    between = jnp.exp(jnp.where(sees, totals[..., :, None] - totals[..., None, :], -jnp.inf))
    from_state = jnp.where(documents[:, :, None, None] == 0, jnp.exp(totals), 0)
    return between, from_state, between[..., -1, :]


def _product(operand_type: DTypeLike, equation: str, first: jax.Array, second: jax.Array) -> jax.Array:
    precision = "highest" if operand_type == jnp.float32 else None
    operands = (first.astype(operand_type), second.astype(operand_type))
    return jnp.einsum(equation, *operands, precision=precision, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _inverse_of_unit_triangle(below: jax.Array) -> jax.Array:
    """Inverts the matrix that has ones on its diagonal, and below it what `below` has there."""
    identity = jnp.broadcast_to(jnp.eye(below.shape[-1], dtype=below.dtype), below.shape)
    return jax.lax.linalg.triangular_solve(below, identity, left_side=True, lower=True, unit_diagonal=True)


def _inverse_gradient(inverse: jax.Array, gradient: jax.Array) -> tuple[jax.Array]:
    """Takes the gradient by two products, where differentiating the solver would run it again."""
    product = functools.partial(jnp.matmul, precision="highest")
    return (jnp.tril(-product(product(inverse.mT, gradient), inverse.mT), -1),)


_inverse_of_unit_triangle.defvjp(lambda below: (_inverse_of_unit_triangle(below),) * 2, _inverse_gradient)
