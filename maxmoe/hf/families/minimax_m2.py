"""MiniMax-M2: sigmoid scores with a selection bias, partial RoPE, and a norm across heads."""

import dataclasses
from collections.abc import Iterator

from maxmoe.config.schema import Config
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.mixtral import Mixtral
from maxmoe.hf.families.names import FusedExperts
from maxmoe.hf.families.settings import Key, Settings, grouped_query, only_experts
from maxmoe.io.errors import InputError

# transformers takes these for granted, and vLLM reads them.
_ROUTING = {"scoring_func": "sigmoid", "use_routing_bias": True}


class MiniMaxM2(Family):
    model_type, architecture = "minimax_m2", "MiniMaxM2ForCausalLM"
    settings = grouped_query(kv_heads=8, head_dim=128) | {
        "max_position_embeddings": Key("max_position_embeddings", 196608),
        "num_local_experts": Key("num_experts", 256),
        "num_experts_per_tok": Key("num_experts_per_tok", 8),
    }
    fixed = {
        "use_qk_norm": True,
        "qk_norm_across_heads": True,
        "routed_score_func": "sigmoid",
        "routed_bias": True,
        "norm_topk_prob": True,
    }
    allowed = {
        **Family.allowed,
        **{setting: (value,) for setting, value in _ROUTING.items()},
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
        "attention_bias": (False,),
        "shared_intermediate_size": (0,),
    }
    rope_theta, rotary_share = 5e6, 1.0
    experts = dataclasses.replace(Mixtral.experts, selection_bias="block_sparse_moe.e_score_correction_bias")
    experts_in_memory = FusedExperts(selection_bias="mlp.e_score_correction_bias")
    float32_weights = ("router/bias", "router/kernel")

    def read(self, theirs: Settings) -> Settings:
        if set(theirs.get("attn_type_list") or ()) - {1}:
            raise InputError("attn_type_list asks for lightning attention, which is not supported.")
        if theirs.get("rotary_dim"):
            theirs = {"partial_rotary_factor": theirs["rotary_dim"] / theirs.get("head_dim", 128)} | theirs
        return super().read(theirs)

    def write(self, config: Config) -> Settings:
        sizes = {"intermediate_size": config.expert_size, "rotary_dim": config.heads.rotary_size}
        return super().write(config) | sizes | _ROUTING

    def obstacles(self, config: Config) -> Iterator[str]:
        return only_experts(config)
