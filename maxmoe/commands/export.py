"""`export`: writes a folder that transformers, PEFT and serving engines load."""

import functools
import logging
import os
from contextlib import closing
from pathlib import Path

import jax
import numpy as np

from maxmoe.checkpoint.choice import require_checkpoint
from maxmoe.checkpoint.provenance import as_trained, trained_length
from maxmoe.checkpoint.weights import find_weights, log_origin, trained_beside_adapters
from maxmoe.config.checks.unused_keys import refuse_unread_data
from maxmoe.config.schema import Config
from maxmoe.data import packing
from maxmoe.data.batch import Batch
from maxmoe.data.dataset import Dataset
from maxmoe.data.prompt_dataset import PromptDataset
from maxmoe.generation.stop_tokens import stop_ids
from maxmoe.hf.export.folder import check_replaceable, staged
from maxmoe.hf.export.model import TrainingFacts, write_model
from maxmoe.hf.export.peft import PeftWriter
from maxmoe.io.errors import InputError
from maxmoe.io.paths import is_remote
from maxmoe.model.sources.adapters import merged
from maxmoe.model.sources.seeded import Seeded
from maxmoe.model.sources.source import Source
from maxmoe.planning.report import short_bytes

logger = logging.getLogger(__name__)

_CALIBRATION_TOKENS = 8192


def export(config: Config) -> int:
    """Exports the weights that the config names, and gives the exit code."""
    jax.config.update("jax_platforms", "cpu")  # It leaves the accelerators to the run.
    _target(config)  # A bad path is reported before a missing checkpoint.
    _refuse_samplers_format(config)
    require_checkpoint(config)
    config = as_trained(config)
    if (source := find_weights(config)) is None or isinstance(source, Seeded):
        raise InputError(
            f"There are no weights to export: {config.directory} has no checkpoint. "
            "Name a run_name, load_parameters_path or hf_model_path."
        )
    write_export(config, source)
    return 0


def _refuse_samplers_format(config: Config) -> None:
    """Refuses `moe_quant` on the command line, where it is meant as `export_format`. In a file it is for `decode`."""
    for key in ("moe_quant", "dense_quant"):
        if getattr(config, key) and config.origin(key).is_direct and not config.origin("export_format").is_direct:
            raise InputError(
                f"{key} is the sampler's format, and does not reach an export. "
                "Choose that with export_format, such as export_format=fp8_block."
            )


def write_export(config: Config, source: Source) -> None:
    """Writes the adapters or the whole model to `export_path`, as `export_format` says."""
    target = _target(config)
    format = config.hub.export_format
    if format == "peft" and not config.lora.enable_lora:
        raise InputError("export_format=peft writes adapters, and there are none: enable_lora is false.")
    log_origin(source, config)
    facts = TrainingFacts(stop_ids(config), trained_length(config), functools.partial(calibration_batch, config))
    with staged(target) as folder:
        if format == "peft":
            PeftWriter(config, source, *trained_beside_adapters(config, source)).write(folder, target, facts)
            contents = f"adapters of rank {config.lora.lora_rank} for PEFT"
        else:
            family = write_model(config, merged(source, config), folder, facts)
            contents = f"a {family.model_type} model in {format}"
        size = sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
    logger.info("Wrote %s: %s, %s", target, contents, short_bytes(size))


def _target(config: Config) -> Path:
    """Gives `export_path` as an absolute path, and refuses one whose contents must not be replaced."""
    name = config.hub.export_path
    if not name or is_remote(name):
        raise InputError("export needs export_path, a local folder to write.")
    target = Path(os.path.expanduser(name)).resolve()
    being_read = filter(None, (config.hub.hf_model_path, config.lora.lora_restore_path))
    if target == Path.cwd() or target in (Path(os.path.expanduser(folder)).resolve() for folder in being_read):
        raise InputError(f"export_path={name} is the current folder, or the one that is being read. Name another.")
    check_replaceable(target)
    return target


def calibration_batch(config: Config) -> Batch:
    """Gives the first batch of the config's training data, on which an NVFP4 export finds its input scales."""
    refuse_unread_data(config)
    length = config.batch.max_target_length
    rows = max(1, _CALIBRATION_TOKENS // length)
    dataset = (PromptDataset if config.record_kind() == "prompts" else Dataset)(config, rows, is_training=True)
    logger.info("Calibrating the input scales on one batch of %s", dataset.describe())
    if isinstance(dataset, PromptDataset):
        prompts, _ = next(dataset.prompts(None, rows))
        return packing.pack([[np.append(prompt.ids, 0)] for prompt in prompts], length)  # A row's last id is not read.
    with closing(dataset.batches()) as batches:
        return next(batches)
