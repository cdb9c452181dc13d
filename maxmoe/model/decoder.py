"""The language model: an embedding, the stacks of blocks that its spec asks for, and the head."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from maxmoe.config.specs.model import ModelSpec
from maxmoe.config.tables.mixers import imported
from maxmoe.model import queries
from maxmoe.model.block import Block
from maxmoe.model.head import Head, final_norm
from maxmoe.model.layers import ngrams, weights
from maxmoe.model.layers.basic import scaled
from maxmoe.model.layers.context import Context, Sequences
from maxmoe.model.layers.mixers.mixer import Mixer
from maxmoe.model.layers.moe.router import TopK
from maxmoe.model.layers.residual import Carried, ResidualPath, joined, parted
from maxmoe.model.mtp import PredictionDepth
from maxmoe.model.pipeline.circular import run_pipeline
from maxmoe.model.schedules.schedule import StackStats, run_layers
from maxmoe.parallel.collectives import gather, own_part


class Decoder(nnx.Module):
    """A decoder-only language model, built from its spec.

    `logits`, `token_logprobs` and `routing` take global arrays. The other methods run inside shard_map.
    """

    def __init__(self, context: Context, spec: ModelSpec) -> None:
        self.context = context
        self.spec = spec
        # A tied table starts so that the logits have a variance of 1, and any other so that its output has.
        spread = spec.width**-0.5 / spec.logit_scale if spec.has_tied_head else 1 / spec.embedding_multiplier
        info = weights.WeightInfo(("vocab", "embed_vocab"), mean=0, std=spread)
        self.embedding = weights.declare((spec.vocab_size, spec.width), info)
        self.ngram_tables = nnx.List([ngrams.declare_table(x) for x in spec.ngrams])
        self.residual: ResidualPath = imported(spec.residual.implementation)(context, spec.residual, spec.width)
        for name, layers in spec.stacks.items():  # Such as self.dense_layers and self.moe_layers.
            setattr(self, name, weights.stacked(Block(context, layers[0].spec), len(layers)))
        self.final_norm = final_norm(spec.width, spec.norms, spec.residual)
        self.head = (
            None if spec.has_tied_head else weights.matrix(spec.width, spec.vocab_size, ("embed_vocab", "vocab"))
        )
        self.mtp = nnx.List(
            [PredictionDepth(context, layer, spec.predicts_from_normed_state) for layer in spec.prediction_layers]
        )

    @property
    def stacks(self) -> dict[str, Block]:
        """The stacks of the model's layers by name, without the prediction layers."""
        return {name: getattr(self, name) for name in self.spec.stacks}

    @property
    def mixers(self) -> dict[str, Mixer]:
        """The mixer of each stack that has one, by the stack's name, with those of the prediction layers."""
        stacks = self.stacks | {depth.layer.stack: depth.layers for depth in self.mtp}
        return {name: stack.attention for name, stack in stacks.items() if stack.spec.mixer}

    @property
    def lm_head(self) -> Head:
        matrix = self.embedding if self.head is None else self.head
        spec = self.spec
        return Head(self.context, self.final_norm, matrix, spec.has_tied_head, spec.logit_scale, spec.logit_soft_cap)

    def embed(self, tokens: jax.Array, needs_gradient: bool = True) -> jax.Array:
        """Looks the tokens up in the embedding table, and scales them."""
        table = weights.gathered(self.embedding, self.context.dtype)[...]
        if not needs_gradient:
            looked_up = table[tokens]
        elif self.context.uses_iota_embed:
            looked_up = jnp.dot(jax.nn.one_hot(tokens, len(table), dtype=table.dtype), table)
        else:  # This goes through float32, so that a frequent token's gradient is not summed in bfloat16.
            looked_up = table.astype(jnp.float32)[tokens].astype(table.dtype)
        return scaled(looked_up, self.spec.embedding_multiplier)

    def first_stream(self, tokens: jax.Array, needs_gradient: bool = True) -> Carried:
        """Gives the residual stream that the first layer takes."""
        stream = weights.gathered(self.residual, self.context.dtype).enter(self.embed(tokens, needs_gradient))
        shared = self.spec.shared_selection
        return joined(stream, jnp.zeros((*tokens.shape, shared), jnp.int32) if shared else None)

    def last_hidden_state(self, stream: Carried) -> jax.Array:
        """Gives the hidden state that the head takes, from the residual stream after the last layer."""
        return weights.gathered(self.residual, self.context.dtype).leave(parted(stream)[0])

    def embed_ngrams(self, recent_BLN: jax.Array) -> tuple[jax.Array, ...]:
        """Gives `Sequences.ngrams`, from what `ngrams.recent_ids` gives."""
        tables = zip(self.ngram_tables, self.spec.ngrams, strict=True)
        return tuple(ngrams.look_up(table, spec, recent_BLN, self.context.dtype) for table, spec in tables)

    def sequences(self, tokens_BL: jax.Array, positions_BL: jax.Array, segment_ids_BL: jax.Array) -> Sequences:
        """Gives all that the layers need to know of a device's tokens, beside their stream."""
        axes = self.context.layout.length_axes
        sequences = Sequences.of(self.context.layout, positions_BL, segment_ids_BL)._replace(ids_BL=tokens_BL)
        if not (longest := self.spec.longest_ngram):
            return sequences
        recent = ngrams.recent_ids(gather(tokens_BL, ((), axes)), sequences.segment_ids_BS, longest)
        return sequences._replace(ngrams=self.embed_ngrams(own_part(recent, 1, axes)))

    def hidden_states(
        self,
        tokens_BL: jax.Array,
        positions_BL: jax.Array,
        segment_ids_BL: jax.Array,
        sampled_experts: jax.Array | None = None,
    ) -> tuple[jax.Array, StackStats]:
        """Gives the last layer's output, before the final norm, and the layers' statistics.

        `sampled_experts`, as [batch, length, MoE layers, top-k], holds the routing of a sampler to replay.
        """
        sequences = self.sequences(tokens_BL, positions_BL, segment_ids_BL)
        if sampled_experts is not None:
            stacks = np.array([layer.stack for layer in self.spec.moe_layers])
            by_stack = {name: sampled_experts[:, :, stacks == name] for name in self.spec.stacks if name in stacks}
            sequences = sequences._replace(sampled_experts=by_stack)
        stream = self.first_stream(tokens_BL)
        if pipeline := self.context.layout.pipeline:
            stream, stats = run_pipeline(pipeline, self.stacks, stream, sequences)
        else:
            stream, stats = run_layers(self.spec.layers, self.stacks, stream, sequences)
        return self.last_hidden_state(stream), stats

    def target_log_probs(self, hidden_BLD: jax.Array, targets_BL: jax.Array, temperature: float = 1) -> jax.Array:
        """Gives each target's log-probability in float32. It is differentiable, and never holds all logits."""
        return self.lm_head.log_probs(hidden_BLD, targets_BL, temperature)

    def logits(self, tokens: ArrayLike) -> jax.Array:
        """Gives float32 [batch, length, vocab] for ids of [batch, length]. Each row is one document."""
        return queries.logits(self, *queries.checked(self, tokens))

    def token_logprobs(self, tokens: ArrayLike, segment_ids: ArrayLike | None = None) -> jax.Array:
        """Gives float32 [batch, length - 1]: the log-probability of each token but the first.

        Each run of equal `segment_ids` is a document, and 0 marks padding. A document's first token and padding get 0.
        """
        return queries.token_logprobs(self, *queries.checked(self, tokens, segment_ids))

    def routing(self, tokens: ArrayLike, segment_ids: ArrayLike | None = None) -> TopK:
        """Gives each token's experts and their weights, each as [MoE layers, batch, length, top-k].

        Padding, and a choice that `capacity_factor` drops, have the expert `num_experts`.
        """
        if not self.spec.moe_layers:
            raise ValueError("The model has no experts to route to.")
        return queries.routing(self, *queries.checked(self, tokens, segment_ids))
