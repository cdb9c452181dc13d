"""The spec of one layer: its mixer, its MLP, its experts, its norms and its residual path."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, Self

from maxmoe.config.sections.architecture import MlpConfig, ModelConfig, RopeConfig
from maxmoe.config.specs.mixers import MixerSpec
from maxmoe.config.specs.ngrams import NgramSpec


@dataclass(frozen=True)
class MlpSpec:
    """A dense MLP. In a layer with experts, it is the shared experts."""

    size: int  # The width of its hidden activation.
    settings: MlpConfig  # Its biases and its activation function.
    has_output_gate: bool = False  # A sigmoid of its input then scales each token's output.


@dataclass(frozen=True)
class RouterSpec:
    """How a router chooses and weights each token's experts."""

    top_k: int
    score_function: str  # As `routed_score_func` names it.
    normalizes_weights: bool  # The weights of a token's experts then add up to `weight_scale`.
    weight_scale: float
    has_expert_scales: bool  # A learned number for each expert then multiplies its weights.
    has_logit_bias: bool
    has_selection_bias: bool
    # With more than one group, a token chooses among the experts of its `chosen_groups` best groups. A group's score
    # is the sum of its `scores_per_group` best experts' scores.
    groups: int
    chosen_groups: int
    scores_per_group: int
    table_ids: int = 0  # Unless it is 0, a fixed table gives the experts for each of so many token ids.


@dataclass(frozen=True)
class ExpertsSpec:
    """A layer's routed experts, and their router."""

    count: int
    size: int  # The width of one expert's hidden activation.
    width: int  # That of its input and of its output.
    settings: MlpConfig
    router: RouterSpec
    is_latent: bool  # Tokens are then projected to that width on their way to the experts, and back afterwards.
    # The router and the experts then each norm the layer's input for themselves, and the experts and the dense MLP
    # each their output.
    has_own_norms: bool


@dataclass(frozen=True)
class NormSpec:
    """A layer's RMS norms. Each half of the layer has one on its input."""

    is_zero_centered: bool  # A norm then multiplies by 1 plus its weight.
    # With these, a half also has a norm on its output, before that joins the residual stream.
    on_mixer_output: bool = False
    on_feed_forward_output: bool = False


@dataclass(frozen=True)
class ResidualSpec:
    """The path on which each token's state passes from layer to layer. This class describes the plain sum.

    Another path subclasses it, and goes into RESIDUAL_PATHS.
    """

    # A subclass of `ResidualPath`, or where to import one from, as "module:Class".
    implementation: ClassVar[str | type] = "maxmoe.model.layers.residual:ResidualPath"
    # If so, the path norms whatever it reads itself, and neither the halves of a layer nor the head have a norm.
    has_own_norms: ClassVar[bool] = False

    multiplier: float = 1.0  # It scales the output of each half of a layer.
    streams: int = 1  # A token's state is this many vectors of the model's width.

    @classmethod
    def from_keys(cls, model: ModelConfig) -> Self | None:
        """Gives the spec if the keys ask for this path, and otherwise None."""
        return cls(model.residual_multiplier)


@dataclass(frozen=True)
class LayerScaleSpec(ResidualSpec):
    """The plain sum, which each layer ends by multiplying with a learned number."""

    implementation = "maxmoe.model.layers.layer_scale:ScaledByLayer"

    @classmethod
    def from_keys(cls, model: ModelConfig) -> Self | None:
        return super().from_keys(model) if model.use_layer_scale else None


@dataclass(frozen=True)
class HyperConnectionsSpec(ResidualSpec):
    """DeepSeek's manifold-constrained hyper-connections (mHC), which mix several streams."""

    implementation = "maxmoe.model.layers.streams.hyper_connections:HyperConnections"

    iterations: int = 20  # Of the Sinkhorn-Knopp algorithm.
    epsilon: float = 0.0

    @classmethod
    def from_keys(cls, model: ModelConfig) -> Self | None:
        spec = cls(model.residual_multiplier, model.mhc_expansion_rate, model.sinkhorn_iterations, model.mhc_epsilon)
        return spec if spec.streams > 1 else None


@dataclass(frozen=True)
class GatedStreamsSpec(ResidualSpec):
    """Qwen4's streams, which are read and written through gates, and never mixed."""

    implementation = "maxmoe.model.layers.streams.gated:GatedStreams"
    has_own_norms = True

    rank: int = 1
    is_zero_centered: bool = False

    @classmethod
    def from_keys(cls, model: ModelConfig) -> Self | None:
        spec = cls(model.residual_multiplier, model.hc_count, model.hc_lowrank, model.zero_centered_norms)
        return spec if spec.streams > 1 else None


# A model takes the first of these that its keys ask for.
RESIDUAL_PATHS: list[type[ResidualSpec]] = [HyperConnectionsSpec, GatedStreamsSpec, LayerScaleSpec, ResidualSpec]


@dataclass(frozen=True)
class LayerSpec:
    """All that a layer is built from.

    A layer has two halves. The first is the mixer. The second is the feed-forward half, whose output is the sum of the
    dense MLP's and the experts'. Either half may be absent.
    """

    width: int
    mixer: MixerSpec | None
    mlp: MlpSpec | None
    experts: ExpertsSpec | None
    norms: NormSpec
    residual: ResidualSpec
    # The next two shape no weight, so layers that differ only in them share a stack.
    rope: RopeConfig
    window: int = 0  # A query sees this many keys, or all of them if it is 0.
    ngrams: NgramSpec | None = None  # The layer starts by adding these embeddings to the stream.

    @property
    def is_moe(self) -> bool:
        return self.experts is not None

    @property
    def has_feed_forward(self) -> bool:
        return self.mlp is not None or self.experts is not None

    def shares_a_stack_with(self, other: "LayerSpec") -> bool:
        return dataclasses.replace(self, rope=other.rope, window=other.window) == other
