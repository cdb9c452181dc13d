"""The compiled step: some new tokens of many texts go through the model, and extend its cache.

Blocks see a shard's tokens as one flat row, so that tensor parallelism can split even one token for each text. Each
kind of layer is a program of its own, which compiles far sooner than one for the whole model.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.specs.model import Layer
from maxmoe.generation.engine.batch import Batch, Output, empty_batch, packed, rows_of, unpacked
from maxmoe.generation.engine.choice import Choices, choose
from maxmoe.generation.engine.invariance import COMPILER_OPTIONS, batch_invariant
from maxmoe.generation.engine.sizes import OF_THE_MIXER, LayerCache, Sizes, layer_caches
from maxmoe.generation.inference_model import HIDDEN, ROWS, InferenceModel, filled
from maxmoe.kernels.native import library
from maxmoe.kernels.paged.interface import PagedTexts
from maxmoe.model.layers.context import Sequences
from maxmoe.model.layers.mixers.cache import InPages, NewTokens, Pool, TokenEntries
from maxmoe.model.layers.mixers.mixer import AuxiliaryLosses
from maxmoe.model.layers.residual import Carried, parted
from maxmoe.parallel.collectives import gather, own_part

# Each device's pool is its own business, so the pools simply lie one after another.
_POOL = jax.P(("data", "expert", "tensor"))
# The numbers of rows for which logits are made, on a CPU and on an accelerator.
_OUTPUT_ROWS = {True: (1, 32), False: (16, 256)}
# In the smallest step, launching a program takes a good part of a layer's time, so one program runs this many layers.
_LAYERS_TOGETHER = 8


class Pass(NamedTuple):
    """The result of running a batch through the model's layers, or through its prediction layer."""

    batch: jax.Array  # Packed, as the layers took it.
    stream: Carried
    hidden: jax.Array  # What the head takes, padded to the largest step, so that one program serves them all.
    norm: str  # The name of the norm that goes before the head.
    experts: Any = None  # If the step gives routing, each token's experts, as [all shards' tokens, MoE layers, top-k].


