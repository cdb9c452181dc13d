"""The sizes that one device works with under one layout. The estimates of memory, traffic and time share them."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from flax import nnx

from maxmoe.config.groups.model import ModelSettings
from maxmoe.config.pipeline_plan import PipelinePlan
from maxmoe.config.sections.episodes import RolloutConfig
from maxmoe.config.sections.step import NumericsConfig
from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.model import Layer, ModelSpec, periods
from maxmoe.model.layers.mixers.mixer import Footprint, Mixer
from maxmoe.model.layers.moe.exchange import Buffers
from maxmoe.model.layers.weights import WeightInfo, gathers_of
from maxmoe.model.pipeline.stacks import staged_weight
from maxmoe.parallel.collectives import MeshAxes, Split
from maxmoe.parallel.layout import Layout
from maxmoe.planning.compilers import Habits

BYTES = {"float32": 4, "bfloat16": 2}


class SamplerLoad(NamedTuple):
    """The settings that size the memory of a sampler."""

    expert_format: str  # The value of `moe_quant`.
    settings: RolloutConfig
    batches: int  # Its cache has room for this many, since some may run ahead.
    own_devices: int  # With 0 it shares those of the train step.


class Workload(NamedTuple):
    """What an estimate depends on beside the model's settings. All layouts of a search share it."""

    optimizer: str  # The value of `opt_type`.
    has_reference: bool  # Whether the step also runs a frozen copy of the weights that train.
    sampler: SamplerLoad | None
    habits: Habits
    dcn_bandwidth: float  # A device's bytes a second between slices or nodes.
    # These two are of frozen models with an architecture of their own. The first is for one device of one layout.
    teacher_bytes: int = 0
    teacher_flops: int = 0  # For each token.


