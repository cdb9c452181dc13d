"""The recurrence as C++ kernels. The kernels themselves are kernels/native/recurrence.cc."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from maxmoe.kernels.native.library import Library
from maxmoe.kernels.recurrence.interface import Results, Tokens, WithOwnGradient

_ENOUGH_TASKS = 16


@dataclass(frozen=True)
class CpuRecurrence(WithOwnGradient):
    """The recurrence in float32, a token at a time. On vector units that takes fewer operations than chunks do."""

    library: Library

    def describe(self) -> str:
        return "C++"

    def step(self, token: Tokens, state_BHGKV: jax.Array) -> Results:
        return self(token, jnp.zeros((len(state_BHGKV), 1), bool), state_BHGKV)

    def forward(self, tokens: Tokens, starts_BL: jax.Array, state: jax.Array, keeps: bool) -> tuple[Results, Any]:
        """It keeps each token's error, which without the delta rule is its value."""
        values = tokens.value_BLHGV.shape
        shapes = [values, state.shape, values if keeps and self.corrects else (0,)]
        outputs, last_state, errors = self._call("recurrence_forward", shapes, tokens, starts_BL, state)
        return (outputs, last_state), errors

    def backward(
        self, tokens: Tokens, starts_BL: jax.Array, state: jax.Array, kept: Any, incoming: Results
    ) -> tuple[Tokens, jax.Array]:
        rows, length, heads, group, _ = tokens.value_BLHGV.shape
        # Each task sums the gradients of a query and a key over some heads of values, and XLA sums the tasks'.
        in_parts = (rows, length, heads, math.gcd(group, _ENOUGH_TASKS // math.gcd(rows * heads, _ENOUGH_TASKS)))
        shapes = [(*in_parts, state.shape[3])] * 2 + [x.shape for x in (*tokens[2:], state)]
        with_errors = tokens._replace(value_BLHGV=kept) if self.corrects else tokens
        query, key, *others, first = self._call("recurrence_backward", shapes, with_errors, starts_BL, state, *incoming)
        return Tokens(query.sum(axis=3), key.sum(axis=3), *others), first

    def _call(self, kernel: str, shapes: list[Any], tokens: Tokens, starts_BL: jax.Array, *others: jax.Array) -> Any:
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        operands = (x.astype(jnp.float32) for x in (*tokens, *others))
        return self.library.run(
            kernel, results, starts_BL.astype(jnp.int32), *operands, settings=[self.corrects], part="recurrence"
        )
