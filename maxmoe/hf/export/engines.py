"""Fits an export to the engines that will load it, and reports where one of them would compute something else."""

import logging
import math
from collections.abc import Iterator

from maxmoe.config.checks.idle_keys import keys_without_effect
from maxmoe.config.defaults import base_config
from maxmoe.config.groups.model import Architecture
from maxmoe.config.sections.architecture import RopeConfig
from maxmoe.config.sections.step import PredictionConfig
from maxmoe.hf.families.settings import dense_layers
from maxmoe.hf.to_hf import Translation
from maxmoe.io.errors import InputError

logger = logging.getLogger(__name__)

_FP8_BLOCK = 128


def context(rope: RopeConfig, trained_length: int | None) -> int:
    """Gives the `max_position_embeddings` that an export of a model which was trained from nothing announces.

    Engines serve that many positions. Where nothing has set the key, its default would promise far more than the model
    has learnt.
    """
    stated = rope.max_position_embeddings
    if stated != base_config().rope.max_position_embeddings:
        return stated
    learnt = _stretched_context(rope) if rope.rope_type == "yarn" else trained_length or stated
    shortened = rope.model_copy(update={"max_position_embeddings": learnt})
    if learnt == stated or shortened.latent_score_scale != rope.latent_score_scale:
        return stated
    logger.info("The export announces a context of %d tokens. For another, set max_position_embeddings.", learnt)
    return learnt


def _stretched_context(rope: RopeConfig) -> int:
    return math.ceil(rope.original_max_position_embeddings * rope.rope_factor)


def usable_prediction_layers(mtp: PredictionConfig) -> int:
    """Counts the prediction layers to export, which is none if they have learnt another input than engines give them.

    No change of their weights makes up for that, and the model's text does not depend on them.
    """
    if mtp.mtp_norm_main_hidden_state or not mtp.mtp_num_layers:
        return mtp.mtp_num_layers
    logger.warning(
        "The prediction layers are left out. They were trained with mtp_norm_main_hidden_state=false, and transformers "
        "and vLLM would give them the hidden state after the final norm."
    )
    return 0


def check_engines(translation: Translation, format: str, is_published: bool) -> None:
    """Refuses an export that no engine would run as it was trained, and warns of one that only transformers will.

    The family has been checked against transformers' reading of its settings. vLLM's models are written apart.
    An architecture that `is_published` differs in the same way under vLLM, so its export is as right as the original.
    """
    family, _, loaded = translation
    for difference in (*family.vllm_differences(loaded), *_vllm_differences(loaded, format)):
        if format == "nvfp4" and not is_published:
            raise InputError(
                f"export_format=nvfp4 is for vLLM, which would not run this model as it was trained: it {difference}. "
                "Export it as bf16, for transformers."
            )
        logger.warning("vLLM will not run this model as it was trained: it %s.", difference)
    if format == "nvfp4":
        logger.info("These NVFP4 files are for vLLM and its like. transformers does not read them.")


def _vllm_differences(loaded: Architecture, format: str) -> Iterator[str]:
    """Yields the ways in which vLLM differs from transformers for every family."""
    rope = loaded.rope
    stretched = _stretched_context(rope)
    if rope.rope_type == "yarn" and rope.max_position_embeddings > stretched:
        yield (
            f"has YaRN's angles for only {stretched} positions, which is original_max_position_embeddings x "
            f"rope_factor, and max_position_embeddings is {rope.max_position_embeddings}"
        )
    if format == "fp8_block" and (misfits := _sizes_across_blocks(loaded)):
        yield f"fuses projections, and so refuses fp8_block unless {_FP8_BLOCK} divides {', '.join(misfits)}"


def _sizes_across_blocks(config: Architecture) -> list[str]:
    """Names the output sizes at which a fused matrix would change scales in the middle of a block."""
    heads = config.heads
    idle = keys_without_effect(config)
    sizes = {}
    if config.moe_layer_count:
        sizes["base_moe_mlp_dim"] = config.expert_size
    if dense_layers(config):
        sizes["base_mlp_dim"] = config.model.base_mlp_dim
    if "head_dim" not in idle:
        sizes["base_num_kv_heads x head_dim"] = heads.base_num_kv_heads * heads.head_dim
    if "q_lora_rank" not in idle:
        sizes["q_lora_rank"] = heads.q_lora_rank
    return [name for name, size in sizes.items() if size % _FP8_BLOCK]
