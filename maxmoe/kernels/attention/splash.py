"""Splash attention for TPUs, from JAX's Pallas library or from tokamax."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from maxmoe.config.sections.step import SplashConfig
from maxmoe.io.errors import InputError
from maxmoe.kernels.attention.kernel import CONTEXT, Arrays, AttentionKernel, Incoming, Softmaxes
from maxmoe.kernels.attention.shards import runs_of
from maxmoe.kernels.attention.visibility import Band, Tile, Visibility
from maxmoe.kernels.pallas.indexing import padded, round_up
from maxmoe.parallel.collectives import MeshAxes, own_part

logger = logging.getLogger(__name__)

_LANES = 128
# The log-sum-exp of scores that are this many times too large is their maximum, to 2e-5 for the longest row.
_SHARPNESS = 2.0**20


class _Masks(NamedTuple):
    """A library's kernel for one mask, and the segment ids that it takes."""

    kernel: Any  # It holds the tables of the blocks to visit.
    segment_ids: Any


@dataclass(frozen=True)
class SplashAttention(AttentionKernel):
    """Splash attention for a TPU.

    A plain call takes the library's VJP. The ring and QK-Clip call its two passes one by one.
    """

    config: SplashConfig
    soft_cap: float
    interpret: bool = False

    def describe(self) -> str:
        return "splash (tokamax)" if self.config.use_tokamax_splash else "splash"

    def __call__(
        self,
        query_BLHK: jax.Array,
        key_BSGK: jax.Array,
        value_BSGV: jax.Array,
        visibility: Visibility,
        sinks_H: jax.Array | None = None,
    ) -> jax.Array:
        kernel, segment_ids = self.ranges(visibility)
        heads = map(_heads_first, (query_BLHK, key_BSGK, value_BSGV))
        return _tokens_first(jax.vmap(functools.partial(kernel, sinks=sinks_H))(*heads, segment_ids), query_BLHK)

    def forward(self, heads: Arrays, ranges: _Masks) -> Softmaxes:
        kernel = jax.tree.map(lambda table: table, ranges.kernel)
        kernel.kwargs = kernel.kwargs | {"save_residuals": True}
        query, key, value = map(_heads_first, heads)
        out, found = jax.vmap(kernel)(query, key, value, ranges.segment_ids)
        if self.config.use_tokamax_splash:
            log_sums, peaks = found["logsumexp"], found["max_logits"]
        else:  # JAX's kernel keeps no maximum, so it takes a second pass, which is dropped where nobody reads it.
            sharp = jax.vmap(kernel)(query * _SHARPNESS, key, value, ranges.segment_ids)[1]
            log_sums = found[0]
            peaks = sharp[0] / _SHARPNESS
        return Softmaxes(*(_tokens_first(x, heads[0]) for x in (out, log_sums[..., None], peaks[..., None])))

    def backward(self, heads: Arrays, ranges: _Masks, incoming: Incoming) -> Arrays:
        library = self._library
        kernel = ranges.kernel

        def of_row(heads: Arrays, segment_ids: Any, out: jax.Array, log_sums: jax.Array, dout: jax.Array) -> Arrays:
            if self.config.use_tokamax_splash:
                in_its_base = log_sums * library.LOG2E if kernel.kwargs["config"].use_base2_exp else log_sums
                residuals = (*heads, segment_ids, None, out, in_its_base, kernel.dkv_mask_info, None)
                return library._splash_attention_bwd(**kernel.kwargs, res=residuals, grads=dout)[2:5]
            residuals = (*heads, segment_ids, None, out, log_sums, kernel.dq_mask_info, kernel.dkv_mask_info)
            return library._splash_attention_bwd(**kernel.kwargs, res=residuals, do=dout)[3:6]

        operands, (out, dout, log_sums, _) = jax.tree.map(_heads_first, (heads, incoming))
        gradients = jax.vmap(of_row)(operands, ranges.segment_ids, out, log_sums[..., 0], dout)
        return tuple(map(_tokens_first, gradients, heads))

    def ranges(self, visibility: Visibility | Tile) -> _Masks:
        return self._of_tile(visibility) if isinstance(visibility, Tile) else self._of_row(visibility)

    def _of_row(self, visibility: Visibility) -> _Masks:
        ids = visibility.segment_ids_BS
        axes = visibility.query_axes
        queries = visibility.queries()
        if axes and queries.length % _LANES:
            raise InputError(
                f"Context parallelism on a TPU needs pieces of a multiple of {_LANES} tokens, not {queries.length}. "
                "With context_parallel_strategy=ring, any length works."
            )
        # Padding comes last, where no real query sees it.
        length, total = (round_up(x, _LANES) for x in (queries.length, ids.shape[1]))
        shards = total // length

        def mask_from(masks: Any) -> Any:
            mask = _mask(masks, total, Band(0, visibility.window))
            if visibility.is_balanced:  # The mask's rows follow the shards' runs.
                starts = np.ravel([runs_of(shard, shards, total, True).starts for shard in range(shards)])
                mask.q_sequence = np.add.outer(starts, np.arange(queries.size)).ravel().astype(np.int32)
            return mask

        # A block that held the ends of two runs would visit all that the later one sees.
        kernel = self._kernel(mask_from, length if queries.size % _LANES else queries.size, shards)
        if axes:
            kernel = _local_piece(kernel, axes, leading_axes=0 if self.config.use_tokamax_splash else 1)
        return _Masks(kernel, self._library.SegmentIds(padded(queries.take(ids), length), padded(ids, total)))

    def _of_tile(self, tile: Tile) -> _Masks:
        ids = tile.row.segment_ids_BS
        length = round_up(tile.queries.length, _LANES)
        # A key that no query sees gets a segment of its own, which hides a whole block from later in the row.
        key_ids = jnp.where(jnp.diff(tile.ranges_of_keys())[..., 0] > 0, tile.keys.take(ids), -1)
        key_ids = jnp.pad(key_ids, [(0, 0), (0, length - tile.keys.length)], constant_values=-1)
        kernel = self._kernel(lambda masks: _mask(masks, length, tile.band), length, shards=1)
        return _Masks(kernel, self._library.SegmentIds(padded(tile.queries.take(ids), length), key_ids))

    @property
    def _library(self) -> Any:
        if self.config.use_tokamax_splash:  # Its public op does not expose these settings.
            from tokamax._src.ops.splash_attention import splash_attention_kernel as from_tokamax

            return from_tokamax
        from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as from_jax

        return from_jax

    def _kernel(self, mask_from: Callable[[Any], Any], length: int, shards: int) -> Any:
        """Builds the library's kernel.

        `mask_from` is given the library's module of masks. Every block divides `length`.
        """
        splash = self._library
        config = self.config
        settings = {"attn_logits_soft_cap": self.soft_cap or None, "residual_checkpoint_name": CONTEXT}
        settings |= {"interpret": self.interpret}
        layouts = {f"{x}_layout": splash.QKVLayout[getattr(config, f"sa_{x}_layout")] for x in "qkv"}
        sizes = _blocks(config, length) | layouts
        mask = mask_from(splash.mask_lib)
        if not config.use_tokamax_splash:
            blocks = splash.BlockSizes(**sizes, use_fused_bwd_kernel=config.sa_use_fused_bwd_kernel)
            for_all_heads = splash.mask_lib.MultiHeadMask([mask])
            return splash.make_splash_mha(
                for_all_heads, head_shards=1, q_seq_shards=shards, block_sizes=blocks, **settings
            )

        def cost(flops: int) -> pl.CostEstimate | None:
            return None if flops == -1 else pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=0)

        tokamax_config = splash.SplashConfig(
            **sizes,
            **settings,
            max_logit_const=config.use_max_logit_estimate if config.use_max_logit_estimate > 0 else None,
            fwd_cost_estimate=cost(config.cost_estimate_flops_fwd),
            bwd_cost_estimate=cost(config.cost_estimate_flops_bwd),
        )
        return splash.make_splash_mha(mask, config=tokamax_config, q_seq_shards=shards)