class Weight(NamedTuple):
    """One device's shard of a weight, in all the layers that it holds."""

    name: str
    info: WeightInfo
    whole_shape: tuple[int, ...]
    shape: tuple[int, ...]
    stack: str  # It is empty for a weight that is used outside the blocks.
    item: int  # The bytes of an entry as it is stored.
    travel_item: int  # The same, while it is gathered and used.
    gathers: Split
    shards: int  # So many make the weight that is used.
    copied_over: MeshAxes

    @classmethod
    def of(cls, name: str, declared: nnx.Param, numerics: NumericsConfig, layout: Layout) -> "Weight":
        info = declared.info
        stack = name[: name.index("layers/") + len("layers")] if info.axes[0] == "layers" else ""
        staged = staged_weight(layout.pipeline, name, declared)
        split = layout.split(staged.info.axes, staged.shape)
        gathers = gathers_of(staged.info, split, layout)
        item = declared.dtype.itemsize
        travel_item = BYTES[numerics.dtype]
        if item == 1 or not info.parameters_per_entry:  # Packed experts and their scales travel as they are.
            travel_item = item
        elif numerics.quantization and info.is_expert and not info.is_adapter:
            travel_item = 1
        return cls(
            name,
            info,
            declared.shape,
            tuple(size // layout.size(axes) for size, axes in zip(staged.shape, split, strict=True)),
            stack,
            item,
            travel_item,
            gathers,
            shards=layout.size(sum(gathers, ())),
            copied_over=tuple(axis for axis in layout.axes if axis not in sum(split, ())),
        )

    @property
    def trains(self) -> bool:
        return not self.info.is_frozen

    @property
    def entries(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_bytes(self) -> int:
        return self.entries * self.item

    @property
    def layer_entries(self) -> int:
        """Counts those of one layer's shard."""
        return math.prod(self.shape[bool(self.stack) :])

    @property
    def used_entries(self) -> int:
        """Counts those of one layer, once gathered."""
        return self.layer_entries * self.shards


class LayerShapes(NamedTuple):
    """One layer, on the rows that it takes at once."""

    spec: LayerSpec
    weights: list[Weight]
    mixer: Footprint
    mixing: float  # The mixer's multiply-adds for a token, beyond the products with its matrices.
    tokens: int  # Between layers.
    shared_tokens: int  # Within one, where tensor-parallel peers share theirs.
    choices: int  # Of experts, by those tokens.
    pieces: int  # The experts work through them in so many.
    expert_rows: int  # The capacity of this device's experts, in all pieces together.
    row_bytes: int  # Of a token on its way to an expert.


class Turn(NamedTuple):
    """The layers of one turn of a loop, and how many such turns a micro-batch takes."""

    layers: tuple[Layer, ...]
    times: int
    is_pipelined: bool = False


def turns_of(model: ModelSpec, pipeline: PipelinePlan | None) -> list[Turn]:
    """Lists the turns of a model's loops.

    A plain loop runs a period of layers in each turn. A pipeline's runs one layer, also in the bubble.
    """
    runs = [pipeline.outside if pipeline else model.layers, *([layer] for layer in model.prediction_layers)]
    turns = [Turn(period.layers, period.repeats) for run in runs for period in periods(run)]
    if pipeline:
        of_spec = {x.spec: x for x in pipeline.layers}
        counts = Counter(one.spec for one in pipeline.passes)
        turns += [Turn((of_spec[spec],), count, is_pipelined=True) for spec, count in counts.items()]
    return turns


class Loop(NamedTuple):
    """A `Turn`, with the sizes of its layers."""

    layers: list[LayerShapes]
    turns: int
    is_pipeline: bool


class DeviceShapes:
    """The sizes of one device's weights, tokens and layers under a layout.

    `dcn` gives each mesh axis's size across slices. Raises InputError if the layout cannot split the batch.
    """

    def __init__(
        self,
        config: ModelSettings,
        workload: Workload,
        layout: Layout,
        dcn: dict[str, int],
        weights: list[Weight],
        turns: list[Turn],
        mixers: dict[str, Mixer],
    ) -> None:
        self.config = config
        self.layout = layout
        self.dcn = dcn
        self.weights = weights
        self.workload = workload
        self.habits = workload.habits
        self.tensor, self.context = layout.size(layout.tensor_axes), layout.size(layout.context_axes)
        self.expert_shards = layout.size(layout.expert_axes)
        self.rows = layout.micro_batch_rows(config.batch) // layout.size(layout.row_axes)
        self.length = config.batch.max_target_length // self.context
        self.tokens = self.rows * self.length // self.tensor
        self.item = BYTES[config.numerics.dtype]
        self.token_bytes = config.model.base_emb_dim * self.item
        self.operand_item = 1 if config.numerics.quantization else self.item
        self.recomputes = config.memory.remat_policy != "none"
        self.has_reference = workload.has_reference
        self.stream_bytes = self.token_bytes * config.spec.residual.streams + 4 * config.spec.shared_selection
        self._mixers = mixers
        self.loops = [
            Loop([self._layer(x, turn) for x in turn.layers], turn.times, turn.is_pipelined) for turn in turns
        ]

    @property
    def passes(self) -> Iterator[tuple[LayerShapes, Loop]]:
        return ((layer, loop) for loop in self.loops for layer in loop.layers)

    def is_gathered_once(self, weight: Weight) -> bool:
        pipeline = self.layout.pipeline
        return pipeline is not None and pipeline.gathers_once and weight.stack in pipeline.stack_lengths

    def has_fused_experts(self, layer: LayerShapes) -> bool:
        """Says what `Experts.is_fused` will, without the seconds that choosing kernels takes."""
        config = self.config
        has_our_kernels = config.kernels.accelerator_backend in ("megablox", "mosaic_gpu", "triton")
        can_fuse = self.layout.target.platform == "gpu" and has_our_kernels and config.kernels.fuse_experts
        are_plain = all(x.item > 1 and not x.info.is_adapter for x in layer.weights if x.info.is_expert)
        return (
            layer.spec.is_moe and can_fuse and are_plain and not (config.numerics.quantization or config.mlp.mlp_bias)
        )

    def footprint(self, layer: Layer) -> Footprint:
        mixer = self._mixers.get(layer.stack)
        return mixer.footprint(self.layout, self.config.batch.max_target_length, self.item) if mixer else Footprint({})

    def _layer(self, layer: Layer, turn: Turn) -> LayerShapes:
        config = self.config
        pipeline = self.layout.pipeline
        rows = self.rows
        if pipeline and turn.is_pipelined:
            rows = rows * pipeline.stages // pipeline.micro_batches
        experts = layer.spec.experts
        top_k = experts.router.top_k if experts else 0
        mixer = self._mixers.get(layer.stack)
        splits = self.layout.batch_splits
        pieces = config.dispatch.num_moe_token_chunks if layer.spec.is_moe else 1
        buffers = Buffers(config.dispatch, experts.count if experts else 1, self.expert_shards, self.context)
        return LayerShapes(
            layer.spec,
            [weight for weight in self.weights if weight.stack == layer.stack],
            self.footprint(layer),
            mixing=mixer.multiply_adds(config.batch.max_target_length, layer.spec.window) if mixer else 0.0,
            tokens=rows * self.length // self.tensor,
            shared_tokens=rows * self.length,
            choices=rows * self.length * top_k,
            pieces=pieces,
            expert_rows=splits * pieces * buffers.rows(rows // splits, -(-self.length // pieces), top_k),
            row_bytes=experts.width * self.item if experts else 0,
        )
