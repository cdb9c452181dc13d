"""What every kind of softmax attention shares. The kinds differ only in how they make queries, keys and values."""

import functools
import logging

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.sections.architecture import RopeConfig
from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.mixers import AttentionSpec
from maxmoe.kernels.attention.ring import RingAttention, has_ring
from maxmoe.kernels.attention.shards import balanced, unbalanced
from maxmoe.kernels.attention.visibility import Visibility
from maxmoe.kernels.paged.interface import PagedShape
from maxmoe.model.layers.basic import project
from maxmoe.model.layers.context import Context, Sequences
from maxmoe.model.layers.mixers.cache import NamedCaches, NewTokens, Pool, TokenEntries, write_entries
from maxmoe.model.layers.mixers.key_heads import heads_on_a_shard, require_whole_heads
from maxmoe.model.layers.mixers.mixer import MAX_LOGITS, AuxiliaryLosses, Footprint, Mixer
from maxmoe.model.layers.weights import bias, matrix
from maxmoe.parallel.collectives import gather
from maxmoe.parallel.layout import Layout

logger = logging.getLogger(__name__)

# What a token's keys and values are made from, as arrays of [batch, length, heads, size]. The cache holds them joined.
Entries = tuple[jax.Array, ...]


def split_heads(x: jax.Array, size: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], -1, size)


