"""The sampler's dense matrices, packed as one expert's would be: those of the mixers, the MLPs and the head."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.typing import DTypeLike

from maxmoe.kernels.gmm.backend import Backend, Product
from maxmoe.kernels.quant.formats import QUANT_FORMATS, Packed, quantize
from maxmoe.kernels.quant.scaled import Scaled
from maxmoe.kernels.runners.fused import Runner, quantize_rows
from maxmoe.model.decoder import Decoder
from maxmoe.parallel.collectives import MeshAxes

# These are read through `project` alone. MLA's kv_up is not among them, since a step takes it apart by head.
PROJECTIONS: tuple[str, ...] = ("head", "query", "key", "value", "out", "gate", "up", "down", "query_down", "kv_down")
PROJECTIONS += ("gate_down", "latent_down", "latent_up")
_MOST_ROWS_OF_A_RUNNER = 32  # For more, training's product is faster, if it can read the format.


class DenseFormat(NamedTuple):
    """The format of the dense matrices, and the runner that multiplies by them."""

    name: str  # In QUANT_FORMATS.
    runner: Runner


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedMatrix:
    """A packed dense matrix. It passes through `project` as it is, and `ReadsPacked` multiplies by it."""

    weights_1NK: Packed
    format: DenseFormat = dataclasses.field(metadata={"static": True})
    # Of an operand with `of_rows` rows, only the first `live_rows` are multiplied. The others are padding.
    live_rows: Any = None
    of_rows: int = dataclasses.field(default=0, metadata={"static": True})
    ndim = 2

    @classmethod
    def of(cls, matrix_KN: jax.Array, format: DenseFormat, shared_along: MeshAxes) -> "PackedMatrix":
        packed = quantize(matrix_KN.T, QUANT_FORMATS[format.name].weights, shared_along)
        return cls(jax.tree.map(lambda x: x[None], packed), format)

    @property
    def dtype(self) -> Any:
        return self.weights_1NK.values.dtype

    def astype(self, _: DTypeLike) -> "PackedMatrix":
        return self

    def __getitem__(self, index: Any) -> "PackedMatrix":
        if index is not None and index is not Ellipsis:
            raise TypeError("The sampler has packed this matrix, so only `project` can read it.")
        return self


@dataclass(frozen=True)
class ReadsPacked:
    """A back end that also takes a `PackedMatrix` for its weights."""

    inner: Backend
    is_batch_invariant: bool

    @property
    def name(self) -> str:
        return self.inner.name

    def describe(self) -> str:
        return self.inner.describe()

    def multiply(
        self, product: Product, first: Scaled, second: Scaled, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        rows = first.values
        matrix = second.values
        if not isinstance(matrix, PackedMatrix):
            return self.inner.multiply(product, first, second, sizes_G, dtype)
        if len(rows) > _MOST_ROWS_OF_A_RUNNER and matrix.dtype == rows.dtype and not self.is_batch_invariant:
            return self.inner.multiply(Product.DLHS, first, Scaled(matrix.weights_1NK.values), sizes_G, dtype)
        name, runner = matrix.format
        sizes_G = matrix.live_rows[None] if len(rows) == matrix.of_rows else sizes_G
        return runner(quantize_rows(rows, QUANT_FORMATS[name].activations), matrix.weights_1NK, sizes_G).astype(dtype)


def read_packed(model: Decoder, is_batch_invariant: bool) -> None:
    """Lets every layer of a model that has just been declared multiply by a `PackedMatrix`."""
    old = model.context
    plain = (x.inner if isinstance(x, ReadsPacked) else x for x in (old.backends.dense, old.backends.head))
    dense, head = (ReadsPacked(backend, is_batch_invariant) for backend in plain)
    backends = old.backends._replace(dense=dense, head=head)
    new = dataclasses.replace(old, backends=backends)
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Module) and getattr(node, "context", None) == old:
            node.context = new  # type: ignore[attr-defined]
