"""What a mixer supplies, so that training, sampling and planning need to know no kind of mixer."""

from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.mixers import MixerSpec
from maxmoe.io.errors import InputError
from maxmoe.model.layers.context import Context, Sequences
from maxmoe.model.layers.mixers.cache import NamedCaches, NewTokens, Pool, RecurrentState, TokenEntries
from maxmoe.parallel.layout import Layout

# Each is weighted already, and summed over a device's rows. The objective adds its mean over rows and layers to the
# loss, and reports that under its name.
AuxiliaryLosses = dict[str, jax.Array]
# Under QK-Clip a mixer's losses also hold this, which is no loss: each head's largest logit, and at least 0.
MAX_LOGITS = "max_logits"
# Nor is this one: the keys that an indexer chose for the device's own tokens, where later layers share them.
SELECTION = "selection"


class Footprint(NamedTuple):
    """A mixer's bytes for each token on one device, for `plan`."""

    saved: dict[str, int]  # What the backward pass needs, by the names that remat policies know, if it has them.
    working: int = 0  # What is alive at once in its backward pass.
    gathered: int = 0  # What it keeps of the tokens of each other shard, under context parallelism.
    received: int = 0  # What it receives from each such shard, in one pass.
    traded: int = 0  # What it sends in one pass to balance the shards' work, unless the layer has a window.
    cached: int = 0  # What the generation engine keeps, if the row is of full length.
    residuals: int = 0  # What autodiff keeps beside `saved` where no layer is recomputed.
    waiting: int = 0  # What the compiler holds beside `saved` once it is recomputed, while other layers are at work.


class Mixer(nnx.Module):
    """The half of a layer that lets tokens see one another. It runs inside shard_map, on [rows, length, width].

    A subclass declares its weights in `__init__`, from its spec alone. Each method also gets the spec of the layer that
    it runs, for the window and RoPE. Under tensor parallelism a mixer gets all of its peers' tokens, and returns its
    share of a sum over those peers.
    """

    def __init__(self, context: Context, spec: MixerSpec) -> None:
        self.context = context
        self.spec = spec

    def __call__(self, x_BLD: jax.Array, sequences: Sequences, layer: LayerSpec) -> tuple[jax.Array, AuxiliaryLosses]:
        """Mixes packed rows. No token may see a later one, or one of another segment."""
        raise NotImplementedError

    def declare_cache(self) -> TokenEntries | RecurrentState | NamedCaches:
        """Says what the generation engine must keep for this mixer, on one device.

        A mixer with named caches needs no `extend`. The engine calls it as training does, with `sequences.past`.
        """
        raise NotImplementedError

    def extend(self, x_1TD: jax.Array, tokens: NewTokens, layer: LayerSpec, pool: Pool) -> tuple[jax.Array, Pool]:
        """Mixes some new tokens of many texts, and gives the output and the pool with those tokens added.

        Each token gets what `__call__` would give it in a row of its whole text, however that text is cut into steps.
        """
        raise NotImplementedError

    def logit_shares(self) -> dict[str, np.ndarray]:
        """For QK-Clip, names the weights that scale its logits. A mixer with no softmax has none.

        Multiplying each by a head's factor, to the power given here, multiplies that head's logits by the factor.
        The powers are [heads, columns of a head], or [1, columns] for a weight that all heads share.
        """
        return {}

    # `plan` asks the last three about layouts other than the one in the mixer's context.

    def multiply_adds(self, length: int, window: int) -> float:
        """Counts those of one token's forward pass in a row of this length, beyond the products with its matrices."""
        raise NotImplementedError

    def footprint(self, layout: Layout, length: int, item_bytes: int) -> Footprint:
        """Gives its bytes for each token, where an element of an activation takes `item_bytes`."""
        raise NotImplementedError

    def check_layout(self, layout: Layout, length: int) -> None:
        """Raises InputError if the mixer cannot be split this way. Unless it says otherwise, it needs whole rows."""
        if layout.length_axes:
            raise InputError(f"{type(self).__name__} does not support {layout.length_axes[0]} parallelism.")
