"""The routed experts: grouped matmuls around the activation, and narrow ones for their adapters."""

import functools
import logging
import operator
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.specs.layer import ExpertsSpec
from maxmoe.kernels.gmm.api import Matmul, multiply
from maxmoe.kernels.gmm.backend import Backend, InStack, add_group_bias, untuned, without_spare_rows
from maxmoe.kernels.gmm.fused_experts import FusedMlp, Work
from maxmoe.kernels.quant.formats import Packed
from maxmoe.kernels.quant.frozen import widen
from maxmoe.kernels.quant.recipes import Recipe
from maxmoe.model.layers.basic import bias_share, scaled
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.moe.exchange import ExpertRows
from maxmoe.model.layers.tuned import Adapted, PackedMatrices, unadapted
from maxmoe.model.layers.weights import WeightInfo, bias, declare, gather_split, map_weights
from maxmoe.parallel.collectives import gather

logger = logging.getLogger(__name__)

EXPERTS_REMAT_NAMES = {"gate": "moe_mlpwi_0", "up": "moe_mlpwi_1"}


def _expert_matrices(count: int, inputs: int, outputs: int, axes: tuple[str, str]) -> nnx.Param:
    info = WeightInfo(("exp", *axes), mean=0, std=inputs**-0.5, is_expert=True, is_matrix=True)
    return declare((count, inputs, outputs), info)


@functools.cache  # So that it logs once.
def _log_unfused(obstacle: str) -> None:
    logger.info("The gather and the activation are not fused into the products of experts that %s.", obstacle)


