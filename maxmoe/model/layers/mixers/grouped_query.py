"""Grouped-query attention, in which runs of query heads share a head of keys and values."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxmoe.config.sections.architecture import RopeConfig
from maxmoe.config.specs.mixers import GroupedQuerySpec
from maxmoe.model.layers import rope
from maxmoe.model.layers.basic import project, rms_norm, scaled
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.mixers.attention import Attention, Entries, split_heads
from maxmoe.model.layers.mixers.key_heads import own_heads
from maxmoe.model.layers.weights import bias, matrix, norm_scale, scale_of


class GroupedQueryAttention(Attention):
    """Attention whose queries, keys and values are each one projection of its input."""

    spec: GroupedQuerySpec

    def __init__(self, context: Context, spec: GroupedQuerySpec) -> None:
        super().__init__(context, spec)
        queries = spec.query_heads * spec.sizes.key
        keys = spec.key_heads * spec.sizes.key
        values = spec.key_heads * spec.sizes.value
        self.query = matrix(spec.width, queries, ("embed_attn", "q_heads"))
        self.key = matrix(spec.width, keys, ("embed_attn", "kv_heads"))
        self.value = None if spec.shares_key_projection else matrix(spec.width, values, ("embed_attn", "kv_heads"))
        self.query_bias = bias((queries,), ("q_heads",), spec.has_bias)
        self.key_bias = bias((keys,), ("kv_heads",), spec.has_bias)
        self.value_bias = bias((values,), ("kv_heads",), spec.has_bias and not spec.shares_key_projection)
        self.norms_queries_and_keys = bool(spec.qk_norm)
        if spec.qk_norm == "row":
            self.query_norm = norm_scale(queries, spec.has_zero_centered_norms, "q_heads")
            self.key_norm = norm_scale(keys, spec.has_zero_centered_norms, "kv_heads")
        elif spec.qk_norm == "head":
            self.query_norm = norm_scale(spec.sizes.key, spec.has_zero_centered_norms)
            self.key_norm = norm_scale(spec.sizes.key, spec.has_zero_centered_norms)

    def inputs(self, x_BLD: jax.Array, positions_BL: jax.Array, rotation: RopeConfig) -> tuple[jax.Array, Entries]:
        context = self.context
        spec = self.spec
        query = project(context, x_BLD, self.query, self.query_bias)
        key = project(context, x_BLD, self.key, self.key_bias)
        value = key if self.value is None else project(context, x_BLD, self.value, self.value_bias)
        if spec.qk_norm == "row":
            query = self._normed_across_heads(query, self.query_norm)
            key = self._normed_across_heads(key, self.key_norm)
        query = split_heads(query, spec.sizes.key)
        key, value = (own_heads(x, spec.key_heads, context.layout) for x in (key, value))
        if spec.qk_norm == "head":
            query = rms_norm(context, query, self.query_norm)
            key = rms_norm(context, key, self.key_norm)
        if spec.has_value_norm:
            value = rms_norm(context, value, jnp.ones(spec.sizes.value))
        if spec.clip:
            query, key, value = (jnp.clip(x, -spec.clip, spec.clip) for x in (query, key, value))
        query, key = (rope.rotate_first(rotation, x, positions_BL, spec.sizes.rotary) for x in (query, key))
        return scaled(query, spec.score_scale), (key, value)

    def logit_shares(self) -> dict[str, np.ndarray]:
        """Names the projections, or their norms where those would undo a change. A shared key head is left alone."""
        spec = self.spec
        if spec.qk_norm == "head":
            return dict.fromkeys(["query_norm", "key_norm"], np.full((1, spec.sizes.key), 0.5))
        has_own_keys = spec.key_heads == spec.query_heads and not spec.shares_key_projection
        sides = ["query", "key"] if has_own_keys else ["query"]
        kinds = ["_norm"] if spec.qk_norm else ["", "_bias"] if spec.has_bias else [""]
        powers = np.full((spec.query_heads, spec.sizes.key), 1 / len(sides))
        return {side + kind: powers for side in sides for kind in kinds}

    def input_residuals(self, saved: dict[str, int], item_bytes: int) -> int:
        """A norm across heads keeps three float32 arrays in place of its input, and a clip keeps two masks."""
        queries_and_keys = saved["query_proj"] + saved["key_proj"]
        of_norms = queries_and_keys * (3 * 4 // item_bytes - 1) if self.spec.qk_norm == "row" else 0
        of_clips = 2 * (queries_and_keys + saved["value_proj"]) if self.spec.clip else 0
        return of_norms + of_clips + saved["value_proj"] * self.spec.has_value_norm

    def _normed_across_heads(self, x_BLC: jax.Array, norm: nnx.Param) -> jax.Array:
        precise = x_BLC.astype(jnp.float32)
        mean_square = jnp.mean(precise**2, axis=2, keepdims=True)
        mean_square = jax.lax.pmean(mean_square, self.context.layout.tensor_axes)  # Those peers have the other heads.
        return (precise * jax.lax.rsqrt(mean_square + self.context.norm_epsilon) * scale_of(norm)).astype(x_BLC.dtype)
