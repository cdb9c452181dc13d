"""Counts the memory of sparse attention, for `plan`."""

from maxmoe.config.specs.mixers import IndexerSpec, SparseShape
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.mixers.cache import NamedCaches
from maxmoe.model.layers.mixers.mixer import Footprint
from maxmoe.model.layers.moe.router import ROUTING
from maxmoe.parallel.layout import Layout

_FLOAT32 = _INT32 = 4


def sparse_footprint(
    context: Context,
    layout: Layout,
    length: int,
    item_bytes: int,
    shape: SparseShape,
    index: IndexerSpec | None,
    caches: NamedCaches,
) -> Footprint:
    """Gives the bytes for each token of the kernel's arrays and of the indexer's."""
    heads = shape.query_heads // layout.size(layout.tensor_axes)
    sizes = {name: x.heads * x.width * item_bytes / x.rate for name, x in caches.items()}
    tables = round(sum(size for name, size in sizes.items() if not caches[name].window))
    cached = sum(size * min(caches[name].window or length, length) / length for name, size in sizes.items())
    saved = {"query_proj": heads * shape.key_size * item_bytes, "context": heads * shape.value_size * item_bytes}
    saved["key_proj"] = round(sum(sizes.values()))
    # The queries and the results are there with their gradients, and each table with its gradient in float32.
    working = 2 * (saved["query_proj"] + saved["context"])
    working += tables * layout.size(layout.context_axes) * (1 + _FLOAT32 // item_bytes)
    if index:
        count = min(index.count, length)
        saved[ROUTING] = count * _INT32
        if context.losses.indexer_loss_scaling_factor:
            saved["index"] = index.heads * index.size * item_bytes + 2 * count * _FLOAT32
    return Footprint(saved, working, gathered=tables, received=tables, cached=round(cached))
