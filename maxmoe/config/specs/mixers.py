"""The specs of mixers. A mixer is the half of a layer that lets tokens see one another, such as attention."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from maxmoe.config.parsing.conditions import Conflict
from maxmoe.config.sections.architecture import AttentionConfig, RopeConfig


class HeadSizes(NamedTuple):
    """The sizes of one head of softmax attention."""

    key: int
    value: int
    rotary: int  # RoPE rotates this many of a key's elements.


class AttentionShape(NamedTuple):
    """The sizes and options of one layer's softmax attention, by which its kernel is chosen and checked."""

    query_heads: int
    key_heads: int  # These are the heads of keys and of values. Runs of query heads share one.
    key_size: int
    value_size: int
    window: int = 0  # A query sees this many keys, or all of them if it is 0.
    has_sinks: bool = False
    soft_cap: float = 0.0  # Scores are capped by tanh at this value, unless it is 0.
    has_value_in_key: bool = False  # In MLA's cache, the value is the first part of the key.


class SparseShape(NamedTuple):
    """The sizes of one layer's attention to listed keys, by which its kernel is chosen and checked."""

    query_heads: int
    key_heads: int
    key_size: int
    value_start: int  # An entry starts with its key, and has its value from this column on.
    value_size: int
    index_heads: int = 0
    index_size: int = 0

    @property
    def entry_width(self) -> int:
        return max(self.key_size, self.value_start + self.value_size)


@dataclass(frozen=True)
class IndexerSpec:
    """The part of sparse attention that chooses the keys for each query."""

    heads: int
    size: int
    count: int  # It chooses this many of its keys.
    block: int = 0  # Unless it is 0, the indexer is Qwen's, in which a key stands for this many tokens.
    is_interleaved: bool = False  # Its RoPE then pairs neighbours.
    is_borrowed: bool = False  # The layer then has no indexer, and takes the choice of the last layer that has one.

    @classmethod
    def of_layer(cls, keys: AttentionConfig, layer: int) -> "IndexerSpec | None":
        """Gives that of a layer of grouped-query or latent attention."""
        if not keys.use_indexer or keys.slides(layer):
            return None
        block = keys.index_select_block_size
        is_borrowed = keys.use_index_share and keys.index_share_pattern[layer % len(keys.index_share_pattern)] == "S"
        count = keys.indexer_topk // max(block, 1)
        return cls(keys.indexer_n_heads, keys.indexer_head_dim, count, block, keys.indexer_rope_interleave, is_borrowed)


@dataclass(frozen=True)
class MixerSpec:
    """The sizes and settings of one layer's mixer. Each kind of mixer subclasses it, and has a row in MIXERS."""

    # A subclass of `Mixer`, or where to import one from, as "module:Class".
    implementation: ClassVar[str | type]

    name: str  # Its name in MIXERS.
    width: int
    has_zero_centered_norms: bool

    @classmethod
    def read_keys(cls, keys: AttentionConfig, layer: int) -> dict[str, Any]:
        """Gives the values of the subclass's own fields, for the layer with this number."""
        return {}

    @property
    def built_by(self) -> str | type:
        """The class that computes this mixer, or where to import it from."""
        return self.implementation

    @property
    def index(self) -> IndexerSpec | None:
        """The spec of its indexer, if it has one or borrows one."""
        return None

    def rotation(self, of_layer: RopeConfig) -> RopeConfig:
        """Gives the RoPE that a layer with this mixer has."""
        return of_layer

    def conflicts(self) -> Iterator[Conflict]:
        """Names the keys whose values this mixer cannot have."""
        yield from ()

    def attention_shape(self, window: int) -> AttentionShape | None:
        """Gives the shape for which the mixer needs an attention kernel, if it needs one."""
        return None

    def cached_attention_shape(self, window: int) -> AttentionShape | None:
        """Gives the shape in which the mixer attends to the generation engine's cache, if it does."""
        return None if self.sparse_shape() else self.attention_shape(window)

    def sparse_shape(self) -> SparseShape | None:
        """Gives the shape for which the mixer needs a kernel of sparse attention, if it needs one."""
        return None


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    """What every kind of softmax attention has."""

    sparse_implementation: ClassVar[str]  # It takes the place of `implementation` in a layer with an indexer.

    query_heads: int
    key_heads: int  # The heads of keys and values that the attention kernel sees.
    sizes: HeadSizes
    soft_cap: float  # It bounds the scores, unless it is 0.
    has_bias: bool
    has_output_bias: bool
    has_sinks: bool
    has_output_gate: bool
    indexer: IndexerSpec | None = field(default=None, kw_only=True)

    @classmethod
    def read_keys(cls, keys: AttentionConfig, layer: int) -> dict[str, Any]:
        return {
            "query_heads": keys.base_num_query_heads,
            "soft_cap": keys.attn_logits_soft_cap,
            "has_bias": keys.attention_bias,
            "has_output_bias": keys.attention_bias and keys.attention_out_bias,
            "has_sinks": keys.attention_sink,
            "has_output_gate": keys.gated_attention,
            "indexer": IndexerSpec.of_layer(keys, layer),
        }

    @property
    def built_by(self) -> str | type:
        return self.sparse_implementation if self.indexer else self.implementation

    @property
    def index(self) -> IndexerSpec | None:
        return self.indexer

    def entry_shape(self) -> SparseShape:
        """Gives the shape of attention to the entries that the mixer keeps of each token."""
        return SparseShape(self.query_heads, self.key_heads, self.sizes.key, self.sizes.key, self.sizes.value)

    def sparse_shape(self) -> SparseShape | None:
        indexer = self.indexer
        return self.entry_shape()._replace(index_heads=indexer.heads, index_size=indexer.size) if indexer else None

    def conflicts(self) -> Iterator[Conflict]:
        if self.indexer and self.soft_cap:
            yield ("attn_logits_soft_cap", "use_indexer"), "sparse attention has no soft cap."
        if self.indexer and not self.indexer.count:
            yield ("indexer_topk", "index_select_block_size"), "that leaves no block to choose."

    def attention_shape(self, window: int) -> AttentionShape:
        sizes = self.sizes
        return AttentionShape(
            self.query_heads, self.key_heads, sizes.key, sizes.value, window, self.has_sinks, self.soft_cap
        )


