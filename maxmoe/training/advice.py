"""Tells the user, before the first step, of consequences of their config that are easy to miss."""

import logging

from maxmoe.config.defaults import base_config
from maxmoe.config.schema import Config
from maxmoe.hf import to_hf
from maxmoe.io.errors import InputError
from maxmoe.objectives.objective import CHAT_KEYS, SAMPLER_KEYS, Objective
from maxmoe.training.step import Steps

logger = logging.getLogger(__name__)


def warn_of_likely_mistakes(config: Config, steps: Steps) -> None:
    """Logs what the run will not do although its keys suggest it, and what costs more than it seems to."""
    moves_bias = steps.trainable.selection_biases and config.objective.routed_bias_update_rate
    if config.moe_layer_count and config.objective.routed_bias_update_rate and not moves_bias:
        logger.info("The selection bias is frozen. For routed_bias_update_rate, name it in trainable_parameters_mask.")
    uses_splash = steps.layout.target.uses_libtpu and config.kernels.attention != "dot_product"
    if config.optimizer.use_qk_clip and uses_splash and not config.splash.use_tokamax_splash:
        logger.info("QK-Clip costs a second forward pass of splash attention. With use_tokamax_splash it does not.")
    if config.hub.hf_model_path:
        try:
            to_hf.translate(config)
        except InputError as error:
            logger.warning("export will refuse this run: %s", error)
    if config.data.reuse_example_batch:
        logger.info("With reuse_example_batch, every step trains on the first batch.")
    if idle := _keys_of_other_commands(config, steps.objective):
        logger.info("These keys are for other commands: %s", ", ".join(idle))


def _keys_of_other_commands(config: Config, objective: Objective) -> list[str]:
    keys = ["compile_topology", "report_file", "export_path", "eval_tasks", "checkpoint_step"]
    keys += ["prompts_file", "interactive"]
    if not config.sampling.sample_after_training:
        keys += [key for key in SAMPLER_KEYS + CHAT_KEYS if key not in objective.generation_keys()]
    return [key for key in keys if getattr(config, key) != getattr(base_config(), key)]
