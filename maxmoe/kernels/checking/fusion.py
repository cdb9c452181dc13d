"""The trial of experts whose gather and activation are fused into their products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.sections.architecture import MlpConfig
from maxmoe.kernels.checking.cases import ExpertShape, groups_and_rows, noise, skewed_sizes
from maxmoe.kernels.checking.comparison import Trial
from maxmoe.kernels.gmm.api import Matmul, multiply
from maxmoe.kernels.gmm.fused_experts import FusedMlp, Work
from maxmoe.kernels.gmm.fusion import Fusing
from maxmoe.kernels.gmm.xla import XlaBackend
from maxmoe.kernels.ops.routing import Permutation, route
from maxmoe.kernels.passes.xla import Passes
from maxmoe.parallel.target import Target

_TOP_K = 2
_MOST_GROUPS = 4  # The trial holds three matrices for each, with two sets of their gradients.


def fusion_trial(
    backend: Fusing, shape: ExpertShape, mlp: MlpConfig, gathers: bool, dtype: str, target: Target
) -> Trial:
    """Tries a first pass without residuals, and then both passes, on uneven groups."""
    groups, rows = groups_and_rows(shape, target, _MOST_GROUPS)
    rows -= rows % _TOP_K
    sizes = skewed_sizes(rows, groups)
    width, size = shape.width, shape.hidden_size

    def draw() -> tuple[Any, ...]:
        shuffled = np.random.default_rng(0).permutation(rows).astype(np.int32)
        order = Permutation(jnp.asarray(shuffled), jnp.asarray(np.argsort(shuffled).reshape(-1, _TOP_K)))
        inputs, dout = (noise(seed, (rows // _TOP_K if gathers else rows, width), dtype) for seed in range(2))
        projections = [noise(4 + x, (groups, width, size), dtype, width**-0.5) for x in range(len(mlp.projections))]
        arrays = inputs, 1 + noise(2, (rows,), "float32", 0.5), projections, noise(3, (groups, size, width), dtype)
        return arrays, dout, jnp.asarray(sizes), order if gathers else None

    def unfused(work: Work) -> jax.Array:
        plain = Matmul(XlaBackend())
        sorted_rows = route(Passes(), work.inputs, work.order) if work.order else work.inputs
        projected = [multiply(plain, sorted_rows, x, work.sizes_G) for x in work.projections]
        hidden = Passes().activate(mlp, projected, work.weights_M[:, None])
        return work.for_inputs(multiply(plain, hidden, work.down, work.sizes_G))

    def by(experts: Callable[[Work], jax.Array]) -> Callable[..., Any]:
        def all_passes(arrays: Any, dout: jax.Array, *indices: Any) -> Any:
            def run(*arrays: Any) -> jax.Array:
                return experts(Work(*arrays, *indices))

            out, pull_back = jax.vjp(run, *arrays)
            return run(*arrays), out, pull_back(dout)

        return all_passes

    name = f"fused experts, {rows} x {width} x {size} in {groups} groups"
    flops = 8 * (len(mlp.projections) + 1) * int(sizes.sum()) * width * size
    return Trial(name, draw, by(FusedMlp(backend, mlp)), by(unfused), flops)
