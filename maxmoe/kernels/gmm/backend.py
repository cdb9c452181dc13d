"""What a back end supplies: the three products of a grouped matmul."""

import enum
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxmoe.kernels.quant.scaled import Scaled


class Product(enum.Enum):
    """One of a grouped matmul's three products.

    Its value names the axes of the first operand, the second operand and the result. m is the rows, and g the groups.
    """

    FWD = ("mk", "gkn", "mn")
    DLHS = ("mn", "gkn", "mk")
    DRHS = ("mk", "mn", "gkn")

    @property
    def depth(self) -> str:
        """The axis that is contracted."""
        return {"FWD": "k", "DLHS": "n", "DRHS": "m"}[self.name]

    @property
    def equation(self) -> str:
        """The product within one group, for einsum."""
        return "{},{}->{}".format(*self.value).replace("g", "")

    def dimensions(self, first: Any, second: Any, sizes: jax.Array) -> dict[str, int]:
        return dict(zip(self.value[0] + self.value[1] + "g", first.shape + second.shape + sizes.shape, strict=True))

    def result_shape(self, first: Any, second: Any, sizes: jax.Array) -> tuple[int, ...]:
        return tuple(self.dimensions(first, second, sizes)[axis] for axis in self.value[2])


class Backend(Protocol):
    """The interface of a grouped matmul's kernels. `name` is its value of `gmm_backend`."""

    @property
    def name(self) -> str: ...

    def describe(self) -> str: ...

    def multiply(
        self, product: Product, first: Scaled, second: Scaled, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        """Computes one product over rows that are sorted by group, accumulated in float32 and returned in `dtype`.

        Rows past the last group give zeros, whatever they hold, and so does the gradient of an empty group.
        """


@runtime_checkable
class Tunable(Protocol):
    """A back end whose tilings the kernel check can time. A tiling is a named tuple of the back end's own."""

    def tilings(self, product: Product, first: Scaled, second: Scaled, sizes_G: jax.Array) -> list[Any]:
        """Lists the tilings that are worth timing for these shapes. The first is taken where none has been timed."""

    def with_tilings(self, tilings: dict[Product, Any]) -> Backend: ...


def untuned(backend: Backend) -> Backend:
    """Drops a back end's timed tilings, which suit the experts and would be far too wide for their adapters."""
    return backend.with_tilings({}) if isinstance(backend, Tunable) else backend


class InStack(NamedTuple):
    """Where one layer's weights lie: the stack that they were sliced from, behind a stop_gradient, and their index.

    It is only a hint, which most back ends pass over. XLA:CPU would copy the weights out of the stack, cast them and
    keep that copy, so the CPU's kernel reads them in place.
    """

    stack: Any  # A module with a leading axis of layers on every weight, or one of its arrays.
    layer: jax.Array | int


@runtime_checkable
class StackReader(Protocol):
    """A back end that can also read weights in their stack."""

    def multiply_in_stack(
        self, product: Product, rows: jax.Array, weights: InStack, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        """Computes the forward product or dlhs, returned in `dtype`."""


class ScalesOutside:
    """The base of back ends whose kernel takes 8-bit values but not their scales."""

    def multiply_values(
        self, product: Product, first: jax.Array, second: jax.Array, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        raise NotImplementedError

    def unscaled_type(self, dtype: DTypeLike) -> DTypeLike:
        """Gives the type of the kernel's result, before the scales are applied."""
        return jnp.float32

    def multiply(
        self, product: Product, first: Scaled, second: Scaled, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        if first.scale is None or second.scale is None:
            return self.multiply_values(product, first.values, second.values, sizes_G, dtype)
        if has_block_scales(product, first, second):
            return self.multiply_values(product, first.dequantized(), second.dequantized(), sizes_G, dtype)
        result = self.multiply_values(product, first.values, second.values, sizes_G, self.unscaled_type(dtype))
        for operand, axes in zip((first, second), product.value, strict=False):
            (outer,) = set(axes) - {product.depth, "g"}
            shape = [-1 if axis == outer else 1 for axis in product.value[2]]
            result = result * operand.spread_scale(axes.index(outer)).reshape(shape)
        return result.astype(dtype)


def has_block_scales(product: Product, first: Scaled, second: Scaled) -> bool:
    """Says whether a scale changes along the contracted axis or by group, so that it cannot wait for the sum."""
    return any(
        size > 1 and axis in (product.depth, "g")
        for operand, axes in zip((first, second), product.value, strict=False)
        if operand.scale is not None
        for size, axis in zip(operand.scale.shape, axes, strict=True)
    )


def row_tile(rows: int, groups: int, fewest: int) -> int:
    """Chooses a tile of rows. Each group wastes about one tile, so it is at most half of an average group."""
    return min(rows, 512, 1 << (max(rows // groups // 2, fewest).bit_length() - 1))


def one_group(rows: jax.Array) -> jax.Array:
    """Gives the group sizes of a dense product."""
    return jnp.full(1, len(rows), jnp.int32)


def without_spare_rows(rows: jax.Array, sizes_G: jax.Array) -> jax.Array:
    """Puts zeros in place of the rows past the last group."""
    return jnp.where(jnp.arange(len(rows))[:, None] < sizes_G.sum(), rows, jnp.zeros((), rows.dtype))


def add_group_bias(
    rows_MN: jax.Array, bias_GN: jax.Array, sizes_G: jax.Array, weights_M1: jax.Array | float = 1.0
) -> jax.Array:
    """Adds each row's own group's bias, by a one-hot product, whose gradient is no scatter-add."""
    ends = jnp.cumsum(sizes_G)
    row = jnp.arange(len(rows_MN))[:, None]
    dtype = rows_MN.dtype
    member_MG = jnp.where((row >= ends - sizes_G) & (row < ends), weights_M1, 0).astype(dtype)
    added = jnp.dot(member_MG, bias_GN.astype(dtype), precision="highest" if dtype == jnp.float32 else None)
    return rows_MN + without_spare_rows(added, sizes_G)
