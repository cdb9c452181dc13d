"""The families of `model_type=qwen4_moe` and `qwen4_moe_text`."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Self

import numpy as np

from maxmoe.config.groups.model import Architecture
from maxmoe.config.specs.layer import LayerSpec
from maxmoe.hf.families.multimodal import WithTowers
from maxmoe.hf.families.names import Outputs, Place, Shape, fused
from maxmoe.hf.families.qwen3_5_moe import Qwen35Moe, Qwen35MoeText
from maxmoe.hf.families.settings import Key, Settings
from maxmoe.io.errors import InputError

_MOST_TABLE_PARTS = 512
_PART = re.compile(r"(.*\.ngram_embedding)\.shard_(\d+)\.weight")


def _reader(ours: str, theirs: str) -> dict[str, str]:
    parts = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    return {f"{ours}/reader/{name}": f"{theirs}.{module}" for name, module in parts.items()}


class Qwen4MoeText(Qwen35MoeText):
    """The text model of Qwen4: Qwen3.5 with sparse attention, gated residual streams and n-gram embeddings."""

    model_type = "qwen4_moe_text"
    architecture = "Qwen4MoeForCausalLM"
    settings = {
        **Qwen35MoeText.settings,
        "num_experts": Key("num_experts", 512),
        "num_experts_per_tok": Key("num_experts_per_tok", 10),
        "norm_topk_prob": Key("norm_topk_prob", True, if_null=False),
        "output_gate_type": Key("gdn_output_gate_activation", "silu", if_null="silu"),
        "hc_count": Key("hc_count", 4),
        "hc_lowrank": Key("hc_lowrank", 320),
        "indexer_n_heads": Key("indexer_n_heads", 4),
        "indexer_head_dim": Key("indexer_head_dim", 256),
        "indexer_budget": Key("indexer_topk", 2048),
        "indexer_compress_ratio": Key("index_select_block_size", 4),
    }
    _settings_of_ngrams = {
        "ple_embed_dim": Key("ple_embed_dim", -1, if_null=-1),
        "ple_conv_kernel_size": Key("ple_conv_kernel_size", 4),
        "ngram_size": Key("ngram_size", 3),
        "heads_per_ngram": Key("heads_per_ngram", 8),
        "ngram_vocab_size_base": Key("ngram_vocab_size_base", 20_000_000),
        "make_ngram_vocab_size_divisible_by": Key("make_ngram_vocab_size_divisible_by", 128),
        "seed": Key("ple_seed", 1234),
    }
    settings |= _settings_of_ngrams
    allowed = Qwen35MoeText.allowed | {"norm_topk_prob": (True, False), "indexer_kv_heads": (1,)}

    outer_tensors = {name: f"{module}.weight" for name, module in _reader("residual", "hyper_connection_mixer").items()}
    modules = {
        **Qwen35MoeText.modules,
        **_reader("attention_connection", "attn_hyper_connection"),
        **_reader("mlp_connection", "mlp_hyper_connection"),
        "attention_connection/gains": "attn_hyper_connection.block_inject_weight",
        "mlp_connection/gains": "mlp_hyper_connection.block_inject_weight",
        "attention/indexer/query_norm": "self_attn.indexer.q_layernorm",
        "attention/indexer/key_norm": "self_attn.indexer.k_layernorm",
        **{f"ngrams/{name}": f"ple.{name}_proj" for name in ("key", "value")},
        **{f"ngrams/{name}_norm": f"ple.norm_{name}" for name in ("key", "query", "conv")},
        "ngrams/conv": "ple.conv1d",
    }
    packed_formats = ()
    _table_parts: Mapping[str, list[int]] | None = None  # The rows of each part of a folder's tables, by their module.

    def read(self, theirs: Settings) -> Settings:
        kinds = [x.replace("indexed", "full") for x in theirs.get("layer_types") or ()]
        ours = super().read(theirs | {"layer_types": kinds})
        ours["use_indexer"] = "global" in ours["mixer_pattern"]
        if not theirs.get("ple_layer_ids"):
            of_ngrams = {key.name for key in self._settings_of_ngrams.values()}
            return {name: value for name, value in ours.items() if name not in of_ngrams}
        if (end := theirs.get("eos_token_id")) in (None, []):
            raise InputError("ple_layer_ids needs eos_token_id.")
        layers = sorted({number - 1 for number in theirs["ple_layer_ids"]})
        return ours | {"use_ple_layer": True, "ple_layer_id": layers, "ple_eos_token_id": int(np.ravel(end)[0])}

    def write(self, config: Architecture) -> Settings:
        theirs = super().write(config)
        theirs["layer_types"] = [kind.replace("full", "indexed") for kind in theirs["layer_types"]]
        theirs |= {"indexer_kv_heads": 1, "indexer_compress_ratio": max(config.heads.index_select_block_size, 1)}
        if not (ngrams := config.spec.ngrams):
            return {name: value for name, value in theirs.items() if name not in self._settings_of_ngrams}
        return theirs | {
            "ple_layer_ids": [layer.number + 1 for layer in config.spec.layers if layer.spec.ngrams],
            "ple_embed_dim": ngrams[0].width,
            "eos_token_id": ngrams[0].end_id,
            "split_ngram_parts": _parts_of(config),
        }

    def obstacles(self, config: Architecture) -> Iterator[str]:
        heads = config.heads
        yield from super().obstacles(config)
        if config.model.hc_count == 1:
            yield "hc_count=1"
        if config.model.logit_scale != 1:
            yield "normalize_embedding_logits=True"
        if heads.indexer_topk % max(heads.index_select_block_size, 1):
            yield "an indexer_topk that index_select_block_size does not divide"
        if heads.indexer_head_dim < heads.rotary_size:
            yield "an indexer_head_dim below the rotated part of a head"
        if any(x.spec.ngrams and x.spec.mixer and x.spec.mixer.index for x in config.spec.layers):
            yield "a ple_layer_id that has softmax attention"

    def layer_modules(self, config: Architecture, spec: LayerSpec) -> Mapping[str, str | Outputs]:
        size = config.heads.indexer_head_dim
        sizes = {"queries": config.heads.indexer_n_heads * size, "keys": size}
        of_indexer = fused("self_attn.indexer.index_qk_proj", sizes, owner="attention/indexer")
        return {**super().layer_modules(config, spec), **of_indexer}

    def as_stored(self, tensors: Collection[str]) -> Self:
        stored = super().as_stored(tensors)
        parts = sorted((match[1], int(match[2]), name) for name in tensors if (match := _PART.fullmatch(name)))
        assert isinstance(tensors, Mapping)
        by_table = itertools.groupby(parts, lambda part: part[0])
        stored._table_parts = {table: [tensors[name][0] for *_, name in of_table] for table, of_table in by_table}
        return stored

    def in_memory(self) -> Self:
        loaded = super().in_memory()
        loaded._table_parts = {}
        return loaded

    def _ngram_modules(self, config: Architecture) -> list[str]:
        return [f"{self.prefix}layers.{x.number}.ple.ple_embedding" for x in config.spec.layers if x.spec.ngrams]

    def other_places(self, config: Architecture, weight: str, shape: Shape) -> Iterator[Place]:
        """A table of n-grams is published in parts, each of which has some of its rows."""
        if not weight.startswith("ngram_tables/"):
            yield from super().other_places(config, weight, shape)
        module = f"{self._ngram_modules(config)[int(weight.rpartition('/')[2])]}.ngram_embedding"
        if self._table_parts is None:
            edges = [shape[0] * part // _parts_of(config) for part in range(_parts_of(config))]
        elif module in self._table_parts:
            edges = list(itertools.accumulate(self._table_parts[module][:-1], initial=0))
        else:
            yield Place(weight, (), f"{module}.weight", shape)
            return
        for part, (first, end) in enumerate(itertools.pairwise([*edges, shape[0]])):
            yield Place(weight, (), f"{module}.shard_{part}.weight", (end - first, shape[1]), rows=range(first, end))

    def constants(self, config: Architecture) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for module, spec in zip(self._ngram_modules(config), config.spec.ngrams, strict=True):
            values = {"layer_multipliers": spec.multipliers, "ngram_heads_vocab_sizes": spec.sizes}
            values["ngram_heads_offsets"] = tuple(spec.first_rows)
            found |= {f"{module}.{name}": np.array(x, np.int64) for name, x in values.items()}
        return found


def _parts_of(config: Architecture) -> int:
    """Gives the number of parts in which each table is exported, so that no part of a large one is over a gigabyte."""
    return max(min(_MOST_TABLE_PARTS, -(-spec.rows // 2**20)) for spec in config.spec.ngrams)


class Qwen4Moe(WithTowers, Qwen4MoeText):
    """Qwen4 with its vision tower."""

    model_type = "qwen4_moe"
    text_model_type = Qwen4MoeText.model_type
    architecture = "Qwen4MoeForConditionalGeneration"
    prefix = Qwen35Moe.prefix
    other_prefixes = ()
    carried_tensors = Qwen35Moe.carried_tensors
