"""Applies Optax's AdamW, Muon or SGD, as one function of parameters, gradients and moments."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from maxmoe.config.sections.step import OptimizerConfig
from maxmoe.training.optim.rounding import round_stochastically

Arrays = dict[str, jax.Array]


class Optimizer:
    """The optimizer that `opt_type` names. It holds no arrays.

    `decays` says of each trained parameter whether it has weight decay, and Muon takes those among `matrices`.
    The first moments are stored in `mu_dtype`, or without one in their parameter's type.
    """

    def __init__(
        self, settings: OptimizerConfig, decays: dict[str, bool], matrices: Collection[str], mu_dtype: str = ""
    ) -> None:
        self._settings = settings
        self._decays = decays
        self._matrices = matrices
        self._mu_dtype = mu_dtype

    def initial_moments(self, params: dict[str, Any]) -> Any:
        zeros = {name: jnp.zeros_like(param) for name, param in params.items()}
        return self._transformation(0.0, self._mu_dtype or None).init(zeros)

    def update(
        self, params: Arrays, gradients: Arrays, moments: Any, rate: jax.Array | float, step: jax.Array
    ) -> tuple[Arrays, Any]:
        """Returns the new parameters and moments. The arithmetic is in float32, however they are stored.

        A parameter that is given no gradient keeps its value and its moments.
        """
        resting = {name: jnp.zeros_like(param) for name, param in params.items() if name not in gradients}
        exact_params, exact_gradients, exact_moments = jax.tree.map(_widened, (params, gradients | resting, moments))
        updates, new_moments = self._transformation(rate, None).update(exact_gradients, exact_moments, exact_params)

        def store(path: Any, new: jax.Array, old: jax.Array) -> jax.Array:
            if getattr(path[-1], "key", None) in resting:
                return old
            is_rounded = new.dtype != old.dtype
            return round_stochastically(new, jax.tree_util.keystr(path), step) if is_rounded else new

        return jax.tree.map_with_path(
            store, (optax.apply_updates(exact_params, updates), new_moments), (params, moments)
        )

    def _transformation(self, rate: jax.Array | float, mu_dtype: str | None) -> optax.GradientTransformation:
        """Builds Optax's chain. It takes a rate and no schedule, so that its state does not depend on the schedule."""
        settings = self._settings
        if settings.opt_type == "sgd":
            return optax.sgd(rate)
        adam = optax.adamw(
            rate,
            b1=settings.adam_b1,
            b2=settings.adam_b2,
            eps=settings.adam_eps,
            eps_root=settings.adam_eps_root,
            mu_dtype=mu_dtype,
            weight_decay=settings.adam_weight_decay,
            mask=self._decays,
        )
        if settings.opt_type == "adamw":
            return adam
        muon = optax.contrib.muon(
            rate,
            beta=settings.muon_beta,
            weight_decay=settings.muon_weight_decay,
            mu_dtype=mu_dtype,
            consistent_rms=settings.muon_consistent_rms,
            # Leading axes are layers and experts, which Optax then treats one by one.
            muon_weight_dimension_numbers=lambda params: jax.tree.map(
                lambda x: optax.contrib.MuonDimensionNumbers(x.ndim - 2, x.ndim - 1), params
            ),
        )
        labels = {name: "muon" if name in self._matrices and name != "head" else "adam" for name in self._decays}
        return optax.partition({"muon": muon, "adam": adam}, labels)


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if array.dtype == jnp.bfloat16 else array


def global_norm(arrays: Arrays) -> jax.Array:
    return jnp.sqrt(sum(jnp.sum(jnp.square(array.astype(jnp.float32))) for array in arrays.values()))


def clipping_factor(norm: jax.Array, threshold: float) -> jax.Array:
    """Returns the factor that brings a gradient of this norm down to `threshold`. A threshold of 0 clips nothing."""
    return threshold / jnp.maximum(norm, threshold) if threshold else jnp.ones(())
