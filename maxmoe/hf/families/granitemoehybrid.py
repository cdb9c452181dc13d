"""The family of `model_type=granitemoehybrid`."""

from collections.abc import Iterator, Mapping

from maxmoe.config.groups.model import Architecture
from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.recurrent import MambaSpec
from maxmoe.hf.families import mamba
from maxmoe.hf.families.granitemoe import GraniteMoe
from maxmoe.hf.families.names import Outputs, fused
from maxmoe.hf.families.settings import Key, Settings, mixer_names, mixer_pattern

_MIXERS = {"mamba": "mamba2", "attention": "global", "linear_attention": "mamba2", "full_attention": "global"}


class GraniteMoeHybrid(GraniteMoe):
    """Granite 4: Granite MoE with a shared expert, with Mamba-2 in most layers, and mostly without RoPE."""

    model_type = "granitemoehybrid"
    architecture = "GraniteMoeHybridForCausalLM"
    settings = GraniteMoe.settings | {
        "shared_intermediate_size": Key("shared_expert_mlp_dim", 1024),
        "mamba_n_heads": Key("mamba_num_heads", 128),
        "mamba_n_groups": Key("mamba_num_groups", 1),
        "mamba_d_head": Key("mamba_head_dim", "auto"),
        "mamba_d_state": Key("mamba_state_dim", 256),
        "mamba_d_conv": Key("mamba_conv_kernel_dim", 4),
        "mamba_conv_bias": Key("mamba_conv_bias", True, if_null=False),
    }
    allowed = {**GraniteMoe.allowed, "mamba_proj_bias": (False,), "normalization_function": ("rmsnorm",)}
    modules = {**GraniteMoe.modules, "attention/out_norm": "mamba.norm", "mlp/down": "shared_mlp.output_linear"}
    parameters = mamba.parameters("mamba")
    float32_weights = mamba.FLOAT32_WEIGHTS

    def read(self, theirs: Settings) -> Settings:
        mamba.refuse_time_step_limits(theirs)
        ours = super().read(theirs)
        layers = ours["base_num_decoder_layers"]
        kinds = theirs.get("layer_types") or theirs.get("layers_block_type") or ["mamba"] * layers
        ours |= mixer_pattern(kinds, _MIXERS, layers)
        if ours["mamba_head_dim"] == "auto":
            ours["mamba_head_dim"] = theirs.get("mamba_expand", 2) * ours["base_emb_dim"] // ours["mamba_num_heads"]
        if ours["num_experts"]:
            return ours | {"shared_experts": 1}
        dense = {"num_experts": 1, "num_experts_per_tok": 1, "base_mlp_dim": ours.pop("shared_expert_mlp_dim")}
        return ours | dense

    def read_positions(self, theirs: Settings, context: int) -> Settings:
        rotates = theirs.get("position_embedding_type") == "rope"
        return super().read_positions(theirs, context) if rotates else {"rope_type": "nope"}

    def write(self, config: Architecture) -> Settings:
        heads = config.heads
        width = config.model.base_emb_dim
        theirs = super().write(config) | {
            "layer_types": ["mamba" if name == "mamba2" else "attention" for name in mixer_names(config)],
            "position_embedding_type": "nope" if config.rope.rope_type == "nope" else "rope",
            "mamba_expand": heads.mamba_num_heads * heads.mamba_head_dim // width,
            "shared_intermediate_size": config.moe.shared_size(config.expert_size) or config.expert_size,
        }
        if "mamba2" not in heads.mixers and heads.mamba_num_heads * heads.mamba_head_dim % width:
            theirs |= {"mamba_expand": 1, "mamba_n_heads": 1, "mamba_d_head": width}  # transformers checks them anyway.
        dense = {
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": config.model.base_mlp_dim,
        }
        return theirs if config.moe_layer_count else theirs | dense

    def obstacles(self, config: Architecture) -> Iterator[str]:
        heads = config.heads
        if "mamba2" in heads.mixers and heads.mamba_num_heads * heads.mamba_head_dim % config.model.base_emb_dim:
            yield "a base_emb_dim that does not divide mamba_num_heads x mamba_head_dim"

    def layer_modules(self, config: Architecture, spec: LayerSpec) -> Mapping[str, str | Outputs]:
        halves = dict.fromkeys(["gate", "up"], spec.mlp.size if spec.mlp else 0)
        of_mixer = mamba.modules("mamba", config.heads) if isinstance(spec.mixer, MambaSpec) else {}
        return {**self.modules, **fused("shared_mlp.input_linear", halves, owner="mlp"), **of_mixer}
