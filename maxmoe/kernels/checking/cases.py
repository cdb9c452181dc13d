"""The operands on which kernels are tried: at the run's own widths, with fewer rows, experts and heads."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.sections.architecture import MlpConfig
from maxmoe.config.sections.step import NumericsConfig
from maxmoe.config.specs.mixers import AttentionShape
from maxmoe.kernels.attention.kernel import AttentionKernel
from maxmoe.kernels.attention.visibility import Visibility
from maxmoe.kernels.attention.xla import XlaAttention
from maxmoe.kernels.checking.comparison import Trial
from maxmoe.kernels.gmm.backend import Backend, Product
from maxmoe.kernels.gmm.xla import XlaBackend
from maxmoe.kernels.passes.xla import Passes
from maxmoe.kernels.quant.formats import QUANT_FORMATS
from maxmoe.kernels.quant.recipes import Operands, Recipe, choose_recipe
from maxmoe.kernels.quant.scaled import Scaled
from maxmoe.kernels.runners.fused import Runner, prepare, run_experts
from maxmoe.kernels.runners.xla import run_xla
from maxmoe.parallel.target import Target


class ExpertShape(NamedTuple):
    """One device's share of a layer's experts."""

    groups: int  # The number of experts.
    width: int  # Of a token.
    hidden_size: int
    rows: int  # For all of them together, in one pass.


class Limits(NamedTuple):
    """The most that a trial takes of each of a run's sizes."""

    groups: int
    rows_in_a_group: int  # On average.
    length: int
    heads: int


def _limits(target: Target) -> Limits:
    return Limits(8, 128, 512, 4) if target.is_host else Limits(32, 4096, 4096, 16)


