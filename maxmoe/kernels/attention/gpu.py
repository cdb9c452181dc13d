"""What the GPU kernels of attention share: their padding, the order of their blocks, and the blocks that they skip.

There are three kernels: the forward pass, the queries' gradient, and the keys' and values' gradients. No two blocks
add to the same place, so results are the same from run to run.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.kernels.attention.kernel import Arrays, AttentionKernel, Incoming, Softmaxes
from maxmoe.kernels.attention.visibility import Tile, Visibility
from maxmoe.kernels.pallas.indexing import divide, padded, round_up

LOG2_E = math.log2(math.e)  # The kernels take powers of 2, which the hardware has.
# A softmax's running maximum starts here. It is finite, so that a query that sees nothing of a block gets no NaN.
LOWEST = -1e30
_LENGTH_UNIT = 128
_HEADS_AT_ONCE = 8


class Operands(NamedTuple):
    """The padded inputs of a kernel.

    Heads are [batch, length, heads, size]. The last two fields, of the backward pass, are [batch, heads, length].
    """

    query: Any
    key: Any
    value: Any
    ranges: Any  # [batch, 2, length]. Both of its rows only ever rise, so the ends of a block bound all of it.
    dout: Any = None
    log2_sums: Any = None
    offsets: Any = None

    @property
    def sharing(self) -> int:
        """How many query heads share each key head."""
        return self.query.shape[2] // self.key.shape[2]


class GpuAttention(AttentionKernel):
    """The base of the GPU's attention kernels. A subclass supplies the three kernels, for padded operands."""

    def padded_sizes(self, key_size: int, value_size: int) -> tuple[int, int]:
        """Gives the head sizes of keys and of values that the kernels take."""
        raise NotImplementedError

    def attend(self, operands: Operands) -> Arrays:
        """Gives the result, and the base-2 logarithms of each softmax's sum and of its largest term."""
        raise NotImplementedError

    def query_gradient(self, operands: Operands) -> jax.Array:
        raise NotImplementedError

    def key_and_value_gradients(self, operands: Operands) -> Arrays:
        """Gives the gradients of the keys and the values. Here `ranges` holds each key's queries."""
        raise NotImplementedError

    def ranges(self, visibility: Visibility | Tile) -> Arrays:
        return _padded_ranges(visibility.ranges()), _padded_ranges(visibility.ranges_of_keys())

    @functools.partial(jax.jit, static_argnums=0)  # So that layers of equal sizes are traced and lowered once.
    def forward(self, heads: Arrays, ranges: Arrays) -> Softmaxes:
        length, value_size = heads[0].shape[1], heads[2].shape[3]
        out, *logarithms = self.attend(self._operands(heads, never_empty(ranges[0], heads[1].shape[1])))
        return Softmaxes(out[:, :length, :, :value_size], *(x.mT[:, :length, :, None] / LOG2_E for x in logarithms))

    @functools.partial(jax.jit, static_argnums=0)
    def backward(self, heads: Arrays, ranges: Arrays, incoming: Incoming) -> Arrays:
        operands = self._operands(heads, ranges[0])
        length = operands.query.shape[1]
        operands = operands._replace(
            dout=_padded_heads(incoming.dout, operands.value.shape[3]),
            log2_sums=padded(incoming.log_sums[..., 0].mT * LOG2_E, length),
            offsets=padded(incoming.offsets[..., 0].mT, length),
        )
        gradients = self.query_gradient(operands), *self.key_and_value_gradients(operands._replace(ranges=ranges[1]))
        return tuple(gradient[:, : x.shape[1], :, : x.shape[3]] for gradient, x in zip(gradients, heads, strict=True))

    def _operands(self, heads: Arrays, ranges: jax.Array) -> Operands:
        query, key, value = heads
        key_size, value_size = self.padded_sizes(key.shape[3], value.shape[3])
        return Operands(
            _padded_heads(query, key_size), _padded_heads(key, key_size), _padded_heads(value, value_size), ranges
        )


def _padded_heads(x: jax.Array, size: int) -> jax.Array:
    return padded(x, round_up(x.shape[1], _LENGTH_UNIT), x.shape[2], size)


def _padded_ranges(ranges_BL2: jax.Array) -> jax.Array:
    """Pads the ranges to whole blocks. Each new position gets an empty range, at the end of the last real one."""
    batch, length, _ = ranges_BL2.shape
    padding = jnp.broadcast_to(ranges_BL2[:, -1:, 1:], (batch, -length % _LENGTH_UNIT, 2))
    return jnp.concatenate([ranges_BL2, padding], axis=1).mT


def never_empty(ranges_B2L: jax.Array, keys: int) -> jax.Array:
    """Shows one key to each query that sees none, since Hopper's forward kernel would wait for a first step forever."""
    first = jnp.minimum(ranges_B2L[:, 0], keys - 1)
    return jnp.stack([first, jnp.maximum(ranges_B2L[:, 1], first + 1)], axis=1)


class Block(NamedTuple):
    """One GPU block's work: a run of queries or keys that it holds, and the blocks of the other kind that it meets."""

    row: jax.Array
    head: jax.Array
    first: jax.Array
    first_met: jax.Array  # The first place of the first block that it meets.
    steps: jax.Array  # How many it meets. All others are wholly masked, and are skipped.
    seen_by_all: tuple[jax.Array, jax.Array]  # Within this range no mask is needed.

    @classmethod
    def of(cls, number: jax.Array, held: Any, ranges: Any, size: int, step: int, last_is_longest: bool) -> "Block":
        """Finds the block with this number, of `size` positions of `held`.

        Blocks start in the order of their numbers. They take a few heads at a time, which then stay in the cache, and
        the longest blocks of those heads first.
        """
        batch, length, heads, _ = held.shape
        together = math.gcd(batch * heads, _HEADS_AT_ONCE)
        blocks = length // size
        rest, among = divide(number, together)
        section, index = divide(rest, blocks)
        row, head = divide(section * together + among, heads)
        first = (blocks - 1 - index if last_is_longest else index) * size
        start = ranges[row, 0, first]
        end = ranges[row, 1, first + size - 1]
        first_met = start & -step
        steps = jax.lax.select(end > start, divide(end - first_met + step - 1, step)[0], jnp.int32(0))
        return cls(row, head, first, first_met, steps, (ranges[row, 0, first + size - 1], ranges[row, 1, first]))

    def needs_mask(self, met: jax.Array, step: int) -> jax.Array:
        return (met < self.seen_by_all[0]) | (met + step > self.seen_by_all[1])


def count_blocks(held: jax.Array, size: int) -> int:
    """Counts the blocks of `size` positions in all rows and heads."""
    return math.prod(held.shape[:3]) // size


def capped(scores: jax.Array, soft_cap: float) -> tuple[jax.Array, jax.Array | None]:
    """Gives the scores under a soft cap, and the slope of that cap, if there is one."""
    if not soft_cap:
        return scores, None
    squashed = jnp.tanh(scores * (1 / soft_cap))
    return soft_cap * squashed, 1 - squashed * squashed
