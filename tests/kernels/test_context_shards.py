"""Attention over context shards, gathered or in a ring, with each kernel. Accelerators' kernels are interpreted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.pallas import mosaic_gpu as plgpu

import maxmoe
from maxmoe.kernels.attention.gpu import Block, never_empty
from maxmoe.kernels.attention.hopper import HopperAttention
from maxmoe.kernels.attention.kernel import Incoming
from maxmoe.kernels.attention.ring import RingAttention, count_hops
from maxmoe.kernels.attention.shards import Runs, balanced, runs_of, unbalanced
from maxmoe.kernels.attention.splash import SplashAttention
from maxmoe.kernels.attention.triton import TritonAttention
from maxmoe.kernels.attention.visibility import Tile, Visibility
from maxmoe.kernels.attention.xla import XlaAttention
from maxmoe.parallel.collectives import gather
from maxmoe.parallel.hardware import CHIPS
from tests.kernels.attention_formula import attention_formula, host_attention, largest_scores, random_case
from tests.support import assert_trees_close

AXES, SPLIT = ("context",), jax.P(None, "context")


def splash(**keys):
    if keys.get("use_tokamax_splash"):
        pytest.importorskip("tokamax")
    return SplashAttention(maxmoe.load_config(**keys).splash, 0, interpret=True)


SMALL_BLOCKS = {f"sa_block_{name}": 128 for name in ("q", "kv", "q_dkv", "kv_dkv")}
KERNELS = {
    "cpu": host_attention,
    "xla": lambda: XlaAttention(0, 16),
    "splash": lambda: splash(**SMALL_BLOCKS),
    "fused splash": lambda: splash(**SMALL_BLOCKS, sa_use_fused_bwd_kernel=True),
    "tokamax": lambda: splash(**SMALL_BLOCKS, use_tokamax_splash=True),
    "triton": lambda: TritonAttention(0, CHIPS["l4"].shared_memory_bytes, is_interpreted=True),
}


def on_shards(shards, function, in_specs, out_specs):
    mesh = jax.sharding.Mesh(jax.devices()[:shards], AXES)
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False))


def over_shards(kernel, shards, has_ring, is_balanced, window, sinks):
    """Gives a function for the output, the three gradients, any sinks' gradient, and the peaks, in the row's order."""

    def in_order(x):
        return unbalanced(x, AXES) if is_balanced else x

    def attend(ids, query, key, value, sinks):
        visibility, own = Visibility(ids, AXES, window, is_balanced), kernel
        query = balanced(query, AXES) if is_balanced else query
        if has_ring:
            own = RingAttention(kernel, AXES, window, is_balanced)
            key, value = (balanced(x, AXES) if is_balanced else x for x in (key, value))
        else:
            key, value = (gather(x, ((), AXES)) for x in (key, value))
        return tuple(map(in_order, own.with_peaks((query, key, value), visibility, sinks)))

    def run(query, key, value, dout, ids):
        out, pull_back, peaks = jax.vjp(functools.partial(attend, ids), query, key, value, sinks, has_aux=True)
        *dheads, dsinks = pull_back(dout)
        return [out, *dheads], jax.lax.psum(dsinks, AXES), peaks

    return on_shards(shards, run, (*[SPLIT] * 4, jax.P()), (SPLIT, jax.P(), SPLIT))


def case(name, shards, length, strategy, window=0, is_slow=True):
    values = (name, shards, length, "ring" in strategy, "balanced" in strategy, window)
    return pytest.param(*values, marks=[pytest.mark.slow] * is_slow, id=f"{name}, {strategy}, {length}, {window}")


@pytest.mark.parametrize(
    ("name", "shards", "length", "has_ring", "is_balanced", "window"),
    [
        case("cpu", 3, 150, "balanced gather", is_slow=False),
        case("cpu", 5, 150, "balanced ring", is_slow=False),
        case("cpu", 4, 37, "ring", is_slow=False),
        case("cpu", 8, 10, "ring", window=45, is_slow=False),  # Three whole blocks, and two at the window's edge.
        case("xla", 2, 40, "balanced gather"),
        case("xla", 4, 40, "balanced ring"),
        case("splash", 2, 256, "balanced gather"),
        case("splash", 2, 128, "balanced gather"),  # Each block holds the ends of two runs.
        case("splash", 3, 100, "balanced ring"),
        case("splash", 3, 256, "ring", window=100),
        case("fused splash", 2, 256, "ring", window=100),
        case("tokamax", 2, 256, "balanced gather"),
        case("tokamax", 3, 100, "balanced ring"),
        case("tokamax", 3, 256, "ring", window=100),
        case("triton", 2, 100, "balanced gather"),
        case("triton", 3, 100, "balanced ring"),
        case("triton", 3, 100, "ring", window=40),
    ],
)
def test_values_gradients_and_peaks_follow_the_formula(name, shards, length, has_ring, is_balanced, window):
    operands, sinks = random_case(shards * length, 2, 1, 24, 16, jnp.float32), np.float32([-1, 2])
    results, dsinks, peaks = over_shards(KERNELS[name](), shards, has_ring, is_balanced, window, sinks)(*operands)
    expected = [*attention_formula(*operands, 0, window, sinks), largest_scores(*operands[:2], operands[4], window)]
    for result, wanted in zip([*results, dsinks, peaks], expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-5 * np.abs(wanted).max(), equal_nan=False)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(plgpu, "InterpretGPUParams"), reason="this JAX cannot interpret Mosaic GPU")
def test_hopper_bears_a_tile_in_which_a_whole_block_of_queries_sees_nothing():
    """Its interpreter runs on one device, so this takes one tile of the ring by hand."""
    *heads, dout, _ = random_case(384, 1, 1, 64, 64, jnp.bfloat16)
    heads, dout, ids = [x[:1] for x in heads], dout[:1], np.repeat([1, 2], [200, 184])[None]
    tile = Tile(Visibility(jnp.asarray(ids)).row(), Runs((128,), 256), Runs((0,), 128))
    operands = (heads[0][:, 128:], heads[1][:, :128], heads[2][:, :128])

    def both_passes(kernel, operands, whole):
        ranges = kernel.ranges(tile)
        return [x[:, :72] for x in kernel.forward(operands, ranges)], kernel.backward(operands, ranges, whole)

    plain = XlaAttention(0)
    out, log_sums, _ = plain.forward(heads, Visibility(jnp.asarray(ids)).ranges())
    offsets = jnp.sum(out.astype(jnp.float32) * dout, axis=-1, keepdims=True)
    whole = Incoming(*(x[:, 128:] for x in (out, dout, log_sums, offsets)))
    found, expected = (both_passes(x, operands, whole) for x in (HopperAttention(0, is_interpreted=True), plain))
    for result, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        result, wanted = np.float32(result), np.float32(wanted)
        np.testing.assert_allclose(result, wanted, atol=2e-2 * np.abs(wanted).max(), equal_nan=False)


@given(st.integers(1, 40), st.integers(1, 9))
def test_balanced_shards_hold_each_token_once_and_equal_work(shards, size):
    runs = [runs_of(shard, shards, 2 * shards * size, is_balanced=True) for shard in range(shards)]
    places = np.array([np.add.outer(own.starts, np.arange(size)).ravel() for own in runs])
    assert sorted(places.ravel()) == list(range(2 * shards * size)) and (np.diff(places) > 0).all()
    assert len(set(places.sum(axis=1))) == 1


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 99))
def test_the_ring_stops_at_the_last_block_that_a_window_reaches(shards, length, window):
    first_query = (shards - 1) * length
    assert count_hops(shards, length, window) == shards - 1 - max(first_query + 1 - window, 0) // length


def gpu_blocks(kernel, visibility):
    """Counts the pairs of blocks that the three GPU kernels visit, by the code with which they find them."""
    of_queries, of_keys = kernel.ranges(visibility)

    def visits(ranges):
        own = np.zeros((1, ranges.shape[2], 1, 1))
        return jax.vmap(lambda x: Block.of(x, own, ranges, 128, 128, False).steps)(jnp.arange(own.size // 128)).sum()

    return visits(never_empty(of_queries, of_keys.shape[2])) + visits(of_queries) + visits(of_keys)


def splash_blocks(kernel, visibility):
    """Counts the blocks that the tables of the three TPU kernels mark."""
    tables = kernel.ranges(visibility).kernel
    return sum(
        jnp.count_nonzero(x.block_mask) for x in (tables.fwd_mask_info, tables.dq_mask_info, tables.dkv_mask_info)
    )


def work_by_shard(name, shards, length, has_ring, is_balanced):
    """Gives [shards, tiles] for one causal document."""
    kernel, count = (TritonAttention(0, 0), gpu_blocks) if name == "gpu" else (splash(), splash_blocks)

    def on_shard(ids):
        visibility, ring = Visibility(ids, AXES, 0, is_balanced), RingAttention(kernel, AXES, 0, is_balanced)
        row = visibility.row()
        later = [tile for hop, band in enumerate(ring.bands(row), 1) for tile, *_ in ring.tiles(row, hop, band)]
        return jnp.stack([count(kernel, x) for x in ([ring.local_tile(row), *later] if has_ring else [visibility])])[
            None
        ]

    return np.asarray(on_shards(shards, on_shard, jax.P(), jax.P("context"))(np.ones((1, length), np.int32)))


@pytest.mark.parametrize(
    ("name", "shards", "length"), [pytest.param("gpu", 8, 131072, marks=pytest.mark.slow), ("splash", 4, 8192)]
)
def test_the_busiest_shard_visits_within_5_percent_of_the_mean(name, shards, length):
    plain, even = (work_by_shard(name, shards, length, False, is_balanced)[:, 0] for is_balanced in (False, True))
    assert plain.max() > 1.7 * plain.mean() and even.max() < 1.05 * even.mean() and even.sum() == plain.sum()
    # A ring's shards wait for one another at each hop, so each of its tiles must be even.
    ring = work_by_shard(name, shards, length, True, True)
    assert ring.max(axis=0).sum() < 1.05 * plain.mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["splash", "tokamax"])
def test_splash_with_its_librarys_own_vjp_takes_balanced_queries(name):
    kernel, operands = KERNELS[name](), random_case(512, 1, 1, 8, 8, jnp.float32)

    def run(query, key, value, dout, ids):
        def attend(query, key, value):
            whole = (gather(x, ((), AXES)) for x in (key, value))
            return unbalanced(kernel(balanced(query, AXES), *whole, Visibility(ids, AXES, 0, True)), AXES)

        out, pull_back = jax.vjp(attend, query, key, value)
        return [out, *pull_back(dout)]

    results = on_shards(2, run, (*[SPLIT] * 4, jax.P()), SPLIT)(*operands)
    assert_trees_close(results, attention_formula(*operands, 0, 0, None))
