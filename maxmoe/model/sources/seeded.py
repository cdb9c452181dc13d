"""Random weights as a source, for a run whose checkpoints leave out weights that came from the seed."""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p

from maxmoe.config.groups.weights import WeightSettings
from maxmoe.model.sources.adapters import declared_weights
from maxmoe.model.sources.source import Index, matrices_in

_RUN = 1 << 18  # Values are drawn in runs of this many, so that one program serves every shape.


class Seeded:
    """A source of what `weights.initial_values` would draw. It gives any part without drawing the rest."""

    def __init__(self, config: WeightSettings) -> None:
        self.seed = config.run.init_weights_seed
        self._weight_dtype = jnp.dtype(config.numerics.weight_dtype)
        self._declared = declared_weights(config)
        self._run = functools.lru_cache(2)(self._draw_run)

    def describe(self) -> str:
        return f"init_weights_seed={self.seed}"

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        weight = self._declared[name]
        if not weight.info.std:
            out[...] = np.broadcast_to(weight.info.start() if weight.info.start else weight.info.mean, weight.shape)[
                index
            ]
            return
        shape = (1, *weight.shape)  # Now a vector has rows too.
        index = (slice(0, 1), *index)
        rows, columns = index[-2:]
        for at, matrix in matrices_in(index, out[None]):
            first = int(np.ravel_multi_index((*at, rows.start, 0), shape))
            noise = self._noise(name, first, len(matrix) * shape[-1]).reshape(len(matrix), -1)[:, columns]
            values = np.float32(weight.info.mean) + np.float32(weight.info.std) * noise
            matrix[...] = values if weight.info.is_adapter else values.astype(self._weight_dtype)

    def _noise(self, name: str, first: int, count: int) -> np.ndarray:
        runs = [self._run(name, number) for number in range(first // _RUN, (first + count - 1) // _RUN + 1)]
        return (np.concatenate(runs) if len(runs) > 1 else runs[0])[first % _RUN :][:count]

    def _draw_run(self, name: str, number: int) -> np.ndarray:
        words = (self.seed, zlib.crc32(name.encode()), *divmod(number * _RUN, 2**32))
        return np.asarray(_normal_run(*map(np.uint32, words)))


@jax.jit
def _normal_run(seed: Any, name_hash: Any, index_high: Any, index_low: Any) -> jax.Array:
    """Gives a run of `jax.random.normal`'s values from a flat index on, which that function cannot be asked for."""
    key = jax.random.key_data(jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), name_hash))
    first, second = threefry2x32_p.bind(*key, jnp.full(_RUN, index_high), index_low + jnp.arange(_RUN, dtype="uint32"))
    from_1_to_2 = jax.lax.bitcast_convert_type((first ^ second) >> 9 | np.float32(1).view(np.uint32), jnp.float32)
    lowest = np.nextafter(np.float32(-1), np.float32(0))
    return np.float32(np.sqrt(2)) * jax.lax.erf_inv(jnp.maximum(lowest, (from_1_to_2 - 1) * (1 - lowest) + lowest))
