"""Rewrites a function so that XLA:CPU rounds each token alike in a program for any number of tokens.

Left alone, the compiler orders a sum or a product by the shapes of its arrays, and fuses some multiplications with the
additions that follow them. So the last bits of a token would depend on the size of its step. The rewriting works on
the traced function, and so holds for every mixer, with no code of the mixer's own.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from maxmoe.kernels.gmm.backend import Backend, Product
from maxmoe.kernels.quant.scaled import Scaled

# With these, XLA keeps each rounding to bfloat16, and takes no approximate instruction that only whole vectors have.
COMPILER_OPTIONS = {"xla_allow_excess_precision": False, "xla_cpu_enable_platform_dependent_math": False}

_PARTIAL_SUMS = 256
_MOST_WRITTEN_TERMS = 32
# These primitives only call a function. Generation takes no gradient, so the function can stand in their place.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
_CONTROL_FLOW = ("while", "cond", "scan")
# The compiler may merge one of these with the operation that takes its result.
_FUSIBLE = ("mul", "div", "square", "integer_pow", "logistic", "exp", "log", "log1p", "tanh", "sqrt", "rsqrt")


def batch_invariant(function: Callable[..., Any], backend: Backend) -> Callable[..., Any]:
    """`backend` takes the function's products, and must sum each row alike among any number of rows."""

    def rewritten(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(backend, traced, *jax.tree.leaves(arguments)))

    return rewritten


def _evaluate(backend: Backend, traced: Any, *arguments: Any) -> list[Any]:
    jaxpr = getattr(traced, "jaxpr", traced)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(traced, "consts", ()), *arguments], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        results = _apply(backend, equation, [read(variable) for variable in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _apply(backend: Backend, equation: Any, operands: list[Any]) -> Sequence[Any]:
    name = equation.primitive.name
    params = equation.params
    if name in _CALLS:
        return _evaluate(backend, params.get("jaxpr") or params["call_jaxpr"], *operands)
    if name in _CONTROL_FLOW:
        params = {key: _rewritten_body(backend, value) for key, value in params.items()}
    dtype = equation.outvars[0].aval.dtype if equation.outvars else None
    if name == "dot_general" and dtype in (jnp.float32, jnp.bfloat16):
        return [_product(backend, operands[0], operands[1], params["dimension_numbers"], dtype)]
    if name == "reduce_sum" and dtype == jnp.float32:
        return [functools.reduce(functools.partial(_sum, backend), sorted(params["axes"], reverse=True), operands[0])]
    result = equation.primitive.bind(*operands, **params)
    if name in ("sin", "cos"):  # For one token, the compiler would compute them again for each head.
        return [jax.lax.optimization_barrier(result)]
    if name in _FUSIBLE and dtype == jnp.float32:
        # This only turns -0 into 0, and so the compiler can neither drop it nor fuse anything across it.
        return [jnp.where(result == 0, jnp.float32(0), result)]
    return result if equation.primitive.multiple_results else [result]


def _rewritten_body(backend: Backend, value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_rewritten_body(backend, item) for item in value)
    if not isinstance(value, core.ClosedJaxpr):
        return value
    return jax.make_jaxpr(functools.partial(_evaluate, backend, value))(*value.in_avals)


def _sum(backend: Backend, x: jax.Array, axis: int) -> jax.Array:
    """Sums along an axis. A few terms are written out, which spares a call. More are a product with ones."""
    if 0 < x.shape[axis] <= _MOST_WRITTEN_TERMS:
        return functools.reduce(jnp.add, jnp.unstack(x, axis=axis))
    groups, size, columns = (
        math.prod(sizes) for sizes in (x.shape[:axis], x.shape[axis : axis + 1], x.shape[axis + 1 :])
    )
    terms = x.reshape(groups, size, columns)
    if columns > 1:
        total = _product(backend, jnp.ones((groups, size)), terms, (([1], [1]), ([0], [0])), x.dtype)
    elif size > _PARTIAL_SUMS:  # One long chain of additions would be slower, and less precise.
        padded = jnp.pad(terms[..., 0], [(0, 0), (0, -size % _PARTIAL_SUMS)])
        total = _sum(backend, _sum(backend, padded.reshape(groups, -1, _PARTIAL_SUMS), 1), 1)
    else:
        total = _product(backend, terms, jnp.ones(size), (([1], [0]), ([], [])), x.dtype)
    return total.reshape(x.shape[:axis] + x.shape[axis + 1 :])


def _product(backend: Backend, first: jax.Array, second: jax.Array, dimensions: Any, dtype: Any) -> jax.Array:
    """Computes a `dot_general` as a grouped matmul, with a group for each index of its batch axes."""

    def as_groups(x: jax.Array, *parts: Sequence[int]) -> jax.Array:
        """Gives the array with one axis for each of these lists of its axes."""
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in parts]
        return x.astype(jnp.result_type(first, second)).transpose(*itertools.chain(*parts)).reshape(sizes)

    (first_contracted, second_contracted), (first_batch, second_batch) = dimensions
    first_free = [axis for axis in range(first.ndim) if axis not in (*first_contracted, *first_batch)]
    second_free = [axis for axis in range(second.ndim) if axis not in (*second_contracted, *second_batch)]
    rows_GMK = as_groups(first, first_batch, first_free, first_contracted)
    matrices_GKN = as_groups(second, second_batch, second_contracted, second_free)
    sizes_G = jnp.full(len(rows_GMK), rows_GMK.shape[1], jnp.int32)
    rows = Scaled(jax.lax.collapse(rows_GMK, 0, 2))
    product = backend.multiply(Product.FWD, rows, Scaled(matrices_GKN), sizes_G, dtype)
    outer = [first.shape[axis] for axis in (*first_batch, *first_free)] + [second.shape[axis] for axis in second_free]
    return product.reshape(outer)
