import numpy as np


def random_operands(m, k, n, groups, dtype, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=shape).astype(dtype) for shape in [(m, k), (groups, k, n), (m, n)]]


def dense_loop(lhs, rhs, dout, sizes):
    """The product and both gradients, a group at a time, in float64."""
    lhs, rhs, dout = (np.asarray(x, np.float64) for x in (lhs, rhs, dout))
    out, dlhs, drhs = np.zeros_like(dout), np.zeros_like(lhs), np.zeros_like(rhs)
    for group, (size, end) in enumerate(zip(sizes, np.cumsum(sizes), strict=True)):
        rows = slice(end - size, end)
        out[rows], dlhs[rows], drhs[group] = lhs[rows] @ rhs[group], dout[rows] @ rhs[group].T, lhs[rows].T @ dout[rows]
    return out, dlhs, drhs
