"""Scores given text with the sampler's weights, and so with its packed experts under `moe_quant`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.model import Layer
from maxmoe.evaluation.packing import Continuation, Rows, pack
from maxmoe.generation.inference_model import HIDDEN, ROWS, InferenceModel, filled
from maxmoe.generation.sampler import Sampler
from maxmoe.io.errors import RunError
from maxmoe.io.progress import with_progress
from maxmoe.kernels.gmm.backend import Backend, Product, add_group_bias
from maxmoe.kernels.quant.formats import Packed
from maxmoe.kernels.quant.scaled import Scaled
from maxmoe.kernels.runners.fused import FusedExperts, unfused, with_change
from maxmoe.model.block import Block
from maxmoe.model.layers.context import Sequences
from maxmoe.model.layers.mixers.mixer import SELECTION, AuxiliaryLosses
from maxmoe.model.layers.moe.exchange import ExpertRows
from maxmoe.model.layers.ngrams import recent_ids
from maxmoe.model.layers.past import InRows
from maxmoe.model.layers.residual import Carried
from maxmoe.parallel.collectives import gather, own_part
from maxmoe.parallel.layout import Layout

_SHORTEST_ROW = 128
_TARGETS_AT_ONCE = 256


def _power_of_two(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()


class Scores(NamedTuple):
    """What the model makes of one batch of rows."""

    log_probs: np.ndarray  # This and the next have an entry for each of the rows' targets.
    is_greedy: np.ndarray
    counts_LE: np.ndarray  # The tokens that chose each expert of each MoE layer.


class _OfOriginals(InRows):
    """The earlier tokens of rows that are laid out as one. A repeated token stands for its original."""

    def __init__(self, layout: Layout, in_rows: Sequences, originals_BL: jax.Array) -> None:
        super().__init__(layout, in_rows.positions_BL, in_rows.segment_ids_BS)
        self._originals_BL = originals_BL

    def recent(self, name: str, x_BLC: jax.Array, distances: Sequence[int]) -> list[jax.Array]:
        return [x.reshape(x_BLC.shape) for x in super().recent(name, x_BLC[0, self._originals_BL], distances)]


class Scorer(Sampler):
    """A sampler that also scores whole rows of given text, with no cache.

    A token that repeats an earlier text of its shard is not routed. Only the mixers see it, with its original's input,
    so the choices of a question pay once for the experts of their context, whatever the mixer. Each kind of layer is a
    program of its own, which compiles far sooner than one for the whole model.
    """

    uses_prediction_layer = False

    @functools.cached_property
    def _model(self) -> InferenceModel:
        return self.model.for_scoring()

    @property
    def _layout(self) -> Layout:
        return self.model.layout

    def score_continuations(self, continuations: Sequence[Continuation]) -> list[tuple[float, bool]]:
        """Gives each one's log-probability, and whether greedy sampling would write it."""
        results = [(0.0, True)] * len(continuations)
        by_length: dict[int, list[int]] = {}
        for number, continuation in enumerate(continuations):
            if continuation.scored:
                by_length.setdefault(self._row_length(len(continuation.ids) - 1), []).append(number)
        for length, numbers in by_length.items():
            alike = [continuations[number] for number in numbers]
            rows = self._rows_for(sum(len(x.ids) - 1 for x in alike), length)
            batches = pack(alike, self.model.shards, rows, length)
            for batch, placed in with_progress(batches, "Scoring", len(alike), size_of=lambda packed: len(packed[1])):
                log_probs, is_greedy, _ = self.score(batch, length)
                for number, shard, places in placed:
                    total = float(log_probs[shard, places].sum(dtype=np.float64))
                    results[numbers[number]] = total, bool(is_greedy[shard, places].all())
        if any(math.isnan(total) for total, _ in results):
            raise RunError("The model's logits are not finite.")
        return results

    def _row_length(self, tokens: int) -> int:
        """Lengths are few and far apart, since each compiles, and short texts pack well into a long row."""
        length = max(_SHORTEST_ROW, _power_of_two(min(self.config.batch.max_target_length, 512)))
        while length < tokens:
            length *= 2
        return length

    def _rows_for(self, tokens: int, length: int) -> int:
        """A device takes as many tokens as in a pass of training, unless there are not so many."""
        batch = self.config.batch
        most = batch.per_device_batch_size * batch.max_target_length * self._layout.size(self._layout.tensor_axes)
        return max(1, min(int(most // length), _power_of_two(math.ceil(tokens / self.model.shards / length))))

    def score(self, rows: Rows, length: int) -> Scores:
        layers = self._model.layers
        sharding = jax.NamedSharding(self._layout.mesh, ROWS)
        rows = Rows(*(jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in rows))
        outer = self._model.layer_arrays(None)
        hidden, ngrams = self._embed(length, outer, rows)
        counts = []
        for layer in layers:
            first_alike = next(x for x in layers if (x.stack, x.spec) == (layer.stack, layer.spec))
            hidden, counts_E = self._layer(first_alike, length, self._model.layer_arrays(layer), hidden, rows, ngrams)
            counts += [counts_E] if layer.spec.is_moe else []
        log_probs, is_greedy = self._head(outer, hidden, rows)
        counts_LE = np.array(jax.device_get(counts), np.int64).reshape(-1, self.config.moe.num_experts)
        return Scores(np.asarray(log_probs), np.asarray(is_greedy), counts_LE)

    @functools.cached_property
    def _embed(self) -> Any:
        def on_device(length: int, arrays: dict[str, jax.Array], rows: Rows) -> tuple[Carried, Any]:
            model = filled(self._model.declared, arrays)
            ngrams: tuple[jax.Array, ...] = ()
            if longest := model.spec.longest_ngram:
                recent = recent_ids(rows.inputs.reshape(-1, length), rows.segment_ids.reshape(-1, length), longest)
                ngrams = model.embed_ngrams(self._own(recent.reshape(1, -1, longest)))
            return model.first_stream(self._own(rows.inputs), needs_gradient=False), ngrams

        def run(length: int, *operands: Any) -> Any:
            specs = (self._model.layer_specs(None), ROWS)
            return self._layout.per_device(functools.partial(on_device, length), specs, HIDDEN)(*operands)

        return jax.jit(run, static_argnums=0)

    def _own(self, x_1T: jax.Array) -> jax.Array:
        return own_part(x_1T, 1, self._layout.tensor_axes)

    @functools.cached_property
    def _layer(self) -> Any:
        def run(layer: Layer, length: int, *operands: Any) -> Any:
            on_device = functools.partial(self._layer_on_device, layer, length)
            specs = (self._model.layer_specs(layer), HIDDEN, ROWS, HIDDEN)
            return self._layout.per_device(on_device, specs, (HIDDEN, jax.P()))(*operands)

        return jax.jit(run, static_argnums=(0, 1))

    def _layer_on_device(
        self, layer: Layer, length: int, arrays: Any, x_1TD: Carried, rows: Rows, ngrams: Any
    ) -> tuple[Carried, jax.Array | None]:
        block = self._model.block(layer, arrays)
        positions_BL, segment_ids_BL = (x.reshape(-1, length) for x in (rows.positions, rows.segment_ids))
        in_rows = Sequences(segment_ids_BL != 0, positions_BL, segment_ids_BL)
        is_routed_1T = (rows.segment_ids != 0) & (rows.originals == jnp.arange(rows.originals.size))

        originals_BL = rows.originals.reshape(-1, length)

        def mixer(normed_1TD: jax.Array, flat: Sequences, spec: LayerSpec) -> tuple[jax.Array, AuxiliaryLosses]:
            # No stage but the mixers reads a selection, so its order need not be that of the stream.
            selection = jax.tree.map(lambda x: x.reshape(len(originals_BL), -1, x.shape[2]), flat.selection_BLC)
            mixed, reported = block.attention(
                normed_1TD[0, originals_BL], in_rows._replace(selection_BLC=selection), spec
            )
            chosen = {name: x.reshape(1, -1, x.shape[2]) for name, x in reported.items() if name == SELECTION}
            return mixed.reshape(normed_1TD.shape), chosen

        past = _OfOriginals(self._layout, in_rows, originals_BL) if layer.spec.ngrams else None
        flat = in_rows._replace(
            is_token_BL=self._own(is_routed_1T), ids_BL=self._own(rows.inputs), ngrams=ngrams, past=past
        )
        # The runners are made for a few rows an expert. For so many, training's grouped matmul is faster.
        is_plain = self._model.format in ("bf16", "float32") and self.config.sampling.moe_runner == "auto"
        experts = functools.partial(
            self._plain_experts if is_plain else self._model.run_experts, block, arrays.get("experts")
        )
        x_1TD, stats = block(x_1TD, flat, layer, mixer, experts)
        return x_1TD, jax.lax.psum(stats.router.counts_E, self._layout.axes) if stats.router else None

    def _plain_experts(self, block: Block, fused: FusedExperts, work: ExpertRows) -> jax.Array:
        backends = block.context.backends
        sizes_G = work.sizes_G
        dtype = work.rows_MD.dtype

        def product(backend: Backend, rows_MK: jax.Array, weights_GNK: Packed) -> jax.Array:
            operands = Scaled(rows_MK), Scaled(weights_GNK.values.astype(dtype))
            return backend.multiply(
                Product.DLHS, *operands, sizes_G, "float32" if block.experts.has_adapters else dtype
            )

        gate_up = product(backends.wi, work.rows_MD, fused.gate_up)
        if fused.gate_up_bias is not None:
            gate_up = add_group_bias(gate_up, fused.gate_up_bias, sizes_G)
        size = self.config.expert_size // self._layout.size(self._layout.tensor_axes)  # A TPU's halves are padded.
        settings = block.experts.settings
        changes = block.experts.changes(work.rows_MD, settings.projections, sizes_G)
        inputs, padding = unfused(settings, gate_up, size, changes)
        hidden = block.context.passes.activate(settings, [x.astype(dtype) for x in inputs], work.weights_M[:, None])
        results = product(backends.wo, jnp.pad(hidden, [(0, 0), (0, padding)]), fused.down)
        results = with_change(results, *block.experts.changes(hidden, ("down",), sizes_G)).astype(dtype)
        if fused.down_bias is None:
            return results
        return add_group_bias(results, fused.down_bias, sizes_G, work.weights_M[:, None])

    @functools.cached_property
    def _head(self) -> Any:
        run = self._layout.per_device(self._head_on_device, (self._model.layer_specs(None), HIDDEN, ROWS), ROWS)
        return jax.jit(run, out_shardings=self._layout.sharding(()))

    def _head_on_device(self, arrays: dict[str, jax.Array], x_1TD: jax.Array, rows: Rows) -> tuple[jax.Array, ...]:
        """Makes logits only where there is a target, and for a few targets at a time."""
        model = filled(self._model.declared, arrays)
        hidden_TD = gather(model.last_hidden_state(x_1TD), ((), self._layout.tensor_axes))[0]
        size = min(_TARGETS_AT_ONCE, len(hidden_TD))

        def score_part(part: jax.Array, results: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            start = jnp.minimum(part * size, len(hidden_TD) - size)
            places, targets = (jax.lax.dynamic_slice(x[0], [start], [size]) for x in (rows.scored_places, rows.targets))
            logits = model.lm_head.logits(hidden_TD[places])
            log_probs = logits[jnp.arange(size), targets] - jax.nn.logsumexp(logits, axis=-1)
            new = jnp.where(targets >= 0, log_probs, 0), logits.argmax(axis=-1) == targets
            return tuple(
                jax.lax.dynamic_update_slice(x, y[None], [0, start]) for x, y in zip(results, new, strict=True)
            )

        nothing = jnp.zeros(rows.targets.shape, jnp.float32), jnp.zeros(rows.targets.shape, bool)
        return jax.lax.fori_loop(0, -(-jnp.sum(rows.targets >= 0) // size), score_part, nothing)
