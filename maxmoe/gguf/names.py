"""llama.cpp's names for the weights that it takes as they are, but for a transposition."""

from maxmoe.config.specs.compressed import CompressedSpec
from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.mixers import GroupedQuerySpec, LatentSpec
from maxmoe.config.specs.recurrent import KimiDeltaSpec
from maxmoe.gguf.architectures import GgufArchitecture

ROUTING_TABLE = "ffn_gate_tid2eid.weight"


def _modules(owner: str, **modules: str) -> dict[str, str]:
    """Names the weight and the bias of each module."""
    return {
        f"{owner}{ours}{suffix}": f"{theirs}.{kind}"
        for ours, theirs in modules.items()
        for suffix, kind in (("", "weight"), ("_bias", "bias"))
    }


def _streams(owner: str, theirs: str) -> dict[str, str]:
    """Names the weights with which either kind of residual streams is read and written."""
    return {
        **_modules(f"{owner}/logits/", kernel=f"{theirs}_fn", offset=f"{theirs}_base", scale=f"{theirs}_scale"),
        **_modules(f"{owner}/reader/", **{part: f"{theirs}_{part}" for part in ("norm", "down", "up")}),
        f"{owner}/gains": f"{theirs}_inject.weight",
    }


def _compressor(owner: str, theirs: str) -> dict[str, str]:
    parts = {"values": "kv", "scores": "gate", "place_scores": "ape", "norm": "norm"}
    return _modules(owner, **{ours: f"{theirs}_compressor_{part}" for ours, part in parts.items()})


OUTER = {"final_norm": "output_norm.weight", **_streams("residual", "output_hc")}
_OF_ANY_LAYER = {
    **_modules(
        "",
        attention_norm="attn_norm",
        attention_output_norm="post_attention_norm",
        mlp_output_norm="post_ffw_norm",
        experts_norm="pre_ffw_norm_2",
        shared_output_norm="post_ffw_norm_1",
        experts_output_norm="post_ffw_norm_2",
        latent_down="ffn_latent_down",
        latent_up="ffn_latent_up",
    ),
    **_modules("experts/", gate="ffn_gate_exps", up="ffn_up_exps", down="ffn_down_exps"),
    "router/kernel": "ffn_gate_inp.weight",
    "router/logit_bias": "ffn_gate_inp.bias",
    "router/bias": "exp_probs_b.bias",
    "router/table": ROUTING_TABLE,
    "router/expert_scale": "ffn_down_exps.scale",
    "router_scale": "ffn_gate_inp.scale",
    "mlp_connection/scale": "layer_output_scale.weight",
    **_streams("attention_connection", "hc_attn"),
    **_streams("mlp_connection", "hc_ffn"),
    **_modules("ngrams/", key="ple_key", value="ple_value"),
    **_modules("ngrams/", **{f"{part}_norm": f"ple_norm_{part}" for part in ("key", "query", "conv")}),
}
_PROJECTIONS = _modules("attention/", query="attn_q", key="attn_k", value="attn_v", out="attn_output")
_LATENTS = _modules("attention/", query_down="attn_q_a", query_norm="attn_q_a_norm", kv_norm="attn_kv_a_norm")
_INDEXER = _modules("attention/indexer/", head_weights="indexer.proj", queries="indexer.attn_q_b")
_OF_MIXERS = {
    GroupedQuerySpec: {
        **_PROJECTIONS,
        **_modules("attention/", query_norm="attn_q_norm", key_norm="attn_k_norm", sinks="attn_sinks"),
        **_modules("attention/indexer/", queries="indexer.q_proj", keys="indexer.k_proj"),
        **_modules("attention/indexer/", query_norm="indexer.q_norm", key_norm="indexer.k_norm"),
    },
    LatentSpec: {
        **_LATENTS,
        **_modules("attention/", kv_down="attn_kv_a_mqa", out="attn_output"),
        **_INDEXER,
        **_modules("attention/indexer/", keys="indexer.attn_k", key_norm="indexer.k_norm"),
    },
    CompressedSpec: {
        **_LATENTS,
        **_modules("attention/", query="attn_q_b", kv_down="attn_kv", sinks="attn_sinks"),
        **_modules("attention/", out_groups="attn_output_a", out="attn_output_b"),
        **_INDEXER,
        **_compressor("attention/compressor/", "attn"),
        **_compressor("attention/indexer/compressor/", "indexer"),
    },
    KimiDeltaSpec: {
        **_PROJECTIONS,
        **_modules("attention/", time_step_down="ssm_f_a", gate_down="ssm_g_a", gate="ssm_g_b"),
        **_modules("attention/", strength="ssm_beta", out_norm="ssm_norm"),
        "attention/time_step": "ssm_f_b.weight",
        "attention/time_step_bias": "ssm_dt.bias",
    },
}


def of_layer(spec: LayerSpec, architecture: GgufArchitecture) -> dict[str, str]:
    """Gives the name within its block of each such weight that a layer may have."""
    suffix = "_shexp" if spec.experts and not spec.experts.has_own_norms else ""
    mlp = _modules("mlp/", **{part: f"ffn_{part}{suffix}" for part in ("gate", "up", "down")})
    of_mixer = next((names for kind, names in _OF_MIXERS.items() if isinstance(spec.mixer, kind)), {})
    norms = {"mlp_norm": f"{architecture.mlp_norm}.weight"} if spec.has_feed_forward else {}
    return _OF_ANY_LAYER | mlp | norms | of_mixer
