"""What an export tells the engines that will load it, and where one of them will compute something else."""

import logging
import math
from collections.abc import Iterator

from maxmoe.config.checks.idle_keys import keys_without_effect
from maxmoe.config.defaults import base_config
from maxmoe.config.schema import Config
from maxmoe.hf.families.settings import dense_layers
from maxmoe.hf.to_hf import Translation, differs_from_published
from maxmoe.io.errors import InputError

logger = logging.getLogger(__name__)

_FP8_BLOCK = 128


def with_true_context(config: Config, trained_length: int | None) -> Config:
    """Engines serve as many positions as the folder announces. Where nothing has set `max_position_embeddings`, its
    default would promise far more than the model has learnt."""
    rope = config.rope
    if config.hub.hf_model_path or rope.max_position_embeddings != base_config().rope.max_position_embeddings:
        return config
    if rope.rope_type == "yarn":  # Its keys state a context themselves.
        context: int | None = math.ceil(rope.original_max_position_embeddings * rope.rope_factor)
    else:
        context = trained_length
    shortened = config.with_values(max_position_embeddings=context or rope.max_position_embeddings)
    if shortened == config or shortened.rope.latent_score_scale != rope.latent_score_scale:
        return config
    logger.info("The export announces a context of %d tokens. For another, set max_position_embeddings.", context)
    return shortened


def with_usable_prediction_layers(config: Config) -> Config:
    """Leaves out prediction layers that have learnt another input than engines give them. No change of their weights
    makes up for that, and the model's text does not depend on them."""
    if config.mtp.mtp_norm_main_hidden_state or not config.mtp.mtp_num_layers:
        return config
    logger.warning(
        "The prediction layers are left out. They were trained with mtp_norm_main_hidden_state=false, and transformers "
        "and vLLM would give them the hidden state after the final norm."
    )
    return config.with_values(mtp_num_layers=0)


def check_engines(config: Config, translation: Translation) -> None:
    """Refuses an export that no engine would run as it was trained, and warns of one that only transformers will.

    The family has been checked against transformers' reading of its settings. vLLM's models are written apart.
    """
    family, _, loaded = translation
    format = config.hub.export_format
    for difference in (*family.vllm_differences(loaded), *_vllm_differences(loaded, format)):
        # A published model differs in the same way under vLLM, so its export is as right as the original.
        if format == "nvfp4" and differs_from_published(config):
            raise InputError(
                f"export_format=nvfp4 is for vLLM, which would not run this model as it was trained: it {difference}. "
                "Export it as bf16, for transformers."
            )
        logger.warning("vLLM will not run this model as it was trained: it %s.", difference)
    if format == "nvfp4":
        logger.info("These NVFP4 files are for vLLM and its like. transformers does not read them.")


def _vllm_differences(loaded: Config, format: str) -> Iterator[str]:
    """Yields those that hold for every family."""
    rope = loaded.rope
    stretched = math.ceil(rope.original_max_position_embeddings * rope.rope_factor)
    if rope.rope_type == "yarn" and rope.max_position_embeddings > stretched:
        yield (
            f"has YaRN's angles for only {stretched} positions, which is original_max_position_embeddings x "
            f"rope_factor, and max_position_embeddings is {rope.max_position_embeddings}"
        )
    if format == "fp8_block" and (misfits := _sizes_across_blocks(loaded)):
        yield f"fuses projections, and so refuses fp8_block unless {_FP8_BLOCK} divides {', '.join(misfits)}"


def _sizes_across_blocks(config: Config) -> list[str]:
    """Names the output sizes at which a fused matrix would change scales in the middle of a block."""
    heads, idle = config.heads, keys_without_effect(config)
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
