"""The recurrence as a loop over chunks that XLA compiles, on any platform."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from maxmoe.kernels.recurrence.chunk import Chunk, chunk_length, documents_in_chunks, run_chunk
from maxmoe.kernels.recurrence.interface import RecurrenceKernel, Results, Tokens


@dataclass(frozen=True)
class XlaRecurrence(RecurrenceKernel):
    """Runs all heads' chunks together, one chunk after another. The backward pass computes each again."""

    operand_type: str

    def describe(self) -> str:
        return "XLA"

    def __call__(self, tokens: Tokens, starts_BL: jax.Array, state_BHGKV: jax.Array) -> Results:
        rows, length = starts_BL.shape
        decays_by_row = tokens.log_decay_BLHGD.shape[-1] > 1
        size = min(chunk_length(decays_by_row), 1 << (length - 1).bit_length())

        def padded(x: jax.Array) -> jax.Array:
            """The zeros that fill the last chunk leave the state as it is."""
            return jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))

        one_head = functools.partial(run_chunk, self.corrects, self.operand_type)
        over_value_heads = jax.vmap(one_head, (None, Chunk(None, None, 1, 1, 1), 0), (1, 0))  # type: ignore[arg-type]
        over_rows = jax.vmap(jax.vmap(over_value_heads, (None, 1, 0), (1, 0)))

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def advance(state: jax.Array, inputs: tuple[jax.Array, Chunk]) -> tuple[jax.Array, jax.Array]:
            return over_rows(*inputs, state)[::-1]

        chunks = Chunk(*map(padded, tokens))
        chunks = chunks if decays_by_row else chunks._replace(log_decay=chunks.log_decay[..., 0])
        inputs = (documents_in_chunks(padded(starts_BL), size), chunks)
        by_chunk = jax.tree.map(lambda x: x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1), inputs)
        last_state, outputs = jax.lax.scan(advance, state_BHGKV, by_chunk)
        return jax.lax.collapse(outputs.swapaxes(0, 1), 1, 3)[:, :length], last_state
