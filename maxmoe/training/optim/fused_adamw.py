"""Clipping and AdamW on a CPU, as one pass over each parameter. XLA:CPU takes three, and a fourth for its norm."""

import functools
import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from maxmoe.config.schema import Config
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
    """It keeps the moments that `Optimizer` does, so a checkpoint of either serves the other."""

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
        """Gives the new parameters and moments, and the global norm of those parameters."""
        adam, *others = moments
        count = adam.count + 1
        corrections = [1 - decay**count for decay in (self.config.adam_b1, self.config.adam_b2)]
        of_step = jnp.array([clipping, rate, *corrections], jnp.float32)

        def on_device(of_step: jax.Array, *groups: Arrays) -> tuple[Any, ...]:
            results = {
                name: self.passes.adamw(self.config, decays, [group[name] for group in groups], of_step)
                for name, decays in self.decays.items()
            }
            *new, squares = ({name: own[place] for name, own in results.items()} for place in range(4))
            return *new, self._norm_from(squares)

        run = self.layout.per_device(on_device, (jax.P(), *[self._specs] * 4), (*[self._specs] * 3, jax.P()))
        new_params, mu, nu, norm = run(of_step, params, adam.mu, adam.nu, gradients)
        return new_params, (adam._replace(count=count, mu=mu, nu=nu), *others), norm

    @property
    def _specs(self) -> dict[str, jax.P]:
        return {name: partition_spec(split) for name, split in self.splits.items()}

    def _norm_from(self, squares: Arrays) -> jax.Array:
        """From the parts of each shard's sum of squares. Shards add up along the axes that split their weight."""
        by_axes = defaultdict(list)
        for name, parts in squares.items():
            by_axes[sum(self.splits[name], ())].append(parts)
        return jnp.sqrt(sum(jax.lax.psum(jnp.concatenate(parts).sum(), axes) for axes, parts in by_axes.items()))


def fused_adamw(config: Config, model: Decoder, decays: dict[str, bool]) -> FusedAdamW | None:
    """Gives None where `Optimizer` must do the work. `decays` has an entry for each parameter that trains."""
    passes, declared = model.context.passes, weights.named_weights(model)
    if not isinstance(passes, CpuPasses) or config.optimizer.opt_type != "adamw":
        return None
    if config.numerics.mu_dtype == "bfloat16" or any(declared[name].dtype != jnp.float32 for name in decays):
        _say_it_is_slower()
        return None
    splits = {name: declared[name].info.split for name in decays}
    return FusedAdamW(config.optimizer, passes, model.context.layout, splits, decays)


@functools.cache  # So that it logs once.
def _say_it_is_slower() -> None:
    logger.info("AdamW runs as XLA's slower passes, since the C++ one takes only float32 weights and moments.")
