"""Writes a model without adapters as a Hugging Face folder: its config.json, its tokenizer and its tensors."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from maxmoe.config.groups.weights import WeightSettings
from maxmoe.data.batch import Batch
from maxmoe.hf.export import engines, quantized
from maxmoe.hf.export.calibration import largest_inputs
from maxmoe.hf.export.carried import Carried
from maxmoe.hf.export.folder import Shards, write_json
from maxmoe.hf.export.tensors import TensorMaker
from maxmoe.hf.export.tokenizer_files import write_tokenizer
from maxmoe.hf.families import Family
from maxmoe.hf.to_hf import differs_from_published, origin_family, translate
from maxmoe.io.progress import with_progress
from maxmoe.model.sources.source import Source

logger = logging.getLogger(__name__)


class TrainingFacts(NamedTuple):
    """What an export needs to know about how its weights were trained."""

    stop_ids: list[int]  # The tokens at which `decode` ends a text.
    trained_length: int | None  # The longest rows that they were trained on, if one of our runs trained them.
    calibration_batch: Callable[[], Batch]  # It reads a batch of the training data. Only NVFP4 asks for that.


def write_model(config: WeightSettings, source: Source, folder: Path, facts: TrainingFacts) -> Family:
    """Fills `folder` in `export_format`, and gives the family that the model is written as.

    `source` must have any adapters merged. It raises InputError, before it reads a weight, if no family can hold the
    model in that format.
    """
    format = config.hub.export_format
    config = config.with_values(enable_lora=False, mtp_num_layers=engines.usable_prediction_layers(config.mtp))
    if not config.hub.hf_model_path:
        config = config.with_values(max_position_embeddings=engines.context(config.rope, facts.trained_length))
    origin = origin_family(config.model_folder)
    family, settings, loaded = translation = translate(config, origin)
    quantized.check_format(format, family, config)
    if config.mtp.mtp_num_layers > loaded.mtp.mtp_num_layers:
        logger.info("A %s model has no multi-token prediction, so those layers are left out.", family.model_type)
    engines.check_engines(translation, format, is_published=not differs_from_published(config, config.model_folder))
    carried = Carried(config.model_folder, origin, family, config.moe.num_experts)
    # An end id that the family has written is part of the model's function. generation_config.json has the stop ids.
    of_model = {name: value for name, value in settings.items() if name == "eos_token_id"}
    settings = carried.complete(settings, folder) | write_tokenizer(config, folder, facts.stop_ids) | of_model
    inputs = largest_inputs(config, source, facts.calibration_batch()) if format == "nvfp4" else {}

    maker = TensorMaker(config, translation, source)
    shards = Shards(folder, config.hub.export_shard_bytes)
    shapes = maker.shapes | carried.shapes
    packed = {name for name, places in maker.places.items() if quantized.is_packed(format, places[0])}
    precise = {name for name, places in maker.places.items() if places[0].weight.endswith(family.float32_weights)}
    usual_dtype = np.dtype(np.float32 if format == "float32" else ml_dtypes.bfloat16)
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    for name in with_progress(sizes, "Exporting", sum(sizes.values()), sizes.__getitem__):
        dtype = np.dtype(np.float32) if name in precise or name in carried.float32_tensors else usual_dtype
        shards.make_room(sizes[name] * dtype.itemsize)
        if name in packed:
            shards.add(quantized.pack(format, maker, name, inputs))
        elif name in maker.places and maker.places[name][0].weight.endswith(family.integer_weights):
            shards.add({name: maker.make(name, np.float32).astype(np.int64)})
        else:
            shards.add({name: (carried.read if name in carried.shapes else maker.make)(name, dtype)})
    shards.add(family.constants(loaded))
    shards.finish()

    plain_matrices = [name for name, shape in shapes.items() if len(shape) == 2 and name not in packed]
    settings |= quantized.announce(format, plain_matrices, folder)
    write_json(folder / "config.json", settings | {"dtype": usual_dtype.name, "torch_dtype": usual_dtype.name})
    return family
