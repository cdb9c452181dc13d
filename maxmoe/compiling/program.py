"""What the text of a compiled program shows: its kernels and its collectives."""

import math
import re
from collections import Counter
from typing import NamedTuple

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all", "collective-permute")

_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<operation>[a-z][a-z-]*)\((?P<rest>.*)$", re.M
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")


class Traffic(NamedTuple):
    calls: int
    bytes: int  # Of the results, on one device.


def array_bytes(type_text: str) -> list[int]:
    return [
        math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) // 8
        for bits, shape in _ARRAY.findall(type_text)
    ]


def count_kernels(text: str) -> Counter[str]:
    """Mosaic calls, by kernel name."""
    calls = (found for found in _INSTRUCTION.finditer(text) if 'custom_call_target="tpu_custom_call"' in found["rest"])
    return Counter(re.sub(r"(\.\w+)+$", "", found["name"]) for found in calls)


def count_collectives(text: str) -> dict[str, Traffic]:
    """As they stand in the program: one inside the loop over layers counts once."""
    sizes: dict[str, dict[str, int]] = {}
    for found in _INSTRUCTION.finditer(text):
        if (kind := found["operation"].removesuffix("-done")) in COLLECTIVES:
            # The compiler repeats a collective in each of the fusions that it overlaps with.
            chain = re.search(r'chain_id="(\d+)"', found["rest"])
            sizes.setdefault(kind, {})[chain[1] if chain else found["name"]] = sum(array_bytes(found["type"]))
    return {kind: Traffic(len(calls), sum(calls.values())) for kind, calls in sizes.items()}
