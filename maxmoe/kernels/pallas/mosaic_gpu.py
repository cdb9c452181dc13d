"""What our Mosaic GPU kernels share: how they are launched, and the ring of buffers that feeds their products.

A "thread" of Mosaic GPU is a warpgroup of 128 CUDA threads. In each kernel one of them only starts copies from global
into shared memory, and the others compute.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

SWIZZLE_BYTES = 128  # The width of the rows in which the tensor cores read shared memory.
ROW_ALIGNMENT = 8  # A copy into such a buffer starts at a multiple of this many rows.
SWIZZLE = plgpu.SwizzleTransform(SWIZZLE_BYTES)  # type: ignore[abstract]


def launch(body: Callable[..., None], name: str, is_interpreted: bool, **mesh: Any) -> Callable[..., Any]:
    """Gives the kernel as a function of arrays. Its body places every barrier itself."""
    options = plgpu.CompilerParams(
        approx_math=True,
        unsafe_no_auto_barriers=True,
        reduction_scratch_bytes=0,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )
    interpret = plgpu.InterpretGPUParams() if is_interpreted else None
    return plgpu.kernel(
        body, compiler_params=options, interpret=interpret, kernel_name=name, thread_name="role", **mesh
    )


def operand_transforms(dtype: DTypeLike) -> tuple[Any, ...]:
    """Gives the layout in which the tensor cores read shared memory."""
    line = SWIZZLE_BYTES // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform((ROW_ALIGNMENT, line)), SWIZZLE  # type: ignore[abstract]


def operand_buffer(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Declares shared memory, laid out for the tensor cores."""
    return plgpu.SMEM(shape, dtype, transforms=operand_transforms(dtype))


def load_vector(ref: Any, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def along_rows(vector: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Repeats each row's value along that row."""
    return jax.lax.broadcast_in_dim(vector, shape, [0])


def along_columns(vector: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Repeats each column's value down that column."""
    return jax.lax.broadcast_in_dim(vector, shape, [1])


class Ring(NamedTuple):
    """The barriers of a ring of buffers. The loader and the readers each count their turns from the kernel's start."""

    filled: Any
    emptied: Any

    def slot(self, turn: jax.Array) -> jax.Array:
        return jax.lax.rem(turn, jnp.int32(self.filled.shape[0]))

    def acquire(self, turn: jax.Array) -> jax.Array:
        """Gives the loader the turn's slot, once its last contents have been read."""
        slot = self.slot(turn)
        pl.when(turn >= self.filled.shape[0])(lambda: plgpu.barrier_wait(self.emptied.at[slot]))
        return slot

    def drain(self, turns: jax.Array) -> None:
        """Makes the loader outlive its readers, since those of another block may still signal this block's barriers."""
        pl.loop(0, jnp.minimum(turns, self.filled.shape[0]))(lambda slot: plgpu.barrier_wait(self.emptied.at[slot]))

    def wait(self, turn: jax.Array) -> jax.Array:
        """Gives a reader the turn's slot, once it is full."""
        slot = self.slot(turn)
        plgpu.barrier_wait(self.filled.at[slot])
        return slot

    def release(self, turn: jax.Array) -> None:
        plgpu.barrier_arrive(self.emptied.at[self.slot(turn)])
