"""What stands in a weight's place in a model that is being tuned: a matrix with its adapter, and packed experts.

Their fields are ordinary weights, named after the matrix, as in moe_layers/attention/out_lora_a.
"""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from maxmoe.kernels.quant.formats import Format, Packed


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dropout:
    """The random keys and the rate with which an adapter drops its inputs."""

    GENERATOR: ClassVar[str] = "threefry2x32"

    keys: Any  # [layers, 2]. The walk over the layers picks a layer's key along with its weights.
    rate: float = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapted:
    """A matrix with its adapter. It stands for `unadapted + scale x lora_a @ lora_b` (arXiv:2106.09685)."""

    unadapted: Any
    lora_a: Any  # [..., inputs, rank]. The experts' up has None here if their gate has one, which then serves both.
    lora_b: Any  # [..., rank, outputs].
    scale: float = dataclasses.field(metadata={"static": True})
    dropout: Dropout | None = None  # Only the training step sets it.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.unadapted.shape

    def after_dropout(self, rows: jax.Array) -> jax.Array:
        """Gives the rows that A multiplies. Under dropout some entries are 0, and the others grow to keep the mean."""
        if self.dropout is None:
            return rows
        key = jax.random.wrap_key_data(self.dropout.keys[...], impl=Dropout.GENERATOR)
        kept = 1 - self.dropout.rate
        return jnp.where(jax.random.bernoulli(key, kept, rows.shape), rows.astype(jnp.float32) / kept, 0).astype(
            rows.dtype
        )

    def __getitem__(self, index: Any) -> jax.Array:
        """Gives the sum, for code that reads a small matrix itself. `project` and the experts never form it."""
        a = self.lora_a[...]
        b = self.lora_b[...]
        matrix = self.unadapted[...]
        change = jnp.matmul(a, b, precision="highest", preferred_element_type=jnp.float32)
        return (matrix + self.scale * change).astype(matrix.dtype)[index]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedMatrices:
    """Frozen experts in 4 or 8 bits, laid out as kernels/quant/frozen.py says."""

    packed_values: Any
    packed_scales: Any
    packed_matrix_scale: Any
    format: Format = dataclasses.field(metadata={"static": True})
    # The shapes of the fields can hide padding, and so do not tell this one.
    declared: jax.ShapeDtypeStruct = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.declared.shape

    @property
    def parts(self) -> Packed:
        return Packed(self.packed_values, self.packed_scales, self.packed_matrix_scale, self.format)


def unadapted(weight: Any) -> Any:
    """Gives a matrix without its adapter, if it has one."""
    return weight.unadapted if isinstance(weight, Adapted) else weight


def without_any_adapter(tree: Any) -> Any:
    """Gives a module with each adapted matrix alone in its place."""
    return jax.tree.map(unadapted, tree, is_leaf=lambda node: isinstance(node, Adapted))


def adapted_matrices(tree: Any) -> list[Adapted]:
    return [x for x in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Adapted)) if isinstance(x, Adapted)]


def factor_names(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """Gives the names of each adapted matrix's A and B. Only the experts' up can lack an A, and then has gate's."""
    matrices = [name.removesuffix("_lora_b") for name in names if name.endswith("_lora_b")]
    owners = {name: name if f"{name}_lora_a" in names else name.removesuffix("up") + "gate" for name in matrices}
    return {name: (f"{owners[name]}_lora_a", f"{name}_lora_b") for name in matrices}
