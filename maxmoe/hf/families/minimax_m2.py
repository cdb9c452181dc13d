"""The family of `model_type=minimax_m2`."""

import dataclasses

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.mixtral import Mixtral
from maxmoe.hf.families.names import FusedExperts
from maxmoe.hf.families.settings import Key, Settings, grouped_query
from maxmoe.io.errors import InputError

# transformers takes these for granted, and vLLM reads them.
_ROUTING = {"scoring_func": "sigmoid", "use_routing_bias": True}


class MiniMaxM2(Family):
    """MiniMax-M2: sigmoid scores with a selection bias, partial RoPE, and a norm across heads."""

    model_type = "minimax_m2"
    architecture = "MiniMaxM2ForCausalLM"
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
    has_only_experts = True
    rope_theta = 5e6
    rotary_share = 1.0
    experts = dataclasses.replace(Mixtral.experts, selection_bias="block_sparse_moe.e_score_correction_bias")
    experts_in_memory = FusedExperts(selection_bias="mlp.e_score_correction_bias")
    float32_weights = ("router/bias", "router/kernel")

    def read(self, theirs: Settings) -> Settings:
        if set(theirs.get("attn_type_list") or ()) - {1}:
            raise InputError("attn_type_list asks for lightning attention, which is not supported.")
        if theirs.get("rotary_dim"):
            theirs = {"partial_rotary_factor": theirs["rotary_dim"] / theirs.get("head_dim", 128)} | theirs
        return super().read(theirs)

    def write(self, config: Architecture) -> Settings:
        return super().write(config) | {"rotary_dim": config.heads.rotary_size} | _ROUTING
