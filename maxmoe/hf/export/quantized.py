"""The quantized files that serving engines read: which tensors each packs, under which names and settings."""

import re
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.export.calibration import LargestInputs
from maxmoe.hf.export.folder import write_json
from maxmoe.hf.export.tensors import TensorMaker
from maxmoe.hf.families import Family
from maxmoe.hf.families.names import Place
from maxmoe.io.errors import InputError
from maxmoe.kernels.quant import formats
from maxmoe.model.rounding import EXPERT_MATRICES, FP8_BLOCK_MATRICES

Tensors = dict[str, np.ndarray]

_quantize = jax.jit(formats.quantize, static_argnums=1)
_PACKED = {
    "fp8_block": FP8_BLOCK_MATRICES,
    "nvfp4": re.compile(r"^[^/]+/experts/(gate|up|down)$"),  # Calibration does not reach a prediction layer's.
    "mxfp4": EXPERT_MATRICES,
}


def is_packed(format: str, place: Place) -> bool:
    """Says whether the format quantizes the tensor in which this place lies."""
    return format in _PACKED and bool(_PACKED[format].search(place.weight)) and all(place.tensor_shape)


def check_format(format: str, family: Family, config: Architecture) -> None:
    """Refuses a quantized format that engines do not read for this family, or whose blocks do not fit the experts."""
    if format not in _PACKED:
        return
    if format not in family.packed_formats:
        able = " or ".join(family.packed_formats or ["bf16"])
        raise InputError(f"export_format={format} has no published layout for a {family.model_type} model. Use {able}.")
    width = config.model.base_emb_dim
    expert_size = config.expert_size if config.moe_layer_count else None
    multiple = {"nvfp4": 16, "mxfp4": 32}.get(format)
    if multiple and (expert_size is None or width % multiple or expert_size % multiple):
        raise InputError(
            f"export_format={format} packs experts, whose base_emb_dim and base_moe_mlp_dim must be multiples of "
            f"{multiple}. This model has {'none' if expert_size is None else f'{width} and {expert_size}'}."
        )


def pack(format: str, maker: TensorMaker, name: str, inputs: LargestInputs) -> Tensors:
    """Gives the tensors that stand for one that `is_packed`. Only NVFP4 reads `inputs`."""
    if format != "nvfp4":
        return (_fp8_block if format == "fp8_block" else _mxfp4)(name, maker.make(name, np.float32))
    place = maker.places[name][0]
    experts, _, part = place.weight.rpartition("/")
    if part == "up":  # It is packed together with gate.
        return {}
    names = [name] if part == "down" else [name, maker.tensor_of[f"{experts}/up", place.at]]
    before_gate, before_down = inputs[experts.removesuffix("/experts"), place.at[0]]
    matrices = [maker.make(tensor, np.float32) for tensor in names]
    return _nvfp4(names, matrices, before_down if part == "down" else before_gate)


def _fp8_block(name: str, matrix: np.ndarray) -> Tensors:
    counts = [-(-size // 128) for size in matrix.shape]
    packed = jax.device_get(_quantize(matrix, formats.fp8_blocks_in_files(*matrix.shape)))
    return {
        name: packed.values.view(ml_dtypes.float8_e4m3fn),
        f"{name}_scale_inv": np.broadcast_to(packed.scales, counts),
    }


def _nvfp4(names: list[str], matrices: list[np.ndarray], largest_input: float) -> Tensors:
    """Packs matrices under one scale, which those that an engine fuses, as gate and up, must share."""
    packed = jax.device_get(_quantize(np.concatenate(matrices), formats.NVFP4))
    tensors = {}
    parts = zip(names, np.split(packed.values, len(names)), np.split(packed.scales, len(names)), strict=True)
    for name, values, scales in parts:
        tensors[name] = values
        tensors[f"{name}_scale"] = scales.view(ml_dtypes.float8_e4m3fn)
        tensors[f"{name}_scale_2"] = packed.matrix_scale
        tensors[name.removesuffix("weight") + "input_scale"] = np.array(largest_input / (448 * 6), np.float32)
    return tensors


def _mxfp4(name: str, experts_EKN: np.ndarray) -> Tensors:
    packed = [jax.device_get(_quantize(matrix.T, formats.MXFP4)) for matrix in experts_EKN]
    scales = np.stack([x.scales for x in packed])
    return {f"{name}_blocks": np.stack([x.values for x in packed]).reshape(*scales.shape, 16), f"{name}_scales": scales}


def announce(format: str, plain_matrices: list[str], folder: Path) -> dict[str, Any]:
    """Gives the settings that config.json gains. An engine takes any matrix for packed that they do not exclude."""
    plain_modules = sorted({"lm_head", *(name.removesuffix(".weight") for name in plain_matrices)})
    if format == "nvfp4":
        # Engines look for ModelOpt's format in config.json or in this file. vLLM knows it only by its quant_method.
        marks = {"quant_method": "modelopt", "producer": {"name": "maxmoe"}}
        recipe = {
            "quant_algo": "NVFP4",
            "kv_cache_quant_algo": None,
            "group_size": 16,
            "exclude_modules": plain_modules,
        }
        write_json(folder / "hf_quant_config.json", marks | {"quantization": recipe})
        return {"quantization_config": marks | recipe | {"ignore": plain_modules}}
    found = {
        "fp8_block": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": plain_modules,
        },
        "mxfp4": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        },
    }
    return {"quantization_config": found[format]} if format in found else {}