class Experts(nnx.Module):
    """A layer's routed experts. Calling it gives each row's output, already multiplied by the row's router weight."""

    def __init__(self, context: Context, spec: ExpertsSpec) -> None:
        self.context = context
        self.settings = spec.settings
        width = spec.width
        is_gated = spec.settings.is_gated
        self.gate = _expert_matrices(spec.count, width, spec.size, ("embed_moe", "mlp_moe")) if is_gated else None
        self.up = _expert_matrices(spec.count, width, spec.size, ("embed_moe", "mlp_moe"))
        self.down = _expert_matrices(spec.count, spec.size, width, ("mlp_moe", "embed_moe"))
        self.gate_bias = bias((spec.count, spec.size), ("exp", "mlp_moe"), spec.settings.mlp_bias and is_gated)
        self.up_bias = bias((spec.count, spec.size), ("exp", "mlp_moe"), spec.settings.mlp_bias)
        self.down_bias = bias((spec.count, width), ("exp", "summed"), spec.settings.mlp_bias)

    def __call__(self, work: ExpertRows, origin: InStack | None = None) -> jax.Array:
        if self.is_fused:
            return self._fused(work)
        weights_M1 = work.weights_M[:, None]
        if self.down_bias is not None:  # NaN in a spare row would reach the biases' gradients.
            weights_M1 = without_spare_rows(weights_M1, work.sizes_G)
        # Weighting before the down projection makes all that follows linear, so no backward pass needs its result.
        hidden = self.context.passes.activate(self.settings, self.projected(work, origin), weights_M1)
        (change,) = self.changes(hidden, ("down",), work.sizes_G, origin)
        results = self._product(hidden, "down", work.sizes_G, origin, change)
        if self.down_bias is None:
            return results
        return add_group_bias(results, bias_share(self.context, self.down_bias), work.sizes_G, weights_M1)

    @property
    def is_fused(self) -> bool:
        """Says whether the products also gather their rows and compute the activation, as a GPU's can."""
        if not self.context.backends.fused:
            return False
        obstacles = {
            "compute in 8 bits": self.context.recipe is not None,
            "have biases": self.settings.mlp_bias,
            "have adapters": self.has_adapters,
            "are packed": isinstance(self.up, PackedMatrices),
        }
        if obstacle := next((what for what, is_so in obstacles.items() if is_so), None):
            _log_unfused(obstacle)
        return not obstacle

    def _fused(self, work: ExpertRows) -> jax.Array:
        context = self.context
        assert context.backends.fused
        stored = [getattr(self, name) for name in (*self.settings.projections, "down")]
        *projections, down = (
            gather(x[...].astype(work.rows_MD.dtype), gather_split(x), self._gathers_axis_by_axis) for x in stored
        )
        names = tuple(EXPERTS_REMAT_NAMES[name] for name in self.settings.projections)
        keeps_any = any(context.memory.placements[name] != "remat" for name in names)
        experts = FusedMlp(context.backends.fused, self.settings, names if keeps_any else ())
        return experts(Work(work.rows_MD, work.weights_M, projections, down, work.sizes_G, work.order))

    def projected(self, work: ExpertRows, origin: InStack | None = None) -> list[jax.Array]:
        """Gives the inputs of the activation function, for each row."""

        def product(name: str, change: jax.Array | None) -> jax.Array:
            result = self._product(work.rows_MD, name, work.sizes_G, origin, change)
            if (bias := getattr(self, f"{name}_bias")) is not None:
                result = add_group_bias(result, bias[...], work.sizes_G)
            return checkpoint_name(result, EXPERTS_REMAT_NAMES[name])

        names = self.settings.projections
        return list(map(product, names, self.changes(work.rows_MD, names, work.sizes_G, origin)))

    @property
    def has_adapters(self) -> bool:
        return any(isinstance(matrices, Adapted) for matrices in (self.gate, self.up, self.down))

    def changes(
        self, rows: jax.Array, names: tuple[str, ...], sizes_G: jax.Array, origin: InStack | None = None
    ) -> list[jax.Array | None]:
        """Gives what each adapter adds to the product of the rows with these matrices, which share one A."""
        backend = untuned(self.context.backends.wi)

        def factor(rows: jax.Array, path: str) -> jax.Array:
            return self._grouped(backend, None, rows, operator.attrgetter(path), sizes_G, origin)

        adapted = [name for name in names if isinstance(getattr(self, name), Adapted)]
        if not adapted:
            return [None] * len(names)
        with_a: Adapted = getattr(self, adapted[0])
        narrow = scaled(factor(with_a.after_dropout(rows), f"{adapted[0]}.lora_a"), with_a.scale)
        return [factor(narrow, f"{name}.lora_b") if name in adapted else None for name in names]

    def _product(
        self, rows: jax.Array, name: str, sizes_G: jax.Array, origin: InStack | None, change: jax.Array | None
    ) -> jax.Array:
        def matrices_of(experts: Experts) -> Any:
            return unadapted(getattr(experts, name))

        context = self.context
        matrices = matrices_of(self)
        backend = context.backends.wo if name == "down" else context.backends.wi
        if not isinstance(matrices, PackedMatrices):
            return self._grouped(backend, context.recipe, rows, matrices_of, sizes_G, origin, change)

        @jax.checkpoint  # The backward pass widens them again, so that no more than one such array ever exists.
        def product(rows: jax.Array, shards: Packed, sizes_G: jax.Array, change: jax.Array | None) -> jax.Array:
            whole = map_weights(lambda _, x: gather(x[...], gather_split(x), self._gathers_axis_by_axis), shards)
            return multiply(Matmul(backend, context.recipe), rows, widen(whole, rows.dtype), sizes_G, None, change)

        return product(rows, matrices.parts, sizes_G, change)

    def _grouped(
        self,
        backend: Backend,
        recipe: Recipe | None,
        rows: jax.Array,
        weight_of: Callable[["Experts"], nnx.Param],
        sizes_G: jax.Array,
        origin: InStack | None,
        change: jax.Array | None = None,
    ) -> jax.Array:
        matmul = Matmul(backend, recipe, gather_split(weight_of(self)), self._gathers_axis_by_axis)
        in_stack = origin._replace(stack=weight_of(origin.stack)[...]) if origin else None
        return multiply(matmul, rows, weight_of(self)[...], sizes_G, in_stack, change)

    @property
    def _gathers_axis_by_axis(self) -> bool:
        return self.context.layout.config.moe_fsdp_use_two_stage_all_gather
