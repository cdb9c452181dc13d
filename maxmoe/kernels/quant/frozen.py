"""Packs frozen experts for training, and widens them again.

The numbers are those of `formats.quantize`, but each matrix and its scales lie as [inputs, outputs], as all weights of
the trainer do. So they are sharded by the same rules, and widening them moves nothing along the last axis.
"""

import functools
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from maxmoe.config.sections.tuning import LoraConfig
from maxmoe.kernels.quant.formats import QUANT_FORMATS, Format, Packed, dequantize, quantize


def packed_format(lora: LoraConfig) -> Format | None:
    """Gives the format of the frozen experts, or None if they are not packed."""
    is_packed = lora.enable_lora and lora.lora_weight_qtype not in ("", "bf16")
    return QUANT_FORMATS[lora.lora_weight_qtype].weights if is_packed else None


def packed_together(name: str, format: Format, names: Container[str]) -> tuple[str, ...]:
    """Finds those of `names` that share a matrix scale with this one, as gate and up do in the sampler and in files."""
    owner, _, part = name.rpartition("/")
    is_shared = format.has_matrix_scale and part != "down" and f"{owner}/gate" in names
    return (f"{owner}/gate", f"{owner}/up") if is_shared else (name,)


@functools.partial(jax.jit, static_argnums=1)
def pack(together: Sequence[jax.Array], format: Format) -> list[Packed]:
    """Takes arrays of [experts, inputs, outputs] that are `packed_together`."""

    def of_matrix(matrix: jax.Array) -> Packed:
        return jax.tree.map(jnp.transpose, quantize(matrix.T, format, ("together",)))

    packed = jax.vmap(jax.vmap(of_matrix), axis_name="together")(jnp.stack(together))
    return [jax.tree.map(lambda field, index=index: field[index], packed) for index in range(len(together))]


def widen(packed: Packed, dtype: Any) -> jax.Array:
    """Gives [experts, inputs, outputs]."""
    return jax.vmap(functools.partial(dequantize, inputs_axis=0))(packed).astype(dtype)


@functools.partial(jax.jit, static_argnums=1)
def round_trip(together: Sequence[jax.Array], format: Format) -> list[jax.Array]:
    """Gives the float32 values that `pack` leaves of its arrays."""
    return [widen(packed, jnp.float32) for packed in pack(together, format)]