@dataclass(frozen=True)
class GroupedQuerySpec(AttentionSpec):
    """Attention in which runs of query heads share a head of keys and values."""

    implementation = "maxmoe.model.layers.mixers.grouped_query:GroupedQueryAttention"
    sparse_implementation = "maxmoe.model.layers.mixers.sparse.indexed:IndexedGroupedQuery"

    score_scale: float
    qk_norm: str  # Queries and keys are normed by "head", as one "row" of all heads, or not at all if it is empty.
    clip: float | None  # It bounds queries, keys and values.
    has_value_norm: bool
    shares_key_projection: bool  # Its values then come from the projection of its keys.
    has_global_sizes: bool  # Its sizes are those of the keys for layers without the window. It has a stack of its own.

    @classmethod
    def read_keys(cls, keys: AttentionConfig, layer: int) -> dict[str, Any]:
        is_global = not keys.slides(layer)
        keys = keys.of_global_layers() if is_global else keys
        return super().read_keys(keys, layer) | {
            "key_heads": keys.base_num_kv_heads,
            "sizes": HeadSizes(keys.head_dim, keys.head_dim, keys.rotary_size),
            "score_scale": keys.score_scale,
            "qk_norm": ("row" if keys.qk_norm_across_heads else "head") if keys.use_qk_norm else "",
            "clip": None if keys.clip_qkv == -1 else keys.clip_qkv,
            "has_value_norm": keys.use_value_norm,
            "shares_key_projection": is_global and keys.share_kv_projections,
            "has_global_sizes": is_global and bool(keys.global_head_dim or keys.global_num_kv_heads),
        }

    def conflicts(self) -> Iterator[Conflict]:
        yield from super().conflicts()
        heads_keys = ("base_num_kv_heads", *["global_num_kv_heads"] * self.has_global_sizes)
        size_keys = ("head_dim", *["global_head_dim"] * self.has_global_sizes)
        if self.query_heads % self.key_heads:
            yield ("base_num_query_heads", *heads_keys), "query heads must be a multiple of KV heads."
        rotary = self.sizes.rotary
        if rotary == self.sizes.key and rotary % 2:
            yield size_keys, "RoPE rotates pairs, so this must be even."
        elif rotary % 2 or not rotary:
            yield ("partial_rotary_factor", *size_keys), f"RoPE rotates pairs, and their product is {rotary}."


@dataclass(frozen=True)
class LatentSpec(AttentionSpec):
    """DeepSeek's multi-head latent attention (MLA)."""

    implementation = "maxmoe.model.layers.mixers.latent:LatentAttention"
    sparse_implementation = "maxmoe.model.layers.mixers.sparse.indexed:IndexedLatent"

    query_rank: int  # Queries expand from a latent of this size, unless it is 0.
    kv_rank: int

    @classmethod
    def read_keys(cls, keys: AttentionConfig, layer: int) -> dict[str, Any]:
        rotary = keys.qk_rope_head_dim
        return super().read_keys(keys, layer) | {
            "key_heads": keys.base_num_query_heads,
            "sizes": HeadSizes(keys.qk_nope_head_dim + rotary, keys.v_head_dim, rotary),
            "query_rank": keys.q_lora_rank,
            "kv_rank": keys.kv_lora_rank,
        }

    def entry_shape(self) -> SparseShape:
        return SparseShape(self.query_heads, 1, self.kv_rank + self.sizes.rotary, 0, self.kv_rank)

    def cached_attention_shape(self, window: int) -> AttentionShape | None:
        latent = self.attention_shape(window)._replace(key_heads=1, value_size=self.kv_rank, has_value_in_key=True)
        return None if self.indexer else latent._replace(key_size=self.kv_rank + self.sizes.rotary)

    def conflicts(self) -> Iterator[Conflict]:
        yield from super().conflicts()
        if self.sizes.rotary % 2:
            yield ("qk_rope_head_dim",), "RoPE rotates pairs, so this must be even."
