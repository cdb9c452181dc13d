"""Reads parts of the tensors in a model's safetensors files, and decodes quantized ones.

The safetensors library cannot give NumPy 8-bit floats, nor say which tensor of a short file is cut.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from maxmoe.io.errors import InputError
from maxmoe.io.faults import attempt
from maxmoe.io.hub import ModelFolder, read_header
from maxmoe.model.sources.source import Shapes

_TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}
_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
# These hold the two values of each byte.
_E2M1_PAIRS, _INT4_PAIRS = (
    np.stack([np.tile(x, 16), np.repeat(x, 16)], axis=1) for x in (_E2M1, np.arange(-8, 8, dtype=np.float32))
)
_INT4_GROUP = 32
_INT4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": _INT4_GROUP}


class _Stored(NamedTuple):
    path: Path
    offset: int
    dtype: Any
    shape: tuple[int, ...]


class TensorFiles:
    """The safetensors files of a model or an adapter. `shapes` and `read` show each tensor as if unquantized."""

    def __init__(self, folder: ModelFolder, only_file: str = "") -> None:
        self._block = _block_size(folder)  # It refuses an unknown format, before any tensors are downloaded.
        self._stored: dict[str, _Stored] = {}
        path = folder.find(only_file) if only_file else None  # Such as an adapter's, in place of a model's files.
        files = dict.fromkeys(read_header(path)[0], only_file) if path else folder.tensor_files()
        for file_name in sorted(set(files.values())):
            listed = [name for name, file in files.items() if file == file_name]
            if (path := folder.find(file_name)) is None:
                raise InputError(
                    f"{folder.name} lacks {file_name}, which holds {listed[0]} and {len(listed) - 1} more."
                )
            self._add_file(path, listed)
        self._decoders: dict[str, Any] = {}
        self.shapes: Shapes = {name: stored.shape for name, stored in self._stored.items()}
        for name in self._stored:
            self._find_scales(name)

    def _add_file(self, path: Path, listed: list[str]) -> None:
        """Notes where a file's tensors lie, and refuses it if it is cut short or lacks one that the index `listed`."""
        (header, start) = read_header(path)
        size = attempt(f"read {path}", path.stat).st_size
        if absent := [name for name in listed if name not in header]:
            raise InputError(f"{absent[0]} is missing from {path}, where the index puts it.")
        cut = []
        for name, entry in header.items():
            try:
                (first, end) = entry["data_offsets"]
                shape = tuple(entry["shape"])
                dtype = _TYPES.get(entry["dtype"])
                is_sound = (
                    dtype and min((first, *shape)) >= 0 and end - first == math.prod(shape) * np.dtype(dtype).itemsize
                )
            except (KeyError, TypeError, ValueError):
                is_sound = False
            if not is_sound:
                raise InputError(f"{name} in {path} has an unsupported type or a damaged entry: {str(entry)[:200]}")
            if start + end > size:
                cut.append((first, name))
            if name in listed or name not in self._stored:
                self._stored[name] = _Stored(path, start + first, dtype, shape)
        if cut:
            raise InputError(f"{path} is truncated: it ends within {min(cut)[1]}. Fetch it again.")

    def _find_scales(self, name: str) -> None:
        """Puts a quantized tensor and its scales under the one name."""
        dtype, shape = self._stored[name][2:]
        scales: Shapes
        if dtype == np.uint8 and name.endswith("_blocks") and len(shape) == 4:
            plain = name.removesuffix("_blocks")
            scales = {name.removesuffix("blocks") + "scales": shape[:3]}
            shape = (shape[0], shape[2] * shape[3] * 2, shape[1])
            decoder = self._mxfp4
        elif dtype == np.uint8 and name.endswith(".weight") and len(shape) == 2:
            plain = name
            scales = {f"{name}_scale": (shape[0], shape[1] // 8), f"{name}_scale_2": ()}
            shape = (shape[0], shape[1] * 2)
            decoder = self._nvfp4
            self.shapes.pop(name.removesuffix("weight") + "input_scale", None)
        elif dtype == np.int8 and name.endswith(".weight") and len(shape) == 2:
            plain = name
            scales = {self._block_scales(name): (shape[0], shape[1] // 16)}
            shape = (shape[0], shape[1] * 2)
            decoder = self._fp4
        elif dtype == np.int32 and name.endswith(".weight_packed") and len(shape) == 2:
            plain = name.removesuffix("_packed")
            scales = {f"{plain}_scale": (shape[0], shape[1] * 8 // _INT4_GROUP), f"{plain}_shape": (2,)}
            shape = (shape[0], shape[1] * 8)
            decoder = self._int4
        elif dtype == ml_dtypes.float8_e4m3fn and len(shape) > 1 and not name.endswith("_scale"):
            blocks = (-(-size // block) for size, block in zip(shape[-2:], self._block, strict=True))
            plain = name
            scales = {self._block_scales(name): (*shape[:-2], *blocks)}
            decoder = self._fp8
        else:
            return
        for scale, expected in scales.items():
            found = self.shapes.pop(scale, None)
            if found != expected and (found, expected) != ((1,), ()):
                shown = "missing" if found is None else list(found)
                raise InputError(f"{scale} is {shown}, and the quantized {name} needs it as {list(expected)}.")
        del self.shapes[name]
        self.shapes[plain] = shape
        self._decoders[plain] = decoder

    def read(self, name: str, index: tuple[Any, ...]) -> np.ndarray:
        """Reads a part of a tensor, decoded if it is quantized.

        `index` has a number for each leading axis, and slices for the last one or two. In a matrix, one of those may be
        a list of positions.
        """
        return self._decoders[name](name, index) if name in self._decoders else self._mapped(name)[index]

    def require_floats(self, names: Iterable[str]) -> None:
        """Refuses a tensor of plain integers among these. It can only be quantized in some way that is not known."""
        for name in names:
            stored = self._stored.get(name)
            if stored and name not in self._decoders and np.issubdtype(stored.dtype, np.integer):
                raise InputError(f"{name} in {stored.path} has an unsupported type: {np.dtype(stored.dtype)}.")

    def is_float32(self, name: str) -> bool:
        return name in self._stored and self._stored[name].dtype == np.float32

    def _mapped(self, name: str) -> np.ndarray:
        """Maps a tensor into memory for one read alone, so that its pages leave this process with the result."""
        path, offset, dtype, shape = self._stored[name]
        mapped = attempt(f"read {path}", lambda: np.memmap(path, dtype, "r", offset, (math.prod(shape),)))
        return mapped.view(np.ndarray).reshape(shape)

    def _fp8(self, name: str, index: tuple[Any, ...]) -> np.ndarray:
        """Decodes DeepSeek's block FP8. Despite its name, `weight_scale_inv` multiplies."""
        sizes = zip(self.shapes[name][-2:], index[-2:], self._block, strict=True)
        blocks = np.ix_(*(np.arange(size)[part] // block for size, part, block in sizes))
        values = self._mapped(name)[index].astype(np.float32)
        values *= _as_factors(self._mapped(self._block_scales(name))[index[:-2]])[blocks]
        return values

    def _fp4(self, name: str, index: tuple[Any, ...]) -> np.ndarray:
        """Decodes DeepSeek-V4's experts, which have a power of two for each 32 values."""
        rows, columns = index
        scales = _as_factors(self._mapped(self._block_scales(name))[rows])
        return _four_bit_rows(self._mapped(name)[rows].view(np.uint8), scales)[:, columns]

    def _block_scales(self, name: str) -> str:
        """Names the scales of a tensor in one of DeepSeek's formats. DeepSeek-V4 has a shorter name for them."""
        shorter = f"{name.removesuffix('weight')}scale"
        return shorter if shorter in self._stored else f"{name}_scale_inv"

    def _nvfp4(self, name: str, index: tuple[Any, ...]) -> np.ndarray:
        rows, columns = index
        matrix_scale = self._mapped(f"{name}_scale_2").astype(np.float32)
        scales = self._mapped(f"{name}_scale")[rows].astype(np.float32) * matrix_scale
        return _four_bit_rows(self._mapped(name)[rows], scales)[:, columns]

    def _int4(self, name: str, index: tuple[Any, ...]) -> np.ndarray:
        """Decodes the INT4 of compressed-tensors, as Kimi K2.5 has it. Each value is stored 8 higher."""
        rows, columns = index
        stored = np.ascontiguousarray(self._mapped(f"{name}_packed")[rows]).view(np.uint8)
        return _four_bit_rows(stored, self._mapped(f"{name}_scale")[rows].astype(np.float32), _INT4_PAIRS)[:, columns]

    def _mxfp4(self, name: str, index: tuple[Any, ...]) -> np.ndarray:
        """Decodes gpt-oss's MXFP4 experts, which are transposed against its unquantized files."""
        expert, inputs, outputs = index
        exponents = self._mapped(f"{name}_scales")[expert, outputs]
        scales = exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
        return _four_bit_rows(self._mapped(f"{name}_blocks")[expert, outputs], scales)[:, inputs].T


def _as_factors(scales: np.ndarray) -> np.ndarray:
    """Gives scales in float32. Plain bytes hold exponents."""
    return (scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.uint8 else scales).astype(np.float32)


def _four_bit_rows(stored: np.ndarray, scales: np.ndarray, pairs: np.ndarray = _E2M1_PAIRS) -> np.ndarray:
    values = pairs[stored].reshape(*scales.shape, -1)
    values *= scales[..., None]
    return values.reshape(len(values), -1)


def _block_size(folder: ModelFolder) -> tuple[int, ...]:
    """Gives the size of FP8's blocks, and refuses a `quant_method` that cannot be decoded."""
    theirs = folder.read_json("config.json")
    settings = theirs.get("quantization_config") or (theirs.get("text_config") or {}).get("quantization_config") or {}
    method = settings.get("quant_method")
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    is_int4 = method == "compressed-tensors" and schemes and all(_INT4.items() <= x.items() for x in schemes)
    if method not in (None, "fp8", "mxfp4", "modelopt") and not is_int4:
        raise InputError(
            f"quant_method={method} in {folder.name} is not supported, only fp8, mxfp4, modelopt, and "
            f"compressed-tensors with symmetric INT4 in groups of {_INT4_GROUP}."
        )
    return tuple(settings.get("weight_block_size") or (128, 128))
