"""Turns the keys of the architecture into a model's spec."""

import dataclasses
import functools

from maxmoe.config.sections.architecture import AttentionConfig, MlpConfig, ModelConfig, MoeConfig, RopeConfig
from maxmoe.config.sections.step import PredictionConfig
from maxmoe.config.specs.layer import (
    RESIDUAL_PATHS,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    ResidualSpec,
    RouterSpec,
)
from maxmoe.config.specs.mixers import MixerSpec
from maxmoe.config.specs.model import Layer, ModelSpec, into_stacks
from maxmoe.config.specs.ngrams import NgramSpec
from maxmoe.config.tables.mixers import MIXERS, imported


def model_spec(
    model: ModelConfig, heads: AttentionConfig, rope: RopeConfig, mlp: MlpConfig, moe: MoeConfig, mtp: PredictionConfig
) -> ModelSpec:
    """Gives the spec of the model that these sections describe."""
    # The two tables are read outside the cache, since a program may add to them at any time.
    mixers = tuple(imported(MIXERS[name]) for name in heads.mixers)
    residual = next(filter(None, (path.from_keys(model) for path in RESIDUAL_PATHS)))
    return _model_spec(model, heads, rope, mlp, moe, mtp, mixers, residual)


@functools.lru_cache(maxsize=32)
def _model_spec(
    model: ModelConfig,
    heads: AttentionConfig,
    rope: RopeConfig,
    mlp: MlpConfig,
    moe: MoeConfig,
    mtp: PredictionConfig,
    mixers: tuple[type[MixerSpec] | None, ...],
    residual: ResidualSpec,
) -> ModelSpec:
    count = model.base_num_decoder_layers
    norms = NormSpec(model.zero_centered_norms, model.use_post_attn_norm, model.use_post_ffw_norm)
    dense = MlpSpec(model.base_mlp_dim, mlp)
    experts = ExpertsSpec(
        count=moe.num_experts,
        size=moe.expert_size(model.base_mlp_dim),
        width=moe.expert_width(model.base_emb_dim),
        settings=mlp,
        router=_router_spec(moe),
        is_latent=moe.moe_expert_input_dim != -1,
        has_own_norms=moe.separate_expert_norms,
    )
    with_table = dataclasses.replace(experts.router, table_ids=model.vocab_size, has_selection_bias=False)
    by_id = dataclasses.replace(experts, router=with_table)
    shared = MlpSpec(moe.shared_size(experts.size), mlp, moe.gated_shared_expert) if moe.shared_experts else None

    def layer_spec(number: int) -> LayerSpec:
        name = heads.mixers[number % len(mixers)]
        kind = mixers[number % len(mixers)]
        has_feed_forward = kind is None or heads.mlp_after_mixer
        # A prediction layer has experts if the model's last layer does.
        is_moe = has_feed_forward and moe.has_experts(min(number, count - 1))
        width = model.base_emb_dim
        is_prediction = number >= count
        # A prediction layer is given no other layer's choice of keys.
        of_mixer = heads.model_copy(update={"use_index_share": False}) if is_prediction else heads
        mixer = kind(name, width, model.zero_centered_norms, **kind.read_keys(of_mixer, number)) if kind else None
        rotation = rope.of_layer(heads.slides(number))
        routes_by_id = number < moe.first_num_hash_layers and not is_prediction
        return LayerSpec(
            width=width,
            mixer=mixer,
            mlp=shared if is_moe else dense if has_feed_forward else None,
            experts=(by_id if routes_by_id else experts) if is_moe else None,
            norms=norms,
            residual=residual,
            rope=mixer.rotation(rotation) if mixer else rotation,
            window=heads.sliding_window_size if heads.slides(number) else 0,
            ngrams=None if is_prediction else NgramSpec.of_layer(model, number),
        )

    depths = range(mtp.mtp_num_layers)
    return ModelSpec(
        width=model.base_emb_dim,
        vocab_size=model.vocab_size,
        norm_epsilon=model.normalization_layer_epsilon,
        norms=norms,
        residual=residual,
        embedding_multiplier=model.embedding_multiplier,
        has_tied_head=model.logits_via_embedding,
        logit_scale=model.logit_scale,
        logit_soft_cap=model.final_logits_soft_cap,
        layers=into_stacks(map(layer_spec, range(count)), main_mixer=heads.attention_type),
        prediction_layers=tuple(Layer(count + x, layer_spec(count + x), f"mtp/{x}/layers", 0) for x in depths),
        predicts_from_normed_state=mtp.mtp_norm_main_hidden_state,
    )


def _router_spec(moe: MoeConfig) -> RouterSpec:
    return RouterSpec(
        top_k=moe.num_experts_per_tok,
        score_function=moe.routed_score_func,
        normalizes_weights=moe.norm_topk_prob,
        weight_scale=moe.routed_scaling_factor,
        has_expert_scales=moe.routed_expert_scale,
        has_logit_bias=moe.router_logit_bias,
        has_selection_bias=moe.routed_bias,
        groups=max(moe.n_routing_groups, 1),
        chosen_groups=max(moe.topk_routing_group, 1),
        scores_per_group=moe.routing_group_top_k,
    )
