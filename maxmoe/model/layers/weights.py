"""Declares weights by shape and logical axes, so that a model is fully known before anything is allocated."""

import dataclasses
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxmoe.model.layers.tuned import PackedMatrices
from maxmoe.parallel.collectives import Split, gather
from maxmoe.parallel.layout import Layout, partition_spec

Tree = TypeVar("Tree")

_SMALL_WEIGHT = 1 << 19  # Elements.


@dataclass(frozen=True)
class WeightInfo:
    """What is declared about a weight: its logical axes, its initial distribution, and how it is used and split."""

    axes: tuple[str | None, ...]
    mean: float
    std: float
    # Kept in float32 when used, where others are cast to the compute type.
    is_precise: bool = False
    # Left in shards for the grouped matmul, which gathers them itself.
    is_expert: bool = False
    # Its last two axes are a product's inputs and outputs.
    is_matrix: bool = False
    # Added to a norm's weight to give its scale.
    offset: float = 0.0
    # It gets no gradient, no moments and no place in a checkpoint.
    is_frozen: bool = False
    # It gets an adapter only if `lora_module_path` names it.
    resists_adapters: bool = False
    # It is one of LoRA's two factors.
    is_adapter: bool = False
    # Packed experts hold 1 or 2 parameters in each entry, and their scales hold none.
    parameters_per_entry: int = 1
    # Unless it is 0, a token uses only so many of its rows, which are looked up in its shards. It is never gathered.
    rows_looked_up: int = 0
    # If it is given, it makes the initial values of one layer.
    start: Callable[[], np.ndarray] | None = None
    split: Split = ()
    # The part of `split` that is gathered for use. The rest is tensor or expert parallelism.
    gathers: Split = ()


class Fixed(nnx.Variable):
    """Float32 state that the optimizer never sees."""


class SelectionBias(Fixed):
    """The router's bias, which the step moves itself."""


def declare(shape: tuple[int, ...], info: WeightInfo, kind: type[nnx.Variable] = nnx.Param) -> Any:
    """Declares a weight, which has a shape and no values yet."""
    return kind(jax.ShapeDtypeStruct(shape, jnp.float32), info=info)


def matrix(inputs: int, outputs: int, axes: tuple[str | None, str | None]) -> nnx.Param:
    """Declares a matrix whose initial values keep the variance of its input."""
    return declare((inputs, outputs), WeightInfo(axes, mean=0, std=inputs**-0.5, is_matrix=True))


def without_adapter(weight: nnx.Param) -> nnx.Param:
    """Marks a declared matrix as one that LoRA leaves alone unless it is named."""
    return declare(weight.shape, dataclasses.replace(weight.info, resists_adapters=True))


def bias(shape: tuple[int, ...], axes: tuple[str | None, ...], is_present: bool) -> nnx.Param | None:
    """Declares a bias that starts at 0, or gives None if the layer has none."""
    return declare(shape, WeightInfo(axes, mean=0, std=0, is_precise=True)) if is_present else None


def norm_scale(size: int, is_zero_centered: bool = False, axis: str = "norm") -> nnx.Param:
    """Declares a norm's weight, whose initial values scale by 1."""
    offset = float(is_zero_centered)
    return declare((size,), WeightInfo((axis,), mean=1 - offset, std=0, is_precise=True, offset=offset))


def scale_of(norm: nnx.Variable | jax.Array) -> jax.Array:
    """Gives what a norm multiplies by. A plain array is that already."""
    return norm[...] + norm.info.offset if isinstance(norm, nnx.Variable) and norm.info.offset else norm[...]


def map_weights(function: Callable[[str, Any], Any], tree: Tree) -> Tree:
    """Gives a copy of a module with function(name, variable) in place of each variable."""
    return jax.tree.map_with_path(lambda path, weight: function(_name(path), weight), tree, is_leaf=_is_variable)


def named_weights(tree: Any, kind: type[nnx.Variable] = nnx.Variable) -> dict[str, Any]:
    """Gives a module's variables, by names such as moe_layers/attention/out."""
    found = jax.tree.leaves_with_path(tree, is_leaf=_is_variable)
    return {_name(path): weight for path, weight in found if isinstance(weight, kind)}


def values(tree: Any, kind: type[nnx.Variable] = nnx.Variable) -> dict[str, Any]:
    """Gives the arrays of a module's weights, by name."""
    return {name: weight.get_raw_value() for name, weight in named_weights(tree, kind).items()}


def packed_matrices(tree: Any) -> dict[str, PackedMatrices]:
    """Gives a module's packed experts, by the names that they have unpacked."""
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, PackedMatrices))
    return {_name(path): node for path, node in found if isinstance(node, PackedMatrices)}


