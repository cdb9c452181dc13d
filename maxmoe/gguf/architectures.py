"""llama.cpp's architecture for each family, with all that its code takes for granted.

llama.cpp ignores a setting that its architecture lacks, and would compute another function in silence. So a model is
refused unless it has what that code assumes. scripts/check_gguf.py holds this table against llama.cpp itself.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from maxmoe.config.groups.model import Architecture
from maxmoe.config.sections.architecture import RopeConfig
from maxmoe.hf.families.settings import dense_layers, has_routing_groups

_MOST_LAYERS = 512
_MOST_EXPERTS = 1024
_LARGEST_LATENT_EPSILON = 1e-5  # It gives the model's epsilon to the norms of latents too, where ours have 1e-6.


@dataclass(frozen=True)
class GgufArchitecture:
    """One of llama.cpp's architectures."""

    name: str
    pairs_neighbours: bool = False  # Its RoPE does so. Otherwise that pairs the two halves of a head.
    fixed: Mapping[str, object] = field(default_factory=dict)  # Our keys that its code does not let vary.
    mlp_norm: str = "ffn_norm"  # Its name for the norm before the MLP or the experts.
    dense_layers: str = "none"  # Beside layers with experts, it can have "none", "leading" ones or "any".
    needs_head: bool = False  # It cannot tie the head to the embedding.
    needs_square_attention: bool = False  # All heads together are as wide as the model.
    needs_shared_experts: bool = False
    has_output_bias: bool = False  # In attention.
    has_window: bool = False
    has_frequency_factors: bool = False  # A tensor can then slow each pair of RoPE down.
    has_multipliers: bool = False  # They are Granite's, for the embedding, the residual, the scores and the logits.
    tiles_value_heads: bool = False  # In Gated DeltaNet, neighbouring heads of values then have different keys.
    needed_biases: tuple[str, ...] = ()  # It cannot do without these. A model that lacks one gets zeros.

    def obstacles(self, config: Architecture) -> Iterator[str]:
        """Names what llama.cpp would refuse or misread in a model of a family that has this architecture."""
        yield from (f"{key}={getattr(config, key)}" for key, x in self.fixed.items() if getattr(config, key) != x)
        if len(config.spec.layers) > _MOST_LAYERS or config.moe.num_experts > _MOST_EXPERTS:
            yield f"more than {_MOST_LAYERS} layers or {_MOST_EXPERTS} experts"
        yield from self._of_attention(config)
        yield from _of_rope(config.rope, self.has_frequency_factors)
        yield from _of_other_mixers(config, self.name)
        if config.moe_layer_count:
            yield from self._of_experts(config)

    def _of_attention(self, config: Architecture) -> Iterator[str]:
        heads = config.heads
        is_latent = "mla" in heads.mixers
        if heads.attention_bias and (is_latent or (heads.attention_out_bias and not self.has_output_bias)):
            yield "attention_bias=True"
        if is_latent and config.spec.norm_epsilon > _LARGEST_LATENT_EPSILON:
            yield f"normalization_layer_epsilon={config.spec.norm_epsilon:g}"
        if self.needs_square_attention and heads.base_num_query_heads * heads.head_dim != config.model.base_emb_dim:
            yield "a base_emb_dim other than base_num_query_heads x head_dim"
        if self.name == "olmoe" and heads.base_num_kv_heads != heads.base_num_query_heads:
            yield "fewer base_num_kv_heads than base_num_query_heads"
        if any(layer.spec.window for layer in config.spec.layers) and not self.has_window:
            yield f"sliding_window_size={heads.sliding_window_size}"
        # It takes a model of one of these sizes for a published one whose queries have no latent.
        size = len(config.spec.layers), config.model.vocab_size
        if self.name == "deepseek2" and heads.q_lora_rank and (size[0] in (26, 27) or size == (48, 128256)):
            yield f"q_lora_rank in a model of {size[0]} layers"

    def _of_experts(self, config: Architecture) -> Iterator[str]:
        moe = config.moe
        dense = dense_layers(config)
        if dense != {"none": [], "leading": list(range(len(dense))), "any": dense}[self.dense_layers]:
            yield f"dense layers at {dense}"
        if has_routing_groups(moe) and moe.routing_group_top_k != 2:
            yield f"routing_group_top_k={moe.routing_group_top_k}"
        if has_routing_groups(moe) and moe.num_experts < 2 * moe.n_routing_groups:
            yield "routing groups of one expert"
        if self.needs_shared_experts and not moe.shared_experts:
            yield "shared_experts=0"


def _of_rope(rope: RopeConfig, has_frequency_factors: bool) -> Iterator[str]:
    if rope.rope_type == "llama3.1" and not has_frequency_factors:
        yield "rope_type=llama3.1"
    if rope.rope_type == "yarn" and (rope.beta_fast, rope.beta_slow) != (32, 1):
        yield f"beta_fast={rope.beta_fast:g} with beta_slow={rope.beta_slow:g}"


