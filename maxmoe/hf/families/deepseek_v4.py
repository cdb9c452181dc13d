"""The family of `model_type=deepseek_v4`."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Self

from maxmoe.config.groups.model import Architecture
from maxmoe.config.specs.compressed import CompressedSpec
from maxmoe.hf.families.deepseek import WithSharedExperts
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.names import Experts, Place, SeparateExperts, Shape
from maxmoe.hf.families.rope import read_rope
from maxmoe.hf.families.settings import COMMON, Key, Settings, shortest_period
from maxmoe.io.errors import InputError

_WINDOW, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_USUAL_RATES = {_WINDOW: 0, _SPARSE: 4, _HEAVY: 128}

# The tables below have the names that transformers gives a loaded model. These turn them into the published ones.
_AS_PUBLISHED = {
    r"^model\.": "",
    r"^embed_tokens": "embed",
    r"^lm_head": "head",
    r"^hc_head\.hc_": "hc_head_",
    r"\.(attn|ffn)_hc\.": r".hc_\1_",
    r"\.input_layernorm": ".attn_norm",
    r"\.post_attention_layernorm": ".ffn_norm",
    r"\.self_attn\.": ".attn.",
    r"\.mlp\.": ".ffn.",
    r"\.compressor\.indexer\.(scorer\.)?(?=weights_proj|q_b_proj)": ".indexer.",
    r"\.compressor\.indexer\.": ".indexer.compressor.",
    r"\.compressor\.kv_norm": ".compressor.norm",
    r"\.compressor\.gate_proj": ".compressor.wgate",
    r"\.(q|o)_(a|b)_proj": r".w\1_\2",
    r"\.kv_proj": ".wkv",
    r"\.q_a_norm": ".q_norm",
    r"\.sinks": ".attn_sink",
    r"\.position_bias": ".ape",
    r"\.e_score_correction_bias": ".bias",
    r"\.gate_proj\.": ".w1.",
    r"\.down_proj\.": ".w2.",
    r"\.up_proj\.": ".w3.",
}


def _published(name: str) -> str:
    """Gives a tensor's published name, from any of the spellings that transformers saves."""
    for pattern, replacement in _AS_PUBLISHED.items():
        name = re.sub(pattern, replacement, name)
    return name.replace(".attn.norm.", ".attn.kv_norm.")


def _compressor(ours: str, theirs: str) -> dict[str, str]:
    return {
        f"{ours}/{x}": f"{theirs}.{y}"
        for x, y in {"values": "kv_proj", "scores": "gate_proj", "norm": "kv_norm"}.items()
    }


def _logits(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}/logits/{x}": theirs + y for x, y in {"kernel": "fn", "offset": "base", "scale": "scale"}.items()}


