import jax
import numpy as np

import maxmoe
from maxmoe.config.specs.mixers import AttentionShape
from maxmoe.kernels.attention.selection import AttentionKernels
from maxmoe.kernels.attention.visibility import Visibility
from maxmoe.parallel.target import HOST


def random_case(length, heads, key_heads, key_size, value_size, dtype, seed=0):
    """Queries, keys, values, the output's gradient, and segment ids: a row of one document, and a packed one."""
    generator = np.random.default_rng(seed)
    shapes = [(heads, key_size), (key_heads, key_size), (key_heads, value_size), (heads, value_size)]
    scales = [2 * key_size**-0.5, 1, 1, 1]
    arrays = [
        generator.normal(0, scale, (2, length, *shape)).astype(dtype)
        for shape, scale in zip(shapes, scales, strict=True)
    ]
    packed = (1 + np.searchsorted(np.sort(generator.integers(length + 1, size=3)), np.arange(length), side="right")) % 4
    return *arrays, np.int32([np.ones(length), packed])


def host_attention():
    """The kernel that a run on this host gets."""
    config = maxmoe.load_config()
    return AttentionKernels(HOST, config.kernels, config.splash, config.dtype).for_shape(AttentionShape(2, 2, 8, 8))


def attention_formula(query, key, value, dout, segment_ids, soft_cap, window, sinks):
    """The output and three gradients, and with sinks theirs, in float64."""
    dsinks = np.zeros(query.shape[2])
    query, key, value, dout = (np.asarray(x, np.float64) for x in (query, key, value, dout))
    out, dquery, dkey, dvalue = (np.zeros_like(x) for x in (dout, query, key, value))
    for row, head in np.ndindex(len(query), query.shape[2]):
        own, shared = np.s_[row, :, head], np.s_[row, :, head * key.shape[2] // query.shape[2]]
        scores = query[own] @ key[shared].T
        scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
        weights = np.exp(scores) * np.tril(segment_ids[row, :, None] == segment_ids[row])
        weights = np.triu(weights, 1 - window) if window else weights
        weights /= weights.sum(axis=1, keepdims=True) + (0 if sinks is None else np.exp(sinks[head]))
        out[own] = weights @ value[shared]
        dscores = weights * (dout[own] @ value[shared].T - np.sum(dout[own] * out[own], axis=1, keepdims=True))
        dsinks[head] -= dscores.sum()  # Adding one number to all scores and the sink changes nothing.
        dscores *= 1 - (scores / soft_cap) ** 2 if soft_cap else 1
        dquery[own] = dscores @ key[shared]
        dkey[shared] += dscores.T @ query[own]
        dvalue[shared] += weights.T @ dout[own]
    return [out, dquery, dkey, dvalue] + [dsinks] * (sinks is not None)


def largest_scores(query, key, segment_ids, window):
    """Each query's largest score, as [rows, length, heads]."""
    key = np.repeat(np.float64(key), query.shape[2] // key.shape[2], axis=2)
    sees = np.tril(segment_ids[:, :, None] == segment_ids[:, None])
    sees = np.triu(sees, 1 - window) if window else sees
    return np.where(sees[..., None], np.einsum("blhk,bshk->blsh", np.float64(query), key), -np.inf).max(axis=2)


def with_gradients(kernel, window=0, sinks=None):
    @jax.jit
    def run(query, key, value, dout, segment_ids):
        visibility = Visibility(segment_ids, (), window)
        out, pull_back = jax.vjp(lambda *x: kernel(*x[:3], visibility, x[3]), query, key, value, sinks)
        return out, *jax.tree.leaves(pull_back(dout))

    return run


def assert_follows_the_formula(kernel, sizes, soft_cap, dtype, window=0):
    """A window comes with sinks, as in gpt-oss."""
    sinks = np.linspace(-1, 3, sizes[1], dtype=np.float32) if window else None
    case, run = random_case(*sizes, dtype), with_gradients(kernel, window, sinks)
    results = run(*case)
    for result, expected in zip(results, attention_formula(*case, soft_cap, window, sinks), strict=True):
        tolerance = 1e-5 if np.dtype(dtype) == np.float32 else 2e-2
        np.testing.assert_allclose(np.float64(np.asarray(result)), expected, atol=tolerance * np.abs(expected).max())

    # Changing one document leaves its neighbours exactly as they were.
    *arrays, segment_ids = case
    changed = segment_ids == 2
    assert changed.any()
    others = run(*(np.where(changed[..., None, None], 3 * x, x).astype(dtype) for x in arrays), segment_ids)
    for before, after in zip(results[:4], others[:4], strict=True):
        np.testing.assert_array_equal(np.asarray(before)[~changed], np.asarray(after)[~changed])
