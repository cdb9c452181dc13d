"""The TPU's runner: a grouped matmul that unpacks each tile of weights in VMEM, and ends with the activation."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from maxmoe.config.sections.architecture import MlpConfig
from maxmoe.kernels.gmm.backend import without_spare_rows
from maxmoe.kernels.gmm.megablox_kernels import plan_visits
from maxmoe.kernels.ops.activation import activated
from maxmoe.kernels.quant.formats import Packed, dequantize, e2m1_values
from maxmoe.parallel.target import Target

_COLUMNS = 128
_FEWEST_ROWS = 32
_MOST_ROWS = 128


@dataclass(frozen=True)
class PallasRunner:
    """The runner of TPUs. On any other target it runs in the interpreter."""

    target: Target

    def __call__(
        self,
        rows_MK: Packed,
        weights_GNK: Packed,
        sizes_G: jax.Array,
        gated: MlpConfig | None = None,
        bias_GN: jax.Array | None = None,
    ) -> jax.Array:
        groups, outputs, _ = weights_GNK.values.shape
        count = len(rows_MK.values)
        halves = 2 if gated else 1
        tile = _FEWEST_ROWS if count <= 8 * groups else _MOST_ROWS
        columns = outputs // halves
        scale_G = jnp.ones(groups) if weights_GNK.matrix_scale is None else weights_GNK.matrix_scale
        scale_M1, rows, weights = self._operands(rows_MK, weights_GNK)
        rows = [jnp.pad(x, [(0, -count % tile), (0, 0)]) for x in (*rows, scale_M1)]
        bias = (jnp.zeros((groups, outputs)) if bias_GN is None else bias_GN)[:, None]
        width = _COLUMNS if columns % _COLUMNS == 0 or (not gated and columns > _COLUMNS) else columns

        def specs(half: int) -> list[pl.BlockSpec]:
            first = half * (columns // width)
            by_output = [
                pl.BlockSpec((None, width, x.shape[2]), lambda n, v, _, group, *__: (group[v], first + n, 0))
                for x in weights
            ]
            return [*by_output, pl.BlockSpec((None, 1, width), lambda n, v, _, group, *__: (group[v], 0, first + n))]

        visits, visit_count = plan_visits(sizes_G, count, tile, visits_empty_groups=False)
        row_specs = [pl.BlockSpec((tile, x.shape[1]), lambda n, v, _, __, tiles, ___: (tiles[v], 0)) for x in rows]
        result = pl.pallas_call(
            functools.partial(_kernel, gated),
            jax.ShapeDtypeStruct((len(rows[0]), columns), jnp.float32),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=4,
                grid=(pl.cdiv(columns, width), visit_count),
                in_specs=[row_specs, [specs(half) for half in range(halves)]],
                out_specs=pl.BlockSpec((tile, width), lambda n, v, _, __, tiles, ___: (tiles[v], n)),
            ),
            compiler_params=pltpu.CompilerParams(
                ("parallel", "arbitrary"), vmem_limit_bytes=self.target.chip.vmem_bytes * 3 // 4
            ),
            interpret=self.target.platform != "tpu",
            name=f"fused_experts_{weights_GNK.format.element}",
        )(*visits, scale_G, rows, [[*weights, bias]] * halves)
        return without_spare_rows(result[:count], sizes_G)

    def _operands(self, rows: Packed, weights: Packed) -> tuple[jax.Array, list[jax.Array], list[jax.Array]]:
        """Gives each row's scale, and what the kernel reads of the rows and of the weights."""
        ones_M1 = jnp.ones((len(rows.values), 1))
        if weights.format.element == rows.format.element == "e4m3":
            left = jax.lax.bitcast_convert_type(rows.values, jnp.float8_e4m3fn)
            has_units = self.target.platform == "tpu" and "fp8" in self.target.chip.eight_bit_flops
            return (
                rows.matrix_scale * ones_M1,
                [left if has_units else left.astype(jnp.bfloat16)],
                [weights.values],
            )
        left = dequantize(rows).astype(jnp.bfloat16)  # Exact, as these formats' scales are powers of two.
        if weights.format.element == "e2m1":  # Low halves of bytes meet the even inputs, and high halves the odd.
            return ones_M1, [left[:, 0::2], left[:, 1::2]], [weights.values, weights.scales]
        return ones_M1, [left], [weights.values]


def _unpacked(values: Any, scales: Any) -> list[jax.Array]:
    exponents = scales[...].astype(jnp.int32)
    stored = values[...].astype(jnp.int32)
    powers = jax.lax.bitcast_convert_type(exponents << 23, jnp.float32).astype(jnp.bfloat16)
    # Repeating along lanes is cheapest as a product with zeros and ones.
    block, byte = (jax.lax.broadcasted_iota(jnp.int32, (powers.shape[1], stored.shape[1]), axis) for axis in (0, 1))
    spread = jnp.dot(
        powers, jnp.where(byte >> 4 == block, 1.0, 0.0).astype(jnp.bfloat16), preferred_element_type=jnp.float32
    )
    return [e2m1_values(codes) * spread for codes in (stored & 15, stored >> 4)]


def _kernel(
    gated: MlpConfig | None, bounds: Any, group_of: Any, tile_of: Any, scale_of: Any, rows: Any, halves: Any, out: Any
) -> None:
    visit = pl.program_id(1)
    *rows, row_scales = rows
    results = []
    group = group_of[visit]
    for *weights, bias in halves:
        matrices = _unpacked(*weights) if len(weights) == 2 else [weights[0][...]]
        total = jnp.zeros(out.shape, jnp.float32)
        for left, right in zip(rows, matrices, strict=True):
            if right.dtype == jnp.uint8:  # Outside the kernel, this would copy every expert.
                right = jax.lax.bitcast_convert_type(right, jnp.float8_e4m3fn)
            right = right if right.dtype == left.dtype else right.astype(jnp.float32).astype(left.dtype)
            total += jax.lax.dot_general(left[...], right, (([1], [1]), ([], [])), preferred_element_type=jnp.float32)
        results.append(total * (scale_of[group] * row_scales[...]) + bias[...])
    # Visits to one tile are consecutive, so the rows of earlier groups are still in this buffer.
    row = tile_of[visit] * out.shape[0] + jax.lax.broadcasted_iota(jnp.int32, out.shape, 0)
    is_own = (row >= bounds[group]) & (row < bounds[group + 1])
    out[...] = jnp.where(is_own, activated(gated, *results) if gated else results[0], out[...])
