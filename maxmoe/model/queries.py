"""Computes the logits, log-probabilities and routing of whole rows of ids, for `Decoder`'s public methods."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maxmoe.config.specs.model import Layer
from maxmoe.kernels.ops.activation import soft_capped
from maxmoe.model.block import Block, LayerStats
from maxmoe.model.layers import weights
from maxmoe.model.layers.context import Sequences
from maxmoe.model.layers.moe.router import TopK
from maxmoe.model.pipeline.circular import outside_stacks, through_stages
from maxmoe.model.rounding import as_rounded
from maxmoe.model.schedules.walk import walk
from maxmoe.parallel.layout import partition_spec

if TYPE_CHECKING:
    from maxmoe.model.decoder import Decoder


def checked(model: "Decoder", tokens: ArrayLike, segment_ids: ArrayLike | None = None) -> tuple[Any, Any]:
    """Gives the ids and segment ids as arrays, or raises ValueError. JAX would silently clamp an id out of range."""
    ids = tokens if isinstance(tokens, jax.core.Tracer) else np.asarray(tokens)
    if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"Expected integer ids as [batch, length], not {ids.dtype} {ids.shape}.")
    vocab_size = model.embedding.shape[0]
    if isinstance(ids, np.ndarray) and (ids.min() < 0 or ids.max() >= vocab_size):
        raise ValueError(f"Ids must be from 0 to {vocab_size - 1}, but range from {ids.min()} to {ids.max()}.")
    if segment_ids is None:
        return ids, np.ones(ids.shape, np.int32)
    segments = segment_ids if isinstance(segment_ids, jax.core.Tracer) else np.asarray(segment_ids)
    if segments.shape != ids.shape:
        raise ValueError(f"segment_ids must have the shape of the ids, {ids.shape}, and not {segments.shape}.")
    return ids, segments


@jax.jit
def logits(model: "Decoder", tokens: jax.Array, segment_ids: jax.Array) -> jax.Array:
    def on_device(local: "Decoder", *rows: jax.Array) -> jax.Array:
        hidden, _ = local.hidden_states(*rows)
        product = jnp.dot(*local.lm_head.operands(hidden), preferred_element_type=jnp.float32)
        return soft_capped(product, local.lm_head.soft_cap)

    return _by_token(model, on_device, tokens, *_documents(segment_ids))


@jax.jit
def token_logprobs(model: "Decoder", tokens: jax.Array, segment_ids: jax.Array) -> jax.Array:
    def on_device(local: "Decoder", targets: jax.Array, *rows: jax.Array) -> jax.Array:
        return local.target_log_probs(local.hidden_states(*rows)[0], targets)

    positions, segments = _documents(segment_ids)
    scores = _by_token(model, on_device, jnp.roll(tokens, -1, axis=1), tokens, positions, segments)
    is_predicted = (segments[:, 1:] != 0) & (positions[:, 1:] > 0)
    return jnp.where(is_predicted, scores[:, :-1], 0)


@jax.jit
def routing(model: "Decoder", tokens: jax.Array, segment_ids: jax.Array) -> TopK:
    def on_device(local: "Decoder", tokens: jax.Array, *places: jax.Array) -> TopK:
        layout = local.context.layout
        stacks = local.stacks
        sequences = local.sequences(tokens, *places)
        routed = local.spec.moe_layers

        def run(layer: Layer, stored: Block, carry: Any, sequences: Sequences, _: Any = None) -> tuple[Any, LayerStats]:
            """Runs a layer. Its choices travel with their tokens, and so come back from a pipeline's stages too."""
            (x, choices) = carry
            block = weights.gathered(stored, stored.context.dtype)
            mixed = block.mix(x, sequences, layer)
            if mixed.top_k is not None:
                row = jnp.array([row for row, other in enumerate(routed) if other.stack == layer.stack])[layer.place]
                choices = jax.tree.map(lambda known, new: known.at[:, :, row].set(new), choices, mixed.top_k)
            return (block.combine(block.compute(block.dispatch(mixed)[0])), choices), mixed.stats

        def visit(carry: Any, layer: Layer, stored: Block) -> tuple[Any, LayerStats]:
            return run(layer, stored, carry, sequences)

        shape = (*tokens.shape, len(routed), local.stacks[routed[0].stack].router.spec.top_k)
        carry = local.first_stream(tokens), TopK(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))
        if pipeline := layout.pipeline:
            carry, _ = walk(pipeline.outside, outside_stacks(pipeline, stacks), visit, carry)
            (_, choices), _ = through_stages(pipeline, stacks, run, carry, sequences)
        else:
            (_, choices), _ = walk(local.spec.layers, stacks, visit, carry)
        return choices

    return jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), _by_token(model, on_device, tokens, *_documents(segment_ids)))


def _documents(segment_ids_BL: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gives positions and segment ids as a packed batch has them: from 0 in each document, and from 1 in each row."""
    places = jnp.arange(segment_ids_BL.shape[1])
    is_start = (places == 0) | (segment_ids_BL != jnp.roll(segment_ids_BL, 1, axis=1))
    last_start = jax.lax.cummax(jnp.where(is_start, places, 0), axis=1)
    is_token = segment_ids_BL != 0
    return places - last_start, jnp.where(is_token, jnp.cumsum(is_start & is_token, axis=1), 0)


def _by_token(model: "Decoder", on_device: Callable[..., Any], *fields: jax.Array) -> Any:
    """Runs a function of each device's tokens, after padding the fields to a size that the mesh can split."""
    layout = model.context.layout
    (rows, length) = fields[0].shape
    padding = [
        (0, -rows % layout.row_multiple),
        (0, -length % layout.size(layout.length_axes)),
    ]
    spec = partition_spec(layout.token_split)
    run = layout.per_device(
        lambda arrays, rows: on_device(weights.with_values(model, arrays), *rows),
        (weights.partition_specs(model), spec),
        spec,
    )
    results = run(weights.values(as_rounded(model)), [jnp.pad(field, padding) for field in fields])
    return jax.tree.map(lambda result: result[:rows, :length], results)
