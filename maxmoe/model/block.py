"""The block that computes one layer, in four stages that each pass a record to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.specs.layer import ExpertsSpec, LayerSpec
from maxmoe.config.specs.model import Layer
from maxmoe.config.tables.mixers import imported
from maxmoe.kernels.gmm.backend import InStack
from maxmoe.model.layers.basic import project, rms_norm
from maxmoe.model.layers.context import Context, Sequences
from maxmoe.model.layers.mixers.mixer import MAX_LOGITS, SELECTION, AuxiliaryLosses, Mixer
from maxmoe.model.layers.mlp import Mlp
from maxmoe.model.layers.moe.exchange import CombineIndices, ExpertRows, choose_exchange
from maxmoe.model.layers.moe.experts import Experts
from maxmoe.model.layers.moe.router import Router, RouterStats, TopK
from maxmoe.model.layers.ngrams import NgramGate
from maxmoe.model.layers.residual import Carried, Connection, Pending, joined, parted
from maxmoe.model.layers.weights import WeightInfo, declare, matrix, norm_scale, scale_of
from maxmoe.parallel.collectives import Split, gather, scatter_sum

EXCHANGE_SCOPE = "token_exchange"  # This marks its operations in profiles and compiled programs.

# A sampler calls the mixer in its own way, which keeps a state, and has fused experts of its own.
MixerCall = Callable[[jax.Array, Sequences, LayerSpec], tuple[jax.Array, AuxiliaryLosses]]
ExpertsCall = Callable[[ExpertRows], jax.Array]


class LayerStats(NamedTuple):
    """A layer's sums over one device's tokens, which add up across devices and micro-batches."""

    losses: AuxiliaryLosses
    router: RouterStats | None = None  # This is None in a layer without experts.
    max_logits_H: jax.Array | None = None  # Under QK-Clip. It is no sum, but a maximum that is at least 0.


class Mixed(NamedTuple):
    """The result of `Block.mix`."""

    pending: Pending
    normed_BLD: jax.Array | None  # This is the input of the feed-forward half, if the layer has one.
    top_k: TopK | None  # This is None in a layer without experts, as is all that follows from it.
    stats: LayerStats
    routed_BLD: jax.Array | None = None  # This is the experts' input, if that is not `normed_BLD`.


class Dispatched(NamedTuple):
    """The result of `Block.dispatch`."""

    pending: Pending
    normed_BLD: jax.Array | None
    work: ExpertRows | None
    indices: CombineIndices


class Finishing(NamedTuple):
    """The weights that `Block.combine` applies, in this order. Each is None in a layer that lacks it."""

    latent_up: Any = None
    experts_norm_D: jax.Array | None = None
    output_norm_D: jax.Array | None = None


class Computed(NamedTuple):
    """The result of `Block.compute`. With only `pending`, it stands for a layer that has nothing left to add."""

    pending: Pending
    results_MD: jax.Array | None = None
    indices: CombineIndices = None
    # Only under a norm on the half's output, the dense MLP's output waits here for the experts'.
    dense_BLD: jax.Array | None = None
    finishing: Finishing = Finishing()


class Block(nnx.Module):
    """The weights and the computation of one layer, or with a leading axis on each weight, of a stack of layers.

    `mix` and `compute` are arithmetic, and `dispatch` and `combine` move tokens, so a schedule can overlap the two
    kinds. Under tensor parallelism each half of the block gathers its peers' tokens, computes its own heads or its own
    share of the MLP for all of them, and reduce-scatters the result.
    """

    # These are the names of its weights in checkpoints, where every kind of mixer is called attention. A layer has only
    # those that its spec asks for.
    ngrams: NgramGate
    attention: Mixer
    attention_norm: nnx.Param
    attention_output_norm: nnx.Param
    attention_connection: Connection
    mlp: Mlp
    shared_gate: nnx.Param
    router: Router
    experts: Experts
    latent_down: nnx.Param
    latent_up: nnx.Param
    router_scale: nnx.Param
    experts_norm: nnx.Param
    experts_output_norm: nnx.Param
    shared_output_norm: nnx.Param
    mlp_norm: nnx.Param
    mlp_output_norm: nnx.Param
    mlp_connection: Connection

    def __init__(self, context: Context, spec: LayerSpec) -> None:
        """Declares the weights. A stack's layers may differ in `window` and `rope`, which `mix` takes from each."""
        self.context = context
        self.spec = spec
        if spec.ngrams:
            self.ngrams = NgramGate(context, spec.ngrams, spec)
        if spec.mixer:
            self._declare_half("attention", spec.norms.on_mixer_output, is_last=not spec.has_feed_forward)
            self.attention = imported(spec.mixer.built_by)(context, spec.mixer)
        if spec.has_feed_forward:
            self._declare_half("mlp", spec.norms.on_feed_forward_output, is_last=True)
        if spec.mlp:
            self.mlp = Mlp(context, spec.mlp, spec.width)
        if spec.mlp and spec.mlp.has_output_gate:
            info = WeightInfo(("embed_router", None), mean=0, std=spec.width**-0.5, is_precise=True)
            self.shared_gate = declare((spec.width, 1), info)
        if spec.experts:
            self._declare_experts(spec.experts)

    def _declare_half(self, half: str, has_output_norm: bool, is_last: bool) -> None:
        spec = self.spec
        path = imported(spec.residual.implementation)
        connection = path.last_connection if is_last and path.last_connection else path.connection
        setattr(self, f"{half}_connection", connection(self.context, spec.residual, spec.width))
        for name in [f"{half}_norm"] * (not spec.residual.has_own_norms) + [f"{half}_output_norm"] * has_output_norm:
            setattr(self, name, norm_scale(spec.width, spec.norms.is_zero_centered))

    def _declare_experts(self, experts: ExpertsSpec) -> None:
        context = self.context
        width = self.spec.width
        self.router = Router(context, experts, width)
        self.exchange = choose_exchange(context.dispatch, experts.count, context.layout, context.passes)
        self.experts = Experts(context, experts)
        if experts.is_latent:
            self.latent_down = matrix(width, experts.width, ("embed", None))
            self.latent_up = matrix(experts.width, width, (None, "embed"))
        if experts.has_own_norms:
            # It is divided by the root of the width when it is used, as Gemma's is.
            self.router_scale = declare((width,), WeightInfo(("norm",), mean=width**0.5, std=0, is_precise=True))
            for name in ["experts_norm", "experts_output_norm", *["shared_output_norm"] * bool(self.spec.mlp)]:
                setattr(self, name, norm_scale(width, self.spec.norms.is_zero_centered))

    @property
    def _tensor_split(self) -> Split:
        return ((), self.context.layout.tensor_axes)

    def __call__(
        self,
        stream: Carried,
        sequences: Sequences,
        layer: Layer,
        mixer: MixerCall | None = None,
        experts: ExpertsCall | None = None,
        origin: InStack | None = None,
    ) -> tuple[Carried, LayerStats]:
        """Runs the four stages in order. `mixer` and `experts`, if given, stand in for the block's own."""
        dispatched, stats = self.dispatch(self.mix(stream, sequences, layer, mixer))
        return self.combine(self.compute(dispatched, experts, origin)), stats

    def mix(self, carried: Carried, sequences: Sequences, layer: Layer, mixer: MixerCall | None = None) -> Mixed:
        """Runs the mixer, and then the router on its result."""
        stream, selection = parted(carried)
        if self.spec.ngrams:
            stream = self.ngrams(stream, sequences)
        reported: AuxiliaryLosses = {}
        if self.spec.mixer:
            of_mixer = sequences._replace(selection_BLC=selection)
            stream, reported = self._run_mixer(stream, of_mixer, layer.spec, mixer or self.attention)
        selection = reported.get(SELECTION, selection)
        losses = {name: loss for name, loss in reported.items() if name not in (MAX_LOGITS, SELECTION)}
        stats = LayerStats(losses, None, reported.get(MAX_LOGITS))
        if not self.spec.has_feed_forward:
            return Mixed(Pending(stream, None, selection), None, None, stats)
        x_BLD, pending = self.mlp_connection.read(stream)
        pending = pending._replace(selection_BLC=selection)
        normed = self._normed_input("mlp", x_BLD)
        if not (experts := self.spec.experts):
            return Mixed(pending, normed, None, stats)
        scored = normed
        routed = None
        if experts.has_own_norms:
            scored = rms_norm(self.context, x_BLD, self.router_scale[...] * self.spec.width**-0.5)
            routed = rms_norm(self.context, x_BLD, self.experts_norm)
        if experts.is_latent:
            routed = project(self.context, normed if routed is None else routed, self.latent_down)
        top_k, of_router = self.router(
            scored, sequences.is_token_BL, sequences.sampled_experts_of(layer), sequences.ids_BL
        )
        return Mixed(pending, normed, top_k, stats._replace(router=of_router), routed)

    def _normed_input(self, half: str, x_BLD: jax.Array) -> jax.Array:
        if self.spec.residual.has_own_norms:
            return x_BLD
        return rms_norm(self.context, x_BLD, getattr(self, f"{half}_norm"))

    def _run_mixer(
        self, stream: jax.Array, sequences: Sequences, spec: LayerSpec, mixer: MixerCall
    ) -> tuple[jax.Array, AuxiliaryLosses]:
        x_BLD, pending = self.attention_connection.read(stream)
        normed = gather(self._normed_input("attention", x_BLD), self._tensor_split)
        partial_sum, reported = mixer(normed, sequences, spec)
        output = checkpoint_name(scatter_sum(partial_sum, self._tensor_split), "out_proj")
        if spec.norms.on_mixer_output:
            output = rms_norm(self.context, output, self.attention_output_norm)
        return self.attention_connection.write(pending, output), reported

    def dispatch(self, mixed: Mixed) -> tuple[Dispatched, LayerStats]:
        """Sends each token to the rows of its experts. The statistics now also count the choices that found no row."""
        pending, normed, top_k, stats, routed_BLD = mixed
        normed, top_k, routed_BLD = jax.tree.map(lambda x: gather(x, self._tensor_split), (normed, top_k, routed_BLD))
        if normed is None or top_k is None or stats.router is None:
            return Dispatched(pending, normed, None, None), stats
        with jax.named_scope(EXCHANGE_SCOPE):
            work, indices = self.exchange.dispatch(normed if routed_BLD is None else routed_BLD, top_k)
            if not self.experts.is_fused:
                work = work.sorted(self.context.passes)
        tensor_axes = self.context.layout.tensor_axes  # Peers along these drop the same rows.
        dropped = work.dropped * (jax.lax.axis_index(tensor_axes) == 0) if tensor_axes else work.dropped
        routed = stats.router._replace(dropped=stats.router.dropped + dropped)
        return Dispatched(pending, normed, work, indices), stats._replace(router=routed)

    def compute(
        self, dispatched: Dispatched, experts: ExpertsCall | None = None, origin: InStack | None = None
    ) -> Computed:
        """Runs the dense MLP on the device's tokens, and the experts on their rows."""
        pending, normed, work, indices = dispatched
        if normed is None:
            return Computed(pending)
        dense = self._run_mlp(normed) if self.spec.mlp else None
        if dense is not None and not self.spec.norms.on_feed_forward_output:
            pending = pending._replace(stream=self.mlp_connection.write(pending, dense))
            dense = None
        results = None
        if work is not None and experts:
            results = experts(work.sorted(self.context.passes))
        elif work is not None:
            results = self.experts(work, origin)
            indices = None if work.order else indices
        norms = (getattr(self, name, None) for name in ("experts_output_norm", "mlp_output_norm"))
        finishing = Finishing(getattr(self, "latent_up", None), *(None if x is None else scale_of(x) for x in norms))
        return Computed(pending, results, indices, dense, finishing)

    def _run_mlp(self, normed_BLD: jax.Array) -> jax.Array:
        output = self.mlp(normed_BLD)
        if self.spec.mlp and self.spec.mlp.has_output_gate:
            logits = jnp.dot(normed_BLD.astype(jnp.float32), self.shared_gate[...], precision="highest")
            output = (output * jax.nn.sigmoid(logits)).astype(output.dtype)
        output = scatter_sum(output, self._tensor_split)
        has_norm = self.spec.experts and self.spec.experts.has_own_norms
        return rms_norm(self.context, output, self.shared_output_norm) if has_norm else output

    def combine(self, computed: Computed) -> Carried:
        """Returns the experts' outputs to their tokens, and adds them to the residual stream.

        It reads no weight of its own, so any block with the same kind of experts can finish this layer's work.
        """
        pending, results, indices, output, (latent_up, experts_norm, norm) = computed
        if results is not None:
            with jax.named_scope(EXCHANGE_SCOPE):
                summed = self.exchange.combine(results, indices)
            routed = scatter_sum(summed.reshape(len(pending.stream), -1, summed.shape[-1]), self._tensor_split)
            if latent_up is not None:
                routed = project(self.context, routed, latent_up)
            if experts_norm is not None:
                routed = rms_norm(self.context, routed, experts_norm)
            output = routed if output is None else output + routed
        if output is None:
            return joined(pending.stream, pending.selection_BLC)
        stream = self.mlp_connection.write(pending, output if norm is None else rms_norm(self.context, output, norm))
        return joined(stream, pending.selection_BLC)