class Attention(Mixer):
    """Softmax attention, from queries, keys and values to the output. A subclass makes those three from its input."""

    spec: AttentionSpec
    norms_queries_and_keys = False  # If so, the backward pass keeps them as they were before the norms too.

    def __init__(self, context: Context, spec: AttentionSpec) -> None:
        super().__init__(context, spec)
        results = spec.query_heads * spec.sizes.value
        self.out = matrix(results, spec.width, ("heads", "embed_attn"))
        self.out_bias = bias((spec.width,), ("summed",), spec.has_output_bias)
        self.sinks = bias((spec.query_heads,), ("q_heads",), spec.has_sinks)
        self.gate = matrix(spec.width, results, ("embed_attn", "q_heads")) if spec.has_output_gate else None
        self.gate_bias = bias((results,), ("q_heads",), spec.has_output_gate and spec.has_bias)

    # ---- What each kind supplies

    def inputs(self, x_BLD: jax.Array, positions_BL: jax.Array, rotation: RopeConfig) -> tuple[jax.Array, Entries]:
        """Gives the scaled queries, and what keys and values are made from."""
        raise NotImplementedError

    def keys_and_values(self, entries: Entries) -> Entries:
        """Expands the entries of whole rows into keys and values."""
        return entries

    def for_entries(self, query_THK: jax.Array) -> jax.Array:
        """Gives the queries that attend to the entries as they are, without `keys_and_values`."""
        return query_THK

    def from_entries(self, attended_THV: jax.Array) -> jax.Array:
        """Turns what those queries found into the heads' results."""
        return attended_THV

    def query_input(self, x_BLD: jax.Array) -> jax.Array:
        """Gives what the queries are projected from."""
        return x_BLD

    def entry_size(self, layout: Layout) -> TokenEntries:
        """Gives the size of a token's entry on one device."""
        shape = self.spec.entry_shape()
        return TokenEntries(heads_on_a_shard(shape.key_heads, layout), shape.entry_width)

    def declare_cache(self) -> TokenEntries | NamedCaches:
        return self.entry_size(self.context.layout)

    def compressed_sizes(self) -> dict[str, int]:
        """Gives the width of each further tensor that it names for remat policies."""
        return {}

    def input_residuals(self, saved: dict[str, int], item_bytes: int) -> int:
        """Counts a token's bytes that autodiff keeps of `inputs`, beside those in `saved`."""
        return sum(self.compressed_sizes().values()) * item_bytes  # Each latent is kept after its norm too.

    # ---- Training and generation

    def __call__(self, x_BLD: jax.Array, sequences: Sequences, layer: LayerSpec) -> tuple[jax.Array, AuxiliaryLosses]:
        visibility = self._visibility(sequences, layer)
        positions_BL = sequences.positions_BL
        axes = visibility.query_axes
        if visibility.is_balanced:  # The input is narrower than the queries, so it is what travels.
            x_BLD = balanced(x_BLD, axes)
            positions_BL = balanced(positions_BL, axes)
        attended, peaks = self._over_rows(*self.inputs(x_BLD, positions_BL, layer.rope), visibility)
        output = self._output(attended, x_BLD)
        reported = {} if peaks is None else {MAX_LOGITS: self._max_logits(peaks, visibility)}
        return unbalanced(output, axes) if visibility.is_balanced else output, reported

    def extend(self, x_1TD: jax.Array, tokens: NewTokens, layer: LayerSpec, pool: Pool) -> tuple[jax.Array, Pool]:
        query, entries = self.inputs(x_1TD, tokens.positions_T[None], layer.rope)
        pool = write_entries(pool, jnp.concatenate(entries, axis=-1)[0], tokens)
        of_entries = self.spec.entry_shape()
        shape = PagedShape(of_entries.value_start, of_entries.value_size, layer.window, self.spec.soft_cap)
        attended = tokens.attend(self.for_entries(query[0]), pool, tokens.texts, shape, self._sink_scores)
        return self._output(self.from_entries(attended)[None], x_1TD), pool

    def _visibility(self, sequences: Sequences, layer: LayerSpec) -> Visibility:
        """Under a window all shards but the first have equal work already, and trading tokens would lighten none."""
        layout = self.context.layout
        ids = sequences.segment_ids_BS
        length = sequences.positions_BL.shape[1]
        window = layer.window if layer.window < ids.shape[1] else 0
        wants_balance = bool(layout.context_axes) and layout.config.context_parallel_load_balance and not window
        return Visibility(ids, layout.context_axes, window, wants_balance and _can_balance(length))

    def _over_rows(
        self, query: jax.Array, entries: Entries, visibility: Visibility
    ) -> tuple[jax.Array, jax.Array | None]:
        """Gives the results, and under QK-Clip each query's largest logit."""
        names = ("query_proj", "key_proj", "value_proj")
        axes = visibility.query_axes
        kernel = self.context.attention.for_shape(self.spec.attention_shape(visibility.window))
        query, key, value = map(checkpoint_name, (query, *self.keys_and_values(entries)), names)
        if has_ring(self.context.layout):
            kernel = RingAttention(kernel, axes, visibility.window, visibility.is_balanced)
        else:
            key, value = (
                gather(unbalanced(x, axes) if visibility.is_balanced else x, ((), axes)) for x in (key, value)
            )
        if self.context.reports_logits:
            out, peaks = kernel.with_peaks((query, key, value), visibility, self._sink_scores)
            return out, peaks
        return kernel(query, key, value, visibility, self._sink_scores), None

    def _max_logits(self, peaks_BLH: jax.Array, visibility: Visibility) -> jax.Array:
        """Gives one for each of the layer's heads: the largest among this device's tokens, padding aside."""
        is_token = visibility.queries().take(visibility.segment_ids_BS) != 0
        own = jnp.max(peaks_BLH, axis=(0, 1), where=is_token[..., None], initial=0)
        return gather(own, (self.context.layout.tensor_axes,))

    @property
    def _sink_scores(self) -> jax.Array | None:
        return None if self.sinks is None else self.sinks[...]

    def _output(self, attended_BLHV: jax.Array, x_BLD: jax.Array) -> jax.Array:
        attended = attended_BLHV.reshape(*attended_BLHV.shape[:2], -1)
        if self.gate is not None:
            attended *= jax.nn.sigmoid(project(self.context, x_BLD, self.gate, self.gate_bias))
        return project(self.context, attended, self.out, self.out_bias)

    # ---- Planning

    def check_layout(self, layout: Layout, length: int) -> None:
        require_whole_heads("base_num_query_heads", self.spec.query_heads, layout)

    def multiply_adds(self, length: int, window: int) -> float:
        window = min(window or length, length)
        mean_keys_seen = window * (1 - window / (2 * length))  # Without a window, that is half of the row.
        return self.spec.query_heads * (self.spec.sizes.key + self.spec.sizes.value) * mean_keys_seen

    def footprint(self, layout: Layout, length: int, item_bytes: int) -> Footprint:
        sizes = self.spec.sizes
        query_heads = self.spec.query_heads // layout.size(layout.tensor_axes)
        key_heads = heads_on_a_shard(self.spec.key_heads, layout)
        # The kernel's arrays have a head as their last axis, which a TPU pads to whole lanes.
        lanes = layout.target.lanes
        key, value = (-(-size // lanes) * lanes * item_bytes for size in (sizes.key, sizes.value))
        saved = {name: size * item_bytes for name, size in self.compressed_sizes().items()}
        saved |= {"query_proj": query_heads * key, "key_proj": key_heads * key}
        saved |= {"value_proj": key_heads * value, "context": query_heads * value}
        if self.spec.has_output_gate:
            saved["gate and gated"] = 2 * saved["context"]
        if self.norms_queries_and_keys:
            saved["before the norms"] = saved["query_proj"] + saved["key_proj"]
        keys_and_values = key_heads * (key + value)
        row_statistics = query_heads * lanes * 4
        if self.context.attention.holds_all_scores:  # In float32, and again as operands.
            keys_seen = length // (layout.size(layout.context_axes) if has_ring(layout) else 1)
            saved["scores"] = query_heads * keys_seen * (4 + item_bytes + 4 * bool(self.spec.soft_cap))
            row_statistics += saved["scores"]
        queries_and_results = saved["query_proj"] + saved["context"]
        received = key_heads * (sizes.key + sizes.value) * item_bytes
        cached = saved.get("kv_wa_proj", received)  # MLA's latent stands for all its heads.
        is_balanced = bool(layout.context_axes) and layout.config.context_parallel_load_balance
        traded = self.spec.width * item_bytes * is_balanced  # Half of the inputs, and half of the outputs.
        # The results are kept again with their heads joined, and so is the slope of a gate.
        residuals = saved["context"] * (1 + self.spec.has_output_gate) + self.input_residuals(saved, item_bytes)
        # The input of the norms waits for the kernel's gradients, as do a gate, its result and its gradient.
        waiting = saved.get("before the norms", 0) + 3 * saved["context"] * self.spec.has_output_gate
        if has_ring(layout):
            # Besides its own block, it has one in use and one on its way, their gradients in float32, and the queries'.
            in_float32 = (saved["query_proj"] + 2 * keys_and_values) * 4 // item_bytes
            working = (
                2 * (queries_and_results + keys_and_values + row_statistics)
                + 2 * keys_and_values
                + in_float32
                + waiting
            )
            return Footprint(saved, working, 0, received, traded, cached, residuals)
        operands = queries_and_results + keys_and_values * layout.size(layout.context_axes)
        working = 2 * (operands + row_statistics) + waiting  # Each operand is there with its gradient.
        return Footprint(saved, working, keys_and_values, received, traded, cached, residuals)


@functools.cache  # So that it logs once.
def _can_balance(length: int) -> bool:
    if length % 2:
        logger.warning("Context shards of %d tokens cannot be halved, so attention's work is not balanced.", length)
    return length % 2 == 0
