"""The checksums by which a checkpoint is known to be as it was saved.

An array's checksum is a sum modulo 2**32, of each element's bits times a factor for its place. So it depends on the
order of the elements, and the checksums of an array's parts add up to that of the whole, however it is sharded. A
place's factor is the product of one odd number for each axis, so that no array of factors is ever held.
"""

import json
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.pipeline_plan import PipelinePlan
from maxmoe.data.order.shuffling import scrambled
from maxmoe.model.pipeline.stacks import ordered_shape, staged_values
from maxmoe.model.sources.source import Index
from maxmoe.parallel.target import Target

_BLOCK_ELEMENTS = 1 << 16  # A block of this size stays in the cache between its two passes.


def record_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: record[key] for key in record if key != "checksum"}, sort_keys=True).encode())


def checksums(arrays: dict[str, jax.Array], pipeline: PipelinePlan | None) -> dict[str, int]:
    """Gives the checksum of each array as it is saved, with its layers in order. All hosts call this together."""
    factors = {name: _factors_of_array(pipeline, name, array.shape) for name, array in arrays.items()}
    if not (Target.local().is_host and jax.process_count() == 1):
        return {name: int(total) for name, total in jax.device_get(_checksums_on_devices(arrays, factors)).items()}

    def of_shard(name: str, shard: Any) -> int:  # This needs no compiling.
        in_shard = [along_axis[part] for along_axis, part in zip(factors[name], shard.index, strict=True)]
        return _checksum_on_host(np.asarray(shard.data), in_shard)

    return {
        name: sum(of_shard(name, shard) for shard in array.addressable_shards if not shard.replica_id) % 2**32
        for name, array in arrays.items()
    }


def checksum_of_part(part: np.ndarray, index: Index, is_ordered: bool = True) -> int:
    """Gives the share of an array's checksum that its elements at `index` have.

    Without `is_ordered` it is the plain sum of the bits, which older checkpoints record.
    """
    if not is_ordered:
        return int(part.view(f"u{part.itemsize}").sum(dtype=np.uint32))
    return _checksum_on_host(part, [_factors(axis, span.start, span.stop) for axis, span in enumerate(index)])


def _factors(axis: int, start: int, stop: int) -> np.ndarray:
    return scrambled(np.arange(start, stop, dtype=np.uint64) + np.uint64(axis << 48)).astype(np.uint32) | np.uint32(1)


def _factors_of_array(pipeline: PipelinePlan | None, name: str, shape: tuple[int, ...]) -> list[np.ndarray]:
    factors = [_factors(axis, 0, size) for axis, size in enumerate(ordered_shape(pipeline, name, shape))]
    return [along if axis else staged_values(pipeline, name, along) for axis, along in enumerate(factors)]


def _folded(bits: Any) -> Any:
    """Brings the upper half of 32 bits down. Products carry only upwards, and so would lose a sign or an exponent."""
    return bits ^ (bits >> 16) if bits.itemsize == 4 else bits


def _checksum_on_host(array: np.ndarray, factors: list[np.ndarray]) -> int:
    bits = array.view(f"u{array.itemsize}")
    *leading, last = factors or [np.ones(1, np.uint32)]
    rows = bits.reshape(math.prod(bits.shape[:-1]), len(last))
    sums: np.ndarray = np.empty(len(rows), np.uint32)
    step = max(_BLOCK_ELEMENTS // max(len(last), 1), 1)
    for first in range(0, len(rows), step):
        sums[first : first + step] = np.einsum("ij,j->i", _folded(rows[first : first + step]), last)
    sums = sums.reshape(bits.shape[:-1])
    for along_axis in reversed(leading):
        sums = np.einsum("...j,j->...", sums, along_axis)
    return int(sums)


@jax.jit
def _checksums_on_devices(arrays: dict[str, jax.Array], factors: dict[str, list[jax.Array]]) -> Any:
    def of(name: str, array: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(jax.device_put(array, jax.memory.Space.Device), f"uint{8 * array.itemsize}")
        return jnp.sum(math.prod(jnp.ix_(*factors[name]), start=_folded(bits)), dtype=jnp.uint32)

    return {name: of(name, array) for name, array in arrays.items()}
