"""Declares, creates and restores the state that one train step hands to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.checkpoint.storage.store import Checkpoint
from maxmoe.config.sections.step import MemoryConfig, OptimizerConfig
from maxmoe.model.layers.mixers.sparse.indexer import is_of_indexer
from maxmoe.parallel.layout import Layout


class TrainState(NamedTuple):
    """The arrays that a train step takes and returns. As a declaration, it has their shapes and shardings instead."""

    step: Any  # Steps finished so far.
    weights: dict[str, Any]  # Parameters and selection biases, by name.
    optimizer: Any
    spikes: dict[str, Any]  # Empty unless steps are skipped on spikes.
    # The weights that each of the objective's frozen models holds itself, by the model's name.
    frozen_models: dict[str, dict[str, Any]] = {}  # noqa: RUF012

    def checkpoint_groups(self) -> dict[str, dict[str, Any]]:
        """Returns the weights and the optimizer's state as a checkpoint stores them, by group and name."""
        optional = {"spikes": self.spikes} if self.spikes else {}
        return {"weights": self.weights, "optimizer": _by_name(self.optimizer)} | optional


def _name(path: Any) -> str:
    """Returns a name such as mu/embedding. It omits places in Optax's chain, so that no checkpoint depends on them."""
    named = tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))
    return jax.tree_util.keystr(named, simple=True, separator="/")


def _by_name(optimizer_state: Any) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(optimizer_state)}


def declare_state(
    weights: dict[str, Any], moments: Any, layout: Layout, optimizer: OptimizerConfig, memory: MemoryConfig
) -> TrainState:
    """Returns the state's shapes and shardings. A parameter's moments are sharded as it is."""
    replicated = layout.sharding(())

    def place(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        param = weights.get(getattr(path[-1], "key", ""))
        sharding = replicated if param is None else param.sharding
        if memory.optimizer_memory_host_offload and param is not None:
            sharding = sharding.with_memory_kind("pinned_host")
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    moments = jax.tree.map_with_path(place, moments)
    window = jax.ShapeDtypeStruct((2, optimizer.skip_step_interval), jnp.float32, sharding=replicated)
    spikes = {"recent": window} if optimizer.skip_step_on_spikes else {}
    return TrainState(jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated), weights, moments, spikes)


def shardings(declared: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, declared)


def _filled(declared: jax.ShapeDtypeStruct, value: float) -> jax.Array:
    return jax.make_array_from_callback(
        declared.shape,
        declared.sharding,
        lambda _: np.full(declared.sharding.shard_shape(declared.shape), value, declared.dtype),
    )


def _empty_windows(declared: TrainState) -> dict[str, jax.Array]:
    return {name: _filled(window, np.nan) for name, window in declared.spikes.items()}


def new_state(declared: TrainState, weights: dict[str, jax.Array], initial_moments: Callable[[], Any]) -> TrainState:
    """Returns the state before step 0."""
    moments = jax.jit(initial_moments, out_shardings=shardings(declared.optimizer))()
    return TrainState(_filled(declared.step, 0), weights, moments, _empty_windows(declared))


def restored_state(
    declared: TrainState, checkpoint: Checkpoint, layout: Layout, weights: dict[str, jax.Array]
) -> TrainState:
    """Returns a checkpoint's state around `weights`.

    The window of spikes starts empty if it is new or resized, and the moments of new indexers start at 0.
    """
    wanted = _by_name(declared.optimizer)
    new = {
        name: _filled(x, 0)
        for name, x in wanted.items()
        if is_of_indexer(name) and not checkpoint.config["use_indexer"]
    }
    stored = {name: x for name, x in wanted.items() if name not in new}
    moments = checkpoint.restore("optimizer", stored, layout.pipeline) | new
    windows = {name: tuple(entry["shape"]) for name, entry in checkpoint.groups.get("spikes", {}).items()}
    goes_on = windows and windows == {name: window.shape for name, window in declared.spikes.items()}
    return TrainState(
        _filled(declared.step, checkpoint.step),
        weights,
        jax.tree.map_with_path(lambda path, _: moments[_name(path)], declared.optimizer),
        checkpoint.restore("spikes", declared.spikes) if goes_on else _empty_windows(declared),
    )
