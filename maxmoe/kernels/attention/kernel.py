"""What an attention kernel supplies, and the one VJP above its two passes, which also adds the sinks."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxmoe.kernels.attention.visibility import Tile, Visibility

# Kernels give this name to what their backward pass needs from their forward pass, for remat policies to keep.
CONTEXT = "context"

Arrays = tuple[jax.Array, ...]


class Softmaxes(NamedTuple):
    """The results of a forward pass. The last two are float32 [batch, length, heads, 1]."""

    out: jax.Array
    log_sums: jax.Array  # The log-sum-exp of each query's scores.
    peaks: jax.Array  # The largest of them.


class Incoming(NamedTuple):
    """What a backward pass is told of each query's whole softmax, even where it has only some of the keys."""

    out: jax.Array
    dout: jax.Array
    log_sums: jax.Array
    offsets: jax.Array  # The product of each result and its gradient, shaped as `log_sums`.


class AttentionKernel:
    """The interface of causal attention within segments.

    A subclass supplies `forward` and `backward`. It keeps each softmax's log-sum-exp, and computes the softmax again in
    the backward pass.
    """

    def describe(self) -> str:
        raise NotImplementedError

    def ranges(self, visibility: Visibility | Tile) -> Any:
        """Gives what the two passes need to know of the mask, as a tree of arrays."""
        return visibility.ranges()

    def forward(self, heads: Arrays, ranges: Any) -> Softmaxes:
        """Attends with `heads`, which are queries, keys and values. A query that sees no key may get any result."""
        raise NotImplementedError

    def backward(self, heads: Arrays, ranges: Any, incoming: Incoming) -> Arrays:
        """Gives the gradients of `heads`."""
        raise NotImplementedError

    def __call__(
        self,
        query_BLHK: jax.Array,
        key_BSGK: jax.Array,
        value_BSGV: jax.Array,
        visibility: Visibility,
        sinks_H: jax.Array | None = None,
    ) -> jax.Array:
        """Gives attention's output, as [batch, length, heads, value size].

        Queries come scaled. H query heads share G key heads in runs of H / G. A sink is one more score in each of a
        head's softmaxes, with a value of 0.
        """
        return self.with_peaks((query_BLHK, key_BSGK, value_BSGV), visibility, sinks_H)[0]

    def with_peaks(self, heads: Arrays, visibility: Visibility, sinks_H: jax.Array | None) -> Arrays:
        """Gives the output, and each query's largest score as [batch, length, heads], which has no gradient."""
        out, peaks = _attend(self, heads, self.ranges(visibility), sinks_H)
        return out, jax.lax.stop_gradient(peaks[..., 0])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernel: AttentionKernel, heads: Arrays, ranges: Any, sinks: jax.Array | None) -> Arrays:
    return _forward(kernel, heads, ranges, sinks)[0]


def _forward(kernel: AttentionKernel, heads: Arrays, ranges: Any, sinks: jax.Array | None) -> tuple[Arrays, Any]:
    out, log_sums, peaks = kernel.forward(heads, ranges)
    if sinks is not None:  # It only enlarges each softmax's sum, which is all that the backward kernel needs to know.
        out = out * jax.nn.sigmoid(log_sums - sinks[:, None])
        log_sums = jnp.logaddexp(log_sums, sinks[:, None])
    out = checkpoint_name(out.astype(heads[0].dtype), CONTEXT)
    log_sums = checkpoint_name(log_sums, CONTEXT)
    return (out, peaks), (heads, ranges, sinks, out, log_sums)


def _backward(kernel: AttentionKernel, residuals: Any, gradients: Arrays) -> tuple[Arrays, None, jax.Array | None]:
    heads, ranges, sinks, out, log_sums = residuals
    dout = gradients[0]
    offsets = jnp.sum(out.astype(jnp.float32) * dout, axis=-1, keepdims=True)
    dheads = kernel.backward(heads, ranges, Incoming(out, dout, log_sums, offsets))
    dsinks = None if sinks is None else -jnp.sum(jnp.exp(sinks[:, None] - log_sums) * offsets, axis=(0, 1, 3))
    return tuple(gradient.astype(dout.dtype) for gradient in dheads), None, dsinks


_attend.defvjp(_forward, _backward)