def _of_other_mixers(config: Architecture, name: str) -> Iterator[str]:
    heads = config.heads
    width = config.model.base_emb_dim
    if "gated_delta_net" in heads.mixers and heads.gdn_key_head_dim != heads.gdn_value_head_dim:
        yield "a gdn_key_head_dim other than gdn_value_head_dim"
    if "kda" in heads.mixers and heads.kda_num_heads != heads.base_num_query_heads:
        yield "a kda_num_heads other than base_num_query_heads"
    if name == "granitehybrid" and heads.mamba_num_heads * heads.mamba_head_dim != 2 * width:
        yield "a mamba_num_heads x mamba_head_dim other than twice base_emb_dim"
    if "compressed" in heads.mixers and set(heads.compress_ratios) - {0, 4, 128}:
        yield "compress_ratios other than 0, 4 and 128"
    if "compressed" in heads.mixers and not math.isclose(config.rope.rotary_gain, 1):
        yield "rope_attention_scaling=True"
    if heads.use_indexer and heads.index_select_block_size == 1:
        yield "index_select_block_size=1"
    if heads.use_indexer and not heads.index_select_block_size and heads.indexer_head_dim.bit_count() > 1:
        yield "an indexer_head_dim that is no power of two"
    if len(config.spec.ngrams) > 1 or any(spec.width != width for spec in config.spec.ngrams):
        yield "n-gram embeddings in several layers, or a ple_embed_dim other than base_emb_dim"
    if name == "gemma4" and len(config.spec.layers) < 2:
        yield "a single layer"


_NORMALIZED = {"norm_topk_prob": True}
_SELECTION_BIAS = ("router/bias",)
_AFTER_ATTENTION = "post_attention_norm"
_LLAMA = GgufArchitecture("llama", pairs_neighbours=True, has_output_bias=True, has_frequency_factors=True)
_GRANITE = replace(_LLAMA, name="granitemoe", has_multipliers=True)
_DEEPSEEK = GgufArchitecture("deepseek2", pairs_neighbours=True, dense_layers="leading", needs_shared_experts=True)
_QWEN3_NEXT = GgufArchitecture("qwen3next", fixed=_NORMALIZED, mlp_norm=_AFTER_ATTENTION, needs_shared_experts=True)
_QWEN3_5 = replace(_QWEN3_NEXT, name="qwen35moe", tiles_value_heads=True)
_QWEN4 = replace(_QWEN3_5, name="qwen4exp", fixed=_NORMALIZED | {"gdn_output_gate_activation": "sigmoid"})
_GEMMA4 = GgufArchitecture(
    "gemma4", fixed={"attention_bias": False}, dense_layers="any", has_window=True, has_frequency_factors=True
)
_SQUARE = GgufArchitecture("", fixed={"norm_topk_prob": False}, needs_head=True, needs_square_attention=True)

# By the family's model_type.
ARCHITECTURES = {
    **dict.fromkeys(["llama", "mistral", "mixtral"], _LLAMA),
    "qwen2": GgufArchitecture("qwen2", needs_square_attention=True),
    "qwen3": GgufArchitecture("qwen3"),
    "qwen2_moe": replace(_SQUARE, name="qwen2moe", needs_shared_experts=True),
    "qwen3_moe": GgufArchitecture("qwen3moe", fixed=_NORMALIZED),
    "qwen3_next": _QWEN3_NEXT,
    **dict.fromkeys(["qwen3_5_moe", "qwen3_5_moe_text"], _QWEN3_5),
    **dict.fromkeys(["qwen4_moe", "qwen4_moe_text"], _QWEN4),
    "olmoe": replace(_SQUARE, name="olmoe", fixed={"norm_topk_prob": False, "clip_qkv": -1}),
    "granitemoe": _GRANITE,
    "granitemoehybrid": replace(_GRANITE, name="granitehybrid", has_frequency_factors=False),
    "gpt_oss": GgufArchitecture(
        "gpt-oss",
        fixed={"mlp_activations_limit": 7, "swiglu_alpha": 1.702},
        mlp_norm=_AFTER_ATTENTION,
        needs_head=True,
        has_output_bias=True,
        has_window=True,
        needed_biases=("attention/out_bias",),
    ),
    "minimax_m2": GgufArchitecture("minimax-m2", needs_head=True, needed_biases=_SELECTION_BIAS),
    "glm4_moe": GgufArchitecture(
        "glm4moe", mlp_norm=_AFTER_ATTENTION, dense_layers="leading", needed_biases=_SELECTION_BIAS
    ),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k25"], _DEEPSEEK),
    "deepseek_v32": replace(_DEEPSEEK, name="deepseek32"),
    "glm_moe_dsa": replace(_DEEPSEEK, name="glm-dsa"),
    "deepseek_v4": GgufArchitecture(
        "deepseek4",
        pairs_neighbours=True,
        fixed={"routed_score_func": "sqrtsoftplus", "sparse_compress_ratio": 4, "mhc_expansion_rate": 4},
        needs_head=True,
        has_window=True,
        needed_biases=_SELECTION_BIAS,
    ),
    "kimi_linear": GgufArchitecture(
        "kimi-linear",
        fixed=_NORMALIZED | {"q_lora_rank": 0},
        dense_layers="leading",
        needs_head=True,
        needed_biases=_SELECTION_BIAS,
    ),
    "nemotron_h": GgufArchitecture(
        "nemotron_h_moe",
        mlp_norm="attn_norm",
        needs_shared_experts=True,
        has_output_bias=True,
        needed_biases=_SELECTION_BIAS,
    ),
    **dict.fromkeys(["gemma4", "gemma4_text"], _GEMMA4),
}


def architecture_of(model_type: str, config: Architecture) -> GgufArchitecture | None:
    """Gives llama.cpp's architecture for a model of this family, if it has one."""
    found = ARCHITECTURES.get(model_type)
    if found and found.name == "nemotron_h_moe" and not config.moe_layer_count:
        return replace(found, name="nemotron_h")
    return found
