"""Gated DeltaNet's recurrence by tokamax's kernels for TPUs."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from tokamax._src.ops.kda import pallas_mosaic_tpu as kda

from maxmoe.kernels.recurrence.chunk import STRONGEST_DECAY
from maxmoe.kernels.recurrence.interface import RecurrenceKernel, Results, Tokens

_CHUNK = 64


def has_suitable_chip() -> bool:
    """Whether this process runs on a TPU that the kernels take. On a CPU, tokamax would interpret them."""
    return jax.default_backend() == "tpu" and kda.PallasMosaicTpuKimiDeltaAttention().supported_on(jax.devices()[0])


@dataclass(frozen=True)
class TokamaxRecurrence(RecurrenceKernel):
    """tokamax's kernel for the delta rule, with one decay for each head.

    Its own segments need a bound on a row's documents, and pad each to a chunk. So a document starts here with the
    strongest decay instead, which leaves less of the state than float32 can show.
    """

    operand_type: str

    def describe(self) -> str:
        return "tokamax"

    def __call__(self, tokens: Tokens, starts_BL: jax.Array, state_BHGKV: jax.Array) -> Results:
        rows, length, heads, group, value_size = tokens.value_BLHGV.shape

        def by_head(x_BLHG: jax.Array) -> jax.Array:
            """Gives [heads of values, rows, whole chunks, ...]. The further tokens leave the state as it is."""
            x = jnp.moveaxis(jax.lax.collapse(x_BLHG, 2, 4), 2, 0)
            return jnp.pad(x, [(0, 0), (0, 0), (0, -length % _CHUNK)] + [(0, 0)] * (x.ndim - 3))

        is_strongest = starts_BL[..., None, None, None] | (tokens.log_decay_BLHGD < STRONGEST_DECAY)
        log_decay = jnp.where(is_strongest, STRONGEST_DECAY, tokens.log_decay_BLHGD)
        query, key = (jnp.repeat(x[:, :, :, None], group, axis=3) for x in tokens[:2])
        config = kda.Config(chunk_size=_CHUNK, safe_gate=False)  # Its other form needs a bound on the decays.
        gradient = kda.PallasMosaicTpuKimiDeltaAttentionVjp(config=config, bypass_device_check=True)
        kernel = kda.PallasMosaicTpuKimiDeltaAttention(config=config, vjp=gradient, bypass_device_check=True)
        outputs, last_state = kernel(
            *(by_head(x).astype(self.operand_type) for x in (query, key, tokens.value_BLHGV)),
            by_head(log_decay),
            by_head(tokens.strength_BLHG),
            scale=1.0,
            initial_state=jax.lax.collapse(state_BHGKV, 1, 3)[:, None],
            output_final_state=True,
            per_channel_gate=False,
        )
        outputs = jnp.moveaxis(outputs[:, :, :length], 0, 2).reshape(rows, length, heads, group, value_size)
        return outputs.astype(jnp.float32), last_state.reshape(state_BHGKV.shape).astype(jnp.float32)
