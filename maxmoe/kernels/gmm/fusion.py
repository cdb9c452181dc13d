"""What a back end supplies if it can fold the neighbouring passes into a product."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax

from maxmoe.kernels.gmm.backend import Product


class FusedOperands(NamedTuple):
    """The arrays of a product, and of the work that is folded into it. Inside a kernel they are references.

    Several `seconds` give a sum each if there is one of `firsts`. With as many of both, the products are added up.
    """

    firsts: Sequence[Any]
    seconds: Sequence[Any]
    # For each side, the row of its array that each row of the product reads. With None, each reads its own.
    gathered_by: tuple[Any, Any] = (None, None)
    tiles: Sequence[Any] = ()  # For the epilogue, each in the shape of the result.
    weights_M: Any = None  # For the epilogue.

    @property
    def sums(self) -> int:
        return len(self.seconds) // len(self.firsts)

    def terms(self) -> list[tuple[Any, Sequence[Any]]]:
        """Gives each first operand with the second ones that it multiplies."""
        return [(x, self.seconds[index * self.sums :][: self.sums]) for index, x in enumerate(self.firsts)]

    def result_shape(self, product: Product, sizes_G: jax.Array) -> tuple[int, ...]:
        first, second = (
            x if index is None else jax.ShapeDtypeStruct((len(index), x.shape[1]), x.dtype)
            for x, index in zip((self.firsts[0], self.seconds[0]), self.gathered_by, strict=True)
        )
        return product.result_shape(first, second, sizes_G)


class Epilogue(Protocol):
    """Elementwise work on a tile of a product's sums, before they leave the registers. It must be hashable."""

    @property
    def results(self) -> int:
        """The number of arrays that it gives in the shape of the product's result."""

    @property
    def sums_rows(self) -> bool:
        """Whether it gives one more tile after those, of which the kernel returns only the sum of each row."""

    def __call__(self, sums: list[jax.Array], tiles: list[jax.Array], weights: jax.Array) -> list[jax.Array]:
        """Gives its tiles. All of these arrays are float32 and have one shape."""


@runtime_checkable
class Fusing(Protocol):
    """A back end whose kernels can also gather their rows, take several matrices, and run an epilogue."""

    def multiply_fused(
        self, product: Product, operands: FusedOperands, sizes_G: jax.Array, epilogue: Epilogue | None = None
    ) -> list[jax.Array]:
        """Gives the product, or else what the epilogue makes of it, in the operands' type. Row sums are float32."""
