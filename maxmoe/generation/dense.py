"""The sampler's dense matrices, packed as one expert's would be: those of the mixers, the MLPs and the head."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.typing import DTypeLike

from maxmoe.config.schema import Config
from maxmoe.kernels.gmm.backend import Backend, Product
from maxmoe.kernels.quant.formats import QUANT_FORMATS, Packed, quantize
from maxmoe.kernels.quant.scaled import Scaled
from maxmoe.kernels.runners import selection
from maxmoe.kernels.runners.fused import Runner
from maxmoe.model.decoder import Decoder
from maxmoe.parallel.collectives import MeshAxes
from maxmoe.parallel.target import Target

logger = logging.getLogger(__name__)

# These are read through `project` alone. MLA's kv_up is not among them, since a step takes it apart by head.
PROJECTIONS = ("head", "query", "key", "value", "out", "gate", "up", "down", "query_down", "kv_down")
_MOST_ROWS_OF_A_RUNNER = 32  # For more, training's product is faster, if it can read the format.


class DenseFormat(NamedTuple):
    """The format of the dense matrices, and the runner that multiplies by them."""

    name: str  # In QUANT_FORMATS.
    runner: Runner


def dense_format(config: Config, of_experts: Mapping[str, Runner], target: Target) -> DenseFormat | None:
    """Without `dense_quant`, only the C++ runner takes dense matrices. It only transposes them."""
    if name := config.sampling.dense_quant:
        runners = selection.candidates(config.sampling.moe_runner, name, target)
        chosen = min(runners, key=lambda runner: runner == "xla")  # That one widens the whole matrix for each token.
        logger.info("Dense matrices: %s, by the %s runner", name, chosen)
        return DenseFormat(name, runners[chosen])
    plain = "bf16" if config.numerics.dtype == "bfloat16" else "float32"
    return DenseFormat(plain, of_experts["cpu"]) if "cpu" in of_experts else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedMatrix:
    """A packed dense matrix. It passes through `project` as it is, and `ReadsPacked` multiplies by it."""

    weights_1NK: Packed
    format: DenseFormat = dataclasses.field(metadata={"static": True})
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

    @property
    def name(self) -> str:
        return self.inner.name

    def describe(self) -> str:
        return self.inner.describe()

    def multiply(
        self, product: Product, first: Scaled, second: Scaled, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        rows, matrix = first.values, second.values
        if not isinstance(matrix, PackedMatrix):
            return self.inner.multiply(product, first, second, sizes_G, dtype)
        if len(rows) > _MOST_ROWS_OF_A_RUNNER and matrix.dtype == rows.dtype:
            return self.inner.multiply(Product.DLHS, first, Scaled(matrix.weights_1NK.values), sizes_G, dtype)
        name, runner = matrix.format
        return runner(quantize(rows, QUANT_FORMATS[name].activations), matrix.weights_1NK, sizes_G).astype(dtype)


def read_packed(model: Decoder) -> None:
    """Lets every layer of a model that has just been declared multiply by a `PackedMatrix`."""
    old, backends = model.context, model.context.backends
    backends = backends._replace(dense=ReadsPacked(backends.dense), head=ReadsPacked(backends.head))
    new = dataclasses.replace(old, backends=backends)
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Module) and getattr(node, "context", None) == old:
            node.context = new  # type: ignore[attr-defined]
