"""The family of `model_type=nemotron_h`."""

from collections.abc import Iterator, Mapping
from typing import Self

from maxmoe.config.groups.model import Architecture
from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.recurrent import MambaSpec
from maxmoe.hf.families import mamba
from maxmoe.hf.families.deepseek import NO_GROUPS
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.names import FusedExperts, Outputs, SeparateExperts
from maxmoe.hf.families.settings import Key, Settings, grouped_query, has_routing_groups, mixer_pattern

_PATTERN = "hybrid_override_pattern"
# The pattern has a letter for each layer, and newer folders have a list of these words instead.
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "moe": "E", "mlp": "-"}
_MIXERS = {"M": "mamba2", "*": "global", "E": "no_mixer", "-": "no_mixer"}
_OLDER_SPELLINGS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}


class NemotronH(Family):
    """Nemotron-H and Nemotron 3. A layer is only Mamba-2, attention, an MLP or experts, and MLPs have no gate."""

    model_type = "nemotron_h"
    architecture = "NemotronHForCausalLM"
    settings = {
        **{name: key for name, key in grouped_query(kv_heads=8, head_dim=128).items() if name != "rms_norm_eps"},
        "layer_norm_epsilon": Key("normalization_layer_epsilon", 1e-5),
        "mamba_num_heads": Key("mamba_num_heads", 128),
        "n_groups": Key("mamba_num_groups", 8),
        "mamba_head_dim": Key("mamba_head_dim", 64),
        "ssm_state_size": Key("mamba_state_dim", 128),
        "conv_kernel": Key("mamba_conv_kernel_dim", 4),
        "use_conv_bias": Key("mamba_conv_bias", True, if_null=False),
    }
    _settings_of_experts = {
        "n_routed_experts": Key("num_experts", 8),
        "num_experts_per_tok": Key("num_experts_per_tok", 2),
        "moe_intermediate_size": Key("base_moe_mlp_dim", 7688),
        "moe_shared_expert_intermediate_size": Key("shared_expert_mlp_dim", 7688),
        "moe_latent_size": Key("moe_expert_input_dim", -1, if_null=-1),
        "routed_scaling_factor": Key("routed_scaling_factor", 1.0),
        "norm_topk_prob": Key("norm_topk_prob", True, if_null=False),
        "n_group": Key("n_routing_groups", 1),
        "topk_group": Key("topk_routing_group", 1),
    }
    settings |= _settings_of_experts
    fixed = {"mlp_after_mixer": False, "mlp_activations": ["relu2"]}
    allowed = {
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu", "swish"),
        "n_shared_experts": (1,),
        **dict.fromkeys(["attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"], (False,)),
        **dict.fromkeys(["sliding_window", "block_configs", "per_layer_config"], (None, {})),
    }

    prefix = "backbone."
    other_prefixes = ("model.",)
    outer_modules = {"embedding": "embeddings", "final_norm": "norm_f"}
    modules = {
        **dict.fromkeys(["attention_norm", "mlp_norm"], "norm"),
        **{f"attention/{name}": f"mixer.{name[0]}_proj" for name in ("query", "key", "value", "out")},
        "attention/out_norm": "mixer.norm",
        "mlp/up": "mixer.up_proj",
        "mlp/down": "mixer.down_proj",
        "latent_down": "mixer.fc1_latent_proj",
        "latent_up": "mixer.fc2_latent_proj",
    }
    shared_expert_modules = {f"mlp/{part}": f"mixer.shared_experts.{part}_proj" for part in ("up", "down")}
    parameters = mamba.parameters("mixer")
    experts = SeparateExperts("mixer.gate", up="mixer.experts.{}.up_proj", down="mixer.experts.{}.down_proj")
    experts_in_memory = FusedExperts("mixer.gate", "mixer.experts.up_proj", "mixer.experts.down_proj", is_gated=False)
    refused_by_peft = ("out_proj",)
    packed_formats = ()
    float32_weights = (*mamba.FLOAT32_WEIGHTS, "router/kernel")
    carried_tensors = ("mtp.",)  # A prediction layer of another design than ours.
    carried_settings = ("num_nextn_predict_layers", "mtp_hybrid_override_pattern", "mtp_layers_block_type")

    def read(self, theirs: Settings) -> Settings:
        mamba.refuse_time_step_limits(theirs)
        words = theirs.get("layers_block_type") or theirs.get("layer_types")
        letters = [_LETTERS.get(word, word) for word in words] if words else list(theirs.get(_PATTERN, "ME*-"))
        respelt = {newer: theirs[older] for older, newer in _OLDER_SPELLINGS.items() if older in theirs}
        ours = super().read(theirs | respelt | {"num_hidden_layers": len(letters)})
        ours |= mixer_pattern(letters, _MIXERS, len(letters), _PATTERN)
        if "E" not in letters:
            of_experts = {key.name for key in self._settings_of_experts.values()}
            return {name: value for name, value in ours.items() if name not in of_experts}
        ours |= {"shared_experts": 1, "routed_score_func": "sigmoid", "routed_bias": True}
        ours["mlp_only_layers"] = [number for number, letter in enumerate(letters) if letter == "-"]
        return ours | (NO_GROUPS if ours["n_routing_groups"] == 1 else {})

    def read_positions(self, theirs: Settings, context: int) -> Settings:
        return {"rope_type": "nope"}

    def as_exported(self, config: Architecture) -> Architecture:
        """Unties the head, since transformers never ties this family's."""
        return config.with_values(logits_via_embedding=False)

    def write(self, config: Architecture) -> Settings:
        def letter(spec: LayerSpec) -> str:
            return "M" if isinstance(spec.mixer, MambaSpec) else "*" if spec.mixer else "E" if spec.is_moe else "-"

        moe = config.moe
        theirs = super().write(config) | {
            _PATTERN: "".join(letter(layer.spec) for layer in config.spec.layers),
            "mlp_hidden_act": "relu2",
            "moe_shared_expert_intermediate_size": moe.shared_size(config.expert_size) or config.expert_size,
            "moe_latent_size": None if moe.moe_expert_input_dim == -1 else moe.moe_expert_input_dim,
            **({} if has_routing_groups(moe) else {"n_group": 1, "topk_group": 1}),
        }
        return {
            name: value for name, value in theirs.items() if name not in ("hidden_act", "rope_theta", "rope_scaling")
        }

    def obstacles(self, config: Architecture) -> Iterator[str]:
        if has_routing_groups(config.moe) and config.moe.num_experts < 2 * config.moe.n_routing_groups:
            yield "a routing group of one expert"

    def layer_modules(self, config: Architecture, spec: LayerSpec) -> Mapping[str, str | Outputs]:
        return {**self.modules, **(mamba.modules("mixer", config.heads) if isinstance(spec.mixer, MambaSpec) else {})}

    def in_memory(self) -> Self:
        loaded = super().in_memory()
        loaded.prefix = "model."
        return loaded
