"""What each compiler does beyond what the program asks for, where that costs memory or traffic.

The GPU compiler's habits were read from its buffer assignment, which --xla_dump_to writes.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from maxmoe.parallel.target import Target


class Habits(NamedTuple):
    """The choices of one compiler that `plan` must count."""

    # It casts a stack's shards to the compute type once, ahead of the loop over its layers.
    casts_stacks: bool = False
    # It gathers only along an array's first axis, and transposes a whole stack once to get the split there.
    transposes_stacks: bool = False
    # It leaves the weights' gradients for last: a layer's until its turn of the loop ends, and those of the head and
    # the prediction layers until the loop does.
    delays_gradients: bool = False
    # It makes the zeros that a sum starts from ahead of the loop over layers, and keeps them.
    keeps_zeros: bool = False
    # It gathers all the weights of a loop's next turn during this one.
    gathers_ahead: bool = False
    # Its 8-bit product for a weight's gradient needs transposed operands, which it makes by way of float32.
    transposes_8_bits: bool = False
    # It has a ragged all-to-all only within a node, and sends whole buffers between nodes.
    sends_whole_buffers: bool = False
    # With optimizer_memory_host_offload, its program still takes the moments in the device's memory.
    ignores_host_arguments: bool = False


def habits_of(target: Target, xla_flags: Sequence[str], quantization: str) -> Habits:
    """Gives the habits of the compiler for this target."""
    if not target.compute_capability:
        return Habits(casts_stacks=True)
    flags = " ".join([*xla_flags, os.environ.get("XLA_FLAGS", "")])
    settings = re.findall(r"--xla_gpu_(?:pipeline|enable_pipelined)_all_gather(?:=(\w+))?", flags)
    return Habits(
        transposes_stacks=True,
        delays_gradients=True,
        keeps_zeros=True,
        gathers_ahead=bool(settings) and settings[-1].lower() not in ("off", "false"),
        transposes_8_bits=bool(quantization) and target.matrix_instruction != "tcgen05",
        sends_whole_buffers=True,
        ignores_host_arguments=True,
    )
