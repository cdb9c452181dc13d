"""The fused layout of one device's experts, and the two products that any runner does on it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from maxmoe.config.sections.architecture import MlpConfig
from maxmoe.kernels.gmm.backend import add_group_bias, without_spare_rows
from maxmoe.kernels.ops.activation import activated
from maxmoe.kernels.quant.formats import Format, Packed, QuantFormat, quantize
from maxmoe.parallel.collectives import MeshAxes


class Runner(Protocol):
    """A kernel that multiplies rows by packed matrices, each run of rows by its own."""

    def __call__(
        self,
        rows_MK: Packed,
        weights_GNK: Packed,
        sizes_G: jax.Array,
        gated: MlpConfig | None = None,
        bias_GN: jax.Array | None = None,
    ) -> jax.Array:
        """Gives float32, with 0 past the last group. If `gated`, N is gate and then up, which give one activation."""


class FusedExperts(NamedTuple):
    """One device's packed experts, as [experts, 2 P, width] and [experts, width, P], with P an expert's padded size.

    Experts without a gate have only P rows in `gate_up`.
    """

    gate_up: Packed
    down: Packed
    gate_up_bias: jax.Array | None
    down_bias: jax.Array | None


class Adapters(NamedTuple):
    """The experts' LoRA adapters. They are not merged, since rounding would lose most of a small update."""

    changes: Callable[[jax.Array, tuple[str, ...], jax.Array], Sequence[Any]]  # As `Experts.changes`.
    expert_size: int  # On this device, without padding.


def with_change(product: jax.Array, change: jax.Array | None) -> jax.Array:
    """Adds an adapter's part to a product, which must be float32: a rounded one would round a small change away."""
    return product if change is None else product + change


def fuse(projections: Sequence[jax.Array], multiple: int) -> jax.Array:
    """One device's gate and then its up, each padded with zeros. All devices together hold gate0 up0 gate1 up1 ..."""
    return jnp.concatenate(
        [jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)]) for x in projections], -1
    )


def unfused(
    config: MlpConfig, fused_MN: jax.Array, size: int, changes: Sequence[jax.Array | None]
) -> tuple[list[jax.Array], int]:
    """Gives the activation's inputs, each of `size` columns and with its adapter's change, and the padding of each."""
    parts = jnp.split(fused_MN, len(config.projections), axis=1)
    inputs = [with_change(x[:, :size], change) for x, change in zip(parts, changes, strict=True)]
    return inputs, parts[0].shape[1] - size


def prepare(
    arrays: dict[str, jax.Array], quant_format: QuantFormat, platform: str, tensor_axes: MeshAxes = ()
) -> FusedExperts:
    """From one device's gate, up and down, and any biases. Padding keeps blocks from spanning gate and up."""
    format = quant_format.weights
    multiple = 128 if platform == "tpu" else max(format.block, format.block_rows)

    def pack(expert: tuple[jax.Array, ...]) -> tuple[Packed, Packed]:
        *projections, down = expert
        matrices = fuse(projections, multiple), jnp.pad(down, [(0, -len(down) % multiple), (0, 0)])
        gate_up, packed_down = (quantize(matrix.T, format, tensor_axes) for matrix in matrices)
        return gate_up, packed_down

    names = [name for name in ("gate", "up") if name in arrays]
    gate_up, down = jax.lax.map(pack, tuple(arrays[name] for name in (*names, "down")))
    if "down_bias" not in arrays:
        return FusedExperts(gate_up, down, None, None)
    # Tensor-parallel peers sum their results, so only one of them keeps the last bias.
    is_first = jax.lax.axis_index(tensor_axes) == 0 if tensor_axes else True
    return FusedExperts(
        gate_up, down, fuse([arrays[f"{name}_bias"] for name in names], multiple), arrays["down_bias"] * is_first
    )


def quantize_rows(rows_MK: jax.Array, format: Format) -> Packed:
    """Rounds activations. Each row counts as a matrix of its own, so no token's rounding depends on another."""
    if not format.has_matrix_scale:
        return quantize(rows_MK, format)
    packed = jax.vmap(lambda row: quantize(row[None], format))(rows_MK)
    values, scales = jax.tree.map(lambda x: x[:, 0], (packed.values, packed.scales))
    return Packed(values, scales, packed.matrix_scale[:, None], format)


def run_experts(
    runner: Runner,
    quant_format: QuantFormat,
    config: MlpConfig,
    experts: FusedExperts,
    rows_MD: jax.Array,
    weights_M: jax.Array,
    sizes_G: jax.Array,
    adapters: Adapters | None = None,
) -> jax.Array:
    if experts.gate_up.format != quant_format.weights:
        raise TypeError(f"These experts were prepared as {experts.gate_up.format}, not as {quant_format.weights}.")
    rows = quantize_rows(without_spare_rows(rows_MD, sizes_G), quant_format.activations)
    is_fused = config.is_gated and not adapters  # Adapters add to gate and up, so the activation must wait for them.
    hidden = runner(rows, experts.gate_up, sizes_G, config if is_fused else None, experts.gate_up_bias)
    if adapters:
        changes = adapters.changes(rows_MD, config.projections, sizes_G)
        inputs, padding = unfused(config, hidden, adapters.expert_size, changes)
        hidden = activated(config, *inputs)
        (down_change,) = adapters.changes(hidden.astype(rows_MD.dtype), ("down",), sizes_G)
        hidden = jnp.pad(hidden, [(0, 0), (0, padding)])
    elif not is_fused:
        hidden = activated(config, hidden)
    results = runner(quantize_rows(hidden, quant_format.activations), experts.down, sizes_G)
    if adapters:
        results = with_change(results, down_change)
    if experts.down_bias is not None:
        results = add_group_bias(results, experts.down_bias, sizes_G)
    return (results * weights_M[:, None]).astype(rows_MD.dtype)
