"""Runs clipping and AdamW on a CPU in one pass over each parameter, where XLA:CPU takes four with the norm."""

import functools
import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from maxmoe.config.sections.step import OptimizerConfig
from maxmoe.kernels.passes.cpu import CpuPasses
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.parallel.collectives import Split
from maxmoe.parallel.layout import Layout, partition_spec
from maxmoe.training.optim.optimizer import Arrays

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FusedAdamW:
    """AdamW as a C++ kernel. It keeps the same moments as `Optimizer`, so a checkpoint of either serves the other."""

    config: OptimizerConfig
    passes: CpuPasses
    layout: Layout
    splits: dict[str, Split]
    decays: dict[str, bool]

    def global_norm(self, arrays: Arrays) -> jax.Array:
        def on_device(arrays: Arrays) -> jax.Array:
            return self._norm_from({name: self.passes.sum_squares(array) for name, array in arrays.items()})

        return self.layout.per_device(on_device, (self._specs,), jax.P())(arrays)

    def update(
        self, params: Arrays, gradients: Arrays, clipping: jax.Array, moments: Any, rate: jax.Array
    ) -> tuple[Arrays, Any, jax.Array]:
        """Returns the new parameters and moments, and the global norm of those parameters."""
        adam, *others = moments
        count = adam.count + 1
        corrections = [1 - decay**count for decay in (self.config.adam_b1, self.config.adam_b2)]
        of_step = jnp.array([clipping, rate, *corrections], jnp.float32)

        def on_device(of_step: jax.Array, *groups: Arrays) -> tuple[Any, ...]:
            results = {
                name: self.passes.adamw(self.config, decays, [group[name] for group in groups], of_step)
                for name, decays in self.decays.items()
            }
            *new, squares = ({name: result[place] for name, result in results.items()} for place in range(4))
            return *new, self._norm_from(squares)

        run = self.layout.per_device(on_device, (jax.P(), *[self._specs] * 4), (*[self._specs] * 3, jax.P()))
        new_params, mu, nu, norm = run(of_step, params, adam.mu, adam.nu, gradients)
        return new_params, (adam._replace(count=count, mu=mu, nu=nu), *others), norm

    @property
    def _specs(self) -> dict[str, jax.P]:
        return {name: partition_spec(split) for name, split in self.splits.items()}

    def _norm_from(self, squares: Arrays) -> jax.Array:
        """Returns the global norm, from partial sums of squares. Shards add up along the axes that split a weight."""
        by_axes = defaultdict(list)
        for name, parts in squares.items():
            by_axes[sum(self.splits[name], ())].append(parts)
        return jnp.sqrt(sum(jax.lax.psum(jnp.concatenate(parts).sum(), axes) for axes, parts in by_axes.items()))


def fused_adamw(settings: OptimizerConfig, mu_dtype: str, model: Decoder, decays: dict[str, bool]) -> FusedAdamW | None:
    """Returns the fused optimizer, or None where `Optimizer` must do the work. `decays` is as for that class."""
    passes = model.context.passes
    declared = weights.named_weights(model)
    if not isinstance(passes, CpuPasses) or settings.opt_type != "adamw":
        return None
    if mu_dtype == "bfloat16" or any(declared[name].dtype != jnp.float32 for name in decays):
        _say_it_is_slower()
        return None
    splits = {name: declared[name].info.split for name in decays}
    return FusedAdamW(settings, passes, model.context.layout, splits, decays)


@functools.cache  # So that it logs once.
def _say_it_is_slower() -> None:
    logger.info("AdamW runs as XLA's slower passes, since the C++ one takes only float32 weights and moments.")
