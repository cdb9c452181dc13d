"""Chooses each tensor's type in the file, and encodes its values."""

import gguf
import jax
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type

from maxmoe.gguf.tensors import Kind, Tensor
from maxmoe.kernels.quant import formats

BLOCK = 32  # Each quantized type has a scale for so many neighbours in a row.
# For each gguf_type, the types of ordinary matrices, of experts, and of the embedding and the head.
_TYPES = {
    "float32": (Type.F32, Type.F32, Type.F32),
    "bf16": (Type.BF16, Type.BF16, Type.BF16),
    "q8_0": (Type.Q8_0, Type.Q8_0, Type.Q8_0),
    "q4_0": (Type.Q4_0, Type.Q4_0, Type.Q8_0),
    "mxfp4": (Type.Q8_0, Type.MXFP4, Type.Q8_0),
}
FILE_TYPES = {
    "float32": gguf.LlamaFileType.ALL_F32,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
    "mxfp4": gguf.LlamaFileType.MOSTLY_MXFP4_MOE,
}

_quantize = jax.jit(formats.quantize, static_argnums=1)


def wanted_type(tensor: Tensor, gguf_type: str) -> Type:
    """Gives the type that `gguf_type` has for this kind of tensor."""
    matrix, experts, vocabulary = _TYPES[gguf_type]
    by_kind = {Kind.MATRIX: matrix, Kind.EXPERTS: experts, Kind.VOCABULARY: vocabulary, Kind.INTEGERS: Type.I32}
    return by_kind.get(tensor.kind, Type.F32)


def stored_type(tensor: Tensor, gguf_type: str) -> Type:
    """Gives the wanted type if the rows have whole blocks. Experts that MXFP4 holds exactly get that instead."""
    wanted = wanted_type(tensor, gguf_type)
    if tensor.shape[-1] % BLOCK:
        return Type.BF16 if gguf.GGML_QUANT_SIZES[wanted][0] > 1 else wanted
    may_shrink = tensor.kind is Kind.EXPERTS and wanted not in (Type.F32, Type.MXFP4)
    return Type.MXFP4 if may_shrink and all(map(_is_mxfp4, tensor.pieces())) else wanted


def _is_mxfp4(piece: np.ndarray) -> bool:
    if np.any(piece[0].view(np.uint32) << 10):  # No value of MXFP4 has more than one bit after its leading one.
        return False
    return np.array_equal(gguf.dequantize(encode(piece, Type.MXFP4), Type.MXFP4), piece)


def encode(piece: np.ndarray, stored: Type) -> np.ndarray:
    """Gives the bytes of some rows."""
    plain = {Type.F32: np.float32, Type.BF16: ml_dtypes.bfloat16, Type.I32: np.int32}
    if stored in plain:
        return np.ascontiguousarray(piece, plain[stored]).view(np.uint8)
    if stored != Type.MXFP4:
        return gguf.quantize(np.ascontiguousarray(piece), stored)
    # The library would clip a block's largest values. This is the rounding of moe_quant and of qat_format.
    packed = jax.device_get(_quantize(piece, formats.MXFP4))
    codes = np.stack([packed.values & 15, packed.values >> 4], axis=-1).reshape(len(piece), -1, 2, BLOCK // 2)
    blocks = np.concatenate([packed.scales[..., None], codes[:, :, 0] | codes[:, :, 1] << 4], axis=-1)
    return blocks.reshape(len(piece), -1)
