"""Grouped-query and multi-head latent attention. They differ only in how they make queries, keys and values."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.sections import AttentionConfig, RopeConfig
from maxmoe.errors import InputError
from maxmoe.kernels.attention.visibility import Visibility
from maxmoe.layers import rope
from maxmoe.layers.basic import project, rms_norm
from maxmoe.layers.context import Context, Sequences
from maxmoe.layers.weights import matrix, norm_scale
from maxmoe.parallel.collectives import gather
from maxmoe.parallel.layout import Layout

Heads = tuple[jax.Array, jax.Array, jax.Array]  # Scaled queries, keys and values, as [batch, length, heads, size].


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
        self.declare_inputs(width)

    def declare_inputs(self, width: int) -> None:
        raise NotImplementedError

    def heads(self, x_BLD: jax.Array, positions_BL: jax.Array) -> Heads:
        raise NotImplementedError

    def __call__(self, x_BLD: jax.Array, sequences: Sequences) -> jax.Array:
        names = ("query_proj", "key_proj", "value_proj")
        heads = self.heads(x_BLD, sequences.positions_BL)
        query, key, value = (checkpoint_name(x, name) for x, name in zip(heads, names, strict=True))
        context_axes = self.context.layout.context_axes
        key, value = (gather(x, ((), context_axes)) for x in (key, value))
        attended = self.context.attention(query, key, value, Visibility(sequences.segment_ids_BS, context_axes))
        return project(self.context, attended.reshape(*x_BLD.shape[:2], -1), self.out)


class GroupedQueryAttention(Attention):
    def declare_inputs(self, width: int) -> None:
        config = self.config
        self.query = matrix(width, config.base_num_query_heads * config.head_dim, ("embed_attn", "q_heads"))
        self.key = matrix(width, config.base_num_kv_heads * config.head_dim, ("embed_attn", "kv_heads"))
        self.value = matrix(width, config.base_num_kv_heads * config.head_dim, ("embed_attn", "kv_heads"))

    def heads(self, x_BLD: jax.Array, positions_BL: jax.Array) -> Heads:
        size = self.config.head_dim
        query, key, value = (
            _split_heads(project(self.context, x_BLD, kernel), size) for kernel in (self.query, self.key, self.value)
        )
        query, key = (rope.rotate(self.rope, x, positions_BL) for x in (query, key))
        return _scaled(query, size**-0.5), key, value


class LatentAttention(Attention):
    """DeepSeek's MLA (arXiv:2405.04434): keys and values expand from one small latent, beside one rotated key."""

    def declare_inputs(self, width: int) -> None:
        config, heads = self.config, self.config.base_num_query_heads
        if config.q_lora_rank:
            self.query_down = matrix(width, config.q_lora_rank, ("embed_attn", "q_lora_up_proj"))
            self.query_norm = norm_scale(config.q_lora_rank)
            self.query = matrix(config.q_lora_rank, heads * config.key_size, ("q_lora", "q_heads"))
        else:
            self.query = matrix(width, heads * config.key_size, ("embed_attn", "q_heads"))
        self.kv_down = matrix(width, config.kv_lora_rank + config.qk_rope_head_dim, ("embed_attn", "kv_lora_up_proj"))
        self.kv_norm = norm_scale(config.kv_lora_rank)
        per_head = config.qk_nope_head_dim + config.v_head_dim
        self.kv_up = matrix(config.kv_lora_rank, heads * per_head, ("kv_lora", "kv_heads"))

    def heads(self, x_BLD: jax.Array, positions_BL: jax.Array) -> Heads:
        context, config, plain_size = self.context, self.config, self.config.qk_nope_head_dim
        query_input = x_BLD
        if config.q_lora_rank:
            compressed = checkpoint_name(project(context, x_BLD, self.query_down), "query_wa_proj")
            query_input = rms_norm(context, compressed, self.query_norm)
        query = _split_heads(project(context, query_input, self.query), config.key_size)
        query_plain, query_rotary = jnp.split(query, [plain_size], axis=-1)
        query = jnp.concatenate([query_plain, rope.rotate(self.rope, query_rotary, positions_BL)], axis=-1)

        compressed = checkpoint_name(project(context, x_BLD, self.kv_down), "kv_wa_proj")
        latent, key_rotary = jnp.split(compressed, [config.kv_lora_rank], axis=-1)
        expanded = project(context, rms_norm(context, latent, self.kv_norm), self.kv_up)
        key_plain, value = jnp.split(_split_heads(expanded, plain_size + config.v_head_dim), [plain_size], axis=-1)
        key_rotary = rope.rotate(self.rope, key_rotary[:, :, None], positions_BL)
        key = jnp.concatenate([key_plain, jnp.repeat(key_rotary, key_plain.shape[2], axis=2)], axis=-1)
        return _scaled(query, config.key_size**-0.5 * rope.latent_score_scale(self.rope)), key, value


ATTENTION_TYPES = {"global": GroupedQueryAttention, "mla": LatentAttention}
