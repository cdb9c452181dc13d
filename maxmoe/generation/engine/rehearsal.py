"""Compiles the engine's programs for devices that are not there, and adds up the memory that they need."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from maxmoe.generation.engine.batch import empty_batch
from maxmoe.generation.engine.sizes import Sizes, device_bytes
from maxmoe.generation.engine.step import Step
from maxmoe.generation.inference_model import ROWS, InferenceModel


class EngineMemory(NamedTuple):
    """The bytes of an engine on one device."""

    weights: int
    cache: int
    temporaries: int  # These are the compiler's own figure, for the program that needs most.


class _Rehearsal(Step):
    """A step that takes and gives shapes in place of arrays. Its model's weights must have been declared."""

    temporary_bytes = 0

    def _jitted(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        compiled: dict[Any, Any] = {}
        sharding = jax.NamedSharding(self._layout.mesh, jax.P())

        def rehearse(*arguments: Any) -> Any:
            if (key := tuple(jax.tree.leaves(arguments))) not in compiled:
                # A program with no argument would otherwise be compiled for this host's own device.
                place = jax.ShapeDtypeStruct((), np.int32, sharding=sharding)
                placed = jax.jit(lambda *inputs: function(*inputs[:-1]), **options, keep_unused=True)
                compiled[key] = placed.lower(*arguments, place).compile()
                memory = compiled[key].memory_analysis()
                needed = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
                self.temporary_bytes = max(self.temporary_bytes, needed if arguments else 0)
            return compiled[key].out_info

        return rehearse

    def _on_devices(self, vector: np.ndarray) -> Any:
        return jax.ShapeDtypeStruct(vector.shape, vector.dtype, sharding=jax.NamedSharding(self._layout.mesh, ROWS))


def rehearse(model: InferenceModel, sizes: Sizes) -> EngineMemory:
    """Compiles the smallest and the largest step, and the choice of tokens."""
    step = _Rehearsal(model, sizes, gives_routing=bool(model.declared.spec.moe_layers))
    pools = step.new_pools()
    for tokens in (sizes.steps[0], sizes.steps[-1]):
        result = step.extend([empty_batch(sizes, tokens)] * sizes.shards, pools)
    step.launch_choice(result, [[]] * sizes.shards, step.output_sizes[-1])
    return EngineMemory(device_bytes(model.weights.arrays), device_bytes(list(pools.values())), step.temporary_bytes)
