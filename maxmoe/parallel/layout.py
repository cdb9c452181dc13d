"""Applies the logical axis rules: where each weight is stored, and which tokens each device takes.

The model runs inside one shard_map over the whole mesh. Between layers every device holds different tokens, so the
loss is the sum of all devices' losses, and a weight's gradient is the sum of all devices' gradients.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from maxmoe.config.groups.model import ModelSettings
from maxmoe.config.pipeline_plan import PipelinePlan, plan_pipeline
from maxmoe.config.sections.step import BatchConfig, MeshConfig
from maxmoe.io.errors import InputError
from maxmoe.parallel.collectives import MeshAxes, Split
from maxmoe.parallel.target import Target

# Under tensor parallelism a device computes with only its share of these axes.
TENSOR_PARALLEL = ("heads", "q_heads", "kv_heads", "mlp", "mlp_moe")
STAGE = "stage"
# The leading axis of a pipelined stack. No other stack's axis of layers is ever split.
SLOTS = "slots"


def partition_spec(split: Split) -> PartitionSpec:
    """Turns a split into JAX's form of it."""
    return PartitionSpec(*(axes or None for axes in split))


@dataclass(frozen=True)
class Layout:
    """A mesh with its axis rules, which together say how weights and tokens are split over devices."""

    mesh: Mesh | AbstractMesh
    config: MeshConfig
    target: Target
    pipeline: PipelinePlan | None = None

    @classmethod
    def of(cls, config: ModelSettings, mesh: Mesh | AbstractMesh, target: Target) -> "Layout":
        stages = mesh.shape.get(STAGE, 1)
        return cls(mesh, config.mesh, target, plan_pipeline(config, stages) if stages > 1 else None)

    def __post_init__(self) -> None:
        if self.pipeline and STAGE not in dict(self.config.logical_axis_rules).get("layers", ()):
            raise InputError("A pipeline splits layers over stage, so the layers rule of logical_axis_rules must too.")
        if idle := [axis for axis in self.axes if axis not in self.row_axes + self.length_axes]:
            raise InputError(
                f"Devices along the mesh axis {idle[0]} would all repeat the same work. "
                "Add it to the activation_batch rule of logical_axis_rules."
            )

    @functools.cached_property
    def axes(self) -> MeshAxes:
        """The mesh axes that have more than one device."""
        return self._in_use(self.mesh.axis_names)

    @functools.cached_property
    def row_axes(self) -> MeshAxes:
        """The mesh axes that split rows. Outside the pipelined layers, stages do so as data parallelism does."""
        rule = self._rule("activation_batch")
        at = int(rule[:1] == ("data",))  # This is its place in data_sharding, so that no row need move on arrival.
        return self._in_use(rule if STAGE in rule else (*rule[:at], STAGE, *rule[at:]))

    @functools.cached_property
    def context_axes(self) -> MeshAxes:
        """The mesh axis that splits each row's length, unless the rules give it rows to split."""
        return self._in_use({"context"} - set(self.row_axes))

    @functools.cached_property
    def tensor_axes(self) -> MeshAxes:
        """The mesh axis that splits heads and MLPs within a layer, and each row's length between layers."""
        return self._in_use({"tensor"} - set(self.row_axes))

    @functools.cached_property
    def expert_axes(self) -> MeshAxes:
        """The mesh axis that splits the experts, so that tokens travel to them."""
        return () if self.config.use_2d_fsdp_sharding else self._in_use({"expert"} & set(self._rule("exp")))

    @property
    def length_axes(self) -> MeshAxes:
        return self.context_axes + self.tensor_axes

    @property
    def token_split(self) -> Split:
        """How the model splits [rows, length]."""
        return (self.row_axes, self.length_axes)

    @property
    def batch_splits(self) -> int:
        """The micro-batches that the schedule interleaves."""
        return self.config.batch_split_factor if self.config.use_batch_split_schedule else 1

    @property
    def row_multiple(self) -> int:
        """The number of rows of which a batch has a multiple, to split over devices and into micro-batches."""
        from_each_stage = self.pipeline.micro_batches // self.pipeline.stages if self.pipeline else 1
        return self.size(self.row_axes) * from_each_stage * self.batch_splits

    def size(self, axes: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _rule(self, name: str) -> MeshAxes:
        return next(axes for rule, axes in self.config.logical_axis_rules if rule == name)

    def _in_use(self, axes: Any) -> MeshAxes:
        return tuple(axis for axis in axes if self.mesh.shape.get(axis, 1) > 1)

    def kept_axes(self, name: str | None) -> MeshAxes:
        """Gives the mesh axes along which this axis of a weight stays split while it is used."""
        if name == SLOTS:
            return (STAGE,)
        return self.tensor_axes if name in TENSOR_PARALLEL else self.expert_axes if name == "exp" else ()

    def split(self, names: Sequence[str | None], shape: Sequence[int]) -> Split:
        """Says how a weight with these logical axes is stored, leaving out mesh axes that do not divide its sizes."""
        assigned: dict[int, MeshAxes] = {0: (STAGE,)} if SLOTS in names else {}
        for name, rule in self._rules_for(names, shape):
            if name in names and name != "layers" and (dimension := names.index(name)) not in assigned:
                axes = self._in_use(axis for axis in rule if axis != STAGE or SLOTS not in names)
                kept = self.kept_axes(name)
                if not any(axis in taken for axis in axes for taken in assigned.values()):
                    # Kept axes go first, so that gathering the others gives one unbroken block.
                    assigned[dimension] = self._dividing(
                        sorted(axes, key=lambda axis: axis not in kept), shape[dimension]
                    )
        split = tuple(assigned.get(dimension, ()) for dimension in range(len(shape)))
        for name, size, axes in zip(names, shape, split, strict=True):
            for axis in set(self.kept_axes(name)) - set(axes):
                raise InputError(
                    f"{axis.capitalize()} parallelism splits the axis {name} {self.size([axis])} ways. "
                    f"That must divide its size, {size}, and its rule in logical_axis_rules must name {axis}."
                )
        return split

    def _rules_for(self, names: Sequence[str | None], shape: Sequence[int]) -> list[tuple[str | None, MeshAxes]]:
        """Gives the rules for one weight. Two keys put others first for the experts' [experts, inputs, outputs]."""
        rules: list[tuple[str | None, MeshAxes]] = list(self.config.logical_axis_rules)
        if (
            "exp" in names and "embed_moe" not in names
        ):  # An expert's bias is too narrow to split, so it goes by expert.
            others = [axis for axis in ("fsdp", "context", "expert") if axis not in self.expert_axes]
            transposed = [] if "mlp_moe" in names else ["fsdp_transpose"]
            return [("exp", (*self.expert_axes, *others, *transposed)), *rules]
        if "embed_moe" not in names or not (self.config.use_2d_fsdp_sharding or self.config.shard_exp_on_fsdp):
            return rules
        axes = (*self.expert_axes, *self._in_use(["fsdp"]))
        if shape[-3] % self.size(axes):
            key = "use_2d_fsdp_sharding" if self.config.use_2d_fsdp_sharding else "shard_exp_on_fsdp"
            raise InputError(
                f"{key} stores {shape[-3]} experts over {self.size(axes)} devices, which must divide them."
            )
        contracted, output = names[-2:]
        if not self.config.use_2d_fsdp_sharding:
            return [("exp", axes), *rules]
        contracted_axes = (*self.kept_axes(contracted), "fsdp_transpose", "expert")
        return [("exp", axes), (contracted, contracted_axes), (output, self.kept_axes(output))]

    def _dividing(self, axes: Sequence[str], size: int) -> MeshAxes:
        kept: MeshAxes = ()
        for axis in axes:
            if size % self.size((*kept, axis)) == 0:
                kept += (axis,)
        return kept

    def sharding(self, split: Split) -> NamedSharding:
        return NamedSharding(self.mesh, partition_spec(split))

    def micro_batch_rows(self, batch: BatchConfig) -> int:
        """Counts the rows that all devices together take in one pass."""
        rows = batch.per_device_batch_size * self.mesh.size
        shards = self.row_multiple
        if not math.isclose(rows, round(rows)) or round(rows) % shards:
            keys = {"num_pipeline_microbatches": self.pipeline, "batch_split_factor": self.batch_splits > 1}
            who = " and ".join(["the mesh", *filter(keys.get, keys)])
            raise InputError(
                f"per_device_batch_size={batch.per_device_batch_size:g} on {self.mesh.size} devices gives {rows:g} "
                f"rows, which {who} cannot split {shards} ways. Use a multiple of {shards / self.mesh.size:g}."
            )
        if batch.max_target_length % (pieces := self.size(self.length_axes)):
            raise InputError(
                f"{' and '.join(self.length_axes).capitalize()} parallelism splits each row {pieces} ways, "
                f"which must divide max_target_length={batch.max_target_length}."
            )
        return round(rows)

    def input_sharding(self, rows: int) -> NamedSharding:
        """Says where each field of a batch, as [micro-batches, rows, ...], arrives."""
        return self.sharding(((), self._dividing(self._in_use(sum(self.config.data_sharding, ())), rows)))

    def per_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def describe_axes(self) -> str:
        return " x ".join(f"{axis} {self.mesh.shape[axis]}" for axis in self.axes) or "one device"

    def describe(self) -> str:
        count = self.mesh.size
        kind = self.target.device_kind
        return f"{count} {kind} devices as {self.describe_axes()}" if count > 1 else f"1 {kind} device"
