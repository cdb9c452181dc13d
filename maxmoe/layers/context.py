"""What every layer needs to know about how it is run."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from maxmoe.kernels.attention.kernel import AttentionKernel
from maxmoe.kernels.gmm.selection import Backends
from maxmoe.parallel.layout import Layout
from maxmoe.quant.recipes import Recipe


@dataclass(frozen=True)
class Context:
    """Fixed when the model is built."""

    layout: Layout
    dtype: str
    norm_epsilon: float
    backends: Backends
    recipe: Recipe | None
    attention: AttentionKernel


class Sequences(NamedTuple):
    """Where each of a device's tokens stands."""

    positions_BL: jax.Array  # Within its document.
    segment_ids_BL: jax.Array  # Which document of the row. 0 is padding.
