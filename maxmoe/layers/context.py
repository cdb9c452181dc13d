"""What every layer needs to know about how it is run."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from maxmoe.config.layer_plan import Layer
from maxmoe.kernels.attention.selection import AttentionKernels
from maxmoe.kernels.gmm.selection import Backends
from maxmoe.kernels.passes.selection import passes_beside
from maxmoe.kernels.passes.xla import Passes
from maxmoe.parallel.collectives import gather
from maxmoe.parallel.layout import Layout
from maxmoe.quant.recipes import Recipe


@dataclass(frozen=True)
class Context:
    """Fixed when the model is built."""

    layout: Layout
    dtype: str
    norm_epsilon: float
    backends: Backends
    recipe: Recipe | None
    attention: AttentionKernels

    @property
    def passes(self) -> Passes:
        return passes_beside(self.backends.wi)


class Sequences(NamedTuple):
    """Where a device's tokens stand in their rows."""

    is_token_BL: jax.Array  # For its own tokens. The others are padding.
    positions_BL: jax.Array  # For the tokens that its heads attend from: those of its tensor-parallel peers too.
    segment_ids_BS: jax.Array  # For the whole row.
    # The experts that a sampler chose for its own tokens, by stack, each as [batch, length, layers, top-k].
    sampled_experts: dict[str, jax.Array] | None = None

    def sampled_experts_of(self, layer: Layer) -> jax.Array | None:
        if self.sampled_experts is None or layer.stack not in self.sampled_experts:
            return None
        return jax.lax.dynamic_index_in_dim(self.sampled_experts[layer.stack], layer.place, axis=2, keepdims=False)

    @classmethod
    def of(cls, layout: Layout, positions_BL: jax.Array, segment_ids_BL: jax.Array) -> "Sequences":
        positions = gather(positions_BL, ((), layout.tensor_axes))
        return cls(segment_ids_BL != 0, positions, gather(segment_ids_BL, ((), layout.length_axes)))
