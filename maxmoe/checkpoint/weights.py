"""Finds the weights that a config names, and gives them to a declared model."""

import functools
import logging
import math
import os
from collections.abc import Collection
from typing import Any

import jax

from maxmoe.checkpoint.choice import choose_weights
from maxmoe.checkpoint.differences import (
    adapter_changes,
    check_changes_are_meant,
    check_same_model,
    check_same_start,
    with_saved_adapters,
)
from maxmoe.checkpoint.fingerprints import Fingerprinted, source_of
from maxmoe.checkpoint.frozen_origin import origin_to_record, present_origin
from maxmoe.checkpoint.maxtext import MaxTextCheckpoint, maxtext_folder
from maxmoe.checkpoint.new_indexers import check_stage_is_meant, with_indexers
from maxmoe.checkpoint.provenance import as_trained
from maxmoe.checkpoint.storage.store import Checkpoint, SavedGroup, is_checkpoint, saved_steps, step_folder
from maxmoe.checkpoint.storage.tally import settle
from maxmoe.config.checks.conflicts import refuse_conflicts
from maxmoe.config.groups.weights import WeightSettings
from maxmoe.config.schema import Config
from maxmoe.hf.read.adapters import with_peft_folder
from maxmoe.hf.read.model import HfModel, has_indexers
from maxmoe.io.errors import InputError
from maxmoe.model.declaring import declare_model, initialize
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.sources.adapters import adapter_shapes, declared_weights, merged, weight_shapes, without_adapters
from maxmoe.model.sources.packed import load_packed
from maxmoe.model.sources.seeded import Seeded
from maxmoe.model.sources.source import Overlay, Shapes, Source, check_shapes, load_array
from maxmoe.model.sources.staged import Staged
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.process import hosts, runtime

logger = logging.getLogger(__name__)


def load_model(config: Config) -> Decoder:
    """Gives the sharded model with the weights that `find_weights` chooses."""
    refuse_conflicts(config)
    config = as_trained(config)
    declared = declare_model(config, build_mesh(config.mesh, runtime.devices(config.run)))
    return load_weights(declared, config, find_weights(config))


def find_weights(config: WeightSettings) -> Source | None:
    """Gives the weights that a command other than `train` reads. None stands for the seed.

    They are those that the command line names, or else the first of these that there is: the run's checkpoint,
    `load_full_state_path`, `load_parameters_path` and `hf_model_path`.
    """
    path, config = choose_weights(config)
    if not path:
        _note_other_weights(config)
        return starting_weights(config)
    checkpoint = Checkpoint(path)
    lora = config.lora
    takes_adapters = lora.enable_lora and lora.lora_restore_path and not checkpoint.config["enable_lora"]
    # A config without LoRA gets the run's model all the same, with its adapters merged.
    keeps_adapters = lora.enable_lora and not takes_adapters
    check_same_model(checkpoint, config if keeps_adapters else with_saved_adapters(checkpoint, config))
    if takes_adapters:
        return starting_weights(config.with_values(load_parameters_path=os.fspath(path), load_full_state_path=""))
    check_same_start(checkpoint, config)
    return saved_weights(checkpoint, config)


def _note_other_weights(config: WeightSettings) -> None:
    if saved_steps(config):
        logger.info("The checkpoint in %s is not read, since other weights are named.", config.directory)
    elif config.run.run_name:
        logger.info("The run %s has no checkpoint.", config.directory)


# ---- Where a run starts


