"""Forward, dlhs and drhs together, in GFLOP/s, beside the yardstick: XLA's batched matmuls on equal groups."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import workloads

import maxmoe
from maxmoe.kernels.gmm.api import Matmul, multiply
from maxmoe.kernels.gmm.cpu import CpuBackend
from maxmoe.kernels.native import build, library
from maxmoe.parallel.process.allocator import keep_freed_memory

SHAPES = [(8192, 512, 512, 32), (16384, 2048, 1536, 16)]


def seconds(function: Callable[..., object], *operands: jax.Array) -> float:
    """The median of as many calls as fit in half a second."""
    times: list[float] = []
    while sum(times) < 0.5:
        start = time.perf_counter()
        jax.block_until_ready(function(*operands))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def with_gradients(product: Callable[..., jax.Array]) -> Callable[..., object]:
    def run(lhs: jax.Array, rhs: jax.Array, dout: jax.Array, sizes: jax.Array) -> object:
        out, pull_back = jax.vjp(lambda lhs, rhs: product(lhs, rhs, sizes), lhs, rhs)
        return out, pull_back(dout)

    return run


def yardstick(lhs: jax.Array, rhs: jax.Array, dout: jax.Array, _: jax.Array) -> object:
    lhs, dout = (x.reshape(len(rhs), -1, x.shape[1]) for x in (lhs, dout))
    product = partial(jnp.einsum, preferred_element_type=jnp.float32)
    return product("gmk,gkn->gmn", lhs, rhs), product("gmn,gkn->gmk", dout, rhs), product("gmk,gmn->gkn", lhs, dout)


def torch_seconds(python: str, dtype: str, k: int, n: int, sizes: np.ndarray) -> float:
    script = Path(__file__).with_name("peer_grouped_mm.py")
    return float(workloads.run([python, str(script), dtype, *map(str, [k, n, *sizes])]).output.splitlines()[-1])


def measure(shape: tuple[int, ...], dtype: str, is_even: bool, options: argparse.Namespace) -> str:
    m, k, n, groups = shape
    generator = np.random.default_rng(0)
    sizes = np.full(groups, m // groups) if is_even else generator.multinomial(m, generator.dirichlet(np.ones(groups)))
    operands = [jnp.array(generator.standard_normal(x, np.float32), dtype) for x in [(m, k), (groups, k, n), (m, n)]]
    operands.append(jnp.array(sizes, jnp.int32))

    functions = {"maxmoe": with_gradients(maxmoe.grouped_matmul), "yardstick": yardstick}
    for name in build.supported_instruction_sets()[1:] if options.other_builds else []:
        backend = CpuBackend(library.load_build(name, *build.flags_for(name)))
        functions[name] = with_gradients(partial(multiply, Matmul(backend)))
    if options.ragged_dot:
        functions["ragged_dot"] = with_gradients(jax.lax.ragged_dot)
    timers = {name: partial(seconds, jax.jit(f).lower(*operands).compile(), *operands) for name, f in functions.items()}
    for timer in timers.values():
        timer()
    if options.torch_python and dtype in options.torch_dtypes:
        timers["torch._grouped_mm"] = partial(torch_seconds, options.torch_python, dtype, k, n, sizes)
    rates: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(options.rounds):
        for name, timer in timers.items():
            rates[name].append(6 * m * k * n / timer() / 1e9)
    ours = rates.pop("maxmoe")
    peers = [f"{name} {statistics.median(x):.0f} ({workloads.median_ratio(ours, x):.2f}x)" for name, x in rates.items()]
    return f"maxmoe {statistics.median(ours):.0f}, {', '.join(peers)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", help="a Python with torch, to add torch._grouped_mm")
    parser.add_argument("--torch-dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--ragged-dot", action="store_true", help="add jax.lax.ragged_dot: minutes a call on a CPU")
    parser.add_argument("--other-builds", action="store_true", help="add the slower builds that this CPU can run")
    parser.add_argument("--small", action="store_true", help="only the first shape")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    keep_freed_memory()
    for shape in SHAPES[:1] if options.small else SHAPES:
        for dtype in ("float32", "bfloat16"):
            for is_even in (True, False):
                print(shape, dtype, "even:" if is_even else "skewed:", measure(shape, dtype, is_even, options))
                sys.stdout.flush()


if __name__ == "__main__":
    main()
