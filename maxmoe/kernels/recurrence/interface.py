"""The recurrence of every recurrent mixer, and what a kernel for it must supply.

Each head has a state S of [key size, value size]. A token decays it, writes to it, and reads it:

    S = exp(log_decay) S;  S += key (strength error);  output = query S

Under the delta rule (arXiv:2412.06464) the error is `value - key S`, so a write corrects what the state holds for the
key. In Mamba-2 (arXiv:2405.21060) it is the value itself. Kimi (arXiv:2510.26692) decays each row of S at its own rate.

Axes: B rows, L length, H heads of keys, G heads of values for each of those, K key size, V value size, and D decays
of a head, which are either 1 or K.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Results = tuple[jax.Array, jax.Array]  # The outputs as [B, L, H, G, V] and the last state, both in float32.


class Tokens(NamedTuple):
    """The recurrence's inputs for each token."""

    query_BLHK: jax.Array
    key_BLHK: jax.Array
    value_BLHGV: jax.Array
    log_decay_BLHGD: jax.Array  # At most 0.
    strength_BLHG: jax.Array  # With this and the last at 0, a token leaves the state as it is.


@dataclass(frozen=True)
class RecurrenceKernel:
    """A way of running the recurrence, with a backward pass that holds at most one state for each chunk of tokens."""

    corrects: bool  # Whether it is the delta rule.

    def describe(self) -> str:
        raise NotImplementedError

    def __call__(self, tokens: Tokens, starts_BL: jax.Array, state_BHGKV: jax.Array) -> Results:
        """Runs whole rows from a first state. The state is emptied before each token that `starts_BL` marks."""
        raise NotImplementedError

    def step(self, token: Tokens, state_BHGKV: jax.Array) -> Results:
        """Runs rows of one token."""
        query, key, value, log_decay, strength = (x[:, 0].astype(jnp.float32) for x in token)
        query = query[:, :, None, :, None]
        key = key[:, :, None, :, None]
        state = state_BHGKV * jnp.exp(log_decay)[..., None]
        error = value - jnp.sum(key * state, axis=-2) if self.corrects else value
        state += key * (strength[..., None] * error)[..., None, :]
        return jnp.sum(query * state, axis=-2)[:, None], state


@dataclass(frozen=True)
class WithOwnGradient(RecurrenceKernel):
    """The base of the kernels whose backward pass is a second kernel."""

    def forward(self, tokens: Tokens, starts_BL: jax.Array, state: jax.Array, keeps: bool) -> tuple[Results, Any]:
        """Gives the results, and if it `keeps` them, whatever `backward` needs beside the inputs."""
        raise NotImplementedError

    def backward(
        self, tokens: Tokens, starts_BL: jax.Array, state: jax.Array, kept: Any, incoming: Results
    ) -> tuple[Tokens, jax.Array]:
        """Gives the gradients of the tokens and of the first state, in any type."""
        raise NotImplementedError

    def __call__(self, tokens: Tokens, starts_BL: jax.Array, state_BHGKV: jax.Array) -> Results:
        return _run(self, tokens, starts_BL, state_BHGKV)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(kernel: WithOwnGradient, tokens: Tokens, starts_BL: jax.Array, state: jax.Array) -> Results:
    return kernel.forward(tokens, starts_BL, state, keeps=False)[0]


def _forward(kernel: WithOwnGradient, tokens: Tokens, starts_BL: jax.Array, state: jax.Array) -> tuple[Results, Any]:
    results, kept = kernel.forward(tokens, starts_BL, state, keeps=True)
    return results, (tokens, starts_BL, state, kept)


def _backward(kernel: WithOwnGradient, saved: Any, incoming: Results) -> tuple[Tokens, None, jax.Array]:
    tokens, starts_BL, state, kept = saved
    of_tokens, of_state = kernel.backward(tokens, starts_BL, state, kept, incoming)
    return jax.tree.map(lambda gradient, x: gradient.astype(x.dtype), of_tokens, tokens), None, of_state


_run.defvjp(_forward, _backward)