class Step:
    """The programs of one engine, for steps of any of its sizes."""

    def __init__(self, model: InferenceModel, sizes: Sizes, gives_routing: bool) -> None:
        self._model = model
        self._sizes = sizes
        self._gives_routing = gives_routing
        self._layout = model.layout
        self._caches: dict[Layer, list[LayerCache]] = {layer: [] for layer in model.layers}
        for cache in layer_caches(model):
            self._caches[cache.layer].append(cache)
        self._first_alike = {
            x: next(y for y in model.layers if (y.stack, y.spec) == (x.stack, x.spec)) for x in model.layers
        }
        self.output_sizes = _OUTPUT_ROWS[self._layout.target.is_host]
        self._programs: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def new_pools(self) -> dict[Layer, Pool]:
        """Allocates each layer's cache. Nothing is read of a page or slot before it has been written."""

        def of_layer(layer: Layer) -> dict[str, Pool]:
            return {cache.name: self._new_pool(cache) for cache in self._caches[layer]}

        return {
            layer: self._program(("pool", self._first_alike[layer]), functools.partial(of_layer, layer), (), _POOL)()
            for layer, caches in self._caches.items()
            if caches
        }

    def _new_pool(self, cache: LayerCache) -> Pool:
        count = self._sizes.pools[cache.kind]
        is_host = self._layout.target.is_host
        if isinstance(cache.declared, TokenEntries):
            dtype = jnp.dtype(self._model.config.numerics.dtype)
            # XLA:CPU would widen a whole bfloat16 array to write a part of it.
            dtype = jnp.dtype(f"uint{8 * dtype.itemsize}") if is_host else dtype
            shapes: Any = jax.ShapeDtypeStruct(
                (cache.declared.heads, cache.declared.rows(self._sizes.page_size), cache.declared.width), dtype
            )
        else:
            shapes = cache.declared.shapes

        def allocate(x: jax.ShapeDtypeStruct) -> jax.Array:
            if is_host and isinstance(native := library.load(), library.Library):
                return native.call("allocate", x.update(shape=(count, *x.shape)))
            return jnp.zeros((count, *x.shape), x.dtype)

        return jax.tree.map(allocate, shapes)

    def _program(self, key: tuple[Any, ...], on_device: Any, inputs: Any, outputs: Any, **options: Any) -> Any:
        if key not in self._programs:
            if self._model.is_batch_invariant:
                on_device = batch_invariant(on_device, self._model.declared.context.backends.wi)
                options["compiler_options"] = COMPILER_OPTIONS
            self._programs[key] = self._jitted(self._layout.per_device(on_device, inputs, outputs), **options)
        return self._programs[key]

    def _jitted(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return jax.jit(function, **options)

    def _on_devices(self, vector: np.ndarray) -> jax.Array:
        sharding = jax.NamedSharding(self._layout.mesh, ROWS)
        return jax.make_array_from_callback(vector.shape, sharding, vector.__getitem__)

    def extend(self, batches: Sequence[Batch], pools: dict[Layer, Pool]) -> Pass:
        """Runs a batch for each shard through the layers. It replaces the arrays in `pools`."""
        model = self._model
        outer = model.layer_arrays(None)
        specs = model.layer_specs(None)
        tokens = len(batches[0].ids_T)
        batch = self._on_devices(packed(batches))
        enter = self._program(("enter", tokens), functools.partial(self._enter, tokens), (specs, ROWS), HIDDEN)
        stream, ngrams = enter(outer, batch)
        layers = model.declared.spec.layers
        together = _LAYERS_TOGETHER if tokens == self._sizes.steps[0] and len(layers) >= _LAYERS_TOGETHER else 1
        routing = []
        for first in range(0, len(layers), together):
            stream, experts = self._run_layers(layers[first : first + together], stream, batch, pools, ngrams)
            routing += experts
        leave = self._program(("leave",), self._leave, (specs, HIDDEN, HIDDEN), (ROWS, jax.P()))
        hidden, experts = leave(outer, stream, routing)
        return Pass(batch, stream, hidden, "final_norm", experts)

    def extend_prediction(self, main: Pass, next_ids: Sequence[np.ndarray], pools: dict[Layer, Pool]) -> Pass:
        """Runs the same batch through the prediction layer, which also reads the token after each of the batch's."""
        assert self._model.draft_layer
        outer = self._model.layer_arrays(None)
        specs = self._model.layer_specs(None)
        merge = self._program(("merge",), self._merge, (specs, HIDDEN, ROWS), HIDDEN)
        stream = merge(outer, main.stream, self._on_devices(packed(next_ids)))
        stream, _ = self._run_layers([self._model.draft_layer], stream, main.batch, pools)
        leave = self._program(("leave prediction",), self._leave_prediction, (specs, HIDDEN), ROWS)
        return Pass(main.batch, stream, leave(outer, stream), "mtp/0/final_norm")

    def _run_layers(
        self, layers: Sequence[Layer], stream: Carried, batch: jax.Array, pools: dict[Layer, Pool], ngrams: Any = ()
    ) -> Any:
        """Gives the residual stream after these layers, and the routing of those that give it."""
        kinds = tuple(self._first_alike[layer] for layer in layers)
        inputs = ([self._model.layer_specs(kind) for kind in kinds], _POOL, HIDDEN, ROWS, HIDDEN)
        on_device = functools.partial(self._layers, kinds)
        program = self._program(
            ("layers", *(x.number for x in kinds)), on_device, inputs, (_POOL, HIDDEN, HIDDEN), donate_argnums=1
        )
        arrays = [self._model.layer_arrays(layer) for layer in layers]
        new_pools, stream, experts = program(arrays, [pools.get(x, {}) for x in layers], stream, batch, ngrams)
        pools.update(zip(layers, new_pools, strict=True))
        return stream, experts

    def choose(self, result: Pass, outputs: Sequence[Sequence[Output]], size: int = 0) -> list[Choices]:
        """Gives the choices at each shard's outputs, on the host. A `size` runs that program even with no output."""
        most = max(map(len, outputs))
        size = size or next((x for x in self.output_sizes if x >= most), self.output_sizes[-1])
        parts = [
            self.launch_choice(result, [of_shard[first : first + size] for of_shard in outputs], size)
            for first in range(0, max(most, 1), size)
        ]
        joined = jax.tree.map(lambda *fields: np.concatenate(fields, axis=1), *jax.device_get(parts))
        return [Choices(*(field[shard] for field in joined)) for shard in range(len(outputs))]

    def launch_choice(self, result: Pass, outputs: Sequence[Sequence[Output]], size: int) -> Choices:
        """Starts the program for up to `size` outputs of each shard."""
        arrays = self._model.layer_arrays(None)
        specs = self._model.layer_specs(None)
        inputs = (specs.get("final_norm"), specs["head"], ROWS, ROWS)
        program = self._program(("choose", size), functools.partial(self._choose, size), inputs, jax.P())
        rows = packed([rows_of(of_shard, size, self._sizes) for of_shard in outputs])
        return program(arrays.get(result.norm), arrays["head"], result.hidden, self._on_devices(rows))

    # ---- The rest runs on each device.

    def _own(self, x_T: jax.Array) -> jax.Array:
        """Gives this device's tokens, as one row."""
        return own_part(x_T[None], 1, self._layout.tensor_axes)

    def _enter(self, tokens: int, arrays: Any, vector: jax.Array) -> tuple[Carried, Any]:
        batch = unpacked(vector, empty_batch(self._sizes, tokens))
        model = filled(self._model.declared, arrays)
        ngrams = model.embed_ngrams(self._own(batch.recent_ids.reshape(tokens, self._sizes.recent_ids)))
        return model.first_stream(self._own(batch.ids_T), needs_gradient=False), ngrams

    def _layers(
        self, layers: Sequence[Layer], arrays: list[Any], pools: list[Pool], stream: Carried, vector: Any, ngrams: Any
    ) -> Any:
        size = parted(stream)[0].shape[1] * self._layout.size(self._layout.tensor_axes)
        tokens = unpacked(vector, empty_batch(self._sizes, size))
        run = jax.jit(self._layer, static_argnums=0)  # Each kind is then traced once.
        new_pools = []
        routing = []
        for layer, of_layer, pool in zip(layers, arrays, pools, strict=True):
            pool, stream, experts = run(layer, of_layer, pool, stream, tokens, ngrams)
            new_pools.append(pool)
            routing += [] if experts is None else [experts]
        return new_pools, stream, routing

    def _layer(
        self, layer: Layer, arrays: Any, pools: dict[str, Pool], stream: Carried, tokens: Batch, ngrams: Any
    ) -> tuple[dict[str, Pool], Carried, jax.Array | None]:
        model = self._model
        size = len(tokens.ids_T)
        count = tokens.counts_S.sum()
        is_token_T = jnp.arange(size) < count
        block = model.block(layer, arrays, live_rows=(count, size))

        def new_tokens(cache: LayerCache) -> NewTokens:
            places = tokens.places[cache.kind]
            texts = PagedTexts(tokens.counts_S, tokens.lengths_S, places.starts_S, places.table)
            ends = (places.writes_T, places.reads_T)
            return NewTokens(tokens.positions_T, is_token_T, texts, *ends, model.attend, model.is_batch_invariant)

        new = {cache.name: new_tokens(cache) for cache in self._caches[layer]}
        past = InPages(self._layout, new, pools, self._sizes.page_size, self._sizes.cache_tokens) if new else None
        pools = past.pools if past else {}

        def extend(x_1TD: jax.Array, *_: Any) -> tuple[jax.Array, AuxiliaryLosses]:
            output, pools[OF_THE_MIXER] = block.attention.extend(
                x_1TD, new[OF_THE_MIXER], layer.spec, pools[OF_THE_MIXER]
            )
            return output, {}

        # Nothing here reads the segments, which `past` stands in for.
        sequences = Sequences(self._own(is_token_T), *[tokens.positions_T[None]] * 2)
        sequences = sequences._replace(ids_BL=self._own(tokens.ids_T), ngrams=ngrams, past=past)
        mixed = block.mix(stream, sequences, layer, extend if OF_THE_MIXER in new else None)
        experts = functools.partial(model.run_experts, block, arrays.get("experts"))
        stream = block.combine(block.compute(block.dispatch(mixed)[0], experts))
        return pools, stream, mixed.top_k.experts if self._gives_routing and mixed.top_k else None

    def _leave(self, arrays: Any, stream: Carried, routing: list[jax.Array]) -> tuple[jax.Array, jax.Array | None]:
        hidden = filled(self._model.declared, arrays).last_hidden_state(stream)
        experts = gather(jnp.stack(routing, axis=2), ((), self._layout.tensor_axes))[0] if routing else None
        return self._for_the_head(hidden), self._of_all_shards(experts)

    def _merge(self, arrays: Any, stream: Carried, next_ids_T: jax.Array) -> jax.Array:
        model = filled(self._model.declared, arrays)
        embedded = model.embed(self._own(next_ids_T), needs_gradient=False)
        return model.mtp[0].first_stream(model.last_hidden_state(stream), model.final_norm, embedded)

    def _leave_prediction(self, arrays: Any, stream: jax.Array) -> jax.Array:
        return self._for_the_head(filled(self._model.declared, arrays).mtp[0].residual.leave(stream))

    def _for_the_head(self, hidden_1TD: jax.Array) -> jax.Array:
        hidden_TD = gather(hidden_1TD, ((), self._layout.tensor_axes))[0]
        return jnp.pad(hidden_TD, [(0, self._sizes.steps[-1] - len(hidden_TD)), (0, 0)])

    def _choose(self, size: int, norm: Any, head: Any, hidden_TD: jax.Array, vector: jax.Array) -> Choices:
        """Gives the choices of all shards, as [shards, rows]. A CPU takes a row at a time, and so no padding."""
        rows, penalties = unpacked(vector, rows_of([], size, self._sizes))
        model = filled(self._model.declared, {"final_norm": norm, "head": head}, live_rows=(rows.row_count[0], size))
        logits = model.lm_head.logits(hidden_TD[rows.places])
        choices = choose(logits, rows, penalties, at_once=1 if self._model.is_batch_invariant else size)
        return self._of_all_shards(jax.tree.map(lambda x: x[None], choices))

    def _of_all_shards(self, arrays: Any) -> Any:
        axes = tuple(axis for axis in ("data", "expert") if self._layout.size([axis]) > 1)
        return jax.tree.map(lambda x: gather(x, (axes,)), arrays)
