"""Shares a model's layers out among the stages of a pipeline."""

import functools
import itertools
import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from maxmoe.config.groups.model import ModelSettings
from maxmoe.config.sections.step import PipelineConfig
from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.model import Layer, periods
from maxmoe.io.errors import InputError


class Pass(NamedTuple):
    """One step of a pipeline's program, in which each stage runs a layer of the same spec, or runs it idly.

    Stages never take different branches of the program, since a collective within a layer may wait for every device.
    """

    tick: int
    spec: LayerSpec
    layers: tuple[Layer | None, ...]  # One for each stage.
    ends_tick: bool


@dataclass(frozen=True)
class PipelinePlan:
    """Which stage runs which layers, and when.

    A chunk is a run of layers that a stage takes a micro-batch through in one tick, before it passes it on.
    """

    stages: int
    micro_batches: int
    outside: tuple[Layer, ...]  # The model's first layers, which each stage runs on its own rows.
    chunks: tuple[tuple[Layer, ...], ...]  # These go round the stages in turn, so each stage has one in each repeat.
    gathers_once: bool

    @property
    def repeats(self) -> int:
        return len(self.chunks) // self.stages

    @property
    def depth(self) -> int:
        """The layers of the longest chunk."""
        return max(map(len, self.chunks))

    @property
    def ticks(self) -> int:
        return self.repeats * self.micro_batches + self.stages - 1

    @functools.cached_property
    def layers(self) -> tuple[Layer, ...]:
        return sum(self.chunks, ())

    def micro_batch_at(self, tick: int, stage: int) -> int:
        """Gives the micro-batch that a stage has reached. In the bubble that is its first or its last."""
        return min(max(tick - stage, 0), self.repeats * self.micro_batches - 1) % self.micro_batches

    @functools.cached_property
    def passes(self) -> tuple[Pass, ...]:
        @functools.cache
        def merged(repeats: tuple[int, ...]) -> list[tuple[LayerSpec, tuple[Layer | None, ...]]]:
            """Takes each stage through its chunk of that repeat, if there is one. The longest chunk goes first."""
            left = [
                deque(self.chunks[repeat * self.stages + stage] if 0 <= repeat < self.repeats else ())
                for stage, repeat in enumerate(repeats)
            ]
            together = []
            while longest := max(left, key=len):
                spec = longest[0].spec
                layers = tuple(chunk.popleft() if chunk and chunk[0].spec == spec else None for chunk in left)
                together.append((spec, layers))
            return together or [(self.layers[0].spec, (None,) * self.stages)]  # Micro-batches still have to move on.

        passes = []
        for tick in range(self.ticks):
            of_tick = merged(tuple((tick - stage) // self.micro_batches for stage in range(self.stages)))
            passes += [Pass(tick, *one, ends_tick=count == len(of_tick)) for count, one in enumerate(of_tick, 1)]
        return tuple(passes)

    @property
    def bubble(self) -> float:
        """The share of the ticks in which a stage has no micro-batch, while the pipeline fills and drains."""
        return (self.stages - 1) / self.ticks

    @property
    def idle_share(self) -> float:
        """The bubble, together with the passes in which a stage waits for a longer chunk or another kind of layer."""
        return 1 - len(self.layers) * self.micro_batches / (self.stages * len(self.passes))

    @functools.cached_property
    def stack_lengths(self) -> dict[str, int]:
        """Counts the layers that each pipelined stack makes room for: as many on each stage as on the fullest."""
        lengths = {}
        for stack in dict.fromkeys(layer.stack for layer in self.layers):
            outside = math.ceil(sum(layer.stack == stack for layer in self.outside) / self.stages)
            by_stage = (sum(self.chunks[stage :: self.stages], ()) for stage in range(self.stages))
            fullest = max(sum(layer.stack == stack for layer in layers) for layers in by_stage)
            lengths[stack] = self.stages * (outside + fullest)
        return lengths

    def describe(self) -> str:
        """Gives the pipeline's line in the summary of a run."""
        waiting = (
            f", and {self.idle_share:.1%} with the waits for uneven stages"
            if self.idle_share > self.bubble + 1e-9
            else ""
        )
        return (
            f"{len(self.layers)} of {len(self.outside) + len(self.layers)} layers as {self.stages} stages x "
            f"{self.repeats} repeats x {self.depth} layers, in {self.micro_batches} micro-batches. "
            f"The bubble is {self.bubble:.1%} of a step{waiting}"
        )


def plan_pipeline(config: ModelSettings, stages: int) -> PipelinePlan:
    """Plans the pipeline. `stages` is the size of its mesh axis, which only the devices can tell if its key is -1."""
    leading_dense = config.moe.first_num_dense_layers if config.moe_layer_count else 0
    return _plan(config.spec.layers, leading_dense, config.pipeline, stages)


@functools.lru_cache(maxsize=32)
def _plan(layers: tuple[Layer, ...], leading_dense: int, keys: PipelineConfig, stages: int) -> PipelinePlan:
    micro_batches = stages if keys.num_pipeline_microbatches == -1 else keys.num_pipeline_microbatches
    if micro_batches % stages:
        raise InputError(f"num_pipeline_microbatches={micro_batches} must be a multiple of the {stages} stages.")
    count = _count_pipelined(layers, leading_dense, keys, stages)
    outside = layers[: len(layers) - count]
    inside = layers[len(layers) - count :]

    def plan(repeats: int) -> PipelinePlan:
        shortest, longer = divmod(count, stages * repeats)  # The first chunks take one more, so stages stay even.
        starts = [chunk * shortest + min(chunk, longer) for chunk in range(stages * repeats + 1)]
        chunks = tuple(inside[start:end] for start, end in itertools.pairwise(starts))
        return PipelinePlan(stages, micro_batches, outside, chunks, keys.pipeline_fsdp_ag_once)

    if keys.num_pipeline_repeats != -1:
        return plan(keys.num_pipeline_repeats)
    if keys.num_layers_per_pipeline_stage != -1:
        return plan(count // (stages * keys.num_layers_per_pipeline_stage))
    # One layer to a chunk gives the smallest bubble. But in a hybrid model it may leave each stage with one kind of
    # layer, and with idle passes and empty slots for the others. So chunks may grow, to two periods at the most.
    period = max(len(period.layers) for period in periods(inside))
    plans = [plan(math.ceil(count / (stages * depth))) for depth in range(1, 2 * period + 1)]
    return min(plans, key=lambda plan: len(plan.passes) * sum(plan.stack_lengths.values()))


def _count_pipelined(layers: tuple[Layer, ...], leading_dense: int, keys: PipelineConfig, stages: int) -> int:
    """Counts the pipelined layers. As in MaxText, a model's leading dense ones stay outside unless asked for."""
    if keys.pipeline_parallel_layers > len(layers):
        raise InputError(
            f"pipeline_parallel_layers={keys.pipeline_parallel_layers} is more than the model's {len(layers)} layers."
        )
    is_asked = keys.pipeline_parallel_layers != -1
    counts = [keys.pipeline_parallel_layers] if is_asked else [len(layers) - leading_dense, len(layers)]
    if keys.num_layers_per_pipeline_stage == -1:
        return counts[0]
    in_repeat = stages * keys.num_layers_per_pipeline_stage
    for count in counts:
        if count % in_repeat == 0 and keys.num_pipeline_repeats in (-1, count // in_repeat):
            return count
    repeats = "any number of" if keys.num_pipeline_repeats == -1 else keys.num_pipeline_repeats
    raise InputError(
        f"num_layers_per_pipeline_stage={keys.num_layers_per_pipeline_stage} on {stages} stages, with {repeats} "
        f"repeats, does not give the {counts[0]} pipelined layers. With -1 any number of layers is shared out."
    )
