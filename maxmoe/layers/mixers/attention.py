"""What every kind of softmax attention shares. The kinds differ only in how they make queries, keys and values."""

import functools
import logging
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config import Config
from maxmoe.config.attention_shape import AttentionShape
from maxmoe.config.layer_plan import LayerSpec
from maxmoe.config.sections.architecture import AttentionConfig, RopeConfig
from maxmoe.kernels.attention.ring import RingAttention, has_ring
from maxmoe.kernels.attention.shards import balanced, unbalanced
from maxmoe.kernels.attention.visibility import Visibility
from maxmoe.kernels.attention.xla import attend_once
from maxmoe.layers.basic import project
from maxmoe.layers.context import Context, Sequences
from maxmoe.layers.mixers.key_heads import heads_on_a_shard, require_whole_heads
from maxmoe.layers.mixers.mixer import MAX_LOGITS, AuxiliaryLosses, Footprint, Mixer
from maxmoe.layers.weights import bias, matrix
from maxmoe.parallel.collectives import gather
from maxmoe.parallel.layout import Layout

logger = logging.getLogger(__name__)

# What a sampler keeps of each token, as arrays of [batch, length, heads, size].
Entries = tuple[jax.Array, ...]
# Attention of one query for each row over kept keys and values.
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def split_heads(x: jax.Array, size: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], -1, size)