def starting_weights(config: WeightSettings) -> Source | None:
    """Gives the weights of a run that has no checkpoint yet. None stands for the seed, where the whole model trains."""
    if name := config.checkpoints.load_full_state_path:
        return _weights_of_other_run(Checkpoint(step_folder(name)), config, "load_full_state_path")
    if checkpoint := _adapters_checkpoint(config):
        if changes := adapter_changes(checkpoint, config):
            raise InputError(f"lora_restore_path={checkpoint.path} has other adapters: {changes}.")
        return _weights_of_other_run(checkpoint, config, "lora_restore_path")
    source = _parameters(config)
    if is_checkpoint(name := config.checkpoints.load_parameters_path):
        check_changes_are_meant(Checkpoint(step_folder(name)), config, "load_parameters_path")
    if config.lora.enable_lora and config.lora.lora_restore_path:
        return with_peft_folder(source, config)
    return None if isinstance(source, Seeded) and not _frozen_shapes(config) else source


def _adapters_checkpoint(config: WeightSettings) -> Checkpoint | None:
    """Opens `lora_restore_path` if it is a checkpoint, and not a PEFT folder."""
    name = config.lora.lora_restore_path if config.lora.enable_lora else ""
    return Checkpoint(step_folder(name)) if is_checkpoint(name) else None


def _parameters(config: WeightSettings) -> Source:
    """Gives the weights of `load_parameters_path`, `hf_model_path` or the seed."""
    shapes = weight_shapes(without_adapters(config))
    if not (name := config.checkpoints.load_parameters_path):
        if not config.hub.hf_model_path:
            return Seeded(config)
        are_stored = not config.heads.use_indexer or has_indexers(config.model_folder)
        return _with_new_adapters(with_indexers(functools.partial(HfModel, config), shapes, config, are_stored), config)
    if folder := maxtext_folder(name):
        return _with_new_adapters(MaxTextCheckpoint(folder, config, shapes), config)
    return saved_weights(Checkpoint(step_folder(name)), config, is_same_base=False)


def _weights_of_other_run(checkpoint: Checkpoint, config: WeightSettings, key: str) -> Source:
    source = saved_weights(checkpoint, config, is_same_base=key == "lora_restore_path")
    check_changes_are_meant(checkpoint, config, key)
    return source


def _with_new_adapters(source: Source, config: WeightSettings) -> Source:
    if not config.lora.enable_lora:
        return source
    return Overlay(source, Seeded(config), adapter_shapes(config), mentions_top=False)


def load_at_start(declared: Decoder, config: WeightSettings) -> tuple[Decoder, dict[str, Any]]:
    """Gives a new run's model, and the record of any frozen weights for its checkpoints."""
    source = starting_weights(config)
    if source:
        check_stage_is_meant(source, config)
    frozen = _frozen_shapes(config)
    if source is None or not frozen:
        return load_weights(declared, config, source), {}
    noted = Fingerprinted(source, frozen, expected={})
    model = load_weights(declared, config, noted)
    stage = config.checkpoints.load_full_state_path
    earlier = Checkpoint(step_folder(stage)) if stage else _adapters_checkpoint(config)
    return model, {"origin": origin_to_record(config, frozen, earlier), "shapes": frozen, "fingerprints": noted.found}


# ---- Checkpoints that leave their frozen weights out


def saved_weights(checkpoint: Checkpoint, config: WeightSettings, is_same_base: bool = True) -> Source:
    """Gives all weights of a checkpoint's model. Adapters that the config does not have just so are merged in.

    With `is_same_base`, the config's keys say where its frozen weights are now. Otherwise they are another run's.
    """
    theirs = with_saved_adapters(checkpoint, config)
    frozen = checkpoint.frozen

    def read(shapes: Shapes) -> Source:
        source = checkpoint.source("weights", {name: x for name, x in shapes.items() if name not in frozen})
        if not frozen:
            return source
        check_shapes(f"The checkpoint {checkpoint.path}", frozen, {x: shapes[x] for x in frozen if x in shapes})
        return Overlay(_frozen_weights(checkpoint, theirs, is_same_base), source, checkpoint.groups["weights"])

    source = with_indexers(read, weight_shapes(theirs), config, are_stored=checkpoint.config["use_indexer"])
    if not adapter_changes(checkpoint, config):
        return source
    if theirs.lora.enable_lora:
        logger.info("The adapters of %s are merged into its weights.", checkpoint.path)
    return _with_new_adapters(merged(source, theirs), config)


