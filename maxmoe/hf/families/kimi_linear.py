"""The family of `model_type=kimi_linear`."""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Self

from maxmoe.config.groups.model import Architecture
from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.recurrent import KimiDeltaSpec
from maxmoe.hf.families.deepseek import DeepSeek
from maxmoe.hf.families.names import Experts, Outputs, Place, SeparateExperts, Shape, fused
from maxmoe.hf.families.settings import Key, Settings, as_dense_layers, dense_layers, mixer_names, mixer_pattern
from maxmoe.io.errors import InputError

_MIXERS = {"linear_attention": "kda", "full_attention": "mla"}
# The published folders have these settings in `linear_attn_config`, with the layers of each kind, counted from 1.
_NESTED = {"num_heads": "linear_num_heads", "head_dim": "linear_head_dim"}
_NESTED |= {"short_conv_kernel_size": "linear_conv_kernel_dim"}
_LISTS = {"kda_layers": "linear_attention", "full_attn_layers": "full_attention"}
_PUBLISHED_SPELLINGS = {
    "n_routed_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
    "n_group": "num_expert_group",
    "norm_topk_prob": "moe_renormalize",
    "max_position_embeddings": "model_max_length",
}
_MLP_PARTS = ("gate", "up", "down")


class KimiLinear(DeepSeek):
    """Kimi Linear: DeepSeek-V3's experts, Kimi's delta attention in most layers, and MLA without RoPE in the others."""

    model_type = "kimi_linear"
    architecture = "KimiLinearForCausalLM"
    settings = DeepSeek.settings | {
        "rms_norm_eps": Key("normalization_layer_epsilon", 1e-5),
        "max_position_embeddings": Key("max_position_embeddings", 1048576),
        "q_lora_rank": Key("q_lora_rank", 0, if_null=0),
        "n_shared_experts": Key("shared_experts", 1, if_null=0),
        "routed_scaling_factor": Key("routed_scaling_factor", 2.446),
        "n_group": Key("n_routing_groups", 1, if_null=-1),
        "topk_group": Key("topk_routing_group", 1, if_null=-1),
        "norm_topk_prob": Key("norm_topk_prob", True, if_null=False),
        "linear_num_heads": Key("kda_num_heads", 32),
        "linear_head_dim": Key("kda_head_dim", 128),
        "linear_conv_kernel_dim": Key("kda_conv_kernel_dim", 4),
    }
    fixed = {"attention_type": "mla", "routed_score_func": "sigmoid", "routed_bias": True}
    allowed = DeepSeek.allowed | {"mla_use_nope": (True,), "moe_router_activation_func": ("sigmoid",)}
    modules = DeepSeek.modules | {
        "attention/strength": "self_attn.b_proj",
        "attention/gate_down": "self_attn.g_a_proj",
        "attention/gate": "self_attn.g_b_proj",
        "attention/out_norm": "self_attn.o_norm",
    }
    shared_expert_modules = {f"mlp/{part}": f"block_sparse_moe.shared_experts.{part}_proj" for part in _MLP_PARTS}
    parameters = {"attention/time_step_bias": "self_attn.dt_bias", "attention/log_decay_rate": "self_attn.A_log"}
    experts = SeparateExperts("block_sparse_moe.gate", *(f"block_sparse_moe.experts.{{}}.w{x}" for x in (1, 3, 2)))
    packed_formats = ()
    float32_weights = ("router/bias", "router/kernel", "attention/log_decay_rate", "attention/time_step_bias")
    _is_in_memory = False

    def read(self, theirs: Settings) -> Settings:
        nested = theirs.get("linear_attn_config") or {}
        ours = super().read(theirs | {flat: nested[name] for name, flat in _NESTED.items() if name in nested})
        layers = range(ours["base_num_decoder_layers"])
        kinds = ["full_attention" if number and not number % 4 else "linear_attention" for number in layers]
        if _LISTS.keys() <= nested.keys():
            kind_of = {number - 1: kind for name, kind in _LISTS.items() for number in nested[name]}
            kinds = [kind_of.get(number, "") for number in layers]
        leading = theirs.get("first_k_dense_replace", 1)
        mlps = theirs.get("mlp_layer_types") or ["dense" if number < leading else "sparse" for number in layers]
        if len(mlps) != len(layers) or set(mlps) - {"dense", "sparse"}:
            raise InputError(f"mlp_layer_types must name dense or sparse for each of {len(layers)} layers.")
        dense = as_dense_layers([number for number in layers if mlps[number] == "dense"])
        return ours | dense | mixer_pattern(theirs.get("layer_types") or kinds, _MIXERS, len(layers))

    def read_positions(self, theirs: Settings, context: int) -> Settings:
        return {"rope_type": "nope"}

    def as_exported(self, config: Architecture) -> Architecture:
        """Unties the head, since transformers never ties this family's."""
        return config.with_values(logits_via_embedding=False)

    def write(self, config: Architecture) -> Settings:
        theirs = {_PUBLISHED_SPELLINGS.get(name, name): value for name, value in super().write(config).items()}
        del theirs["rope_theta"], theirs["rope_scaling"]
        kinds = ["linear_attention" if name == "kda" else "full_attention" for name in mixer_names(config)]
        nested = {name: theirs.pop(flat) for name, flat in _NESTED.items()}
        nested |= {name: [x for x, found in enumerate(kinds, 1) if found == kind] for name, kind in _LISTS.items()}
        if len(dense := dense_layers(config)) > theirs["first_k_dense_replace"]:
            theirs["mlp_layer_types"] = ["dense" if number in dense else "sparse" for number in range(len(kinds))]
        return theirs | {"linear_attn_config": nested, "mla_use_nope": True, "moe_router_activation_func": "sigmoid"}

    def vllm_differences(self, config: Architecture) -> Iterator[str]:
        return iter(())

    def layer_modules(self, config: Architecture, spec: LayerSpec) -> Mapping[str, str | Outputs]:
        if not isinstance(spec.mixer, KimiDeltaSpec):
            return super().layer_modules(config, spec)
        names = ("query", "key", "value")
        decay = "self_attn.forget_gate" if self._is_in_memory else "self_attn"
        convolutions: Mapping[str, str | Outputs] = {f"attention/{x}_conv": f"self_attn.{x[0]}_conv1d" for x in names}
        if self._is_in_memory:
            channels = spec.mixer.key_heads * spec.mixer.key_size
            convolutions = fused("self_attn.conv1d", {f"{name}_conv": channels for name in names})
        of_decay = {"attention/time_step_down": f"{decay}.f_a_proj", "attention/time_step": f"{decay}.f_b_proj"}
        return {**self.modules, **convolutions, **of_decay}

    def places(self, config: Architecture, shapes: Mapping[str, Shape], experts: Experts) -> Iterator[Place]:
        for place in super().places(config, shapes, experts):
            if place.weight.endswith("log_decay_rate"):  # Their tensor is [1, 1, heads, 1].
                place = place._replace(tensor_shape=(1, 1, *place.tensor_shape, 1), tensor_at=(0, 0), tensor_after=(0,))
            yield place

    def as_stored(self, tensors: Collection[str]) -> Self:
        if any(".forget_gate." in name or name.endswith(self.experts_in_memory.gate_up) for name in tensors):
            return self.in_memory()
        stored = copy.copy(self)
        if any(
            name.endswith(".block_sparse_moe.gate_proj.weight") for name in tensors
        ):  # So transformers saves an MLP.
            stored.modules = self.modules | {f"mlp/{part}": f"block_sparse_moe.{part}_proj" for part in _MLP_PARTS}
        return stored

    def in_memory(self) -> Self:
        loaded = super().in_memory()
        loaded._is_in_memory = True
        loaded.shared_expert_modules = DeepSeek.shared_expert_modules
        loaded.parameters = {ours: name.replace(".", ".forget_gate.") for ours, name in self.parameters.items()}
        return loaded
