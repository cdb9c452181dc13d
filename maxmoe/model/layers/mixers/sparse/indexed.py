"""Grouped-query and latent attention over only the tokens that an indexer has chosen."""

import functools
import logging

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.mixers import AttentionSpec, IndexerSpec, LatentSpec, MixerSpec
from maxmoe.kernels.attention.ring import has_ring
from maxmoe.kernels.attention.visibility import Visibility
from maxmoe.kernels.pallas.indexing import padded
from maxmoe.kernels.sparse.interface import Keys, SparseKernel, Values
from maxmoe.kernels.sparse.selection import SparseChoice
from maxmoe.model.layers.context import Context, Sequences
from maxmoe.model.layers.mixers.attention import Attention
from maxmoe.model.layers.mixers.cache import NamedCaches
from maxmoe.model.layers.mixers.grouped_query import GroupedQueryAttention
from maxmoe.model.layers.mixers.latent import LatentAttention
from maxmoe.model.layers.mixers.mixer import MAX_LOGITS, SELECTION, AuxiliaryLosses, Footprint
from maxmoe.model.layers.mixers.sparse.blocks import BlockIndexer
from maxmoe.model.layers.mixers.sparse.footprint import sparse_footprint
from maxmoe.model.layers.mixers.sparse.indexer import (
    INDEXER_LOSS,
    Indexer,
    index_multiply_adds,
    mean_count,
    tokens_of_blocks,
)
from maxmoe.model.layers.mixers.sparse.lightning import LightningIndexer
from maxmoe.parallel.collectives import gather, own_part
from maxmoe.parallel.layout import Layout

logger = logging.getLogger(__name__)

ENTRIES = "entries"  # The name of the cache of each token's key and value.


def sparse_kernel(context: Context, spec: MixerSpec) -> SparseKernel:
    shape = spec.sparse_shape()
    assert shape
    if has_ring(context.layout):
        _say_that_no_ring_is_used()
    return SparseChoice(context.layout.target, shape).chosen()


@functools.cache
def _say_that_no_ring_is_used() -> None:
    logger.info("Sparse attention may choose any key, so it gathers its entries and uses no ring.")


