import numpy as np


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


def attention_formula(query, key, value, dout, segment_ids, soft_cap):
    """The output and three gradients, in float64."""
    query, key, value, dout = (np.asarray(x, np.float64) for x in (query, key, value, dout))
    out, dquery, dkey, dvalue = (np.zeros_like(x) for x in (dout, query, key, value))
    for row, head in np.ndindex(len(query), query.shape[2]):
        own, shared = np.s_[row, :, head], np.s_[row, :, head * key.shape[2] // query.shape[2]]
        scores = query[own] @ key[shared].T
        scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
        weights = np.exp(scores) * np.tril(segment_ids[row, :, None] == segment_ids[row])
        weights /= weights.sum(axis=1, keepdims=True)
        out[own] = weights @ value[shared]
        dscores = weights * (dout[own] @ value[shared].T - np.sum(dout[own] * out[own], axis=1, keepdims=True))
        dscores *= 1 - (scores / soft_cap) ** 2 if soft_cap else 1
        dquery[own] = dscores @ key[shared]
        dkey[shared] += dscores.T @ query[own]
        dvalue[shared] += weights.T @ dout[own]
    return out, dquery, dkey, dvalue
