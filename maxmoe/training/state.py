"""What one step hands to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from maxmoe.checkpoint.store import Checkpoint
from maxmoe.parallel.layout import Layout


class TrainState(NamedTuple):
    step: Any  # Steps finished so far.
    weights: dict[str, Any]  # Parameters and selection biases, by name.
    optimizer: Any

    def checkpoint_groups(self) -> dict[str, dict[str, Any]]:
        return {"weights": self.weights, "optimizer": _by_name(self.optimizer)}


def _name(path: Any) -> str:
    """Such as mu/embedding. Places in Optax's chain are left out, so that checkpoints do not depend on them."""
    named = tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))
    return jax.tree_util.keystr(named, simple=True, separator="/")


def _by_name(optimizer_state: Any) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(optimizer_state)}


def declare_state(
    weights: dict[str, Any],
    params: dict[str, Any],
    optimizer: optax.GradientTransformation,
    layout: Layout,
    on_host: bool,
) -> TrainState:
    """Shapes and shardings only. A parameter's moments are stored as it is."""
    replicated = layout.sharding(())

    def place(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        param = params.get(getattr(path[-1], "key", ""))
        sharding = replicated if param is None else param.sharding
        if on_host and param is not None:
            sharding = sharding.with_memory_kind("pinned_host")
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    moments = jax.tree.map_with_path(place, jax.eval_shape(optimizer.init, params))
    return TrainState(jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated), weights, moments)


def shardings(declared: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, declared)


def create_state(declared: TrainState, weights: dict[str, jax.Array], checkpoint: Checkpoint | None) -> TrainState:
    if checkpoint is None:

        def zero_moments() -> Any:
            return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), declared.optimizer)

        step, optimizer = 0, jax.jit(zero_moments, out_shardings=shardings(declared.optimizer))()
    else:
        saved = checkpoint.restore("optimizer", _by_name(declared.optimizer))
        step, optimizer = (
            checkpoint.step,
            jax.tree.map_with_path(lambda path, _: saved[_name(path)], declared.optimizer),
        )
    return TrainState(
        jax.make_array_from_callback((), declared.step.sharding, lambda _: np.int32(step)), weights, optimizer
    )
