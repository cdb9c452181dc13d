"""The settings of a model as GGUF's metadata. Each key is written after the architecture's name."""

import logging
import math
from typing import Any

import numpy as np

from maxmoe.config.groups.model import Architecture
from maxmoe.config.specs.compressed import CompressedSpec
from maxmoe.config.specs.layer import GatedStreamsSpec, HyperConnectionsSpec, LayerSpec
from maxmoe.config.specs.mixers import GroupedQuerySpec, LatentSpec
from maxmoe.config.specs.recurrent import DeltaNetSpec, KimiDeltaSpec, RecurrentSpec
from maxmoe.gguf.architectures import GgufArchitecture
from maxmoe.hf.families.settings import dense_layers, has_routing_groups

logger = logging.getLogger(__name__)

# An int is written as uint32 and a float as float32. An array has its own type.
Metadata = dict[str, Any]

_SCORE_FUNCTIONS = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}


def model_settings(config: Architecture, architecture: GgufArchitecture) -> Metadata:
    """Gives all that llama.cpp must know of the model beside its tensors and its tokenizer."""
    spec = config.spec
    layers = [layer.spec for layer in spec.layers]
    found = {
        "vocab_size": spec.vocab_size,
        "context_length": config.rope.max_position_embeddings,
        "embedding_length": spec.width,
        "block_count": len(layers),
        "feed_forward_length": _by_layer([_feed_forward_size(config, layer, architecture) for layer in layers]),
        "attention.head_count": config.heads.base_num_query_heads,
        "attention.head_count_kv": _by_layer([_key_heads(layer) for layer in layers]),
        "attention.layer_norm_rms_epsilon": spec.norm_epsilon,
    }
    if architecture.has_multipliers:
        found |= {"embedding_scale": spec.embedding_multiplier, "residual_scale": spec.residual.multiplier}
        found |= {"attention.scale": config.heads.score_scale, "logit_scale": 1 / spec.logit_scale}
    if spec.logit_soft_cap or architecture.name == "gemma4":
        found["final_logit_softcapping"] = spec.logit_soft_cap
    if architecture.name.startswith("nemotron") or (spec.indexers and "mla" in config.heads.mixers):
        found["attention.layer_norm_epsilon"] = spec.norm_epsilon
    found |= _attention(config, architecture) | _rope(config, architecture) | _indexers(config)
    return found | _recurrence(config) | _experts(config) | _streams(config) | _ngrams(config)


def _by_layer(values: list[int]) -> int | np.ndarray:
    return values[0] if len(set(values)) == 1 else np.array(values, np.int32)


def _feed_forward_size(config: Architecture, layer: LayerSpec, architecture: GgufArchitecture) -> int:
    """Gives the size of the dense MLPs where llama.cpp has any, and otherwise an expert's. A lone mixer has 0."""
    if architecture.dense_layers == "leading":
        return config.model.base_mlp_dim
    if layer.experts and architecture.name != "gemma4":
        return layer.experts.size
    return layer.mlp.size if layer.mlp else 0


def _key_heads(layer: LayerSpec) -> int:
    if isinstance(layer.mixer, GroupedQuerySpec):
        return layer.mixer.key_heads
    return int(isinstance(layer.mixer, LatentSpec | CompressedSpec))