def unpacked_shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    """Gives the names and shapes under which a module's weights lie in files."""
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, PackedMatrices | nnx.Variable))
    return {_name(path): node.shape for path, node in found}


def with_values(tree: Tree, arrays: dict[str, Any]) -> Tree:
    """Gives a copy of a module whose weights hold these arrays."""
    return map_weights(lambda name, weight: weight.replace(arrays[name]), tree)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _name(path: Any) -> str:
    """Names a weight. A matrix keeps its name when it gets an adapter, and the fields of tuned.py add to it."""
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    return name.replace("/unadapted", "").replace("/lora_", "_lora_").replace("/packed_", "_packed_")


def stacked(layer: Tree, count: int) -> Tree:
    """Declares `count` such layers, with a leading axis on every weight."""

    def add_axis(_: str, weight: Any) -> Any:
        info = dataclasses.replace(weight.info, axes=("layers", *weight.info.axes))
        return weight.replace(jax.ShapeDtypeStruct((count, *weight.shape), weight.dtype), info=info)

    return map_weights(add_axis, layer)


def placed(model: Tree, layout: Layout) -> Tree:
    """Gives each declared weight its place on the mesh."""

    def place(_: str, weight: Any) -> Any:
        split = layout.split(weight.info.axes, weight.shape)
        declared = jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=layout.sharding(split))
        gathers = gathers_of(weight.info, split, layout)
        return weight.replace(declared, info=dataclasses.replace(weight.info, split=split, gathers=gathers))

    return map_weights(place, model)


def gathers_of(info: WeightInfo, split: Split, layout: Layout) -> Split:
    """Gives the part of a weight's split that is gathered for use."""
    by_axis = zip(info.axes, split, strict=True)
    return tuple(() if info.rows_looked_up else axes[len(layout.kept_axes(name)) :] for name, axes in by_axis)


def partition_specs(model: Any) -> dict[str, jax.P]:
    """Gives the way in which the mesh splits each weight, by name."""
    return {name: partition_spec(weight.info.split) for name, weight in named_weights(model).items()}


def gather_split(weight: Any) -> Split:
    """Gives the mesh axes along which a weight must still be gathered, for each axis that it has left in a scan."""
    return weight.info.gathers[-weight.ndim :]


def gathered(tree: Tree, dtype: str, with_experts: bool = False) -> Tree:
    """Gives a module whose weights are cast and then gathered, ready to compute with. It runs inside shard_map."""

    def prepare(_: str, weight: Any) -> Any:
        if weight.info.is_expert and not with_experts:
            return weight
        shard = weight[...]
        if shard.dtype != jnp.uint8 and weight.info.parameters_per_entry:  # Packed experts travel as they are.
            shard = shard.astype(jnp.float32 if weight.info.is_precise else dtype)
        return weight.replace(gather(shard, gather_split(weight)), info=dataclasses.replace(weight.info, gathers=()))

    return map_weights(prepare, tree)


def initial_values(model: Any, key: jax.Array) -> dict[str, jax.Array]:
    """Draws random weights that depend on the key and each weight's name alone, and so not on the mesh."""
    declared = named_weights(model)
    keys = {name: np.uint32(zlib.crc32(name.encode())) for name, weight in declared.items() if weight.info.std}

    def draw(number: jax.typing.ArrayLike, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.normal(jax.random.fold_in(key, number), shape, jnp.float32)

    # Each shape takes long to compile. A value depends only on its flat index, so small weights can share one shape.
    sizes = {name: size for name in keys if (size := math.prod(declared[name].shape)) <= _SMALL_WEIGHT}
    shared = (max(sizes.values(), default=0),)
    rows = jax.vmap(lambda number: draw(number, shared))(np.array([keys[name] for name in sizes], np.uint32))
    noise = {name: rows[row, :size].reshape(declared[name].shape) for row, (name, size) in enumerate(sizes.items())}
    # Every device draws these whole, or the compiler would split the rows and then move the parts about.
    noise = jax.lax.with_sharding_constraint(noise, model.context.layout.sharding(()))
    noise |= {name: draw(number, declared[name].shape) for name, number in keys.items() if name not in sizes}

    def value(name: str, weight: Any) -> jax.Array:
        if name not in noise:
            return jnp.full(weight.shape, weight.info.start() if weight.info.start else weight.info.mean, weight.dtype)
        return (weight.info.mean + weight.info.std * noise[name]).astype(weight.dtype)

    return {name: value(name, weight) for name, weight in declared.items()}
