"""DeepSeek-V4's attention, to a window of tokens and to compressed entries of the text before it."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.specs.compressed import CompressedSpec
from maxmoe.config.specs.layer import LayerSpec
from maxmoe.kernels.sparse.interface import Keys, Values
from maxmoe.model.layers import rope
from maxmoe.model.layers.basic import project, rms_norm
from maxmoe.model.layers.context import Context, Sequences
from maxmoe.model.layers.mixers.attention import split_heads
from maxmoe.model.layers.mixers.cache import NamedCaches, TokenEntries
from maxmoe.model.layers.mixers.key_heads import require_whole_heads
from maxmoe.model.layers.mixers.mixer import AuxiliaryLosses, Footprint, Mixer
from maxmoe.model.layers.mixers.sparse.compressor import CompressedIndexer, Compressor
from maxmoe.model.layers.mixers.sparse.footprint import sparse_footprint
from maxmoe.model.layers.mixers.sparse.indexed import ENTRIES, sparse_kernel
from maxmoe.model.layers.mixers.sparse.indexer import INDEXER_LOSS, index_multiply_adds, mean_count
from maxmoe.model.layers.weights import WeightInfo, declare, matrix, norm_scale, without_adapter
from maxmoe.parallel.layout import Layout


class CompressedAttention(Mixer):
    """One softmax covers the window, a sink, and all compressed entries or those that an indexer chooses.

    An entry is its own value, so each result is rotated back by its query's position.
    """

    spec: CompressedSpec

    def __init__(self, context: Context, spec: CompressedSpec) -> None:
        super().__init__(context, spec)
        results = spec.query_heads * spec.size
        if spec.query_rank:
            self.query_down = matrix(spec.width, spec.query_rank, ("embed_attn", "q_lora_up_proj"))
            self.query_norm = norm_scale(spec.query_rank, spec.has_zero_centered_norms)
        self.query = matrix(spec.query_rank or spec.width, results, ("q_lora", "q_heads"))
        self.kv_down = matrix(spec.width, spec.size, ("embed_attn", "kv_lora_up_proj"))
        self.kv_norm = norm_scale(spec.size, spec.has_zero_centered_norms)
        self.sinks = declare((spec.query_heads,), WeightInfo(("q_heads",), 0, 0, is_precise=True))
        if narrow := spec.groups * spec.group_rank:
            # Each group has its own columns. PEFT would take them for one matrix, and so LoRA leaves them.
            self.out_groups = without_adapter(matrix(results // spec.groups, narrow, ("embed_attn", "q_heads")))
        self.out = matrix(narrow or results, spec.width, ("heads", "embed_attn"))
        self.compressor = Compressor(context, spec, spec.size, "compressed entries") if spec.rate else None
        self.indexer = CompressedIndexer(context, spec.indexer, spec) if spec.indexer else None

    def declare_cache(self) -> NamedCaches:
        compressed = self.compressor.declare_cache() if self.compressor else {}
        indexed = self.indexer.declare_cache() if self.indexer else {}
        return {ENTRIES: TokenEntries(1, self.spec.size)} | compressed | indexed

    def __call__(self, x_BLD: jax.Array, sequences: Sequences, layer: LayerSpec) -> tuple[jax.Array, AuxiliaryLosses]:
        context = self.context
        spec = self.spec
        kernel = sparse_kernel(context, spec)
        past = sequences.earlier_tokens(context.layout)
        attend = functools.partial(kernel.attend, values=Values(0, spec.size), sinks_H=self.sinks[...])
        rotated = functools.partial(rope.rotate_last, layer.rope, size=spec.rotary)

        query_input = x_BLD
        if spec.query_rank:
            narrow = checkpoint_name(project(context, x_BLD, self.query_down), "query_wa_proj")
            query_input = rms_norm(context, narrow, self.query_norm)
        query = split_heads(checkpoint_name(project(context, query_input, self.query), "query_proj"), spec.size)
        query = rotated(rms_norm(context, query, jnp.full(spec.size, spec.size**-0.5)), past.positions_BL)
        entry = rms_norm(context, checkpoint_name(project(context, x_BLD, self.kv_down), "key_proj"), self.kv_norm)
        tables = [past.entries(ENTRIES, rotated(entry[:, :, None], past.positions_BL)).last(layer.window)]
        if self.compressor:
            tables.append(self.compressor(x_BLD, past, layer.rope))

        def shares(query: jax.Array, tables: list[Keys]) -> jax.Array:
            return jnp.asarray(attend(query, tables, with_shares=True).shares_TC)

        reported = {}
        learns = False
        if indexer := self.indexer:
            index = indexer(x_BLD, query_input, past, layer.rope)
            if context.losses.warms_up_indexers:
                reported[INDEXER_LOSS] = indexer.warm_up_loss(kernel, index, shares, query, tables, sequences)
            else:
                listed = indexer.choose(kernel, index, past)
                tables[-1] = tables[-1].only(listed)
                index = index._replace(keys=index.keys.only(listed))
                learns = context.losses.indexer_loss_scaling_factor > 0
        found = attend(query, tables, with_shares=learns)
        if indexer and found.shares_TC is not None:
            reported[INDEXER_LOSS] = indexer.loss(kernel, index, found.shares_TC, sequences)
        return self._output(rotated(found.out_THV, -past.positions_BL)), reported

    def _output(self, attended_BLHV: jax.Array) -> jax.Array:
        results = attended_BLHV.reshape(*attended_BLHV.shape[:2], -1)
        if self.spec.groups:
            by_group = split_heads(self.out_groups[...], self.spec.group_rank)
            narrow = jnp.einsum("blgi,igr->blgr", split_heads(results, len(by_group)), by_group)
            results = narrow.reshape(*results.shape[:2], -1)
        return project(self.context, results, self.out)

    # ---- Planning

    def check_layout(self, layout: Layout, length: int) -> None:
        require_whole_heads("base_num_query_heads", self.spec.query_heads, layout)
        require_whole_heads("o_groups", self.spec.groups, layout)

    def multiply_adds(self, length: int, window: int) -> float:
        spec = self.spec
        entries = length // spec.rate if spec.rate else 0
        most = spec.indexer.count if spec.indexer and not self.context.losses.warms_up_indexers else 0
        of_indexer = index_multiply_adds(spec.indexer, entries, self.context) if spec.indexer else 0
        return 2 * spec.query_heads * spec.size * (mean_count(length, window) + mean_count(entries, most)) + of_indexer

    def footprint(self, layout: Layout, length: int, item_bytes: int) -> Footprint:
        spec = self.spec
        shape = spec.sparse_shape()
        found = sparse_footprint(self.context, layout, length, item_bytes, shape, spec.indexer, self.declare_cache())
        saved = found.saved | {"query_wa_proj": spec.query_rank * item_bytes}
        # The queries are kept before their norm and after it, and the results before they are rotated back and after.
        saved["normed and rotated"] = saved["query_proj"] + saved["context"]
        return found._replace(saved=saved)
