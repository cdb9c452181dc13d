"""The ways in which a weight of ours can lie in a Hugging Face model's tensors."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Shape = tuple[int, ...]


class Place(NamedTuple):
    """Where one layer's or one expert's part of a weight lies in a tensor.

    `weight[at]` is `tensor[tensor_at]`, transposed if so marked, with its last axis then cut to `columns`.
    """

    weight: str
    at: tuple[int, ...]
    tensor: str
    tensor_shape: Shape
    is_transposed: bool = False
    tensor_at: tuple[int, ...] = ()
    columns: slice | Sequence[int] = slice(None)
    tensor_after: tuple[int, ...] = ()  # These index any axes of size 1 that end the tensor and that the weight lacks.
    rows: range | None = None  # If it is given, the tensor holds only these rows of a table outside the layers.

    @property
    def column_numbers(self) -> Sequence[int]:
        """For each of the weight's outputs, the tensor's."""
        outputs = self.tensor_shape[len(self.tensor_at) if self.is_transposed else -1]
        return range(outputs)[self.columns] if isinstance(self.columns, slice) else self.columns


class Outputs(NamedTuple):
    """A projection of ours as some of the outputs of one of their modules, which fuses several or orders them anew."""

    module: str
    total: int  # Of the outputs that the module has.
    columns: slice | Sequence[int]  # For each of our outputs, the module's.


def fused(module: str, sizes: Mapping[str, int], groups: int = 1, owner: str = "attention") -> dict[str, Outputs]:
    """Places projections that one module fuses. Each of its `groups` holds a share of every projection in turn."""
    group_size = sum(sizes.values()) // groups
    total = sum(sizes.values())
    starts = itertools.accumulate((size // groups for size in sizes.values()), initial=0)
    places = {}
    for (name, size), start in zip(sizes.items(), starts, strict=False):
        columns = [first + i for first in range(start, total, group_size) for i in range(size // groups)]
        places[f"{owner}/{name}"] = Outputs(module, total, slice(start, start + size) if groups == 1 else columns)
    return places


def transposed(weight: str, at: tuple[int, ...], tensor: str, shape: Shape) -> Place:
    """Places a weight that has a tensor to itself. PyTorch keeps a matrix as [outputs, inputs]."""
    return Place(weight, at, tensor, shape[::-1], is_transposed=True)


def module_and_kind(name: str) -> tuple[str, str]:
    """Splits our name as PyTorch would: NAME is a module's `weight`, and NAME_bias is its `bias`."""
    return name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"


@dataclass(frozen=True)
class SeparateExperts:
    """The layout with three modules for each expert. Names are within a layer, and `{}` is the expert's number."""

    router: str | None = "mlp.gate"
    gate: str = "mlp.experts.{}.gate_proj"
    up: str = "mlp.experts.{}.up_proj"
    down: str = "mlp.experts.{}.down_proj"
    selection_bias: str = ""  # Where it is not the router's own.

    def places(self, weight: str, index: int, prefix: str, shape: Shape) -> Iterator[Place]:
        """Places the experts of the layer at `index` of a stack. `shape` is that layer's."""
        part, kind = module_and_kind(weight.rpartition("/")[2])
        for expert in range(shape[0]):
            module = getattr(self, part).format(expert)
            yield transposed(weight, (index, expert), f"{prefix}{module}.{kind}", shape[1:])


@dataclass(frozen=True)
class FusedExperts:
    """The layout with one tensor for all experts' gate and up, and one for down. A bias's name adds `_bias`."""

    router: str = "mlp.gate"
    gate_up: str = "mlp.experts.gate_up_proj"
    down: str = "mlp.experts.down_proj"
    is_transposed: bool = True  # Whether an expert's matrix is [outputs, inputs].
    is_gated: bool = True  # Otherwise the first tensor holds only up.
    is_interleaved: bool = False  # Whether gate's and up's outputs alternate. Otherwise gate has the first half.
    selection_bias: str = ""

    def places(self, weight: str, index: int, prefix: str, shape: Shape) -> Iterator[Place]:
        part, kind = module_and_kind(weight.rpartition("/")[2])
        experts, *inputs, outputs = shape
        name = self.down if part == "down" else self.gate_up
        columns = slice(None)
        if part != "down" and self.is_gated:
            half = int(part == "up")
            columns = slice(half, None, 2) if self.is_interleaved else slice(half * outputs, (half + 1) * outputs)
            outputs *= 2
        tensor = prefix + name + ("_bias" if kind == "bias" else "")
        tensor_shape = (experts, outputs, *inputs) if self.is_transposed else (experts, *inputs, outputs)
        for expert in range(experts):
            yield Place(weight, (index, expert), tensor, tensor_shape, self.is_transposed, (expert,), columns)


Experts = SeparateExperts | FusedExperts

# Upcycling reads every expert from the layer's one MLP, and finds no router.
UPCYCLED = SeparateExperts(router=None, gate="mlp.gate_proj", up="mlp.up_proj", down="mlp.down_proj")