def _attention(config: Architecture, architecture: GgufArchitecture) -> Metadata:
    heads = config.heads
    windows = np.array([bool(layer.spec.window) for layer in config.spec.layers])
    found: Metadata = {"attention.sliding_window": heads.sliding_window_size} if architecture.has_window else {}
    if "mla" in heads.mixers:
        return {
            "attention.q_lora_rank": heads.q_lora_rank,
            "attention.kv_lora_rank": heads.kv_lora_rank,
            "attention.key_length": heads.kv_lora_rank + heads.qk_rope_head_dim,
            "attention.value_length": heads.kv_lora_rank,
            "attention.key_length_mla": heads.qk_nope_head_dim + heads.qk_rope_head_dim,
            "attention.value_length_mla": heads.v_head_dim,
            "rope.dimension_count": heads.qk_rope_head_dim,
        }
    of_global = heads.of_global_layers()
    found |= dict.fromkeys(["attention.key_length", "attention.value_length"], of_global.head_dim)
    if "compressed" in heads.mixers:
        rates = [x.spec.mixer.rate for x in config.spec.layers if isinstance(x.spec.mixer, CompressedSpec)]
        return found | {
            "rope.dimension_count": heads.qk_rope_head_dim,
            "attention.q_lora_rank": heads.q_lora_rank,
            "attention.output_group_count": heads.o_groups,
            "attention.output_lora_rank": heads.o_lora_rank,
            "attention.compress_ratios": np.array(rates, np.int32),
            "attention.compress_rope_freq_base": config.rope.compressed_rope_max_timescale,
        }
    found["rope.dimension_count"] = of_global.rotary_size
    if architecture.has_window:
        found |= {"attention.sliding_window_pattern": windows, "rope.dimension_count_swa": heads.rotary_size}
        found |= dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa"], heads.head_dim)
        found["rope.freq_base_swa"] = config.rope.rope_max_timescale
    if architecture.tiles_value_heads:  # These have three axes of position, which are equal for text.
        pairs = heads.rotary_size // 2
        found["rope.dimension_sections"] = np.array([(pairs + 2 - axis) // 3 for axis in range(3)] + [0], np.int32)
    return found


def _rope(config: Architecture, architecture: GgufArchitecture) -> Metadata:
    rope = config.rope
    found: Metadata = {"rope.freq_base": rope.of_layer(slides=False).rope_max_timescale}
    if architecture.name == "granitehybrid":  # This is its switch for RoPE.
        found["rope.scaling.finetuned"] = rope.rope_type != "nope"
    if rope.rope_type == "default" and rope.rope_linear_scaling_factor != 1:
        return found | {"rope.scaling.type": "linear", "rope.scaling.factor": rope.rope_linear_scaling_factor}
    if rope.rope_type != "yarn":
        return found
    if not rope.rope_truncate:
        logger.info("llama.cpp rounds the ends of YaRN's ramp as under rope_truncate=true, also for published models.")
    # llama.cpp multiplies the factor that it is given by a gain of its own.
    usual = _yarn_gain(rope.rope_factor, 1)
    if mscale := _mscale(config, architecture):
        usual = 1 if architecture.name == "deepseek2" else usual / _yarn_gain(rope.rope_factor, mscale)
        found["rope.scaling.yarn_log_multiplier"] = 0.1 * mscale
    return found | {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope.rope_factor,
        "rope.scaling.original_context_length": rope.original_max_position_embeddings,
        "rope.scaling.attn_factor": rope.rotary_gain / usual,
    }


def _yarn_gain(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(factor)


def _mscale(config: Architecture, architecture: GgufArchitecture) -> float:
    """Gives the `mscale` with which llama.cpp is to scale the scores of latent attention."""
    is_read = architecture.name in ("deepseek2", "deepseek32") and config.rope.latent_score_scale != 1
    return config.rope.mscale if is_read else 0.0


def query_scale(config: Architecture, architecture: GgufArchitecture) -> float:
    """Gives the factor on the queries of latent attention that makes up for llama.cpp's scale of its scores.

    It is 1 for DeepSeek's published settings.
    """
    rope = config.rope
    if rope.rope_type == "yarn":
        theirs = rope.rotary_gain * _yarn_gain(rope.rope_factor, _mscale(config, architecture))
    else:
        theirs = _yarn_gain(rope.rope_linear_scaling_factor if rope.rope_type == "default" else 1, 1)
    return rope.latent_score_scale / theirs**2


def _indexers(config: Architecture) -> Metadata:
    heads = config.heads
    if not (config.spec.indexers or "compressed" in heads.mixers or config.model.hc_count > 1):
        return {}
    found: Metadata = {
        "attention.indexer.head_count": heads.indexer_n_heads,
        "attention.indexer.key_length": heads.indexer_head_dim,
        "attention.indexer.top_k": heads.indexer_topk,
    }
    indexers = [layer.spec.mixer and layer.spec.mixer.index for layer in config.spec.layers]
    if "mla" in heads.mixers:
        found["attention.indexer.types"] = np.array([bool(x and not x.is_borrowed) for x in indexers])
    elif "global" in heads.mixers:
        found["attention.compress_ratios"] = np.array([x.block if x else 0 for x in indexers], np.int32)
    return found


def _recurrence(config: Architecture) -> Metadata:
    mixers = [layer.spec.mixer for layer in config.spec.layers]
    if not (spec := next((mixer for mixer in mixers if isinstance(mixer, RecurrentSpec)), None)):
        return {}
    if isinstance(spec, KimiDeltaSpec):
        return {"ssm.conv_kernel": spec.taps, "kda.head_dim": spec.key_size}
    found: Metadata = {
        "ssm.conv_kernel": spec.taps,
        "ssm.inner_size": spec.value_heads * spec.value_size,
        "ssm.state_size": spec.key_size,
        "ssm.time_step_rank": spec.value_heads,
        "ssm.group_count": spec.key_heads,
    }
    if isinstance(spec, DeltaNetSpec):
        found["attention.recurrent_layers"] = np.array([isinstance(mixer, DeltaNetSpec) for mixer in mixers])
        found["attention.head_count_kv"] = config.heads.base_num_kv_heads
    return found


def _experts(config: Architecture) -> Metadata:
    moe = config.moe
    shared = moe.shared_size(config.expert_size)
    found: Metadata = {
        "leading_dense_block_count": len(dense_layers(config)),
        "expert_feed_forward_length": config.expert_size,
        "expert_shared_count": shared // config.expert_size,
        "expert_gating_func": _SCORE_FUNCTIONS[moe.routed_score_func],
    }
    if not config.moe_layer_count:
        return found if "mla" in config.heads.mixers else {}
    found |= {
        "expert_count": moe.num_experts,
        "expert_used_count": moe.num_experts_per_tok,
        "expert_shared_feed_forward_length": shared,
        "expert_weights_norm": moe.norm_topk_prob,
        "expert_weights_scale": moe.routed_scaling_factor,
    }
    if has_routing_groups(moe):
        found |= {"expert_group_count": moe.n_routing_groups, "expert_group_used_count": moe.topk_routing_group}
    if moe.moe_expert_input_dim != -1:
        found["moe_latent_size"] = moe.moe_expert_input_dim
    if "compressed" in config.heads.mixers:
        found["hash_layer_count"] = min(moe.first_num_hash_layers, len(config.spec.layers))
        found["swiglu_clamp_exp"] = max(config.mlp.mlp_activations_limit, 0.0)
    return found


def _streams(config: Architecture) -> Metadata:
    path = config.spec.residual
    if isinstance(path, GatedStreamsSpec):
        return {"hyper_connection.count": path.streams, "hyper_connection.low_rank": path.rank}
    if isinstance(path, HyperConnectionsSpec):
        sinkhorn = {"hyper_connection.sinkhorn_iterations": path.iterations, "hyper_connection.epsilon": path.epsilon}
        return {"hyper_connection.count": path.streams} | sinkhorn
    return {"embedding_length_per_layer_input": 0} if config.model.use_layer_scale else {}


def _ngrams(config: Architecture) -> Metadata:
    for layer in config.spec.layers:
        if spec := layer.spec.ngrams:
            return {
                "embedding_length_per_layer_input": spec.width // len(spec.sizes),
                "ple.layers": np.array([layer.number], np.int32),
                "ple.ngram_size": spec.longest,
                "ple.heads_per_ngram": config.model.heads_per_ngram,
                "ple.conv_kernel": spec.taps,
                "ple.eos_token_id": spec.end_id,
                "ple.layer_multipliers": np.array(spec.multipliers, np.uint64),
                "ple.head_offsets": np.array(spec.first_rows, np.uint64),
                "ple.head_vocab_sizes": np.array(spec.sizes, np.uint64),
            }
    return {}
