"""The recurrence as two Triton kernels, one for each pass.

A block takes some columns of one head's state through all chunks of a row, and holds them in its registers meanwhile.
The backward kernel goes through the chunks in reverse, and computes each again from the state that it started with.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from maxmoe.kernels.pallas.indexing import divide, round_up
from maxmoe.kernels.pallas.triton import SMALLEST_TILE, launch, tile_for
from maxmoe.kernels.recurrence.chunk import Chunk, chunk_length, documents_in_chunks, run_chunk
from maxmoe.kernels.recurrence.interface import Results, Tokens, WithOwnGradient

_STATE_OF_A_BLOCK = 128 * 64  # Entries.


class _Operands(NamedTuple):
    """The inputs, padded to whole chunks and blocks. The heads of values are one axis."""

    documents: Any
    chunks: Chunk
    state: Any


class _Tiling(NamedTuple):
    """The tokens of a chunk, the padded size of a key, and the columns of a block."""

    tokens: int
    key_size: int
    columns: int


@dataclass(frozen=True)
class TritonRecurrence(WithOwnGradient):
    """The recurrence in chunks, on an NVIDIA GPU."""

    operand_type: str
    is_interpreted: bool

    def describe(self) -> str:
        return "Triton"

    @functools.partial(jax.jit, static_argnums=0, static_argnames="keeps")  # So that like layers are lowered once.
    def forward(self, tokens: Tokens, starts_BL: jax.Array, state: jax.Array, keeps: bool) -> tuple[Results, Any]:
        """It keeps the state at the start of each chunk, rounded as the products round it."""
        tiling, operands = _prepared(tokens, starts_BL, state)
        results = [_floats(operands.chunks.value_CV.shape), _floats(operands.state.shape)]
        if keeps:
            chunks = operands.documents.shape[1] // tiling.tokens
            results.append(jax.ShapeDtypeStruct((chunks, *operands.state.shape), self.operand_type))
        outputs, last_state, *kept = self._launch(_forward, tiling, results, operands)
        return (_as_tokens(outputs, tokens.value_BLHGV), _as_state(last_state, state)), kept

    @functools.partial(jax.jit, static_argnums=0)
    def backward(
        self, tokens: Tokens, starts_BL: jax.Array, state: jax.Array, kept: Any, incoming: Results
    ) -> tuple[Tokens, jax.Array]:
        tiling, operands = _prepared(tokens, starts_BL, incoming[1])
        chunks = operands.chunks
        *leading, value_size = chunks.value_CV.shape
        # Each block has its own part of the gradients of all but the values, and XLA sums the parts.
        parts = (*leading, value_size // tiling.columns)
        of_keys = jax.ShapeDtypeStruct((*parts, tiling.key_size), chunks.key_CK.dtype)
        of_values = jax.ShapeDtypeStruct(chunks.value_CV.shape, chunks.value_CV.dtype)
        of_decays = _floats((*parts, *chunks.log_decay.shape[3:]))
        results = [of_keys, of_keys, of_values, of_decays, _floats(parts), _floats(operands.state.shape)]
        of_outputs = _padded(jax.lax.collapse(incoming[0], 2, 4).astype(self.operand_type), chunks.value_CV.shape)
        *gradients, first = self._launch(_backward, tiling, results, operands, kept[0], of_outputs)
        query, key, value, log_decay, strength = gradients
        rows, length, heads, key_size = tokens.key_BLHK.shape

        def over_value_heads(x: jax.Array) -> jax.Array:
            return x[:, :length, ..., :key_size].reshape(rows, length, heads, -1, key_size).sum(3, dtype=jnp.float32)

        log_decay = log_decay.sum(axis=3).reshape(*leading, -1)
        of_tokens = Tokens(
            over_value_heads(query),
            over_value_heads(key),
            _as_tokens(value, tokens.value_BLHGV),
            _as_tokens(log_decay, tokens.log_decay_BLHGD),
            strength[:, :length].sum(axis=3).reshape(tokens.strength_BLHG.shape),
        )
        return of_tokens, _as_state(first, state)

    def _launch(self, body: Any, tiling: _Tiling, results: list[Any], operands: _Operands, *others: jax.Array) -> Any:
        rows, heads, _, value_size = operands.state.shape
        advance = functools.partial(run_chunk, self.corrects, self.operand_type)
        kernel = functools.partial(body, advance, tiling)
        grid = (value_size // tiling.columns, heads, rows)
        name = f"recurrence{body.__name__}"
        return launch(kernel, name, self.is_interpreted, results, grid, warps=8, stages=1)(operands, *others)


def _floats(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _padded(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.pad(x, [(0, wanted - size) for wanted, size in zip(shape, x.shape, strict=True)])


def _as_tokens(x: jax.Array, like_BLHGC: jax.Array) -> jax.Array:
    """Takes the padding off a result for each token, and gives its heads their two axes again."""
    return x[:, : like_BLHGC.shape[1], :, : like_BLHGC.shape[4]].reshape(like_BLHGC.shape)


def _as_state(x: jax.Array, like_BHGKV: jax.Array) -> jax.Array:
    return x[..., : like_BHGKV.shape[3], : like_BHGKV.shape[4]].reshape(like_BHGKV.shape)


def _prepared(tokens: Tokens, starts_BL: jax.Array, state_BHGKV: jax.Array) -> tuple[_Tiling, _Operands]:
    rows, key_heads, group, key_size, value_size = state_BHGKV.shape
    decays_by_row = tokens.log_decay_BLHGD.shape[-1] > 1
    key_size = pl.next_power_of_2(max(key_size, SMALLEST_TILE))
    tiling = _Tiling(
        chunk_length(decays_by_row), key_size, tile_for(value_size, _STATE_OF_A_BLOCK // max(key_size, 128))
    )
    value_size = round_up(value_size, tiling.columns)
    length = round_up(starts_BL.shape[1], tiling.tokens)
    by_head = (rows, length, key_heads * group)
    value, log_decay, strength = (jax.lax.collapse(x, 2, 4) for x in tokens[2:])
    chunks = Chunk(
        _padded(tokens.query_BLHK, (rows, length, key_heads, key_size)),
        _padded(tokens.key_BLHK, (rows, length, key_heads, key_size)),
        _padded(value, (*by_head, value_size)),
        _padded(log_decay, (*by_head, key_size)) if decays_by_row else _padded(log_decay[..., 0], by_head),
        _padded(strength, by_head),
    )
    documents = documents_in_chunks(_padded(starts_BL, (rows, length)), tiling.tokens)
    state = _padded(jax.lax.collapse(state_BHGKV, 1, 3), (rows, key_heads * group, key_size, value_size))
    return tiling, _Operands(documents, chunks, state)


class _Block:
    """The part of the work that one GPU block has."""

    def __init__(self, tiling: _Tiling, operands: _Operands) -> None:
        self.part, self.head, self.row = (pl.program_id(axis) for axis in range(3))
        self.columns = pl.ds(self.part * tiling.columns, tiling.columns)
        self.of_state = (self.row, self.head, slice(None), self.columns)
        self.chunks = operands.documents.shape[1] // tiling.tokens
        self._tokens = tiling.tokens
        self._operands = operands

    def of_chunk(self, number: jax.Array) -> tuple[Any, ...]:
        """Indexes this head's tokens of one chunk."""
        return self.row, pl.ds(number * self._tokens, self._tokens), self.head

    def load(self, number: jax.Array) -> tuple[jax.Array, Chunk]:
        query, key, value, log_decay, strength = self._operands.chunks
        row, tokens, head = own = self.of_chunk(number)
        shared = (row, tokens, divide(head, value.shape[2] // key.shape[2])[0])
        chunk = Chunk(query[shared], key[shared], value[*own, self.columns], log_decay[own], strength[own])
        return self._operands.documents[row, tokens], chunk


def _forward(advance: Any, tiling: _Tiling, operands: _Operands, outputs: Any, last_state: Any, *kept: Any) -> None:
    block = _Block(tiling, operands)

    def one_chunk(number: jax.Array, state: jax.Array) -> jax.Array:
        for states in kept:
            states[number, *block.of_state] = state.astype(states.dtype)
        documents, chunk = block.load(number)
        # Triton cannot lower a call of a function with its own gradient, and `vjp` puts the function in its place.
        (of_chunk, state), _ = jax.vjp(functools.partial(advance, documents), chunk, state)
        outputs[*block.of_chunk(number), block.columns] = of_chunk
        return state

    last_state[block.of_state] = jax.lax.fori_loop(0, block.chunks, one_chunk, operands.state[block.of_state])


def _backward(advance: Any, tiling: _Tiling, operands: _Operands, states: Any, of_outputs: Any, *results: Any) -> None:
    """Here `operands.state` is the gradient of the last state."""
    block = _Block(tiling, operands)
    *of_tokens, of_first_state = results

    def one_chunk(from_end: jax.Array, of_state: jax.Array) -> jax.Array:
        number = block.chunks - 1 - from_end
        own = block.of_chunk(number)
        documents, chunk = block.load(number)
        state = states[number, *block.of_state].astype(jnp.float32)
        _, pull_back = jax.vjp(functools.partial(advance, documents), chunk, state)
        of_chunk, of_state = pull_back((of_outputs[*own, block.columns].astype(jnp.float32), of_state))
        for name, result, gradient in zip(Chunk._fields, of_tokens, of_chunk, strict=True):
            result[*own, block.columns if name == "value_CV" else block.part] = gradient.astype(result.dtype)
        return of_state

    of_first_state[block.of_state] = jax.lax.fori_loop(0, block.chunks, one_chunk, operands.state[block.of_state])