def _frozen_weights(checkpoint: Checkpoint, config: WeightSettings, is_same_base: bool) -> Source:
    """Gives the weights that a checkpoint leaves out, which are refused as they are read if they have changed."""
    naming_them = config.with_values(**present_origin(checkpoint, config, is_same_base))
    try:
        source = _parameters(naming_them)
    except InputError as error:
        raise InputError(f"{checkpoint.path} does not hold its frozen weights, and they are needed. {error}") from None
    origin = checkpoint.frozen_record["origin"]
    key = next((key for key in ("load_parameters_path", "hf_model_path") if origin[key]), "init_weights_seed")
    refusal = (
        f"the weights from {source.describe()} are not those that {checkpoint.path} was trained from, which came "
        f"from {key}={origin[key]}. Name those weights, or start a new run_name."
    )
    return Fingerprinted(source, checkpoint.frozen, checkpoint.frozen_record["fingerprints"], refusal)


def _frozen_shapes(config: WeightSettings) -> dict[str, tuple[int, ...]]:
    return {name: weight.shape for name, weight in declared_weights(config).items() if weight.info.is_frozen}


def trained_beside_adapters(config: WeightSettings, source: Source) -> tuple[list[str], bool]:
    """Lists the weights that have trained beside the adapters, and says whether any other comes from a checkpoint."""
    declared = declared_weights(config)
    origins = {name: source_of(source, name) for name in declared}
    # A checkpoint holds what its run has trained, whatever the mask of this config says.
    with_adapters = [x for name, x in origins.items() if declared[name].info.is_adapter and isinstance(x, SavedGroup)]
    others = [name for name, weight in declared.items() if not weight.info.is_adapter]
    trained = [name for name in others if not declared[name].info.is_frozen or origins[name] in with_adapters]
    frozen = [origins[name] for name in others if name not in trained]
    # An overlay here is a matrix into which an earlier run's adapter has been merged.
    return trained, any(isinstance(origin, SavedGroup | MaxTextCheckpoint | Overlay) for origin in frozen)


# ---- Loading


def log_origin(source: Source | None, config: WeightSettings) -> None:
    """Says in one line which weights a command uses."""
    seed = f"random, from init_weights_seed={config.run.init_weights_seed}"
    logger.info("Weights: %s", f"from {source.describe()}" if source else seed)


def load_weights(declared: Decoder, config: WeightSettings, source: Source | None) -> Decoder:
    """Gives the declared model with the weights of `source`, or with None those of the seed."""
    log_origin(source, config)
    if source is None:
        return initialize(declared, config.run.init_weights_seed)
    return weights.with_values(declared, load_arrays(declared, source))


def load_arrays(declared: Decoder, source: Source, without: Collection[str] = ()) -> dict[str, jax.Array]:
    """Puts the model's weights on the devices, but for those named in `without`. All hosts call this together."""
    arrays = load_packed(declared, source)
    plain = {name: x for name, x in weights.named_weights(declared).items() if name not in {*arrays, *without}}
    layout = declared.context.layout

    def load(name: str, weight: Any) -> jax.Array:
        array = load_array(Staged(source, layout.pipeline), name, weight.get_raw_value())
        if not (weight.info.is_frozen and layout.target.is_host):
            return array
        # A CPU device has only borrowed that memory, so the first step would copy the whole model to pass it on.
        return jax.block_until_ready(jax.device_put(array, array.sharding, may_alias=False))

    # The largest come first, while there is room for their copies.
    largest_first = sorted(plain, key=lambda name: -math.prod(plain[name].shape))
    arrays |= hosts.on_every_host(lambda: {name: load(name, plain[name]) for name in largest_first})
    settle(source)
    return arrays
