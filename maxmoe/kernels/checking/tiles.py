"""The trial of what only ring attention and QK-Clip ask of an attention kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from maxmoe.kernels.attention.kernel import Arrays, AttentionKernel, Incoming
from maxmoe.kernels.attention.shards import Runs
from maxmoe.kernels.attention.visibility import Tile, Visibility
from maxmoe.kernels.attention.xla import XlaAttention
from maxmoe.kernels.checking.comparison import Trial


def tile_trial(kernel: AttentionKernel, whole: Trial, soft_cap: float) -> Trial:
    """Tries both passes of a row's second half over its first. In the packed row, most queries see none of that.

    The operands are those of `whole`, a trial of attention without a window.
    """
    plain = XlaAttention(soft_cap, 256)

    def draw() -> tuple[Any, ...]:
        heads, dout, _, ids = whole.draw()
        out, log_sums, _ = plain.forward(heads, Visibility(ids).ranges())
        offsets = jnp.sum(out.astype(jnp.float32) * dout, axis=-1, keepdims=True)
        return heads, Incoming(out, dout, log_sums, offsets), ids

    def both_passes(attend: AttentionKernel, heads: Arrays, incoming: Incoming, ids: jax.Array) -> Any:
        half = ids.shape[1] // 2
        tile = Tile(Visibility(ids).row(), queries=Runs((half,), half), keys=Runs((0,), half))
        operands = (tile.queries.take(heads[0]), *map(tile.keys.take, heads[1:]))
        ranges = attend.ranges(tile)
        out, log_sums, peaks = (jnp.where(tile.sees_any(), x, 0) for x in attend.forward(operands, ranges))
        gradients = attend.backward(operands, ranges, jax.tree.map(tile.queries.take, incoming))
        return out, log_sums[..., 0], peaks[..., 0], *gradients

    def reference(heads: Arrays, incoming: Incoming, ids: jax.Array) -> Any:
        heads, incoming = jax.tree.map(lambda x: x.astype(jnp.float32), (heads, incoming))
        with jax.default_matmul_precision("highest"):
            return both_passes(plain, heads, incoming, ids)

    (query, _, value), _, _, ids = jax.eval_shape(whole.draw)
    pairs = (ids.shape[1] // 2) ** 2  # Those of the whole document. The packed row adds few.
    flops = 6 * pairs * query.shape[2] * (query.shape[3] + value.shape[3])
    return Trial(f"{whole.name}, one tile", draw, functools.partial(both_passes, kernel), reference, flops)
