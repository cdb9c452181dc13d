"""The settings and the positions of tokens that every layer is given."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from maxmoe.config.sections.step import DispatchConfig, MemoryConfig, ObjectiveConfig
from maxmoe.config.specs.model import Layer
from maxmoe.kernels.attention.selection import AttentionKernels
from maxmoe.kernels.gmm.selection import Backends
from maxmoe.kernels.passes.selection import passes_beside
from maxmoe.kernels.passes.xla import Passes
from maxmoe.kernels.quant.recipes import Recipe
from maxmoe.model.layers.past import InRows, Past
from maxmoe.parallel.collectives import gather
from maxmoe.parallel.layout import Layout


@dataclass(frozen=True)
class Context:
    """How a model's layers are computed: on which devices, in which type and by which kernels.

    It is fixed when the model is built. What the layers compute is in their specs.
    """

    layout: Layout
    dtype: str
    norm_epsilon: float
    backends: Backends
    recipe: Recipe | None
    qat_format: str  # No layer reads it. Whoever runs the model rounds its weights first, by model/rounding.py.
    attention: AttentionKernels
    memory: MemoryConfig
    dispatch: DispatchConfig
    losses: ObjectiveConfig  # The routers compute only the statistics that these auxiliary losses need.
    reports_logits: bool  # Attention then reports its largest logits, for QK-Clip.
    uses_iota_embed: bool  # Tokens are then embedded by a product with one-hot rows, and not by a gather.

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
    ids_BL: jax.Array | None = None  # Those of its own tokens.
    ngrams: tuple[jax.Array, ...] = ()  # Their embeddings, for each layer that adds such.
    selection_BLC: jax.Array | None = None  # The keys that the last indexer chose for them, if layers share those.
    past: Past | None = None  # It is given where the earlier tokens do not lie in these rows, as in the engine.

    def earlier_tokens(self, layout: Layout) -> Past:
        return self.past or InRows(layout, self.positions_BL, self.segment_ids_BS)

    def sampled_experts_of(self, layer: Layer) -> jax.Array | None:
        """Gives the experts that a sampler chose in this layer, or None if the batch has none."""
        if self.sampled_experts is None or layer.stack not in self.sampled_experts:
            return None
        return jax.lax.dynamic_index_in_dim(self.sampled_experts[layer.stack], layer.place, axis=2, keepdims=False)

    @classmethod
    def of(cls, layout: Layout, positions_BL: jax.Array, segment_ids_BL: jax.Array) -> "Sequences":
        """Gathers what a device needs of its peers' positions and segment ids. It runs inside shard_map."""
        positions = gather(positions_BL, ((), layout.tensor_axes))
        return cls(segment_ids_BL != 0, positions, gather(segment_ids_BL, ((), layout.length_axes)))
