"""`Source`, the interface to stored weights, and the functions that read one onto the host or the devices."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import make_single_device_sharding

from maxmoe.io.errors import InputError
from maxmoe.parallel.target import Target

Index = tuple[slice, ...]  # With a start and a stop on every axis.
Shapes = dict[str, tuple[int, ...]]

_PART_BYTES = 256 << 20
_MOST_FAULTS_SHOWN = 20


class Source(Protocol):
    """Stored weights, of which any part can be read without the rest.

    Whatever the files' layout, a weight has the model's name and shape, with its layers in order and no expert packed.
    A source refuses files that do not fit the model when it is made.
    """

    def describe(self) -> str:
        """Names the weights for the user, so as to complete "Weights: from ..."."""

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        """Writes `weight[index]` to all of `out`, which has that shape, any float type and any strides."""


@dataclass(frozen=True)
class Overlay:
    """A source with the weights in `names` from `top`, and the others from `base`. With `adds`, those are summed."""

    base: Source
    top: Source
    names: Collection[str]
    adds: bool = False
    mentions_top: bool = True  # It is false where `top` would only clutter the description, as new adapters do.

    def describe(self) -> str:
        return f"{self.base.describe()}, with {self.top.describe()}" if self.mentions_top else self.base.describe()

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        if name in self.names and self.adds:  # In float32, so that the sum is rounded only once.
            out[...] = read_part(self.base, name, index, np.float32) + read_part(self.top, name, index, np.float32)
        else:
            (self.top if name in self.names else self.base).read(name, index, out)


def beneath(source: Source) -> list[Source]:
    """Lists the sources that this one reads from. A source that wraps others calls them `base` and `top`."""
    return [getattr(source, field) for field in ("base", "top") if hasattr(source, field)]


def check_shapes(where: str, stored: Shapes, expected: Shapes) -> None:
    """Raises InputError, naming `where` and each difference, unless the names and shapes are the same."""

    def shown(shape: tuple[int, ...] | None, otherwise: str) -> str:
        return otherwise if shape is None else str(list(shape))

    faults = [
        f"{name} is {shown(stored.get(name), 'missing')} there and {shown(expected.get(name), 'absent')} in the model"
        for name in sorted(stored.keys() | expected.keys())
        if stored.get(name) != expected.get(name)
    ]
    if len(faults) > _MOST_FAULTS_SHOWN:
        faults[_MOST_FAULTS_SHOWN:] = [f"and {len(faults) - _MOST_FAULTS_SHOWN} more"]
    if faults:
        raise InputError("\n  - ".join([f"{where} does not fit the model:", *faults]))


def whole(shape: tuple[int, ...], at: tuple[int, ...] = ()) -> Index:
    """Gives the index of all of an array, or of all that lies under the leading indices `at`."""
    return (*(slice(i, i + 1) for i in at), *(slice(0, size) for size in shape[len(at) :]))


def _shape(index: Index) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in index)


def matrices_in(index: Index, out: np.ndarray) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Yields the leading indices of each matrix that a part touches, with the view of `out` that holds it."""
    for at in itertools.product(*(range(part.start, part.stop) for part in index[:-2])):
        yield at, out[tuple(i - part.start for i, part in zip(at, index, strict=False))]


def read_part(source: Source, name: str, index: Index, dtype: Any) -> np.ndarray:
    """Reads a part into a new array, which is aligned so that a CPU device can take its memory as it is."""
    size = math.prod(_shape(index)) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    out = raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(_shape(index))
    source.read(name, index, out)
    return out


def load_array(source: Source, name: str, declared: jax.ShapeDtypeStruct, at: tuple[int, ...] = ()) -> jax.Array:
    """Puts a weight, or what lies under its indices `at`, on the devices. A host reads its shards alone, once each."""
    sharding = declared.sharding
    holders = defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(declared.shape).items():
        holders[tuple(part.indices(size)[:2] for part, size in zip(index, declared.shape, strict=True))].append(device)
    shards = []
    for bounds, devices in holders.items():
        index = (*whole((), at), *(slice(*pair) for pair in bounds))
        if Target.of(devices[0]).is_host:
            shard: Any = read_part(source, name, index, declared.dtype)
        else:
            shard = gather_on_device(source, name, index, declared.dtype, devices[0])
        shard = shard.reshape(shard.shape[len(at) :]) if at else shard
        places = (make_single_device_sharding(device, memory_kind=sharding.memory_kind) for device in devices)
        shards += jax.block_until_ready([jax.device_put(shard, place) for place in places])
    return jax.make_array_from_single_device_arrays(declared.shape, sharding, shards)


def _parts(index: Index, most: int) -> list[Index]:
    """Cuts an index into parts of at most `most` elements."""
    if math.prod(_shape(index)) <= most:
        return [index]
    first = index[0]
    step = max(1, most // math.prod(_shape(index[1:])))
    starts = range(first.start, first.stop, step)
    return [
        (slice(start, min(start + step, first.stop)), *rest) for start in starts for rest in _parts(index[1:], most)
    ]


def gather_on_device(
    source: Source, name: str, index: Index, dtype: Any, device: jax.Device, part_bytes: int = _PART_BYTES
) -> jax.Array:
    """Reads one shard onto a device in parts, since it can be far larger than the host should hold."""
    shard = jnp.zeros(_shape(index), dtype, device=device)
    for part in _parts(index, part_bytes // np.dtype(dtype).itemsize):
        starts = [inner.start - outer.start for inner, outer in zip(part, index, strict=True)]
        shard = _updated(shard, read_part(source, name, part, dtype), starts).block_until_ready()
    return shard


@functools.partial(jax.jit, donate_argnums=0)
def _updated(shard: jax.Array, part: jax.Array, starts: list[int]) -> jax.Array:
    return jax.lax.dynamic_update_slice(shard, part, starts)
