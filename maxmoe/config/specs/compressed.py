"""The spec of DeepSeek-V4's attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from maxmoe.config.parsing.conditions import Conflict
from maxmoe.config.sections.architecture import AttentionConfig, RopeConfig
from maxmoe.config.specs.mixers import IndexerSpec, MixerSpec, SparseShape

# These keys belong to the other kinds of attention.
_LACKING = ("attn_logits_soft_cap", "attention_bias", "gated_attention")


@dataclass(frozen=True)
class CompressedSpec(MixerSpec):
    """Attention to a window of tokens, and to entries that each pool a run of earlier ones. It always has sinks.

    All heads share one entry, which is both their key and their value.
    """

    implementation = "maxmoe.model.layers.mixers.sparse.compressed:CompressedAttention"

    query_heads: int
    size: int
    rotary: int  # RoPE rotates this many of a head's last elements.
    query_rank: int  # Queries expand from a latent of this size, unless it is 0.
    groups: int  # Unless it is 0, the heads' results are projected in this many groups before the output.
    group_rank: int
    rate: int  # A compressed entry stands for this many tokens. With 0 the layer has none.
    overlaps: bool  # An entry then also pools the run before its own.
    indexer: IndexerSpec | None
    lacking: tuple[str, ...]  # Those keys among `_LACKING` that are set.

    @classmethod
    def read_keys(cls, keys: AttentionConfig, layer: int) -> dict[str, Any]:
        rate = keys.compress_ratios[layer % len(keys.compress_ratios)] if keys.compress_ratios else 0
        overlaps = rate == keys.sparse_compress_ratio
        indexer = IndexerSpec(keys.indexer_n_heads, keys.indexer_head_dim, keys.indexer_topk)
        return {
            "query_heads": keys.base_num_query_heads,
            "size": keys.head_dim,
            "rotary": keys.qk_rope_head_dim,
            "query_rank": keys.q_lora_rank,
            "groups": keys.o_groups,
            "group_rank": keys.o_lora_rank,
            "rate": rate,
            "overlaps": overlaps,
            "indexer": indexer if overlaps and keys.use_indexer else None,
            "lacking": tuple(key for key in _LACKING if getattr(keys, key)),
        }

    @property
    def index(self) -> IndexerSpec | None:
        return self.indexer

    def rotation(self, of_layer: RopeConfig) -> RopeConfig:
        """A layer with compressed entries has a base of its own. One that sees only its window is not stretched."""
        if self.rate:
            return of_layer.model_copy(update={"rope_max_timescale": of_layer.compressed_rope_max_timescale})
        plain = {"rope_type": "default", "rope_linear_scaling_factor": 1.0}
        return of_layer if of_layer.rope_type == "nope" else of_layer.model_copy(update=plain)

    def sparse_shape(self) -> SparseShape:
        index = (self.indexer.heads, self.indexer.size) if self.indexer else ()
        return SparseShape(self.query_heads, 1, self.size, 0, self.size, *index)

    def conflicts(self) -> Iterator[Conflict]:
        if self.rotary % 2 or self.rotary > self.size:
            yield ("qk_rope_head_dim", "head_dim"), "the first must be even, and no larger than the second."
        if self.indexer and self.rotary > self.indexer.size:
            yield ("qk_rope_head_dim", "indexer_head_dim"), "the first must be no larger than the second."
        if bool(self.groups) != bool(self.group_rank):
            yield ("o_groups", "o_lora_rank"), "set both, or neither."
        elif self.groups and self.query_heads * self.size % self.groups:
            yield ("o_groups", "base_num_query_heads"), "the heads must divide evenly into groups."
        for key in self.lacking:
            yield (key, "attention_type"), "compressed attention has no such part."