def _heads_first(x_BLHK: jax.Array) -> jax.Array:
    return padded(x_BLHK.swapaxes(1, 2), round_up(x_BLHK.shape[1], _LANES), x_BLHK.shape[3])


def _tokens_first(x_BHLK: jax.Array, like_BL: jax.Array) -> jax.Array:
    return x_BHLK.swapaxes(1, 2)[:, : like_BL.shape[1]]


def _mask(masks: Any, size: int, band: Band | None) -> Any:
    if band is None:
        return masks.FullMask((size, size))
    if band.window:
        return masks.LocalMask((size, size), (band.window - 1, 0), offset=band.distance)
    return masks.CausalMask((size, size), offset=band.distance)


def _local_piece(kernel: Any, axes: MeshAxes, leading_axes: int) -> Any:
    """Gives the kernel with only this device's part of the mask's tables.

    tokamax's `manual_sharding_spec` cannot say which those are, since it takes both passes to have the same tables.
    """

    def cut(path: Any, table: jax.Array) -> jax.Array:
        if path[-1].name == "partial_mask_blocks":
            return table
        return own_part(table, 0 if path[-1].name == "q_sequence" else leading_axes, axes)

    return jax.tree.map_with_path(cut, kernel)


@functools.cache  # So that it logs once.
def _blocks(config: SplashConfig, length: int) -> dict[str, int]:
    """Gives each block size, cut down until it divides the length, or the block that it is a part of."""
    names = ["q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute"]
    if not config.sa_use_fused_bwd_kernel and not config.use_tokamax_splash:
        names += ["q_dq", "kv_dq"]
    blocks: dict[str, int] = {}
    for name in (f"block_{name}" for name in names):
        whole = blocks.get(name.removesuffix("_compute"), length)
        asked = max(getattr(config, f"sa_{name}"), _LANES)
        blocks[name] = max(size for size in range(_LANES, min(asked, whole) + 1, _LANES) if whole % size == 0)
    changed = [f"sa_{name}={size}" for name, size in blocks.items() if size != getattr(config, f"sa_{name}")]
    if changed:
        logger.info("Attention blocks, cut to divide %d tokens: %s", length, " ".join(changed))
    return blocks
