"""Each kernel of sparse attention, against a mask over dense scores."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxmoe.config.specs.mixers import SparseShape
from maxmoe.kernels.sparse.cpu import CpuSparse
from maxmoe.kernels.sparse.interface import Keys, Values
from maxmoe.kernels.sparse.selection import SparseChoice
from maxmoe.parallel.target import HOST
from tests.kernels.builds import BUILDS, load
from tests.support import assert_trees_close

KERNELS = ["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("xla", "triton"))]
SHAPES = {"value in the key": SparseShape(19, 1, 21, 0, 13), "grouped": SparseShape(6, 2, 10, 10, 7)}
ENTRIES, RATE, PAGE, LISTED = 300, 3, 20, 55


def kernel_of(name):
    return SparseChoice(HOST, SHAPES["grouped"]).build(name)


def counts_for(name):
    """There are more tokens than XLA takes at once, but few for the interpreter. Some see nothing."""
    return np.array([[0, 1, 49, LISTED], [ENTRIES, 2, 0, 257]] * (1 if name == "triton" else 17), np.int32)


def paged(entries_SGW, counts):
    """Scatters a text's entries over pages in which all else is NaN. The text starts within its first page."""
    ends = 7 + (np.arange(ENTRIES) + 1) * RATE - 1
    pages = np.random.default_rng(0).permutation(ends[-1] // PAGE + 3).astype(np.int32)
    table = jnp.full(
        (len(pages), entries_SGW.shape[1], -(-PAGE // RATE), entries_SGW.shape[2]), jnp.nan, entries_SGW.dtype
    )
    table = table.at[pages[ends // PAGE], :, ends % PAGE // RATE].set(entries_SGW)
    return Keys(table, jnp.asarray(pages), jnp.full(counts.shape, 7), jnp.asarray(counts), None, RATE, PAGE, ENTRIES)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def with_gradients(function, *inputs):
    @jax.jit
    def both_passes(*inputs):
        result, pull_back, others = jax.vjp(function, *inputs, has_aux=True)
        return result, others, pull_back(jnp.asarray(normal(9, *result.shape), result.dtype))

    return both_passes(*inputs)


def assert_attends_as_the_mask_does(kernel, shape, counts, dtype="float32", tolerance=2e-5):
    """One softmax covers a window of one table, a list of another and a sink."""
    listed = np.sort(normal(1, *counts.shape, ENTRIES).argsort()[..., :LISTED]).astype(np.int32)
    numbers = np.arange(ENTRIES)
    in_window = (numbers < counts[..., None]) & (numbers >= counts[..., None] - 9)
    is_listed = (listed[..., None] == numbers) & (np.arange(LISTED) < counts[..., None])[..., None]
    values = Values(shape.value_start, shape.value_size)

    def sparse(query, near, far, sinks):
        tables = [paged(near, counts).last(9), paged(far, counts).only(listed)]
        found = kernel.attend(query, tables, values, sinks, with_shares=True)
        return found.out_THV, (found.shares_TC, jnp.where(counts[..., None] > 0, found.peaks_TH, 0))

    def masked(query, near, far, sinks):
        entries = jnp.repeat(jnp.vstack([near, far]), shape.query_heads // shape.key_heads, axis=1).astype("float32")
        scores = jnp.einsum("blhk,shk->blhs", query.astype("float32"), entries[..., : shape.key_size])
        scores = jnp.where(np.dstack([in_window, is_listed.any(axis=2)])[:, :, None], scores, -jnp.inf)
        of_sinks = jnp.broadcast_to(sinks[:, None], (*query.shape[:3], 1))
        weights = jax.nn.softmax(jnp.concatenate([scores, of_sinks], axis=-1))[..., :-1]
        out = jnp.einsum("blhs,shv->blhv", weights, entries[..., values.start : sum(values)]).astype(dtype)
        shares = jnp.einsum("blhs,blcs->blc", weights[..., ENTRIES:], is_listed.astype("float32"))
        return out, (shares, jnp.where(counts[..., None] > 0, scores.max(axis=-1), 0))

    query = jnp.asarray(normal(2, *counts.shape, shape.query_heads, shape.key_size) / 2, dtype)
    tables = [jnp.asarray(normal(seed, ENTRIES, shape.key_heads, shape.entry_width), dtype) for seed in (3, 4)]
    inputs = (query, *tables, normal(5, shape.query_heads))
    assert_trees_close(with_gradients(sparse, *inputs), with_gradients(masked, *inputs), tolerance)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", KERNELS)
def test_attention_and_its_gradients_are_those_under_the_mask(name, shape):
    assert_attends_as_the_mask_does(kernel_of(name), SHAPES[shape], counts_for(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "xla", "triton"])
def test_so_they_are_in_bfloat16(name):
    assert_attends_as_the_mask_does(kernel_of(name), SHAPES["grouped"], counts_for(name), "bfloat16", 0.02)


def dense_scores(counts, query, weights, keys):
    scores = jnp.sum(weights[..., None] * jax.nn.relu(jnp.einsum("blhd,sd->blhs", query, keys[:, 0])), axis=2)
    return jnp.where(np.arange(ENTRIES) < counts[..., None], scores, 0), ()


def assert_indexes_as_the_formula_does(kernel, counts):
    inputs = normal(1, *counts.shape, 5, 11), normal(2, *counts.shape, 5), normal(3, ENTRIES, 1, 11)
    found = with_gradients(
        lambda query, weights, keys: (kernel.scores(query, weights, paged(keys, counts)), ()), *inputs
    )
    assert_trees_close(found, with_gradients(functools.partial(dense_scores, counts), *inputs))

    # Small whole numbers give exact scores, and many ties.
    whole = [np.round(x) for x in inputs]
    scores = np.where(np.arange(ENTRIES) < counts[..., None], dense_scores(counts, *whole)[0], -np.inf)
    best = np.sort(np.argsort(-scores, kind="stable")[..., :LISTED])
    listed = jax.jit(lambda query, weights, keys: kernel.top_k(query, weights, paged(keys, counts), LISTED))(*whole)
    np.testing.assert_array_equal(listed, np.where(np.arange(LISTED) < counts[..., None], best, 0))


@pytest.mark.parametrize("name", KERNELS)
def test_the_indexers_scores_gradients_and_choice_follow_the_formula(name):
    assert_indexes_as_the_formula_does(kernel_of(name), counts_for(name))


@pytest.mark.slow
@pytest.mark.parametrize("build", list(BUILDS)[1:])
def test_so_does_every_other_build(build):
    assert_attends_as_the_mask_does(CpuSparse(load(build)), SHAPES["value in the key"], counts_for("triton"))
    assert_indexes_as_the_formula_does(CpuSparse(load(build)), counts_for("triton"))
