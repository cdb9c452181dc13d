"""The residual path: how each half of a layer reads a token's state, and how it adds its output to that state.

The state is called the stream. It is one array of [rows, length, streams x width], so schedules and pipelines carry
that of any path alike. Where layers share an indexer, its choice of keys travels beside the stream.
"""

from typing import Any, ClassVar, NamedTuple

import jax
from flax import nnx

from maxmoe.config.specs.layer import ResidualSpec
from maxmoe.model.layers.basic import scaled
from maxmoe.model.layers.context import Context


class Pending(NamedTuple):
    """A stream that waits for the output of the half that has read it."""

    stream: jax.Array
    gains: Any = None  # Whatever else `write` needs, as arrays of [rows, length, size].
    selection_BLC: jax.Array | None = None  # The block puts that of `WithSelection` here.


class WithSelection(NamedTuple):
    """A stream, and the keys that the last indexer chose for each of its tokens."""

    stream: jax.Array
    selection_BLC: jax.Array


Carried = Any  # What passes from layer to layer: a stream, or `WithSelection`.


def parted(carried: Carried) -> tuple[jax.Array, jax.Array | None]:
    """Gives the stream, and any selection."""
    return carried if isinstance(carried, WithSelection) else (carried, None)


def joined(stream: Carried, selection_BLC: jax.Array | None) -> Carried:
    """Undoes `parted`."""
    return stream if selection_BLC is None else WithSelection(stream, selection_BLC)


class Connection(nnx.Module):
    """Connects one half of a layer to the stream. This class adds the half's output to its input.

    A subclass may declare weights in `__init__`. Both methods run inside shard_map, on a device's own tokens.
    """

    def __init__(self, context: Context, spec: ResidualSpec, width: int) -> None:
        self.context = context
        self.spec = spec

    def read(self, stream: jax.Array) -> tuple[jax.Array, Pending]:
        """Gives the half's input as [rows, length, width], and what `write` needs."""
        return stream, Pending(stream)

    def write(self, pending: Pending, output_BLD: jax.Array) -> jax.Array:
        """Gives `pending.stream` plus a linear function of the half's output.

        It must read no weight, since the batch-split schedule finishes a layer's work in the next layer's block.
        """
        return pending.stream + scaled(output_BLD, self.spec.multiplier)


class ResidualPath(nnx.Module):
    """Starts the stream before the first layer, and ends it after the last. In this class it is the hidden state.

    A subclass may declare weights in `__init__`, and names its own subclass of `Connection`.
    """

    connection: ClassVar[type[Connection]] = Connection
    last_connection: ClassVar[type[Connection] | None] = None  # For the last half of each layer, if that has another.

    def __init__(self, context: Context, spec: ResidualSpec, width: int) -> None:
        self.context = context
        self.spec = spec

    def enter(self, x_BLD: jax.Array) -> jax.Array:
        """Gives the stream that the embedded tokens start."""
        return x_BLD

    def leave(self, stream: jax.Array) -> jax.Array:
        """Gives the hidden state that the stream amounts to, as [rows, length, width]."""
        return stream
