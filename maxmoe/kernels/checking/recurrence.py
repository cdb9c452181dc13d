"""The trial of a recurrent mixer's kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.specs.recurrent import RecurrenceShape
from maxmoe.kernels.checking.cases import noise
from maxmoe.kernels.checking.comparison import Trial
from maxmoe.kernels.recurrence.interface import RecurrenceKernel, Tokens
from maxmoe.kernels.recurrence.xla import XlaRecurrence


def recurrence_trial(kernel: RecurrenceKernel, shape: RecurrenceShape, length: int, dtype: str) -> Trial:
    """Tries both passes, over a row of one document and a packed row. Decays range from slight to total."""
    length = min(length, 500)
    key_heads = min(shape.key_heads, 2)
    heads = (2, length, key_heads, min(shape.value_heads // shape.key_heads, 2))
    states = (2, *heads[2:], shape.key_size, shape.value_size)
    starts = np.isin(np.arange(length), [50, 55, 64, 300]) & np.array([[False], [True]])

    def draw() -> tuple[Any, ...]:
        tokens = Tokens(
            noise(1, (*heads[:3], shape.key_size), dtype, shape.key_size**-0.5),
            noise(2, (*heads[:3], shape.key_size), dtype, shape.key_size**-0.5),
            noise(3, (*heads, shape.value_size), dtype),
            -jnp.exp(noise(4, (*heads, shape.key_size if shape.decays_by_row else 1), "float32", 2) * 2 - 4),
            jax.nn.sigmoid(noise(5, heads, "float32")),
        )
        incoming = noise(6, (*heads, shape.value_size), "float32"), noise(7, states, "float32")
        return tokens, jnp.asarray(starts), noise(8, states, "float32"), incoming

    def both_passes(run: RecurrenceKernel, tokens: Tokens, starts: jax.Array, state: jax.Array, incoming: Any) -> Any:
        results, pull_back = jax.vjp(lambda tokens, state: run(tokens, starts, state), tokens, state)
        of_tokens, of_state = pull_back(incoming)
        # A decay's gradient is a small difference of large terms, so the gates' gradients are judged a row at a time.
        return results, of_tokens[:3], [gate.reshape(2, -1) for gate in of_tokens[3:]], of_state

    name = f"{kernel.describe()} recurrence, {length} tokens, states of {shape.key_size} x {shape.value_size}"
    reference = functools.partial(both_passes, XlaRecurrence(shape.corrects, "float32"))
    flops = 6 * (2 + shape.corrects) * length * int(np.prod(states))
    return Trial(name, draw, functools.partial(both_passes, kernel), reference, flops)
