"""Gives a declared model the weights that its config names."""

import logging

from maxmoe.checkpoint.store import Checkpoint, as_path, latest_checkpoint
from maxmoe.config import Config
from maxmoe.config.sections import ARCHITECTURE_KEYS
from maxmoe.errors import InputError
from maxmoe.layers import weights
from maxmoe.model.decoder import Decoder, declare_model, initialize
from maxmoe.parallel import runtime
from maxmoe.parallel.mesh import build_mesh

logger = logging.getLogger(__name__)


def load_model(config: Config) -> Decoder:
    """The model, sharded, with weights from the first of: the run's checkpoint, `load_parameters_path`, the seed."""
    declared = declare_model(config, build_mesh(config.mesh, runtime.devices(config.run)))
    own = latest_checkpoint(config)
    if own is None and config.run.run_name and not config.checkpoints.load_parameters_path:
        logger.warning("%s has no checkpoint, so the model has random weights.", config.run.directory)
    return load_weights(declared, config, own)


def load_weights(declared: Decoder, config: Config, own: Checkpoint | None) -> Decoder:
    if own is not None:
        if changes := _architecture_changes(own, config):
            raise InputError(
                f"The run in {config.run.directory} has another model: {changes}. "
                "Use its config.yml, or choose a new run_name."
            )
        source = own
    elif config.checkpoints.load_parameters_path:
        source = Checkpoint(as_path(config.checkpoints.load_parameters_path), config.checkpoints)
        if changes := _architecture_changes(source, config):
            logger.warning("The model differs from the one in load_parameters_path: %s.", changes)
    else:
        logger.info("Weights: random, from init_weights_seed=%d", config.run.init_weights_seed)
        return initialize(declared, config.run.init_weights_seed)
    logger.info("Weights: from %s", source.path)
    return weights.with_values(declared, source.restore("weights", weights.values(declared)))


def _architecture_changes(checkpoint: Checkpoint, config: Config) -> str:
    """Keys that are newer than the checkpoint are not compared."""
    saved, present = checkpoint.config, config.to_dict()
    keys = [key for key in (*ARCHITECTURE_KEYS, "mtp_num_layers") if saved.get(key, present[key]) != present[key]]
    return "; ".join(f"{key} was {saved[key]} and is {present[key]}" for key in keys)
