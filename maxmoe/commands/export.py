"""`export`: writes a folder that transformers, PEFT and serving engines load, or a file for llama.cpp."""

import functools
import logging
import os
from pathlib import Path

import jax

from maxmoe.checkpoint.choice import require_checkpoint
from maxmoe.checkpoint.provenance import as_trained, trained_length
from maxmoe.checkpoint.weights import find_weights, log_origin, trained_beside_adapters
from maxmoe.config.checks.unused_keys import refuse_unread_data
from maxmoe.config.schema import Config
from maxmoe.data.batch import Batch
from maxmoe.data.samples import first_batches, open_data
from maxmoe.generation.stop_tokens import stop_ids
from maxmoe.hf.export.folder import check_replaceable, check_replaceable_file, staged
from maxmoe.hf.export.model import TrainingFacts, write_model
from maxmoe.hf.export.peft import PeftWriter
from maxmoe.hf.export.quantized import check_format
from maxmoe.hf.to_hf import origin_family, translate
from maxmoe.io.errors import InputError, require
from maxmoe.io.paths import is_remote
from maxmoe.model.sources.adapters import as_computed
from maxmoe.model.sources.seeded import Seeded
from maxmoe.model.sources.source import Source
from maxmoe.planning.report import short_bytes

logger = logging.getLogger(__name__)

_CALIBRATION_TOKENS = 8192
_KEEP_ANY_ROUNDING = ("float32", "bf16", "q8_0")
_FILES_OF_QAT_FORMATS = {"nvfp4": "nvfp4", "fp8_block": "fp8_block"}
_FILES_OF_QAT_FORMATS |= dict.fromkeys(["w4a16", "mxfp8_mxfp4", "humming"], "mxfp4")


def export(config: Config) -> int:
    """Exports the weights that the config names, and gives the exit code."""
    jax.config.update("jax_platforms", "cpu")  # It leaves the accelerators to the run.
    if config.pruning.prune_to_experts != -1 and config.origin("prune_to_experts").is_direct:
        raise InputError("export writes every expert. For prune_to_experts, use the command prune.")
    write_export(*weights_to_export(config))
    return 0


def weights_to_export(config: Config, own_keys: tuple[str, ...] = ()) -> tuple[Config, Source]:
    """Gives the weights that the config names, and the config with what they were trained with."""
    _target(config)  # A bad path is reported before a missing checkpoint.
    _refuse_samplers_format(config)
    require_checkpoint(config, own_keys)
    config = as_trained(config)
    if (source := find_weights(config)) is None or isinstance(source, Seeded):
        raise InputError(
            f"There are no weights to export: {config.directory} has no checkpoint. "
            "Name a run_name, load_parameters_path or hf_model_path."
        )
    return config, source


def _refuse_samplers_format(config: Config) -> None:
    """Refuses `moe_quant` on the command line, where it is meant as `export_format`. In a file it is for `decode`."""
    for key in ("moe_quant", "dense_quant"):
        if getattr(config, key) and config.origin(key).is_direct and not config.origin("export_format").is_direct:
            raise InputError(
                f"{key} is the sampler's format, and does not reach an export. "
                "Choose that with export_format, such as export_format=fp8_block."
            )


def _check_keys(config: Config) -> None:
    hub = config.hub
    if hub.export_format == "peft" and not config.lora.enable_lora:
        raise InputError("export_format=peft writes adapters, and there are none: enable_lora is false.")
    if hub.export_format == "gguf":
        for module in ("gguf", "tokenizers"):
            require(module, "export_format=gguf", extra="gguf")
    elif config.origin("gguf_type").is_direct or hub.export_path.lower().endswith(".gguf"):
        raise InputError(f"export_format={hub.export_format} writes a folder. For llama.cpp, set export_format=gguf.")
    key = "gguf_type" if hub.export_format == "gguf" else "export_format"
    qat_format = config.numerics.qat_format
    format = getattr(hub, key)
    if qat_format and format not in (*_KEEP_ANY_ROUNDING, _FILES_OF_QAT_FORMATS.get(qat_format)):
        raise InputError(
            f"The model computes with weights that are rounded to qat_format={qat_format}, and {key}={format} would "
            f"not keep those. Use {key}=bf16, or to start from the unrounded weights give qat_format no value."
        )


def check_export(config: Config) -> None:
    """Refuses a whole model that `export_format` cannot hold. It reads no weight."""
    _check_keys(config)
    if config.hub.export_format == "gguf":
        from maxmoe.gguf.file import describe_model  # It needs the extra.

        describe_model(config, stop_ids(config), trained_length(config))
    else:
        check_format(config.hub.export_format, translate(config, origin_family(config.model_folder)).family, config)


def write_export(config: Config, source: Source) -> None:
    """Writes the adapters or the whole model to `export_path`, as `export_format` says."""
    target = _target(config)
    _check_keys(config)
    format = config.hub.export_format
    log_origin(source, config)
    facts = TrainingFacts(stop_ids(config), trained_length(config), functools.partial(calibration_batch, config))
    if format == "gguf":
        from maxmoe.gguf.file import write_gguf  # It needs the extra.

        contents = write_gguf(config, as_computed(source, config), target, facts)
        logger.info("Wrote %s: %s, %s", target, contents, short_bytes(target.stat().st_size))
        return
    with staged(target) as folder:
        if format == "peft":
            PeftWriter(config, source, *trained_beside_adapters(config, source)).write(folder, target, facts)
            contents = f"adapters of rank {config.lora.lora_rank} for PEFT"
        else:
            family = write_model(config, as_computed(source, config), folder, facts)
            contents = f"a {family.model_type} model in {format}"
        size = sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
    logger.info("Wrote %s: %s, %s", target, contents, short_bytes(size))


def _target(config: Config) -> Path:
    """Gives `export_path` as an absolute path, and refuses one whose contents must not be replaced."""
    name = config.hub.export_path
    is_file = config.hub.export_format == "gguf"
    if not name or is_remote(name):
        raise InputError(f"export needs export_path, a local {'file' if is_file else 'folder'} to write.")
    target = Path(os.path.expanduser(name)).resolve()
    being_read = filter(None, (config.hub.hf_model_path, config.lora.lora_restore_path))
    if target == Path.cwd() or target in (Path(os.path.expanduser(folder)).resolve() for folder in being_read):
        raise InputError(f"export_path={name} is the current folder, or the one that is being read. Name another.")
    (check_replaceable_file if is_file else check_replaceable)(target)
    return target


def calibration_batch(config: Config) -> Batch:
    """Gives the first batch of the config's training data, on which an NVFP4 export finds its input scales."""
    refuse_unread_data(config)
    rows = max(1, _CALIBRATION_TOKENS // config.batch.max_target_length)
    dataset = open_data(config, rows, is_training=True)
    logger.info("Calibrating the input scales on one batch of %s", dataset.describe())
    return first_batches(dataset, rows, tokens=1)[0]
