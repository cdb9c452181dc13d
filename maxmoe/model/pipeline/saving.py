"""Saves stacks that pipeline stages hold in slots, with their layers in order, as any other run saves them.

Each host writes its own stages' layers to their places. Reordering on the devices would take a second copy of the
whole state, and send it between stages. Orbax has no public way to say where a shard's parts go, so this reaches in.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint._src.serialization import jax_array_handlers, replica_slices
from orbax.checkpoint._src.serialization.types import TransferPriority

from maxmoe.config.groups.model import ModelSettings
from maxmoe.config.pipeline_plan import PipelinePlan, plan_pipeline
from maxmoe.model.pipeline.slots import EMPTY, Slots, slots_of
from maxmoe.parallel.layout import STAGE


def pipeline_of(settings: ModelSettings, array: jax.Array) -> PipelinePlan | None:
    """Finds the pipeline from an array's own mesh, so that no caller can save staged stacks as if they were ordered."""
    mesh = getattr(array.sharding, "mesh", None)
    stages = mesh.shape.get(STAGE, 1) if mesh else 1
    return plan_pipeline(settings, stages) if stages > 1 else None


class LayerOrderHandler(ocp.type_handlers.ArrayHandler):
    """Orbax's handler of arrays, extended to write each slot of a pipelined stack to the place of its layer."""

    def __init__(self, settings: ModelSettings, **options: Any) -> None:
        super().__init__(**options)
        self._settings = settings

    async def serialize(self, values: Sequence[jax.Array], infos: Sequence[Any], args: Any = None) -> Sequence[Any]:
        slots = [
            slots_of(pipeline_of(self._settings, array), info.name.replace(".", "/"))
            for info, array in zip(infos, values, strict=True)
        ]
        # Orbax refuses the arrays of a job's only training host, since it takes them for one host's part of a whole.
        is_only_trainer = jax.process_count() > 1 and all(array.is_fully_addressable for array in values)
        if not any(slots) and not is_only_trainer:
            return await super().serialize(values, infos, args)

        def to_host(part: slice) -> list[replica_slices.ReplicaSlices]:
            shards = replica_slices.transfer_arrays_to_host(
                values[part], [self._replica_id] * len(values[part]), use_replica_parallel=self._use_replica_parallel
            )
            return [_by_layer(x, held) if held else x for x, held in zip(shards, slots[part], strict=True)]

        async def write(on_host: list[replica_slices.ReplicaSlices], part: slice) -> None:
            await jax_array_handlers._async_serialize_replica_slices(
                on_host,
                infos[part],
                args[part],
                primary_host=self._primary_host,
                metadata_key=self._metadata_key,
                array_metadata_store=self._array_metadata_store,
                enable_replica_parallel_separate_folder=False,
                use_replica_parallel=self._use_replica_parallel,
                ext_metadata={},
            )

        async def write_one_at_a_time() -> None:
            for part in (slice(index, index + 1) for index in range(len(values))):
                await write(to_host(part), part)

        # The writer asks for late copies only where the host has no room for all, and then it waits for the save.
        copies_now = self._callback.key_priority(infos[0].keypath) == TransferPriority.SYNCHRONOUS
        writing = write(to_host(slice(None)), slice(None)) if copies_now else write_one_at_a_time()
        return [ocp.future.CommitFutureAwaitingContractedSignals(writing, name="slot_handler")]


def _by_layer(shards: replica_slices.ReplicaSlices, slots: Slots) -> replica_slices.ReplicaSlices:
    layers = [
        replica_slices.ReplicaSlice((slice(place, place + 1), *shard.index[1:]), layer[None], slice_args=None)
        for shard in shards.replica_slices
        for place, layer in zip(slots[shard.index[0]], shard.unsliced_data, strict=True)
        if place != EMPTY
    ]
    stored = (max(slots) + 1, *shards.global_shape[1:])
    one_layer = (1, *shards.local_shape[1:])
    return dataclasses.replace(shards, global_shape=stored, local_shape=one_layer, replica_slices=layers)
