"""The recurrence over rows that context parallelism has cut into shards.

A shard's outputs and last state are affine in its first state, so no shard need wait for another. Each works out the
constant and the factor from its own tokens, and only those of the last states travel.
"""

import functools

import jax
import jax.numpy as jnp

from maxmoe.kernels.recurrence.interface import RecurrenceKernel, Tokens
from maxmoe.parallel.collectives import MeshAxes

_einsum = functools.partial(jnp.einsum, precision="highest")


def across_shards(kernel: RecurrenceKernel, tokens: Tokens, starts_BL: jax.Array, axes: MeshAxes) -> jax.Array:
    """Gives the outputs for this shard of rows that start with an empty state. With no `axes`, the rows are whole."""
    rows, _, *heads, value_size = tokens.value_BLHGV.shape
    empty = jnp.zeros((rows, *heads, tokens.key_BLHK.shape[3], value_size))
    if not axes:
        return kernel(tokens, starts_BL, empty)[0]
    return (_with_corrections if kernel.corrects else _with_decays_alone)(kernel, tokens, starts_BL, empty, axes)


def _with_corrections(
    kernel: RecurrenceKernel, tokens: Tokens, starts_BL: jax.Array, empty: jax.Array, axes: MeshAxes
) -> jax.Array:
    """Under the delta rule the factor is a matrix.

    So the shard runs on a wider state that starts as [0 | identity], with zeros for the further values. The first part
    then gives the constant, and the second the factor.
    """
    *leading, key_size, value_size = empty.shape
    wide_state = jnp.concatenate([empty, jnp.broadcast_to(jnp.eye(key_size), (*leading, key_size, key_size))], -1)
    wide_values = jnp.pad(tokens.value_BLHGV, [(0, 0)] * 4 + [(0, key_size)])
    wide_read, wide_last = kernel(tokens._replace(value_BLHGV=wide_values), starts_BL, wide_state)

    def pass_through(state: jax.Array, wide: jax.Array) -> tuple[jax.Array, jax.Array]:
        return wide[..., :value_size] + jnp.matmul(wide[..., value_size:], state, precision="highest"), state

    _, firsts = jax.lax.scan(pass_through, empty, jax.lax.all_gather(wide_last, axes))
    inherited = _einsum("blhgk,bhgkv->blhgv", wide_read[..., value_size:], firsts[jax.lax.axis_index(axes)])
    return wide_read[..., :value_size] + inherited


def _with_decays_alone(
    kernel: RecurrenceKernel, tokens: Tokens, starts_BL: jax.Array, empty: jax.Array, axes: MeshAxes
) -> jax.Array:
    """Without the delta rule, and with one decay for each head, the factor is what the decays so far have left."""
    read, last = kernel(tokens, starts_BL, empty)
    goes_on = (jnp.cumsum(starts_BL, axis=1) == 0)[..., None, None, None]
    left_BLHG1 = jnp.where(goes_on, jnp.exp(jnp.cumsum(tokens.log_decay_BLHGD, axis=1)), 0)

    def pass_through(state: jax.Array, of_shard: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        constant, factor = of_shard
        return constant + factor[..., None] * state, state

    _, firsts = jax.lax.scan(pass_through, empty, jax.lax.all_gather((last, left_BLHG1[:, -1]), axes))
    query = tokens.query_BLHK.astype(jnp.float32)
    return read + left_BLHG1 * _einsum("blhk,bhgkv->blhgv", query, firsts[jax.lax.axis_index(axes)])
