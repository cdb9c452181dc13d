"""Grouped-query and multi-head latent attention. They differ only in how they make queries, keys and values."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.sections.architecture import AttentionConfig, RopeConfig
from maxmoe.errors import InputError
from maxmoe.kernels.attention.visibility import Visibility
from maxmoe.layers import rope
from maxmoe.layers.basic import project, rms_norm
from maxmoe.layers.context import Context, Sequences
from maxmoe.layers.weights import bias, matrix, norm_scale
from maxmoe.parallel.collectives import gather
from maxmoe.parallel.layout import Layout

# What a sampler keeps of each token, as arrays of [batch, length, heads, size].
Entries = tuple[jax.Array, ...]
# Attention of one query for each row over kept keys and values.
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_LATENT_EPSILON = 1e-6  # DeepSeek's code does not pass its configured one to these norms.


def _split_heads(x: jax.Array, size: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], -1, size)


def _scaled(query: jax.Array, factor: float) -> jax.Array:
    # In float32, since rounding the factor itself to bfloat16 would bias every score.
    return (query.astype(jnp.float32) * factor).astype(query.dtype)


def check_heads(config: AttentionConfig, layout: Layout) -> None:
    key = "base_num_query_heads" if config.attention_type == "mla" else "base_num_kv_heads"
    if getattr(config, key) % (devices := layout.size(layout.tensor_axes)):
        raise InputError(f"Tensor parallelism over {devices} devices must divide {key}={getattr(config, key)}.")


class Attention(nnx.Module):
    def __init__(self, context: Context, config: AttentionConfig, rope_config: RopeConfig, width: int) -> None:
        self.context, self.config, self.rope = context, config, rope_config
        check_heads(config, context.layout)
        self.out = matrix(config.base_num_query_heads * config.value_size, width, ("heads", "embed_attn"))
        self.out_bias = bias((width,), ("summed",), config.attention_bias and config.attention_out_bias)
        self.sinks = bias((config.base_num_query_heads,), ("q_heads",), config.attention_sink)
        self.declare_inputs(width)

    def declare_inputs(self, width: int) -> None:
        raise NotImplementedError

    def inputs(self, x_BLD: jax.Array, positions_BL: jax.Array) -> tuple[jax.Array, Entries]:
        """Scaled queries, and what keys and values are made from."""
        raise NotImplementedError

    def keys_and_values(self, entries: Entries) -> Entries:
        return entries

    def over_entries(self, attend: Attend, query_BLHK: jax.Array, entries: Entries) -> jax.Array:
        return attend(query_BLHK, *entries)

    def __call__(self, x_BLD: jax.Array, sequences: Sequences) -> jax.Array:
        return self.over_rows(*self.inputs(x_BLD, sequences.positions_BL), sequences)

    def over_rows(self, query: jax.Array, entries: Entries, sequences: Sequences) -> jax.Array:
        names, axes = ("query_proj", "key_proj", "value_proj"), self.context.layout.context_axes
        query, key, value = map(checkpoint_name, (query, *self.keys_and_values(entries)), names)
        key, value = (gather(x, ((), axes)) for x in (key, value))
        visibility = Visibility(sequences.segment_ids_BS, axes, self.config.sliding_window_size, sequences.slides)
        return self.output(self.context.attention(query, key, value, visibility, self.sink_scores))

    @property
    def sink_scores(self) -> jax.Array | None:
        return None if self.sinks is None else self.sinks[...]

    def output(self, attended_BLHV: jax.Array) -> jax.Array:
        return project(self.context, attended_BLHV.reshape(*attended_BLHV.shape[:2], -1), self.out, self.out_bias)


class GroupedQueryAttention(Attention):
    def declare_inputs(self, width: int) -> None:
        config = self.config
        queries, keys = config.base_num_query_heads * config.head_dim, config.base_num_kv_heads * config.head_dim
        self.query = matrix(width, queries, ("embed_attn", "q_heads"))
        self.key = matrix(width, keys, ("embed_attn", "kv_heads"))
        self.value = matrix(width, keys, ("embed_attn", "kv_heads"))
        self.query_bias = bias((queries,), ("q_heads",), config.attention_bias)
        self.key_bias = bias((keys,), ("kv_heads",), config.attention_bias)
        self.value_bias = bias((keys,), ("kv_heads",), config.attention_bias)
        if config.use_qk_norm:
            self.query_norm, self.key_norm = norm_scale(config.head_dim), norm_scale(config.head_dim)

    def inputs(self, x_BLD: jax.Array, positions_BL: jax.Array) -> tuple[jax.Array, Entries]:
        context, size = self.context, self.config.head_dim
        pairs = ((self.query, self.query_bias), (self.key, self.key_bias), (self.value, self.value_bias))
        query, key, value = (_split_heads(project(context, x_BLD, *pair), size) for pair in pairs)
        if self.config.use_qk_norm:
            query, key = rms_norm(context, query, self.query_norm), rms_norm(context, key, self.key_norm)
        query, key = (rope.rotate(self.rope, x, positions_BL) for x in (query, key))
        return _scaled(query, size**-0.5), (key, value)


class LatentAttention(Attention):
    """DeepSeek's MLA (arXiv:2405.04434): keys and values expand from one small latent, beside one rotated key."""

    def declare_inputs(self, width: int) -> None:
        config, heads = self.config, self.config.base_num_query_heads
        if config.q_lora_rank:
            self.query_down = matrix(width, config.q_lora_rank, ("embed_attn", "q_lora_up_proj"))
            self.query_down_bias = bias((config.q_lora_rank,), (None,), config.attention_bias)
            self.query_norm = norm_scale(config.q_lora_rank)
            self.query = matrix(config.q_lora_rank, heads * config.key_size, ("q_lora", "q_heads"))
        else:
            self.query = matrix(width, heads * config.key_size, ("embed_attn", "q_heads"))
        compressed = config.kv_lora_rank + config.qk_rope_head_dim
        self.kv_down = matrix(width, compressed, ("embed_attn", "kv_lora_up_proj"))
        self.kv_down_bias = bias((compressed,), (None,), config.attention_bias)
        self.kv_norm = norm_scale(config.kv_lora_rank)
        per_head = config.qk_nope_head_dim + config.v_head_dim
        self.kv_up = matrix(config.kv_lora_rank, heads * per_head, ("kv_lora", "kv_heads"))

    def inputs(self, x_BLD: jax.Array, positions_BL: jax.Array) -> tuple[jax.Array, Entries]:
        context, config = self.context, self.config
        query_input = x_BLD
        if config.q_lora_rank:
            compressed = checkpoint_name(
                project(context, x_BLD, self.query_down, self.query_down_bias), "query_wa_proj"
            )
            query_input = rms_norm(context, compressed, self.query_norm, _LATENT_EPSILON)
        query = _split_heads(project(context, query_input, self.query), config.key_size)
        query_plain, query_rotary = jnp.split(query, [config.qk_nope_head_dim], axis=-1)
        query = jnp.concatenate([query_plain, rope.rotate(self.rope, query_rotary, positions_BL)], axis=-1)

        compressed = checkpoint_name(project(context, x_BLD, self.kv_down, self.kv_down_bias), "kv_wa_proj")
        latent, key_rotary = jnp.split(compressed[:, :, None], [config.kv_lora_rank], axis=-1)
        entries = (
            rms_norm(context, latent, self.kv_norm, _LATENT_EPSILON),
            rope.rotate(self.rope, key_rotary, positions_BL),
        )
        return _scaled(query, config.key_size**-0.5 * self.rope.latent_score_scale), entries

    def keys_and_values(self, entries: Entries) -> Entries:
        (latent, key_rotary), plain_size = entries, self.config.qk_nope_head_dim
        expanded = _split_heads(project(self.context, latent[:, :, 0], self.kv_up), plain_size + self.config.v_head_dim)
        key_plain, value = jnp.split(expanded, [plain_size], axis=-1)
        return jnp.concatenate([key_plain, jnp.repeat(key_rotary, key_plain.shape[2], axis=2)], axis=-1), value

    def over_entries(self, attend: Attend, query_BLHK: jax.Array, entries: Entries) -> jax.Array:
        """Attends in the latent space: the expansion moves to the query and the result, and kept tokens need none."""
        plain_size = self.config.qk_nope_head_dim
        to_keys, to_values = jnp.split(
            _split_heads(self.kv_up[...], plain_size + self.config.v_head_dim), [plain_size], -1
        )
        query_plain, query_rotary = jnp.split(query_BLHK, [plain_size], axis=-1)
        query = jnp.concatenate([jnp.einsum("blhk,chk->blhc", query_plain, to_keys), query_rotary], axis=-1)
        return jnp.einsum("blhc,chv->blhv", attend(query, jnp.concatenate(entries, axis=-1), entries[0]), to_values)


ATTENTION_TYPES = {"global": GroupedQueryAttention, "mla": LatentAttention}
