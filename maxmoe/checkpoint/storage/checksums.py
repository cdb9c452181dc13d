"""The checksums by which a checkpoint is known to be as it was saved.

An array's checksum is a sum modulo 2**32, of each element's bits times a factor for its place. So it depends on the
order of the elements, and the checksums of an array's parts add up to that of the whole, however it is sharded. A
place's factor is the product of one odd number for each axis, so that no array of factors is ever held.
"""

import json
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.pipeline_plan import Slots
from maxmoe.data.order.shuffling import scrambled
from maxmoe.model.sources.source import Index
from maxmoe.parallel.target import Target

_BLOCK_ELEMENTS = 1 << 16  # A block of this size stays in the cache between its two passes.


def record_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: record[key] for key in record if key != "checksum"}, sort_keys=True).encode())


def checksums(
    arrays: dict[str, jax.Array], slots_of: Callable[[str], Slots], is_ordered: bool = True
) -> dict[str, int]:
    """Gives each array's checksum. All hosts call this together.

    A stack that pipeline stages hold in slots gets the checksum of its layers in order, since empty slots hold zeros.
    Without `is_ordered` the result is the plain sum of the bits.
    """
    factors = {name: _factors_of_array(array.shape, slots_of(name)) for name, array in arrays.items()}
    if not (Target.local().is_host and jax.process_count() == 1):
        totals = jax.device_get(_checksums_on_devices(arrays, factors if is_ordered else None))
        return {name: int(total) for name, total in totals.items()}

    def of_shard(name: str, shard: Any) -> int:  # This needs no compiling.
        in_shard = [along_axis[part] for along_axis, part in zip(factors[name], shard.index, strict=True)]
        return _checksum_on_host(np.asarray(shard.data), in_shard if is_ordered else None)

    return {
        name: sum(of_shard(name, shard) for shard in array.addressable_shards if not shard.replica_id) % 2**32
        for name, array in arrays.items()
    }


def checksum_of_part(part: np.ndarray, index: Index, is_ordered: bool = True) -> int:
    """Gives the share of an array's checksum that its elements at `index` have."""
    factors = [_factors(axis, np.arange(span.start, span.stop)) for axis, span in enumerate(index)]
    return _checksum_on_host(part, factors if is_ordered else None)


def _factors(axis: int, places: np.ndarray) -> np.ndarray:
    return scrambled(places.astype(np.uint64) + np.uint64(axis << 48)).astype(np.uint32) | np.uint32(1)


def _factors_of_array(shape: tuple[int, ...], slots: Slots) -> list[np.ndarray]:
    return [_factors(axis, np.array(slots) if slots and not axis else np.arange(x)) for axis, x in enumerate(shape)]


def _folded(bits: Any) -> Any:
    """Brings the upper half of 32 bits down. Products carry only upwards, and so would lose a sign or an exponent."""
    return bits ^ (bits >> 16) if bits.itemsize == 4 else bits


def _checksum_on_host(array: np.ndarray, factors: list[np.ndarray] | None) -> int:
    bits = array.view(f"u{array.itemsize}")
    if factors is None:
        return int(bits.sum(dtype=np.uint32))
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
def _checksums_on_devices(arrays: dict[str, jax.Array], factors: dict[str, list[jax.Array]] | None) -> Any:
    def of(name: str, array: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(jax.device_put(array, jax.memory.Space.Device), f"uint{8 * array.itemsize}")
        if factors is not None:
            bits = math.prod(jnp.ix_(*factors[name]), start=_folded(bits))
        return jnp.sum(bits, dtype=jnp.uint32)

    return {name: of(name, array) for name, array in arrays.items()}
