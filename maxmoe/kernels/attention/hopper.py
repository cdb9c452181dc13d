"""Fused attention for Hopper, in Mosaic GPU. This sizes and launches the three kernels that gpu.py describes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxmoe.kernels.attention import hopper_kernels
from maxmoe.kernels.attention.gpu import GpuAttention, Operands, count_blocks
from maxmoe.kernels.attention.hopper_kernels import BLOCK, WORKERS, Stream, Worker
from maxmoe.kernels.attention.kernel import Arrays
from maxmoe.kernels.pallas.indexing import round_up
from maxmoe.kernels.pallas.mosaic_gpu import Ring, launch, operand_buffer

_SHARED_MEMORY_BYTES = 224 << 10
_MOST_STAGES = 4


@dataclass(frozen=True)
class HopperAttention(GpuAttention):
    """Flash attention for Hopper, in bfloat16."""

    soft_cap: float
    is_interpreted: bool = False

    def describe(self) -> str:
        return f"flash (Mosaic GPU{', interpreted' * self.is_interpreted})"

    def padded_sizes(self, key_size: int, value_size: int) -> tuple[int, int]:
        """Pads heads to a multiple of 64.

        A result leaves through its queries' buffer, so keys are at least as wide as values.
        """
        return round_up(max(key_size, value_size), 64), round_up(value_size, 64)

    def attend(self, operands: Operands) -> Arrays:
        query, key, value = operands[:3]
        out = jax.ShapeDtypeStruct((*query.shape[:3], value.shape[3]), query.dtype)
        sums = jax.ShapeDtypeStruct((query.shape[0], query.shape[2], query.shape[1]), jnp.float32)
        step = 128 if value.shape[3] <= 128 and key.shape[3] <= 192 else 64
        return self._run(hopper_kernels.attend, operands, [out, sums, sums], ["query"], [["key"], ["value"]], step)

    def query_gradient(self, operands: Operands) -> jax.Array:
        step = 128 if operands.key.shape[3] <= 128 and not self.soft_cap else 64
        return self._run(
            hopper_kernels.query_gradient,
            operands,
            [operands.query],
            ["query", "dout"],
            [["key", "value"]],
            step,
        )[0]

    def key_and_value_gradients(self, operands: Operands) -> Arrays:
        def run(*wanted: str) -> Arrays:
            body = functools.partial(hopper_kernels.key_and_value_gradients, wanted)
            met = ["query", "dout", "log2_sums", "offsets"]
            return self._run(body, operands, [getattr(operands, x) for x in wanted], ["key", "value"], [met], 64)

        width = operands.key.shape[3] + operands.value.shape[3]
        fits_registers = width <= (128 if self.soft_cap else 256)
        return run("key", "value") if fits_registers else (*run("key"), *run("value"))

    def _run(
        self,
        body: Callable[..., None],
        operands: Operands,
        results: list[Any],
        held: list[str],
        streams: list[list[str]],
        step: int,
    ) -> Arrays:
        """Launches one kernel. `held` names the operands that a block keeps, and `streams` those that pass by."""

        def place_bytes(names: list[str]) -> int:
            arrays = (getattr(operands, name) for name in names)
            return sum(x.dtype.itemsize * (x.shape[3] if x.ndim == 4 else 1) for x in arrays)

        left = _SHARED_MEMORY_BYTES - BLOCK * place_bytes(held)
        stages = min(_MOST_STAGES, left // (step * sum(map(place_bytes, streams))))

        def buffer(name: str, *leading: int) -> Any:
            x = getattr(operands, name)
            return operand_buffer((*leading, x.shape[3]), x.dtype) if x.ndim == 4 else plgpu.SMEM(leading, x.dtype)

        def stream(names: list[str]) -> Stream:
            barriers = (plgpu.Barrier(num_arrivals=count, num_barriers=stages) for count in (len(names), WORKERS))
            return Stream(Ring(*barriers), [buffer(name, stages, step) for name in names])

        def kernel(operands: Operands, *results: Any, **scratch: Any) -> None:
            worker = Worker(self.soft_cap, step, operands, held[0] == "query", **scratch)
            pl.when(worker.role == WORKERS)(lambda: worker.load(held, streams))
            pl.when(worker.role < WORKERS)(lambda: worker.compute(body, results))

        return launch(
            kernel,
            f"flash_{getattr(body, 'func', body).__name__}",
            self.is_interpreted,
            out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
            scratch_types={
                "held": [buffer(name, BLOCK) for name in held],
                "held_filled": plgpu.Barrier(num_arrivals=len(held)),
                "streams": [stream(names) for names in streams],
            },
            grid=(count_blocks(getattr(operands, held[0]), BLOCK),),
            grid_names=("block",),
            num_threads=WORKERS + 1,
        )(operands)
