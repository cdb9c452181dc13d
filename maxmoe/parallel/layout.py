"""Applies the logical axis rules: where each weight is stored, and which tokens each device takes.

The model runs inside one shard_map over the whole mesh. Every device holds different tokens, so the loss
is the sum of all devices' losses, and a weight's gradient is the sum of all devices' gradients.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxmoe.config.sections import BatchConfig, MeshConfig
from maxmoe.errors import InputError
from maxmoe.parallel.target import Target

MeshAxes = tuple[str, ...]
# For each dimension of an array, the mesh axes that split it, major first.
Split = tuple[MeshAxes, ...]


def partition_spec(split: Split) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in split))


@dataclass(frozen=True)
class Layout:
    mesh: Mesh
    config: MeshConfig

    def __post_init__(self) -> None:
        if idle := [axis for axis in self.axes if axis not in self.row_axes]:
            raise InputError(
                f"Devices along the mesh axis {idle[0]} would all repeat the same work. "
                "Add it to the activation_batch rule of logical_axis_rules."
            )

    @property
    def target(self) -> Target:
        return Target.of(self.mesh.devices.flat[0])

    @property
    def axes(self) -> MeshAxes:
        """The mesh axes that have more than one device."""
        return self._in_use(self.mesh.axis_names)

    @property
    def row_axes(self) -> MeshAxes:
        return self._in_use(dict(reversed(self.config.logical_axis_rules))["activation_batch"])

    @property
    def token_split(self) -> Split:
        """How the model splits [rows, length]."""
        return (self.row_axes, ())

    def size(self, axes: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _in_use(self, axes: Sequence[str]) -> MeshAxes:
        return tuple(axis for axis in axes if self.mesh.shape.get(axis, 1) > 1)

    def _dividing(self, axes: MeshAxes, size: int) -> MeshAxes:
        kept: MeshAxes = ()
        for axis in axes:
            if size % self.size((*kept, axis)) == 0:
                kept += (axis,)
        return kept

    def split(self, names: Sequence[str | None], shape: Sequence[int]) -> Split:
        """How to store a weight with these logical axes. A mesh axis that does not divide its dimension is left out."""
        assigned: dict[int, MeshAxes] = {}
        for name, rule in self.config.logical_axis_rules:
            if name in names and (dimension := names.index(name)) not in assigned:
                axes = self._in_use(rule)
                if not any(axis in taken for axis in axes for taken in assigned.values()):
                    assigned[dimension] = self._dividing(axes, shape[dimension])
        return tuple(assigned.get(dimension, ()) for dimension in range(len(shape)))

    def sharding(self, split: Split) -> NamedSharding:
        return NamedSharding(self.mesh, partition_spec(split))

    def micro_batch_rows(self, batch: BatchConfig) -> int:
        """The rows that all devices together take in one pass."""
        rows, shards = batch.per_device_batch_size * self.mesh.size, self.size(self.row_axes)
        if not math.isclose(rows, round(rows)) or round(rows) % shards:
            raise InputError(
                f"per_device_batch_size={batch.per_device_batch_size:g} on {self.mesh.size} devices gives {rows:g} "
                f"rows, which the mesh cannot split {shards} ways. Use a multiple of {shards / self.mesh.size:g}."
            )
        return round(rows)

    def input_sharding(self, rows: int) -> NamedSharding:
        """Where a batch of [micro-batches, rows, length] arrives."""
        return self.sharding(((), self._dividing(self._in_use(sum(self.config.data_sharding, ())), rows), ()))

    def per_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def describe(self) -> str:
        sizes = " x ".join(f"{axis} {self.mesh.shape[axis]}" for axis in self.axes)
        count, kind = self.mesh.size, self.target.device_kind
        return f"{count} {kind} devices as {sizes}" if sizes else f"1 {kind} device"


def gather(shard: jax.Array, split: Split) -> jax.Array:
    """Inside shard_map, the whole array. Its gradient is a reduce-scatter."""
    for dimension, axes in enumerate(split):
        if axes:
            shard = jax.lax.all_gather(shard, axes, axis=dimension, tiled=True)
    return shard


def scatter_sum(whole: jax.Array, split: Split) -> jax.Array:
    """The transpose of `gather`: this device's shard of the sum over devices."""
    for dimension, axes in reversed(list(enumerate(split))):
        if axes:
            whole = jax.lax.psum_scatter(whole, axes, scatter_dimension=dimension, tiled=True)
    return whole


def vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """In a shard_map that tracks which values differ between devices, marks each array as differing where any does."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    every = frozenset().union(*varying)
    return [jax.lax.pcast(x, tuple(every - own), to="varying") for x, own in zip(arrays, varying, strict=True)]
