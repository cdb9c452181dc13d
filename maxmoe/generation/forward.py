"""The model's forward pass with a cache: over whole prompts, and then a token at a time.

Blocks see a device's tokens as one flat row, so that tensor parallelism can split even one token for each text.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from maxmoe.config.schema import Config
from maxmoe.config.specs.model import Layer
from maxmoe.kernels.quant.formats import QuantFormat
from maxmoe.kernels.runners.cpu import CpuRunner
from maxmoe.kernels.runners.fused import Adapters, FusedExperts, Runner, run_experts
from maxmoe.model.block import Block
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.layers.context import Sequences
from maxmoe.model.layers.mixers.attention import Attention
from maxmoe.model.layers.mixers.mixer import AuxiliaryLosses, Mixer, State
from maxmoe.model.layers.moe.exchange import ExpertRows
from maxmoe.parallel.collectives import gather, own_part

Cache = list[State]  # Each layer's mixer has one.
# A pass gives its result, the new cache, and if asked each token's experts, as [rows, length, MoE layers, top-k].
Pass = tuple[jax.Array, Cache, jax.Array | None]
# From a layer, its mixer and its input as [rows, length, width], this gives the mixer's output and its new state.
_Mix = Callable[[Layer, Mixer, jax.Array], tuple[jax.Array, State]]

ROWS = jax.P(("data", "expert"))
# A device's part of a state is its own business, so the parts simply lie one after another.
_CACHE = jax.P(("data", "expert", "tensor"))


class Forward:
    """The sampler's compiled passes: `prefill` reads whole prompts, and `step` reads one more token of each."""

    def __init__(
        self,
        config: Config,
        model: Decoder,
        format: QuantFormat,
        specs: dict[str, jax.P],
        gives_routing: bool = False,
        cpu_kernels: CpuRunner | None = None,
    ) -> None:
        self._cpu_kernels = cpu_kernels
        self._config = config
        self.model = model
        self._format = format
        self._specs = specs
        self._layout = model.context.layout
        self._gives_routing = gives_routing
        self.copy_rows = jax.jit(self._layout.per_device(_copy_rows, (ROWS, _CACHE, ROWS), (ROWS, _CACHE)))
        self.prefill = jax.jit(self._prefill, static_argnums=(0, 1))
        self.step = jax.jit(self._step, static_argnums=0, donate_argnums=2)

    def _prefill(self, runner: Runner, capacity: int, arrays: Any, tokens_BL: jax.Array, lengths_B: jax.Array) -> Pass:
        """Gives the logits after each prompt's last token, and a cache for `capacity` tokens in each row."""

        def on_device(arrays: Any, tokens_BL: jax.Array, lengths_B: jax.Array) -> Pass:
            positions = jnp.broadcast_to(jnp.arange(tokens_BL.shape[1]), tokens_BL.shape)
            sequences = _one_text_a_row(positions, is_token_BL=positions < lengths_B[:, None])

            def mix(layer: Layer, mixer: Mixer, x_BLD: jax.Array) -> tuple[jax.Array, State]:
                return mixer.prefill(x_BLD, sequences, layer.spec, capacity)

            hidden, cache, experts = self._layers(runner, arrays, tokens_BL, sequences, mix)
            return self.logits(arrays, hidden[jnp.arange(len(hidden)), lengths_B - 1]), cache, experts

        run = self._layout.per_device(on_device, (self._specs, ROWS, ROWS), (ROWS, _CACHE, ROWS))
        return run(arrays, tokens_BL, lengths_B)

    def _step(self, runner: Runner, arrays: Any, cache: Cache, *by_row: jax.Array) -> Pass:
        """`by_row` is each row's newest token, that token's position, and whether the row still goes on."""

        def on_device(
            arrays: Any, cache: Cache, tokens_B: jax.Array, positions_B: jax.Array, is_live_B: jax.Array
        ) -> Pass:
            sequences = _one_text_a_row(positions_B[:, None], is_live_B[:, None])

            def mix(layer: Layer, mixer: Mixer, x_B1D: jax.Array) -> tuple[jax.Array, State]:
                state = cache[layer.number]
                # On a CPU, XLA's products would copy and widen the whole cache for each token.
                if self._cpu_kernels and isinstance(mixer, Attention) and type(mixer).step is Attention.step:
                    return mixer.step(x_B1D, sequences, layer.spec, state, self._cpu_kernels.attend)
                return mixer.step(x_B1D, sequences, layer.spec, state)

            hidden, new_cache, experts = self._layers(runner, arrays, tokens_B[:, None], sequences, mix)
            return self.logits(arrays, hidden[:, 0]), new_cache, experts

        run = self._layout.per_device(on_device, (self._specs, _CACHE, ROWS, ROWS, ROWS), (ROWS, _CACHE, ROWS))
        return run(arrays, cache, *by_row)

    def experts(self, runner: Runner, fused: FusedExperts, work: ExpertRows, block: Block | None = None) -> jax.Array:
        """`block` holds the experts' adapters, if they have any."""
        size = self._config.expert_size // self._layout.size(self._layout.tensor_axes)
        adapters = Adapters(block.experts.changes, size) if block and block.experts.has_adapters else None
        rows = (work.rows_MD, work.weights_M, work.sizes_G)
        return run_experts(runner, self._format, self._config.mlp, fused, *rows, adapters)

    def _layers(self, runner: Runner, arrays: Any, tokens_BL: jax.Array, sequences: Sequences, mix: _Mix) -> Pass:
        axes = self._layout.tensor_axes
        own_tokens, own_is_token = (own_part(x.reshape(1, -1), 1, axes) for x in (tokens_BL, sequences.is_token_BL))
        flat_sequences = sequences._replace(is_token_BL=own_is_token)  # The router reads this field alone.
        model = filled(self.model, arrays)
        cache: Cache = [None] * len(model.spec.layers)

        def run_mixer(layer: Layer, block: Block, flat_1TD: jax.Array, *_: Any) -> tuple[jax.Array, AuxiliaryLosses]:
            mixed, cache[layer.number] = mix(layer, block.attention, flat_1TD.reshape(*tokens_BL.shape, -1))
            return mixed.reshape(flat_1TD.shape), {}

        def by_row(flat: jax.Array) -> jax.Array:
            return gather(flat, ((), axes)).reshape(*tokens_BL.shape, *flat.shape[2:])

        stream = model.first_stream(own_tokens, needs_gradient=False)
        chosen = []
        for layer in model.spec.layers:
            prefix = f"{layer.stack}/{layer.place}/"
            block = filled(self.model.stacks[layer.stack], arrays, prefix)
            mixed = block.mix(stream, flat_sequences, layer, functools.partial(run_mixer, layer, block))
            experts = functools.partial(self.experts, runner, arrays.get(f"{prefix}experts"), block=block)
            stream = block.combine(block.compute(block.dispatch(mixed)[0], experts))
            if mixed.top_k is not None and self._gives_routing:
                chosen.append(mixed.top_k.experts)
        routing = by_row(jnp.stack(chosen, axis=2)).astype(routing_dtype(self._config)) if chosen else None
        return by_row(model.last_hidden_state(stream)), cache, routing

    def logits(self, arrays: Any, hidden_BD: jax.Array) -> jax.Array:
        return filled(self.model, arrays).lm_head.logits(hidden_BD)


def filled(module: weights.Tree, arrays: dict[str, Any], prefix: str = "") -> weights.Tree:
    """Gives a declared module with the sampler's arrays. A weight that is not among them is left empty."""
    return weights.map_weights(lambda name, weight: weight.replace(arrays.get(prefix + name)), module)


def routing_dtype(config: Config) -> Any:
    """This is the narrowest type that numbers the experts. The router masks padding itself, whatever stands there."""
    return jnp.uint8 if config.moe.num_experts <= 256 else jnp.int32


def _copy_rows(logits_BV: jax.Array, cache: Cache, sources: jax.Array) -> tuple[jax.Array, Cache]:
    """Each new row is a copy of a row of the same device."""
    return jax.tree.map(lambda rows: rows[sources], (logits_BV, cache))


def _one_text_a_row(positions_BL: jax.Array, is_token_BL: jax.Array) -> Sequences:
    return Sequences(is_token_BL, positions_BL, is_token_BL.astype(jnp.int32))
