"""The language model: embedding, a stack of dense blocks, a stack of MoE blocks, and the head."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from maxmoe.config import Config
from maxmoe.layers import weights
from maxmoe.layers.basic import rms_norm
from maxmoe.layers.context import Context, Sequences
from maxmoe.layers.moe.router import RouterStats
from maxmoe.model.block import Block
from maxmoe.model.mtp import PredictionDepth
from maxmoe.model.schedule import run_stack
from maxmoe.parallel.layout import partition_spec


class Decoder(nnx.Module):
    """`logits` takes global arrays. The other methods run inside shard_map, on a device's own tokens."""

    def __init__(self, context: Context, config: Config) -> None:
        self.context, self.memory, self.use_iota_embed = context, config.memory, config.kernels.use_iota_embed
        width, vocab_size = config.model.base_emb_dim, config.model.vocab_size
        is_tied = config.model.logits_via_embedding
        self.logit_scale = width**-0.5 if is_tied and config.model.normalize_embedding_logits else 1.0
        info = weights.WeightInfo(
            ("vocab", "embed_vocab"), mean=0, std=width**-0.5 / self.logit_scale if is_tied else 1
        )
        self.embedding = weights.declare((vocab_size, width), info)
        moe_count = config.moe_layer_count
        dense_count = config.model.base_num_decoder_layers - moe_count
        self.dense_layers = weights.stacked(Block(context, config, is_moe=False), dense_count) if dense_count else None
        self.moe_layers = weights.stacked(Block(context, config, is_moe=True), moe_count) if moe_count else None
        self.final_norm = weights.norm_scale(width)
        self.head = None if is_tied else weights.matrix(width, vocab_size, ("embed_vocab", "vocab"))
        depths = range(config.objective.mtp_num_layers)
        self.mtp = nnx.List([PredictionDepth(context, config, dense_count + moe_count + depth) for depth in depths])

    def embed(self, tokens: jax.Array) -> jax.Array:
        table = weights.gathered(self.embedding, self.context.dtype)[...]
        if self.use_iota_embed:
            return jnp.dot(jax.nn.one_hot(tokens, len(table), dtype=table.dtype), table)
        # Through float32, so that a frequent token's gradient is not summed in bfloat16.
        return table.astype(jnp.float32)[tokens].astype(table.dtype)

    def run_layers(self, x_BLD: jax.Array, sequences: Sequences) -> tuple[jax.Array, RouterStats | None]:
        stats, done = None, 0
        for stack in (self.dense_layers, self.moe_layers):
            if stack is not None:
                x_BLD, stats = run_stack(stack, done, x_BLD, sequences, self.memory)
                done += stack.mlp_norm.shape[0]
        return x_BLD, stats

    def head_operands(self, hidden_BLD: jax.Array, final_norm: nnx.Param) -> tuple[jax.Array, jax.Array]:
        """The two arrays whose product is the logits."""
        scale, head = weights.gathered(
            (final_norm, self.embedding if self.head is None else self.head), self.context.dtype
        )
        normed = rms_norm(self.context, hidden_BLD, scale[...] * self.logit_scale)
        return normed, head[...].T if self.head is None else head[...]

    def logits(self, tokens: ArrayLike) -> jax.Array:
        """[batch, length] ids -> float32 [batch, length, vocab]. Each row is one document."""
        ids = tokens if isinstance(tokens, jax.core.Tracer) else np.asarray(tokens)
        if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"Expected integer ids as [batch, length], not {ids.dtype} {ids.shape}.")
        vocab_size = self.embedding.shape[0]
        if isinstance(ids, np.ndarray) and (ids.min() < 0 or ids.max() >= vocab_size):
            raise ValueError(f"Ids must be from 0 to {vocab_size - 1}, but range from {ids.min()} to {ids.max()}.")
        return _logits(self, ids)


@jax.jit
def _logits(model: Decoder, tokens: jax.Array) -> jax.Array:
    def on_device(arrays: dict[str, jax.Array], tokens: jax.Array, places: tuple[jax.Array, jax.Array]) -> jax.Array:
        local = weights.with_values(model, arrays)
        hidden, _ = local.run_layers(local.embed(tokens), Sequences.of(layout, *places))
        return jnp.dot(*local.head_operands(hidden, local.final_norm), preferred_element_type=jnp.float32)

    layout, (rows, length) = model.context.layout, tokens.shape
    padding = [
        (0, -rows % (layout.size(layout.row_axes) * layout.batch_splits)),
        (0, -length % layout.size(layout.length_axes)),
    ]
    positions = jnp.broadcast_to(jnp.arange(length), tokens.shape)
    places = (jnp.pad(positions, padding), jnp.pad(jnp.ones_like(positions), padding))
    spec = partition_spec(layout.token_split)
    run = layout.per_device(on_device, (weights.partition_specs(model), spec, spec), spec)
    return run(weights.values(model), jnp.pad(tokens, padding), places)[:rows, :length]
