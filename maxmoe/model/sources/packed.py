"""Converts between a source, which holds plain matrices, and a model whose frozen experts are packed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.kernels.quant.formats import Format, Packed
from maxmoe.kernels.quant.frozen import pack, packed_together, round_trip, widen
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.layers.tuned import PackedMatrices
from maxmoe.model.pipeline.stacks import staged_index
from maxmoe.model.sources.source import Index, Shapes, Source, load_array, matrices_in, read_part, whole


def load_packed(model: Decoder, source: Source) -> dict[str, jax.Array]:
    """Gives the arrays of all packed experts. Only one layer's are ever held unpacked."""
    declared = weights.packed_matrices(model)
    arrays: dict[str, jax.Array] = {}
    for names in dict.fromkeys(packed_together(name, packed.format, declared) for name, packed in declared.items()):
        first = declared[names[0]]
        layout = model.context.layout
        split = layout.split(first.packed_values.info.axes[1:], first.shape[1:])
        one_layer = jax.ShapeDtypeStruct(first.shape[1:], jnp.float32, sharding=layout.sharding(split))
        shapes = [weights.map_weights(lambda _, x: x.get_raw_value(), declared[name].parts) for name in names]
        shardings = jax.tree.map(lambda x: x.sharding, shapes)
        stacks = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), shapes)
        store = jax.jit(_with_layer, static_argnums=3, donate_argnums=0, out_shardings=shardings)
        for layer in range(first.shape[0]):
            matrices = [load_array(source, name, one_layer, (layer,)) for name in names]
            index = staged_index(layout.pipeline, names[0], layer)
            stacks = jax.block_until_ready(store(stacks, matrices, index, first.format))
        for name, stack in zip(names, stacks, strict=True):
            fields = weights.named_weights({name: declared[name]})
            arrays |= dict(zip(fields, jax.tree.leaves(stack), strict=True))
    return arrays


def _with_layer(stacks: list[Packed], matrices: list[jax.Array], layer: int, format: Format) -> list[Packed]:
    def put(stack: jax.Array, of_layer: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(stack, of_layer, layer, 0)

    return jax.tree.map(put, stacks, pack(matrices, format))


@functools.partial(jax.jit, static_argnums=2)
def widened_layer(matrices: PackedMatrices, layer: int, dtype: Any) -> jax.Array:
    """Unpacks the experts at one index of a stack's leading axis."""
    return widen(
        jax.tree.map(lambda stack: stack[layer], weights.map_weights(lambda _, x: x[...], matrices.parts)), dtype
    )


class Rounded:
    """A source of the weights of `base`, in which those of `formats` have the values that packing leaves them."""

    def __init__(self, base: Source, shapes: Shapes, formats: dict[str, Format]) -> None:
        self.base = base
        self._shapes = shapes
        self._formats = formats

    def describe(self) -> str:
        return self.base.describe()

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        if not (format := self._formats.get(name)):
            self.base.read(name, index, out)
            return
        together = packed_together(name, format, self._shapes)
        for at, matrix in matrices_in(index, out):
            originals = [read_part(self.base, x, whole(self._shapes[x], at), np.float32) for x in together]
            rounded = round_trip([x.reshape(1, *x.shape[-2:]) for x in originals], format)[together.index(name)]
            matrix[...] = np.asarray(rounded)[0][index[-2:]]
