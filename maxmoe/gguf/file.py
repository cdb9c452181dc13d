"""Writes the GGUF file: its metadata, and then its tensors, a piece at a time."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np

from maxmoe.config.groups.weights import WeightSettings
from maxmoe.gguf import storage
from maxmoe.gguf.architectures import GgufArchitecture, architecture_of
from maxmoe.gguf.settings import Metadata, model_settings
from maxmoe.gguf.tensors import Tensor, Tensors
from maxmoe.gguf.vocabulary import tokenizer_settings
from maxmoe.hf.export import engines
from maxmoe.hf.export.folder import FILE_MARK, staged_file
from maxmoe.hf.export.model import TrainingFacts
from maxmoe.hf.to_hf import Translation, origin_family, translate
from maxmoe.io.errors import InputError
from maxmoe.io.progress import progress
from maxmoe.model.sources.source import Source

logger = logging.getLogger(__name__)

_Value = gguf.GGUFValueType
_VALUE_TYPES = {bool: _Value.BOOL, int: _Value.UINT32, float: _Value.FLOAT32, str: _Value.STRING}
_ITEM_TYPES = {"bool": _Value.BOOL, "int32": _Value.INT32, "uint64": _Value.UINT64, "float32": _Value.FLOAT32}


class Described(NamedTuple):
    """A model as llama.cpp knows it, without its weights."""

    config: WeightSettings  # It has neither adapters nor prediction layers.
    translation: Translation
    architecture: GgufArchitecture
    metadata: Metadata


def describe_model(config: WeightSettings, stop_ids: list[int], trained_length: int | None) -> Described:
    """Raises InputError, with the family's name and the settings at fault, unless llama.cpp can run the model."""
    config = config.with_values(enable_lora=False, mtp_num_layers=0)
    if not config.hub.hf_model_path:
        config = config.with_values(max_position_embeddings=engines.context(config.rope, trained_length))
    translation = translate(config, origin_family(config.model_folder))
    family = translation.family.model_type
    if not (architecture := architecture_of(family, config)):
        raise InputError(f"llama.cpp has no architecture for a {family} model.")
    if obstacles := list(dict.fromkeys(architecture.obstacles(config))):
        raise InputError(
            f"llama.cpp runs a {family} model as {architecture.name}, which cannot have {', '.join(obstacles)}."
        )
    metadata = {f"{architecture.name}.{key}": value for key, value in model_settings(config, architecture).items()}
    return Described(config, translation, architecture, metadata | tokenizer_settings(config, stop_ids))


def write_gguf(config: WeightSettings, source: Source, target: Path, facts: TrainingFacts) -> str:
    """Writes a source without adapters, and describes the file's contents."""
    if config.mtp.mtp_num_layers:
        logger.info("The prediction layers are left out of a GGUF file.")
    model = describe_model(config, facts.stop_ids, facts.trained_length)
    gguf_type = config.hub.gguf_type
    tensors = list(Tensors(model.config, model.translation, model.architecture, source))
    types = [storage.stored_type(tensor, gguf_type) for tensor in tensors]
    _log_other_types(tensors, types, gguf_type)
    general: Metadata = {"general.description": FILE_MARK, "general.name": target.stem, "general.type": "model"}
    general |= {"general.file_type": int(storage.FILE_TYPES[gguf_type])}
    general |= {"general.quantization_version": gguf.GGML_QUANT_VERSION}

    total = sum(math.prod(tensor.shape) for tensor in tensors)
    with staged_file(target) as path, progress("Exporting", total) as advance:
        writer = gguf.GGUFWriter(path, model.architecture.name)
        for key, value in (general | model.metadata).items():
            _add(writer, key, value)
        streams = [_Stream(*pair, advance) for pair in zip(tensors, types, strict=True)]
        for tensor, stream, stored in zip(tensors, streams, types, strict=True):
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), stream.nbytes, stored)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for stream in streams:
                writer.write_tensor_data(stream)
        finally:
            writer.close()
    return f"a {model.architecture.name} model for llama.cpp in {gguf_type}"


def _log_other_types(tensors: list[Tensor], types: list[Any], gguf_type: str) -> None:
    others = Counter(x for tensor, x in zip(tensors, types, strict=True) if x != storage.wanted_type(tensor, gguf_type))
    if count := others[gguf.GGMLQuantizationType.MXFP4]:
        logger.info("%d tensors of experts are in MXFP4 already, and stay so.", count)
    if count := others[gguf.GGMLQuantizationType.BF16]:
        logger.info("%d matrices stay in bf16, since %d does not divide their rows.", count, storage.BLOCK)


def _add(writer: Any, key: str, value: Any) -> None:
    if isinstance(value, np.ndarray):
        writer.add_key_value(key, value.tolist(), _Value.ARRAY, _ITEM_TYPES[value.dtype.name])
    elif isinstance(value, list):
        writer.add_key_value(key, value, _Value.ARRAY, _Value.STRING)
    else:
        writer.add_key_value(key, value, _VALUE_TYPES[type(value)])


class _Stream:
    """Stands for a tensor's array before the library's writer, which asks only for its size and has it write itself."""

    def __init__(self, tensor: Tensor, stored: Any, advance: Callable[[int], None]) -> None:
        self._tensor = tensor
        self._stored = stored
        self._advance = advance
        self.nbytes = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, stored))

    def tofile(self, file: BinaryIO) -> None:
        for piece in self._tensor.pieces():
            file.write(storage.encode(piece, self._stored).data)
            self._advance(piece.size)