class DeepSeekV4(Family):
    """DeepSeek-V4: compressed attention, hyper-connections, and first layers that route by token id."""

    model_type = "deepseek_v4"
    architecture = "DeepseekV4ForCausalLM"
    settings = {
        **{name: key for name, key in COMMON.items() if name != "intermediate_size"},
        "max_position_embeddings": Key("max_position_embeddings", 1048576),
        "head_dim": Key("head_dim", 512),
        "q_lora_rank": Key("q_lora_rank", 1024),
        "o_groups": Key("o_groups", 8),
        "o_lora_rank": Key("o_lora_rank", 1024),
        "sliding_window": Key("sliding_window_size", 128),
        "index_n_heads": Key("indexer_n_heads", 64),
        "index_head_dim": Key("indexer_head_dim", 128),
        "index_topk": Key("indexer_topk", 512),
        "hc_mult": Key("mhc_expansion_rate", 4),
        "hc_sinkhorn_iters": Key("sinkhorn_iterations", 20),
        "hc_eps": Key("mhc_epsilon", 1e-6),
        "n_routed_experts": Key("num_experts", 256),
        "num_experts_per_tok": Key("num_experts_per_tok", 6),
        "moe_intermediate_size": Key("base_moe_mlp_dim", 2048),
        "scoring_func": Key("routed_score_func", "sqrtsoftplus"),
        "routed_scaling_factor": Key("routed_scaling_factor", 1.5),
        "swiglu_limit": Key("mlp_activations_limit", 10.0),
    }
    fixed = {"attention_type": "compressed", "base_num_kv_heads": 1, "rope_interleave": True}
    fixed |= {"shared_experts": 1, "norm_topk_prob": True, "routed_bias": True}
    allowed = {
        **Family.allowed,
        **dict.fromkeys(["num_key_value_heads", "n_shared_experts"], (1,)),
        **dict.fromkeys(["attention_bias", "mlp_bias"], (False,)),
        "norm_topk_prob": (True,),
        "topk_method": ("noaux_tc",),
    }

    outer_tensors = _logits("residual", "hc_head.hc_")
    modules = {
        **Family.modules,
        "attention/query_down": "self_attn.q_a_proj",
        "attention/query_norm": "self_attn.q_a_norm",
        "attention/query": "self_attn.q_b_proj",
        "attention/kv_down": "self_attn.kv_proj",
        "attention/kv_norm": "self_attn.kv_norm",
        "attention/out_groups": "self_attn.o_a_proj",
        "attention/out": "self_attn.o_b_proj",
        **_compressor("attention/compressor", "self_attn.compressor"),
        **_compressor("attention/indexer/compressor", "self_attn.compressor.indexer"),
        "attention/indexer/queries": "self_attn.compressor.indexer.q_b_proj",
        "attention/indexer/head_weights": "self_attn.compressor.indexer.scorer.weights_proj",
    }
    parameters = {
        "attention/sinks": "self_attn.sinks",
        "attention/compressor/place_scores": "self_attn.compressor.position_bias",
        "attention/indexer/compressor/place_scores": "self_attn.compressor.indexer.position_bias",
        **_logits("attention_connection", "attn_hc."),
        **_logits("mlp_connection", "ffn_hc."),
    }
    shared_expert_modules = WithSharedExperts.shared_expert_modules
    experts: Experts = SeparateExperts()
    # These have no plain matrix, and transformers takes an adapter's final norm for a compressor's.
    refused_by_peft = ("o_a_proj", "attn_hc", "ffn_hc", "compressor", "indexer", "model.norm")
    packed_formats = ()
    float32_weights = ("router/bias", "sinks", "place_scores", "logits/kernel", "logits/offset", "logits/scale")
    carried_tensors = ("mtp.",)  # A prediction layer of another design than ours.
    carried_settings = ("num_nextn_predict_layers",)
    _stored: Mapping[str, str] | None = {}  # A folder's names, by the published ones. With None, nothing is renamed.

    def read(self, theirs: Settings) -> Settings:
        ours = super().read(theirs)
        layers = ours["base_num_decoder_layers"]
        if ours["mhc_expansion_rate"] == 1:
            raise InputError("hc_mult=1 is not supported.")
        kinds = (theirs.get("mlp_layer_types") or ["hash_moe"] * theirs.get("num_hash_layers", 3))[:layers]
        by_id = kinds.count("hash_moe")
        if set(kinds[by_id:]) - {"moe"}:
            raise InputError("mlp_layer_types must name hash_moe for some first layers, and moe for all others.")
        return ours | {"first_num_hash_layers": by_id} | _read_ratios(theirs, layers)

    def read_positions(self, theirs: Settings, context: int) -> Settings:
        size = theirs.get("head_dim", 512)
        share = theirs.get("partial_rotary_factor") or theirs.get("qk_rope_head_dim", size / 8) / size
        given = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
        main = given.get("main", {"rope_theta": theirs.get("rope_theta", 10_000.0), "partial_rotary_factor": share})
        compress = given.get("compress") or {"attention_factor": 1.0} | given | {
            "rope_theta": theirs.get("compress_rope_theta", 160_000.0),
            "partial_rotary_factor": share,
        }
        ours = read_rope({"rope_parameters": compress}, 160_000.0, {}, 1.0, context)
        share = ours.pop("partial_rotary_factor")
        if main.get("rope_type", "default") != "default" or main.get("partial_rotary_factor", 1.0) != share:
            raise InputError("rope_parameters.main must be plain RoPE, on the same part of a head as compress.")
        bases = {"rope_max_timescale": main["rope_theta"], "compressed_rope_max_timescale": ours["rope_max_timescale"]}
        return ours | bases | {"qk_rope_head_dim": int(size * share), "mscale": 1.0}

    def write(self, config: Architecture) -> Settings:
        mixers = [x.spec.mixer for x in config.spec.layers if isinstance(x.spec.mixer, CompressedSpec)]
        kinds = [_SPARSE if mixer.overlaps else _HEAVY if mixer.rate else _WINDOW for mixer in mixers]
        rates = _USUAL_RATES | {_SPARSE: config.heads.sparse_compress_ratio}
        rates |= {kind: mixer.rate for kind, mixer in zip(kinds, mixers, strict=True)}
        theirs: Settings = super().write(config) | {
            "num_key_value_heads": 1,
            "n_shared_experts": 1,
            "hc_mult": max(config.model.mhc_expansion_rate, 2),
            "qk_rope_head_dim": config.heads.qk_rope_head_dim,
            "compress_rope_theta": config.rope.compressed_rope_max_timescale,
            "num_hash_layers": config.moe.first_num_hash_layers,
            "num_nextn_predict_layers": 0,
        }
        if config.rope.rope_type == "yarn":
            theirs["rope_scaling"]["attention_factor"] = config.rope.rotary_gain
        if len(mixers) < len(config.spec.layers):  # Reading these back shows that the model is of another family.
            return theirs
        if rates == _USUAL_RATES:
            return theirs | {"compress_ratios": [mixer.rate for mixer in mixers]}
        return theirs | {"layer_types": kinds, "compress_rates": {kind: rates[kind] for kind in (_SPARSE, _HEAVY)}}

    def with_carried_settings(self, written: Settings, original: Settings) -> Settings:
        return written | {name: original[name] for name in self.carried_settings if name in original}

    def prediction_depths(self, theirs: Settings) -> int:
        return 0

    def obstacles(self, config: Architecture) -> Iterator[str]:
        zeros = ("q_lora_rank", "o_groups", "sliding_window_size", "moe_layer_count")
        yield from (f"{key}=0" for key in zeros if not getattr(config, key))
        if not config.rope.rope_interleave:
            yield "rope_interleave=False"
        if config.mlp.mlp_activations_limit == -1:
            yield "mlp_activations_limit=-1"

    def as_stored(self, tensors: Collection[str]) -> Self:
        stored = super().as_stored([f"{self.prefix}{name}" for name in tensors])  # This finds how the experts lie.
        stored._stored = {_published(name): name for name in tensors}
        return stored

    def in_memory(self) -> Self:
        loaded = super().in_memory()
        loaded._stored = None
        return loaded

    def places(self, config: Architecture, shapes: Mapping[str, Shape], experts: Experts) -> Iterator[Place]:
        for place in super().places(config, shapes, experts):
            if self._stored is None:
                yield place
            else:
                published = _published(place.tensor)
                yield place._replace(tensor=self._stored.get(published, published))


def _read_ratios(theirs: Settings, layers: int) -> Settings:
    older = {_SPARSE: "compress_rate_csa", _HEAVY: "compress_rate_hca"}
    rates = _USUAL_RATES | (theirs.get("compress_rates") or {})
    rates |= {kind: theirs[name] for kind, name in older.items() if theirs.get(name)}
    by_ratio = {rate: kind for kind, rate in _USUAL_RATES.items()}
    by_default = [_SPARSE if layer > 1 and layer % 2 else _HEAVY for layer in range(layers)]
    kinds = theirs.get("layer_types") or [by_ratio.get(x, x) for x in theirs.get("compress_ratios") or ()] or by_default
    kinds = kinds[:layers]
    if len(kinds) != layers or set(kinds) - rates.keys():
        raise InputError(f"layer_types must name {' or '.join(_USUAL_RATES)} for each of {layers} layers.")
    if rates[_SPARSE] == rates[_HEAVY]:
        raise InputError("compress_rates must differ between the two kinds of layer.")
    ratios = shortest_period([rates[kind] for kind in kinds])
    return {"compress_ratios": ratios, "sparse_compress_ratio": rates[_SPARSE], "use_indexer": _SPARSE in kinds}
