"""A product of bfloat16 rows and float32 weights that keeps all of float32's precision, as a router needs it."""

import jax
import jax.numpy as jnp


def precise_product(rows: jax.Array, weights_DE: jax.Array) -> jax.Array:
    """Multiplies [..., D] by [D, E], and gives float32 [..., E]."""
    if rows.dtype != jnp.bfloat16:
        return _in_float32(rows, weights_DE)
    return _product(rows.reshape(-1, rows.shape[-1]), weights_DE).reshape(*rows.shape[:-1], -1)


def _in_float32(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.dot(first.astype(jnp.float32), second.astype(jnp.float32), precision="highest")


def _terms(x: jax.Array) -> list[jax.Array]:
    """Gives three bfloat16 arrays whose sum is the float32 one."""
    terms: list[jax.Array] = []
    rest = x.astype(jnp.float32)
    for _ in range(3):
        # Unlike a cast there and back, this is a rounding that the compiler may not leave out.
        rounded = jax.lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7)
        terms.append(rounded.astype(jnp.bfloat16))
        rest = rest - rounded
    return terms


def by_terms(narrow: jax.Array, precise: jax.Array) -> jax.Array:
    """Computes one bfloat16 product of three times the width.

    On a GPU a float32 one would be ten times slower than that.
    """
    products = jnp.dot(narrow, jnp.concatenate(_terms(precise), axis=1), preferred_element_type=jnp.float32)
    return products.reshape(len(narrow), 3, -1).sum(axis=1)


def rounded_by_terms(first: jax.Array, second: jax.Array) -> jax.Array:
    """Gives the product of two float32 arrays, rounded to bfloat16. The terms left out are far below that rounding."""
    (first_high, first_low, _), (second_high, second_low, _) = _terms(first), _terms(second)
    left = jnp.concatenate([first_high, first_low, first_high], axis=1)
    return jnp.dot(left, jnp.concatenate([second_high, second_high, second_low]))


def _narrow_by_precise(narrow: jax.Array, precise: jax.Array) -> jax.Array:
    return jax.lax.platform_dependent(narrow, precise, cuda=by_terms, default=_in_float32)


@jax.custom_vjp
def _product(rows: jax.Array, weights: jax.Array) -> jax.Array:
    return _narrow_by_precise(rows, weights)


def _backward(operands: tuple[jax.Array, jax.Array], dout: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows, weights = operands
    drows = jax.lax.platform_dependent(
        dout, weights.T, cuda=rounded_by_terms, default=lambda *pair: _in_float32(*pair).astype(rows.dtype)
    )
    return drows, _narrow_by_precise(rows.T, dout).astype(weights.dtype)


_product.defvjp(lambda rows, weights: (_narrow_by_precise(rows, weights), (rows, weights)), _backward)