def groups_and_rows(experts: ExpertShape, target: Target, most_groups: int = 0) -> tuple[int, int]:
    """Gives the number of experts that a trial takes, and of their rows."""
    limits = _limits(target)
    groups = min(experts.groups, most_groups or limits.groups)
    return groups, groups * int(np.clip(experts.rows // experts.groups, 16, limits.rows_in_a_group))


def skewed_sizes(rows: int, groups: int) -> np.ndarray:
    """Gives uneven groups that leave some rows spare. With four or more, one is empty and one has a single row."""
    generator = np.random.default_rng(0)
    sizes = generator.multinomial(rows - rows // 64 - 2, generator.dirichlet(np.ones(groups))).astype(np.int32)
    if groups >= 4:
        sizes[0] = sizes[0] + sizes[1] + sizes[-1]
        sizes[1] = 0
        sizes[-1] = 1
    return sizes


def noise(seed: int, shape: tuple[int, ...], dtype: str, deviation: float = 1.0) -> jax.Array:
    """Gives uniform noise from a hash of each index, which compiles far sooner than a random generator."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) + jnp.uint32(seed * 0x9E3779B9 % 2**32)
    for factor in (0x7FEB352D, 0x846CA68B, 0x7FEB352D):
        bits = (bits ^ bits >> 16) * jnp.uint32(factor)
    return (((bits >> 8).astype(jnp.float32) / 2**23 - 1) * (deviation * 3**0.5)).astype(dtype)


def matmul_trial(
    backend: Backend, experts: ExpertShape, projection: str, product: Product, numerics: NumericsConfig, target: Target
) -> Trial:
    """Tries one of the three products of the projection "wi" or "wo", on uneven groups."""
    dtype = numerics.dtype
    recipe = choose_recipe(numerics)
    groups, m = groups_and_rows(experts, target)
    k, n = (experts.width, experts.hidden_size) if projection == "wi" else (experts.hidden_size, experts.width)
    sizes = skewed_sizes(m, groups)

    def draw() -> tuple[Any, ...]:
        def uneven(seed: int, shape: tuple[int, ...]) -> jax.Array:
            """Gives rows and columns of unlike sizes, so that a misplaced scale shows."""
            by_row, by_column = (noise(seed + 3, x, "float32", 0.5) for x in [(*shape[:-1], 1), shape[-1:]])
            return (noise(seed, shape, "float32") * jnp.exp2(by_row + by_column)).astype(dtype)

        lhs = uneven(1, (m, k))
        rhs = uneven(2, (groups, k, n))
        dout = uneven(3, (m, n))
        sizes_G = jnp.asarray(sizes)
        # The VJP clears spare rows before they can reach a scale. Without a recipe they may hold anything.
        lhs, dout = (jnp.where(jnp.arange(m)[:, None] < sizes.sum(), x, 0 if recipe else jnp.nan) for x in (lhs, dout))
        return *operands_of(recipe, lhs, rhs, dout)[list(Product).index(product)], sizes_G

    def reference(first: Scaled, second: Scaled, sizes_G: jax.Array) -> jax.Array:
        plain = (Scaled(x.dequantized()) if recipe else x for x in (first, second))
        return XlaBackend().multiply(product, next(plain), next(plain), sizes_G, dtype)

    name = f"{backend.name} {projection} {product.name.lower()}, {m} x {k} x {n} in {groups} groups"
    return Trial(name, draw, multiplying(backend, product, dtype), reference, 2 * int(sizes.sum()) * k * n)


def operands_of(recipe: Recipe | None, lhs: jax.Array, rhs: jax.Array, dout: jax.Array) -> list[Operands]:
    """Gives what a back end is given for each of the three products."""
    if not recipe:
        return [(Scaled(first), Scaled(second)) for first, second in [(lhs, rhs), (dout, rhs), (lhs, dout)]]
    left, right = recipe.forward(lhs, rhs, (), False)
    return [(left, right), recipe.dlhs(dout, right), recipe.drhs(left, dout)]


def multiplying(backend: Backend, product: Product, dtype: str) -> Callable[..., jax.Array]:
    """Gives one of a back end's products, as a function of two operands and the group sizes."""
    return lambda first, second, sizes_G: backend.multiply(product, first, second, sizes_G, dtype)


def attention_trial(kernel: AttentionKernel, shape: AttentionShape, length: int, dtype: str, target: Target) -> Trial:
    """Tries both passes, over a row of one document and a packed row that ends in padding."""
    limits = _limits(target)
    length = min(length, limits.length)
    window = shape.window
    sharing = min(shape.query_heads // shape.key_heads, limits.heads)
    key_heads = max(1, min(shape.query_heads, limits.heads) // sharing)
    packed = (1 + np.searchsorted(np.array([0.1, 0.11, 0.6, 0.95]) * length, np.arange(length))) % 5
    segment_ids = np.stack([np.ones(length), packed]).astype(np.int32)

    def draw() -> tuple[Any, ...]:
        query = noise(1, (2, length, key_heads * sharing, shape.key_size), dtype, shape.key_size**-0.5)
        key = noise(2, (2, length, key_heads, shape.key_size), dtype)
        value, dout = (noise(3 + x, (*like.shape[:3], shape.value_size), dtype) for x, like in enumerate([key, query]))
        sinks = noise(5, query.shape[2:3], "float32") if shape.has_sinks else None
        return (query, key, value), dout, sinks, jnp.asarray(segment_ids)

    def both_passes(attend: AttentionKernel, inputs: Any, dout: jax.Array, sinks: Any, ids: jax.Array) -> Any:
        visibility = Visibility(ids, (), window)
        out, pull_back = jax.vjp(lambda query, key, value: attend(query, key, value, visibility, sinks), *inputs)
        return out, *pull_back(dout)

    def reference(inputs: Any, dout: jax.Array, *rest: Any) -> Any:
        precise = jax.tree.map(lambda x: x.astype(jnp.float32), (inputs, dout))
        plain = XlaAttention(shape.soft_cap, 256 if length > 256 else None)
        with jax.default_matmul_precision("highest"):
            return jax.tree.map(lambda x: x.astype(dtype), both_passes(plain, *precise, *rest))

    documents = np.concatenate([np.unique(row, return_counts=True)[1] for row in segment_ids])
    pairs = sum(int(np.minimum(np.arange(size) + 1, window or size).sum()) for size in documents)
    flops = 6 * pairs * key_heads * sharing * (shape.key_size + shape.value_size)
    sizes = f"{length} tokens, heads of {shape.key_size} and {shape.value_size}" + f", window {window}" * bool(window)
    return Trial(f"{kernel.describe()} attention, {sizes}", draw, lambda *x: both_passes(kernel, *x), reference, flops)


def passes_trial(name: str, passes: Passes, mlp: MlpConfig, width: int, dtype: str) -> Trial:
    """Tries the norm and the activation with their gradients, the sum of rows, and the gradient of the softmax."""
    rows = 256

    def draw() -> tuple[Any, ...]:
        indices = jnp.arange(2 * rows).reshape(rows, 2) * 7 % (rows + 1)  # Some are past the last row.
        return *(noise(seed, (rows, width), dtype) for seed in range(3)), noise(3, (width,), "float32"), indices

    def by(passes: Passes, x: jax.Array, up: jax.Array, dout: jax.Array, scale: jax.Array, indices: jax.Array) -> Any:
        inputs = (x, up)[: len(mlp.projections)]
        out, pull_back = jax.vjp(lambda x, *up: passes.activate(mlp, [passes.rms_norm(x, scale, 1e-6), *up]), *inputs)
        of_softmax = passes.softmax_gradient(x.astype(jnp.float32), indices[:, 0] % width, jnp.ones(rows), 1e-4, dtype)
        return out, *pull_back(dout), passes.sum_rows(x, indices, are_in_bounds=False), *of_softmax

    kernel, reference = (functools.partial(by, x) for x in (passes, Passes()))
    return Trial(f"{name} passes, {rows} rows of {width}", draw, kernel, reference, flops=40 * rows * width)


def runner_trial(
    name: str, runner: Runner, shape: ExpertShape, mlp: MlpConfig, format: str, dtype: str, target: Target
) -> Trial:
    """Tries the sampler's experts, on as few rows as decoding has."""
    groups = min(shape.groups, 8)
    rows = 8 * groups
    width = shape.width
    size = shape.hidden_size
    quant_format = QUANT_FORMATS[format]
    sizes = skewed_sizes(rows, groups)

    def draw() -> tuple[Any, ...]:
        shapes = dict.fromkeys(mlp.projections, (groups, width, size)) | {"down": (groups, size, width)}
        arrays = {key: noise(seed, x, "float32", x[1] ** -0.5) for seed, (key, x) in enumerate(shapes.items())}
        experts = prepare(arrays, quant_format, target.platform)
        return experts, noise(3, (rows, width), dtype), jnp.ones(rows), jnp.asarray(sizes)

    def by(runner: Runner) -> Callable[..., jax.Array]:
        return lambda *operands: run_experts(runner, quant_format, mlp, *operands)

    return Trial(f"{name} runner, {format}", draw, by(runner), by(run_xla), 6 * int(sizes.sum()) * width * size)
