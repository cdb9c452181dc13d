"""Impossible combinations of the keys of indexers, residual streams and n-gram embeddings."""

from collections.abc import Iterator

from maxmoe.config.parsing.conditions import Conflict
from maxmoe.config.schema import Config
from maxmoe.config.sections.step import INDEXER_STAGE_KEYS


def sparse_conflicts(config: Config) -> Iterator[Conflict]:
    model = config.model
    paths = {"mhc_expansion_rate": model.mhc_expansion_rate > 1, "hc_count": model.hc_count > 1}
    paths["use_layer_scale"] = model.use_layer_scale
    if len(asked := tuple(filter(paths.get, paths))) > 1:
        yield asked, "each is a residual path of its own. Choose one."
    if config.heads.use_indexer:
        yield from _indexer_conflicts(config)
    if model.use_ple_layer:
        yield from _ngram_conflicts(config)


def _indexer_conflicts(config: Config) -> Iterator[Conflict]:
    indexers = config.spec.indexers
    if not indexers:
        yield (
            ("use_indexer", "attention_type"),
            "no layer can have an indexer. It needs attention without the sliding window, or sparse_compress_ratio "
            "among compress_ratios.",
        )
    elif indexers[0].is_borrowed:
        yield ("index_share_pattern",), "the first layer of sparse attention has no indexer before it to share."
    if config.heads.use_index_share and "compressed" in config.heads.mixers:
        yield ("use_index_share", "attention_type"), "compressed attention shares no indexer."
    if config.objective.warms_up_indexers:
        for key in ("enable_lora", "use_dpo", "use_grpo", "teacher_overrides"):
            if getattr(config, key):
                yield (*INDEXER_STAGE_KEYS, key), "that is the indexers' warm-up, in which nothing else learns."


def _ngram_conflicts(config: Config) -> Iterator[Conflict]:
    model = config.model
    if max(model.ple_layer_id) >= model.base_num_decoder_layers:
        yield ("ple_layer_id", "base_num_decoder_layers"), "there is no such layer. They count from 0."
    if model.ple_eos_token_id >= model.vocab_size:
        yield ("ple_eos_token_id", "vocab_size"), "there is no such id."
    for spec in config.spec.ngrams[-1:]:
        if spec.width % len(spec.sizes):
            yield ("ple_embed_dim", "ngram_size", "heads_per_ngram"), f"{len(spec.sizes)} heads must divide the width."
        if spec.rows >= 2**31:
            yield ("ngram_vocab_size_base", "heads_per_ngram"), f"a layer's tables may have {2**31 - 1:,} rows at most."
