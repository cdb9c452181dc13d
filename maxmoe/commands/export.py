"""`export`: writes a folder that transformers and serving engines load."""

import logging
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from rich.progress import track

from maxmoe.checkpoint.choice import require_checkpoint
from maxmoe.checkpoint.provenance import as_trained, trained_length
from maxmoe.checkpoint.weights import find_weights, log_origin, trained_beside_adapters
from maxmoe.config.schema import Config
from maxmoe.generation.stop_tokens import stop_ids
from maxmoe.hf.export import quantized
from maxmoe.hf.export.calibration import largest_inputs
from maxmoe.hf.export.engines import check_engines, with_true_context, with_usable_prediction_layers
from maxmoe.hf.export.folder import Shards, check_replaceable, staged, write_json
from maxmoe.hf.export.origin import Carried
from maxmoe.hf.export.peft import BASE_FOLDER, PeftWriter
from maxmoe.hf.export.tensors import TensorMaker
from maxmoe.hf.export.tokenizer_files import write_tokenizer
from maxmoe.hf.to_hf import origin_family, translate
from maxmoe.io.errors import InputError
from maxmoe.io.paths import is_remote, make_folder
from maxmoe.model.sources.adapters import as_packed, merged, without_adapters
from maxmoe.model.sources.seeded import Seeded
from maxmoe.model.sources.source import Source
from maxmoe.planning.report import short_bytes

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 30  # Between two lines of progress in a log.
# For each MoE layer, by its stack and its place there, the largest input of gate and up, and that of down.
_Inputs = dict[tuple[str, int], tuple[float, float]]


def export(config: Config) -> int:
    jax.config.update("jax_platforms", "cpu")  # It leaves the accelerators to the run.
    _target(config)  # A bad path is reported before a missing checkpoint.
    _refuse_samplers_format(config)
    require_checkpoint(config)
    config = as_trained(config)
    write_export(config, _source(config))
    return 0


def _refuse_samplers_format(config: Config) -> None:
    """On the command line it is a wish for packed files. In a file, it is there for `decode` or for GRPO."""
    for key in ("moe_quant", "dense_quant"):
        if getattr(config, key) and config.origin(key).is_direct and not config.origin("export_format").is_direct:
            raise InputError(
                f"{key} is the sampler's format, and does not reach an export. "
                "Choose that with export_format, such as export_format=fp8_block."
            )


def write_export(config: Config, source: Source) -> None:
    """Writes the adapters or the whole model, as `export_format` says."""
    target = _target(config)
    log_origin(source, config)
    with staged(target) as folder:
        if config.hub.export_format == "peft":
            contents = _write_adapters(config, source, folder, target)
        else:
            contents = _write_model(config, merged(source, config), folder)
    logger.info("Wrote %s: %s", target, contents)


def _write_adapters(config: Config, source: Source, folder: Path, target: Path) -> str:
    """Fills `folder`, which will become `target`, and describes what it holds."""
    writer = PeftWriter(config, source, *trained_beside_adapters(config, source))
    write_tokenizer(config, folder, stop_ids(config))
    contents = f"adapters of rank {config.lora.lora_rank} for PEFT, {short_bytes(writer.write(folder, target))}"
    if not writer.needs_base:
        return contents
    logger.info("The adapters go on a model that is not hf_model_path's, so that is written to %s too.", BASE_FOLDER)
    plain = config.with_values(
        export_format="float32" if config.numerics.dtype == "float32" else "bf16", mtp_num_layers=0
    )
    make_folder(folder / BASE_FOLDER)
    return f"{contents}, and in {BASE_FOLDER} {_write_model(plain, as_packed(source, config), folder / BASE_FOLDER)}"


