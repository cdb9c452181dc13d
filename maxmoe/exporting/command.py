"""`export`: writes a folder that transformers and serving engines load."""

import logging
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from rich.progress import track

from maxmoe.checkpoint.source import Source
from maxmoe.checkpoint.weights import find_weights, log_origin, require_checkpoint
from maxmoe.config import Config
from maxmoe.config.to_hf import hf_config
from maxmoe.errors import InputError
from maxmoe.exporting import quantized
from maxmoe.exporting.calibration import largest_inputs
from maxmoe.exporting.folder import Shards, check_replaceable, staged, write_json
from maxmoe.exporting.tensors import TensorMaker
from maxmoe.exporting.tokenizer_files import write_tokenizer
from maxmoe.paths import is_remote
from maxmoe.planning.report import short_bytes

logger = logging.getLogger(__name__)


def export(config: Config) -> int:
    jax.config.update("jax_platforms", "cpu")  # It leaves the accelerators to the run.
    format, target = config.hub.export_format, _target(config)
    settings, loaded = hf_config(config)
    model_type = settings["model_type"]
    quantized.check_format(
        format, model_type, config.model.base_emb_dim, config.expert_size if config.moe_layer_count else None
    )
    if config.objective.mtp_num_layers and model_type != "deepseek_v3":
        logger.info("A %s model has no multi-token prediction, so those layers are left out.", model_type)
    loaded = loaded.replace(mtp_num_layers=settings.get("num_nextn_predict_layers", 0))
    source = _source(config)
    log_origin(source, config)
    inputs = largest_inputs(config, _source(config)) if format == "nvfp4" else []

    maker = TensorMaker(config, loaded, model_type, source)
    with staged(target) as folder:
        settings |= write_tokenizer(config, folder)
        shards = Shards(folder, config.hub.export_shard_bytes)
        for name in _with_progress(list(maker.places)):
            _add_tensor(shards, maker, name, format, inputs)
        shards.finish()
        plain = [
            name
            for name, (place, *_) in maker.places.items()
            if len(place.tensor_shape) == 2 and not quantized.is_packed(format, place)
        ]
        modules = sorted({"lm_head", *(name.removesuffix(".weight") for name in plain)})
        settings |= quantized.announce(format, modules, folder)
        dtype = "float32" if format == "float32" else "bfloat16"
        write_json(folder / "config.json", settings | {"dtype": dtype, "torch_dtype": dtype})
    logger.info("Wrote %s: a %s model in %s, %s", target, model_type, format, short_bytes(shards.total_bytes))
    return 0


def _target(config: Config) -> Path:
    name = config.hub.export_path
    if not name or is_remote(name):
        raise InputError("export needs export_path, a local folder to write.")
    target = Path(os.path.expanduser(name)).resolve()
    if target == Path.cwd() or (
        config.hub.hf_model_path and target == Path(os.path.expanduser(config.hub.hf_model_path)).resolve()
    ):
        raise InputError(f"export_path={name} is the current folder, or the one that is being read. Name another.")
    check_replaceable(target)
    return target


def _source(config: Config) -> Source:
    require_checkpoint(config)
    if (source := find_weights(config)) is None:
        raise InputError(
            f"There are no weights to export: {config.directory} has no checkpoint. "
            "Name a run_name, load_parameters_path or hf_model_path."
        )
    return source


def _with_progress(names: list[str]) -> Iterator[str]:
    if sys.stdout.isatty():
        yield from track(names, "Exporting")
        return
    for done, name in enumerate(names, 1):
        yield name
        if done * 10 // len(names) > (done - 1) * 10 // len(names):
            logger.info("Exported %d of %d tensors", done, len(names))


def _add_tensor(shards: Shards, maker: TensorMaker, name: str, format: str, inputs: list[tuple[float, float]]) -> None:
    place = maker.places[name][0]
    if not quantized.is_packed(format, place):
        # Routing can turn on the selection bias's last digits, so it is published in float32.
        dtype = np.dtype(
            np.float32 if format == "float32" or place.weight.endswith("router/bias") else ml_dtypes.bfloat16
        )
        shards.make_room(math.prod(place.tensor_shape) * dtype.itemsize)
        shards.add({name: maker.make(name, dtype)})
        return
    shards.make_room(math.prod(place.tensor_shape) * 2)
    if format != "nvfp4":
        pack = quantized.fp8_block if format == "fp8_block" else quantized.mxfp4
        shards.add(pack(name, maker.make(name, np.float32)))
    elif not place.weight.endswith("/up"):
        is_down = place.weight.endswith("/down")
        names = [name] if is_down else [name, name.replace("gate_proj", "up_proj").replace(".w1.", ".w3.")]
        shards.add(quantized.nvfp4(names, [maker.make(x, np.float32) for x in names], inputs[place.at[0]][is_down]))
