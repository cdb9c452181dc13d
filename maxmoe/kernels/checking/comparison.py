"""Runs kernels beside their references, and judges the difference."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.io.errors import InputError, first_line
from maxmoe.kernels.timing import seconds_of
from maxmoe.parallel.process.hosts import largest_of_hosts

# The check looks for wrong kernels, not for rounding. In bfloat16 a right kernel's worst row is off by 0.02 or less.
TOLERANCE = 0.06
# Calls are queued until they amount to either of these.
_TIMED_FLOPS = 2e12
_MOST_CALLS = 10


class Trial(NamedTuple):
    """A kernel and its reference, with a function that draws the operands of both."""

    name: str
    draw: Callable[[], tuple[Any, ...]]  # The operands.
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    flops: float


class Finding(NamedTuple):
    """The result of one trial."""

    name: str
    relative_error: float  # NaN if the kernel gave NaN, or did not run.
    tflops_per_second: float
    passed: bool  # On every host.
    fault: str = ""  # Why it did not run.


def compiled_together(programs: Iterable[tuple[Callable[..., Any], Sequence[Any]]]) -> list[Future[Any]]:
    """Compiles each function for its arguments. Python traces one while other threads compile earlier ones."""
    futures: list[Future[Any]] = []
    with ThreadPoolExecutor() as pool:
        for function, arguments in programs:
            try:
                futures.append(pool.submit(jax.jit(function).lower(*arguments).compile))
            except InputError:
                raise
            except Exception as error:  # However a kernel refuses, that is a finding about the kernel.
                futures.append(Future())
                futures[-1].set_exception(error)
    return futures


def time_calls(program: Callable[..., Any], operands: Sequence[Any], flops: float) -> float:
    """Gives the seconds of one call of a compiled program."""
    calls = 1 if flops > _TIMED_FLOPS else min(_MOST_CALLS, math.ceil(_TIMED_FLOPS / flops))
    return seconds_of(functools.partial(program, *operands), calls)


def run_trials(trials: Sequence[Trial]) -> list[Finding]:
    """Compiles and runs the trials. All hosts must call it together."""

    def programs(trial: Trial) -> list[tuple[Callable[..., Any], Sequence[Any]]]:
        def error_of(results: Any, *operands: Any) -> jax.Array:
            errors = jax.tree.map(_worst_row, results, trial.reference(*operands))
            return jnp.stack(jax.tree.leaves(errors)).max()

        def results_of(*operands: Any) -> Any:
            """Runs the kernel, and casts to the reference's types, so that the judge compiles even if it does not."""
            return jax.tree.map(jax.lax.convert_element_type, trial.kernel(*operands), types)

        operands = jax.eval_shape(trial.draw)
        expected = jax.eval_shape(trial.reference, *operands)
        types = jax.tree.map(lambda x: x.dtype, expected)
        return [(trial.draw, ()), (results_of, operands), (error_of, (expected, *operands))]

    compiled = compiled_together(program for trial in trials for program in programs(trial))
    return [_judge(trial, *compiled[3 * index : 3 * index + 3]) for index, trial in enumerate(trials)]


def _judge(trial: Trial, draw: Future[Any], kernel: Future[Any], error_of: Future[Any]) -> Finding:
    operands = draw.result()()
    judge = error_of.result()
    error = math.nan
    rate = math.nan
    fault = ""
    try:
        error = float(judge(kernel.result()(*operands), *operands))
        rate = trial.flops / time_calls(kernel.result(), operands, trial.flops) / 1e12
    except Exception as failure:
        if "RESOURCE_EXHAUSTED" in str(failure) and "shared memory" not in str(failure).lower():
            raise  # A tile or a size that the user can change, and that a slower kernel would only hide.
        fault = first_line(failure)
    has_failed = largest_of_hosts(np.array([not error <= TOLERANCE], np.int64))[0]
    return Finding(trial.name, error, rate, not has_failed, fault)


def _worst_row(result: jax.Array, expected: jax.Array) -> jax.Array:
    """Gives the largest error of a row, relative to the larger of its norm and the mean norm."""
    result, expected = result.astype(jnp.float32), expected.astype(jnp.float32)
    norms = jnp.linalg.norm(expected, axis=-1)
    return jnp.max(jnp.linalg.norm(result - expected, axis=-1) / jnp.maximum(norms, norms.mean()))