class Indexed(Attention):
    """Makes a kind of attention sparse. It attends to the entries as they are, so MLA's are never expanded."""

    def __init__(self, context: Context, spec: AttentionSpec) -> None:
        super().__init__(context, spec)
        assert spec.indexer
        self.index_spec: IndexerSpec = spec.indexer
        self.block = max(spec.indexer.block, 1)
        self.indexer = None if spec.indexer.is_borrowed else self._new_indexer(spec.indexer)

    def _new_indexer(self, index: IndexerSpec) -> Indexer:
        spec = self.spec
        if index.block:
            return BlockIndexer(self.context, index, spec.width, spec.sizes.rotary, spec.has_zero_centered_norms)
        query_rank = spec.query_rank if isinstance(spec, LatentSpec) else 0
        return LightningIndexer(self.context, index, spec.width, query_rank or spec.width, spec.sizes.rotary)

    def declare_cache(self) -> NamedCaches:
        return {ENTRIES: self.entry_size(self.context.layout)} | (self.indexer.declare_cache() if self.indexer else {})

    def __call__(self, x_BLD: jax.Array, sequences: Sequences, layer: LayerSpec) -> tuple[jax.Array, AuxiliaryLosses]:
        context = self.context
        tensor_axes = context.layout.tensor_axes
        kernel = sparse_kernel(context, self.spec)
        past = sequences.earlier_tokens(context.layout)
        shape = self.spec.entry_shape()
        attend = functools.partial(
            kernel.attend, values=Values(shape.value_start, shape.value_size), sinks_H=self._sink_scores
        )
        query, entries = self.inputs(x_BLD, past.positions_BL, layer.rope)
        query = self.for_entries(jax.lax.collapse(checkpoint_name(query, "query_proj"), 0, 2))
        query = query.reshape(*x_BLD.shape[:2], *query.shape[1:])
        tokens = past.entries(ENTRIES, checkpoint_name(jnp.concatenate(entries, axis=-1), "key_proj"))
        indexer = self.indexer
        index = indexer(x_BLD, self.query_input(x_BLD), past, layer.rope) if indexer else None

        if context.losses.warms_up_indexers:
            output, reported = super().__call__(x_BLD, sequences, layer)
            if indexer and index:
                blocks = index.keys.most

                def shares(query: jax.Array, tables: list[Keys]) -> jax.Array:
                    return self._by_block(attend(query, tables, with_shares=True).shares_TC, blocks)

                reported[INDEXER_LOSS] = indexer.warm_up_loss(kernel, index, shares, query, [tokens], sequences)
            return output, reported

        reported = {}
        if indexer and index:
            listed = indexer.choose(kernel, index, past)
            if sequences.selection_BLC is not None:
                reported[SELECTION] = padded(own_part(listed, 1, tensor_axes), self.index_spec.count)
        else:
            assert sequences.selection_BLC is not None
            listed = gather(sequences.selection_BLC[..., : max(tokens.most // self.block, 1)], ((), tensor_axes))
        learns = bool(indexer and context.losses.indexer_loss_scaling_factor)
        found = attend(query, [tokens_of_blocks(tokens, listed, self.block)], with_shares=learns)
        if indexer and index and learns:
            chosen = index._replace(keys=index.keys.only(listed))
            by_block = self._by_block(found.shares_TC, listed.shape[2])
            reported[INDEXER_LOSS] = indexer.loss(kernel, chosen, by_block, sequences)
        if context.reports_logits:
            visibility = Visibility(sequences.segment_ids_BS, context.layout.context_axes)
            reported[MAX_LOGITS] = self._max_logits(found.peaks_TH, visibility)
        attended = self.from_entries(jax.lax.collapse(found.out_THV, 0, 2))
        return self._output(attended.reshape(*x_BLD.shape[:2], *attended.shape[1:]), x_BLD), reported

    def _by_block(self, shares_BLC: jax.Array | None, blocks: int) -> jax.Array:
        """Sums the shares of each block's tokens."""
        assert shares_BLC is not None
        in_blocks = padded(shares_BLC[..., : blocks * self.block], blocks * self.block)
        return in_blocks.reshape(*in_blocks.shape[:2], blocks, self.block).sum(axis=3)

    # ---- Planning

    def multiply_adds(self, length: int, window: int) -> float:
        of_indexer = index_multiply_adds(self.index_spec, length // self.block, self.context) if self.indexer else 0
        if self.context.losses.warms_up_indexers:
            return super().multiply_adds(length, window) + of_indexer
        shape = self.spec.entry_shape()
        keys = mean_count(length, self.index_spec.count * self.block)
        return shape.query_heads * (shape.key_size + shape.value_size) * keys + of_indexer

    def footprint(self, layout: Layout, length: int, item_bytes: int) -> Footprint:
        dense = super().footprint(layout, length, item_bytes)
        caches = {ENTRIES: self.entry_size(layout)} | (self.indexer.declare_cache() if self.indexer else {})
        index = self.index_spec if self.indexer else None
        sparse = sparse_footprint(self.context, layout, length, item_bytes, self.spec.entry_shape(), index, caches)
        if self.context.losses.warms_up_indexers:
            return dense._replace(working=max(dense.working, sparse.working), cached=sparse.cached)
        others = {name: size for name, size in dense.saved.items() if name not in ("key_proj", "value_proj", "scores")}
        if isinstance(self.spec, LatentSpec):  # It keeps its queries and results on both sides of the expansion.
            others["expanded"] = dense.saved["query_proj"] + dense.saved["context"]
        return sparse._replace(saved=others | sparse.saved)


class IndexedGroupedQuery(Indexed, GroupedQueryAttention):
    """Sparse grouped-query attention, as in Qwen4."""


class IndexedLatent(Indexed, LatentAttention):
    """Sparse latent attention, as in DeepSeek-V3.2 and GLM-5."""