class Attention(Mixer):
    name: ClassVar[str]  # Its attention_type.
    key_heads_key: ClassVar[str]  # The config's key that counts the heads of its keys and values.

    def __init__(self, context: Context, config: Config) -> None:
        super().__init__(context, config)
        heads, width = config.heads, config.model.base_emb_dim
        self.config, self.sizes = heads, heads.head_sizes(self.name)
        self.out = matrix(heads.base_num_query_heads * self.sizes.value, width, ("heads", "embed_attn"))
        self.out_bias = bias((width,), ("summed",), heads.attention_bias and heads.attention_out_bias)
        self.sinks = bias((heads.base_num_query_heads,), ("q_heads",), heads.attention_sink)
        results = heads.base_num_query_heads * self.sizes.value
        self.gate = matrix(width, results, ("embed_attn", "q_heads")) if heads.gated_attention else None
        self.gate_bias = bias((results,), ("q_heads",), heads.gated_attention and heads.attention_bias)
        self.has_zero_centered_norms = config.model.zero_centered_norms
        self.reports_logits = config.optimizer.use_qk_clip
        self.declare_inputs(width)

    # ---- What each kind supplies

    def declare_inputs(self, width: int) -> None:
        raise NotImplementedError

    def inputs(self, x_BLD: jax.Array, positions_BL: jax.Array, rotation: RopeConfig) -> tuple[jax.Array, Entries]:
        """Gives the scaled queries, and what keys and values are made from."""
        raise NotImplementedError

    def keys_and_values(self, entries: Entries) -> Entries:
        return entries

    def over_entries(self, attend: Attend, query_BLHK: jax.Array, entries: Entries) -> jax.Array:
        return attend(query_BLHK, *entries)

    @classmethod
    def compressed_sizes(cls, config: AttentionConfig) -> dict[str, int]:
        """Gives the width of each further tensor that it names for remat policies."""
        return {}

    # ---- Training and sampling

    def __call__(self, x_BLD: jax.Array, sequences: Sequences, spec: LayerSpec) -> tuple[jax.Array, AuxiliaryLosses]:
        visibility, positions_BL = self._visibility(sequences, spec), sequences.positions_BL
        axes = visibility.query_axes
        if visibility.is_balanced:  # The input is narrower than the queries, so it is what travels.
            x_BLD, positions_BL = balanced(x_BLD, axes), balanced(positions_BL, axes)
        attended, peaks = self._over_rows(*self.inputs(x_BLD, positions_BL, spec.rope), visibility)
        output = self._output(attended, x_BLD)
        reported = {} if peaks is None else {MAX_LOGITS: self._max_logits(peaks, visibility)}
        return unbalanced(output, axes) if visibility.is_balanced else output, reported

    def prefill(
        self, x_BLD: jax.Array, sequences: Sequences, spec: LayerSpec, capacity: int
    ) -> tuple[jax.Array, Entries]:
        query, entries = self.inputs(x_BLD, sequences.positions_BL, spec.rope)
        padding = [(0, 0), (0, capacity - x_BLD.shape[1]), (0, 0), (0, 0)]
        cache = tuple(jnp.pad(_as_bits(x), padding) for x in entries)
        attended, _ = self._over_rows(query, entries, Visibility(sequences.segment_ids_BS, (), spec.window))
        return self._output(attended, x_BLD), cache

    def step(
        self,
        x_B1D: jax.Array,
        sequences: Sequences,
        spec: LayerSpec,
        state: Entries,
        kernel: Callable[..., jax.Array] | None = None,
    ) -> tuple[jax.Array, Entries]:
        """`kernel` stands in for `attend_once`, and reads the cache's bits where they lie."""
        query, new = self.inputs(x_B1D, sequences.positions_BL, spec.rope)
        rows, positions_B = jnp.arange(len(x_B1D)), sequences.positions_BL[:, 0]
        cache = tuple(kept.at[rows, positions_B].set(_as_bits(x[:, 0])) for kept, x in zip(state, new, strict=True))
        first_seen = positions_B + 1 - spec.window if spec.window else jnp.zeros_like(positions_B)
        seen_B2 = jnp.stack([first_seen, positions_B + 1], axis=1)

        def over_seen(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
            soft_cap = self.config.attn_logits_soft_cap
            return (kernel or attend_once)(query[:, 0], key, value, seen_B2, self._sink_scores, soft_cap)[:, None]

        entries = cache if kernel else tuple(jax.lax.bitcast_convert_type(kept, query.dtype) for kept in cache)
        return self._output(self.over_entries(over_seen, query, entries), x_B1D), cache

    def _visibility(self, sequences: Sequences, spec: LayerSpec) -> Visibility:
        """Under a window all shards but the first have equal work already, and trading tokens would lighten none."""
        layout, ids, length = self.context.layout, sequences.segment_ids_BS, sequences.positions_BL.shape[1]
        window = spec.window if spec.window < ids.shape[1] else 0
        wants_balance = bool(layout.context_axes) and layout.config.context_parallel_load_balance and not window
        return Visibility(ids, layout.context_axes, window, wants_balance and _can_balance(length))

    def _over_rows(
        self, query: jax.Array, entries: Entries, visibility: Visibility
    ) -> tuple[jax.Array, jax.Array | None]:
        """Gives the results, and under QK-Clip each query's largest logit."""
        names, axes = ("query_proj", "key_proj", "value_proj"), visibility.query_axes
        kernel = self.context.attention.for_shape(self.attention_shape(self.config, visibility.window))
        query, key, value = map(checkpoint_name, (query, *self.keys_and_values(entries)), names)
        if has_ring(self.context.layout):
            kernel = RingAttention(kernel, axes, visibility.window, visibility.is_balanced)
        else:
            key, value = (
                gather(unbalanced(x, axes) if visibility.is_balanced else x, ((), axes)) for x in (key, value)
            )
        if self.reports_logits:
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

    @classmethod
    def attention_shape(cls, config: AttentionConfig, window: int) -> AttentionShape:
        sizes = config.head_sizes(cls.name)
        heads = config.base_num_query_heads, getattr(config, cls.key_heads_key)
        return AttentionShape(
            *heads, sizes.key, sizes.value, window, config.attention_sink, config.attn_logits_soft_cap
        )

    @classmethod
    def check_layout(cls, config: Config, layout: Layout) -> None:
        require_whole_heads("base_num_query_heads", config.heads.base_num_query_heads, layout)

    @classmethod
    def multiply_adds(cls, config: Config, spec: LayerSpec) -> float:
        sizes, length = config.heads.head_sizes(cls.name), config.batch.max_target_length
        window = min(spec.window or length, length)
        mean_keys_seen = window * (1 - window / (2 * length))  # Without a window, that is half of the row.
        return config.heads.base_num_query_heads * (sizes.key + sizes.value) * mean_keys_seen

    @classmethod
    def footprint(cls, config: Config, layout: Layout, item_bytes: int) -> Footprint:
        sizes, shards = config.heads.head_sizes(cls.name), layout.size(layout.tensor_axes)
        query_heads = config.heads.base_num_query_heads // shards
        key_heads = heads_on_a_shard(getattr(config, cls.key_heads_key), layout)
        # The kernel's arrays have a head as their last axis, which a TPU pads to whole lanes.
        lanes = layout.target.lanes
        key, value = (-(-size // lanes) * lanes * item_bytes for size in (sizes.key, sizes.value))
        saved = {name: size * item_bytes for name, size in cls.compressed_sizes(config.heads).items()}
        saved |= {"query_proj": query_heads * key, "key_proj": key_heads * key}
        saved |= {"value_proj": key_heads * value, "context": query_heads * value}
        if config.heads.gated_attention:
            saved["gate and gated"] = 2 * saved["context"]
        if config.heads.use_qk_norm:
            saved["before the norms"] = saved["query_proj"] + saved["key_proj"]
        keys_and_values = key_heads * (key + value)
        row_statistics = query_heads * lanes * 4
        if config.kernels.attention == "dot_product":  # It holds all scores in float32, and again as operands.
            keys_seen = config.batch.max_target_length // (layout.size(layout.context_axes) if has_ring(layout) else 1)
            saved["scores"] = query_heads * keys_seen * (4 + item_bytes + 4 * bool(config.heads.attn_logits_soft_cap))
            row_statistics += saved["scores"]
        own, received = saved["query_proj"] + saved["context"], key_heads * (sizes.key + sizes.value) * item_bytes
        cached = saved.get("kv_wa_proj", received)  # MLA's latent stands for all its heads.
        is_balanced = bool(layout.context_axes) and layout.config.context_parallel_load_balance
        traded = config.model.base_emb_dim * item_bytes * is_balanced  # Half of the inputs, and half of the outputs.
        if has_ring(layout):
            # Besides its own block, it has one in use and one on its way, their gradients in float32, and the queries'.
            in_float32 = (saved["query_proj"] + 2 * keys_and_values) * 4 // item_bytes
            working = 2 * (own + keys_and_values + row_statistics) + 2 * keys_and_values + in_float32
            return Footprint(saved, working, 0, received, traded, cached)
        operands = own + keys_and_values * layout.size(layout.context_axes)
        working = 2 * (operands + row_statistics)  # Each is there with its gradient.
        return Footprint(saved, working, keys_and_values, received, traded, cached)


@functools.cache  # So that it logs once.
def _can_balance(length: int) -> bool:
    if length % 2:
        logger.warning("Context shards of %d tokens cannot be halved, so attention's work is not balanced.", length)
    return length % 2 == 0


def _as_bits(x: jax.Array) -> jax.Array:
    """The cache holds integers, since XLA:CPU widens a whole bfloat16 array to write a part of it."""
    return jax.lax.bitcast_convert_type(x, f"uint{8 * x.itemsize}")