def _write_model(config: Config, source: Source, folder: Path) -> str:
    """Writes the model without adapters, and describes it."""
    config = without_adapters(with_usable_prediction_layers(with_true_context(config, trained_length(config))))
    format = config.hub.export_format
    origin = origin_family(config)
    family, settings, loaded = translation = translate(config, origin)
    quantized.check_format(format, family, config)
    if config.mtp.mtp_num_layers > loaded.mtp.mtp_num_layers:
        logger.info("A %s model has no multi-token prediction, so those layers are left out.", family.model_type)
    check_engines(config, translation)
    carried = Carried(config, origin, family)
    settings = carried.complete(settings, folder) | write_tokenizer(config, folder, stop_ids(config))
    inputs = _calibrate(config, source) if format == "nvfp4" else {}

    maker = TensorMaker(config, translation, source)
    shards = Shards(folder, config.hub.export_shard_bytes)
    usual_dtype = np.dtype(np.float32 if format == "float32" else ml_dtypes.bfloat16)
    for name in _with_progress([*maker.places, *carried.shapes]):
        dtype = np.dtype(np.float32) if name in carried.float32_tensors else usual_dtype
        if name in carried.shapes:
            shards.make_room(math.prod(carried.shapes[name]) * dtype.itemsize)
            shards.add({name: carried.read(name, dtype)})
        elif quantized.is_packed(format, place := maker.places[name][0]):
            _add_packed(shards, maker, name, format, inputs)
        else:
            dtype = np.dtype(np.float32) if place.weight.endswith(family.float32_weights) else dtype
            shards.make_room(math.prod(place.tensor_shape) * dtype.itemsize)
            shards.add({name: maker.make(name, dtype)})
    shards.finish()
    settings |= quantized.announce(format, _plain_modules(maker, carried, format), folder)
    write_json(folder / "config.json", settings | {"dtype": usual_dtype.name, "torch_dtype": usual_dtype.name})
    return f"a {family.model_type} model in {format}, {short_bytes(shards.total_bytes)}"


def _target(config: Config) -> Path:
    name = config.hub.export_path
    if not name or is_remote(name):
        raise InputError("export needs export_path, a local folder to write.")
    target = Path(os.path.expanduser(name)).resolve()
    being_read = filter(None, (config.hub.hf_model_path, config.lora.lora_restore_path))
    if target == Path.cwd() or target in (Path(os.path.expanduser(folder)).resolve() for folder in being_read):
        raise InputError(f"export_path={name} is the current folder, or the one that is being read. Name another.")
    check_replaceable(target)
    return target


def _source(config: Config) -> Source:
    if (source := find_weights(config)) is None or isinstance(source, Seeded):
        raise InputError(
            f"There are no weights to export: {config.directory} has no checkpoint. "
            "Name a run_name, load_parameters_path or hf_model_path."
        )
    return source


def _calibrate(config: Config, source: Source) -> _Inputs:
    layers = [(layer.stack, layer.place) for layer in config.spec.layers if layer.spec.is_moe]
    return dict(zip(layers, largest_inputs(config, source), strict=True))


def _with_progress(names: list[str]) -> Iterator[str]:
    if sys.stdout.isatty():
        yield from track(names, "Exporting", transient=True)
        return
    last_line = time.monotonic()
    for done, name in enumerate(names, 1):
        yield name
        if time.monotonic() - last_line >= _PROGRESS_SECONDS:
            last_line = time.monotonic()
            logger.info("Exported %d of %d tensors", done, len(names))


def _add_packed(shards: Shards, maker: TensorMaker, name: str, format: str, inputs: _Inputs) -> None:
    place = maker.places[name][0]
    shards.make_room(math.prod(place.tensor_shape) * 2)
    if format != "nvfp4":
        pack = quantized.fp8_block if format == "fp8_block" else quantized.mxfp4
        shards.add(pack(name, maker.make(name, np.float32)))
        return
    owner, _, part = place.weight.rpartition("/")
    if part == "up":  # It is packed together with gate.
        return
    names = [name] if part == "down" else [name, maker.tensor_of[f"{owner}/up", place.at]]
    before_gate, before_down = inputs[owner.removesuffix("/experts"), place.at[0]]
    matrices = [maker.make(tensor, np.float32) for tensor in names]
    shards.add(quantized.nvfp4(names, matrices, before_down if part == "down" else before_gate))


def _plain_modules(maker: TensorMaker, carried: Carried, format: str) -> list[str]:
    """Lists the matrices that stay unquantized, since an engine takes every other one for packed."""
    firsts = (places[0] for places in maker.places.values())
    shapes = {place.tensor: place.tensor_shape for place in firsts if not quantized.is_packed(format, place)}
    matrices = (name for name, shape in (shapes | carried.shapes).items() if len(shape) == 2)
    return sorted({"lm_head", *(name.removesuffix(".weight") for name in matrices)})
