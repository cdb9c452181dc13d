"""Reads a compiled program's kernels and collectives from its text."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from maxmoe.model.block import EXCHANGE_SCOPE

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all", "collective-permute")

INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<operation>[a-z][a-z-]*)\((?P<rest>.*)$", re.M
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")

_KERNEL = re.compile(r'custom_call_target="(tpu_custom_call|mosaic_gpu|[^"]*triton|__cudnn)')
# XLA's own products: a TPU's output fusion, and on a GPU cuBLAS or a Triton fusion.
_PRODUCT = re.compile(r'kind=kOutput|custom_call_target="__cublas|"kind":"__triton\w*gemm')


class Traffic(NamedTuple):
    """The calls of one kind of collective, and their size."""

    calls: int
    bytes: int  # Of the results, on one device.


def array_bytes(type_text: str) -> list[int]:
    """Gives the size of each array in an HLO type."""
    return [
        math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) // 8
        for bits, shape in _ARRAY.findall(type_text)
    ]


def count_kernels(text: str) -> Counter[str]:
    """Counts the calls of Mosaic, Triton and cuDNN kernels, by name."""
    return Counter(_kernel_name(found) for found in INSTRUCTION.finditer(text) if _KERNEL.search(found["rest"]))


def _kernel_name(call: re.Match[str]) -> str:
    """Names a kernel: on a TPU after its instruction, and on a GPU after the innermost scope around it."""
    scope = re.search(r'op_name="[^"]*?([^/"]+)/[^/"]+"', call["rest"])
    if scope and '"tpu_custom_call"' not in call["rest"]:
        return re.sub(r"^(\w+\()+|\)+$", "", scope[1])  # Transformations wrap it, as in jvp(NAME).
    return re.sub(r"(\.\w+)+$", "", call["name"])


def count_collectives(text: str) -> dict[str, Traffic]:
    """Counts collectives by kind, as they stand in the program. One inside the loop over layers counts once."""
    sizes: dict[str, dict[str, int]] = {}
    for found in INSTRUCTION.finditer(text):
        if (kind := found["operation"].removesuffix("-done")) in COLLECTIVES:
            # The compiler repeats a collective in each of the fusions that it overlaps with.
            chain = re.search(r'chain_id="(\d+)"', found["rest"])
            sizes.setdefault(kind, {})[chain[1] if chain else found["name"]] = sum(array_bytes(found["type"]))
    return {kind: Traffic(len(calls), sum(calls.values())) for kind, calls in sizes.items()}


def along_axis(text: str, mesh: Mesh | AbstractMesh, axis: str) -> str:
    """Keeps only the lines of the collectives that join devices at different places along this axis of the mesh."""
    places = np.indices(mesh.axis_sizes)[mesh.axis_names.index(axis)].ravel()
    lines = []
    joining = set()
    for found in INSTRUCTION.finditer(text):
        operation, rest = found["operation"], found["rest"]
        if operation.removesuffix("-start") in COLLECTIVES:
            joins = any(len(set(places[group])) > 1 for group in _groups(rest, mesh.size))
        else:  # Only a collective's start names its devices.
            joins = operation.endswith("-done") and any(name in joining for name in re.findall(r"%([\w.-]+)", rest))
        if joins:
            lines.append(found[0])
            joining.add(found["name"])
    return "\n".join(lines)


def _groups(attributes: str, devices: int) -> Sequence[Sequence[int]]:
    """Reads XLA's three ways to list a collective's groups of devices. Any other is taken to join them all."""

    def numbers(text: str) -> list[int]:
        return list(map(int, re.findall(r"\b\d+", text)))

    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", attributes):
        return [numbers(group) for group in listed[1].split("},")]
    ids = np.arange(devices)
    if counted := re.search(r"replica_groups=\[(\d+),\d+\]<=\[(.*?)\](?:T\((.*?)\))?", attributes):
        ids = ids.reshape(numbers(counted[2]))
        return (
            ids.transpose(numbers(counted[3]) if counted[3] else range(ids.ndim)).reshape(int(counted[1]), -1).tolist()
        )
    if named := re.search(r"replica_groups=mesh\[([^]]*)\] \{([\w',]*)\}", attributes):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
        within = [list(sizes).index(name) for name in re.findall(r"\w+", named[2])]
        ids = np.moveaxis(ids.reshape(*sizes.values()), within, range(len(within)))
        return ids.reshape(math.prod(ids.shape[: len(within)]), -1).T.tolist()
    return [ids.tolist()]


class Overlap(NamedTuple):
    """A count of collectives, and of those that run beside a product."""

    collectives: int
    overlapped: int


def count_token_overlap(text: str) -> Overlap:
    """Counts the token exchange's collectives, and those with a product between their start and their end.

    A compiled program lists its instructions in the order in which they run.
    """
    collectives = 0
    overlapped = 0
    products = 0
    started = {}
    for found in INSTRUCTION.finditer(text):
        name, rest = found["name"], found["rest"]
        products += bool(_KERNEL.search(rest) or _PRODUCT.search(rest))
        # Nothing else uses a ragged all-to-all, and the GPU compiler forgets its scope.
        is_in_scope = f"/{EXCHANGE_SCOPE}/" in rest or f"({EXCHANGE_SCOPE})" in rest
        if not is_in_scope and not found["operation"].startswith("ragged-all-to-all"):
            continue
        collectives += found["operation"].removesuffix("-start") in COLLECTIVES
        if name.startswith(COLLECTIVES) and "-start" in name:
            started[name] = products
        elif (start := name.replace("-done", "-start")) in started:
            overlapped += products > started.pop(start)
    return Overlap(collectives, overlapped)
