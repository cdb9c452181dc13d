"""What every recurrent mixer shares. The kinds differ only in their gates, and in how they make their output."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.recurrent import RecurrentSpec
from maxmoe.io.errors import InputError
from maxmoe.kernels.passes.xla import recomputed
from maxmoe.kernels.recurrence.chunk import chunk_length
from maxmoe.kernels.recurrence.interface import RecurrenceKernel, Tokens
from maxmoe.kernels.recurrence.selection import RecurrenceChoice
from maxmoe.kernels.recurrence.shards import across_shards
from maxmoe.model.layers.basic import project
from maxmoe.model.layers.context import Context, Sequences
from maxmoe.model.layers.mixers.cache import SLOTS_OF_A_TEXT, NewTokens, Pool, RecurrentState, run_recurrent
from maxmoe.model.layers.mixers.key_heads import heads_on_a_shard, own_heads, require_whole_heads
from maxmoe.model.layers.mixers.mixer import AuxiliaryLosses, Footprint, Mixer
from maxmoe.model.layers.weights import WeightInfo, bias, declare, matrix
from maxmoe.parallel.collectives import own_part
from maxmoe.parallel.layout import Layout

_UNIT_EPSILON = 1e-6
_PROJECTIONS = ("query_proj", "key_proj", "value_proj")  # As remat policies know them.
_FLOAT32 = 4

Projected = tuple[jax.Array, ...]  # Queries, keys and values before their convolution, as [rows, length, channels].
# Each token's log-decays as [rows, length, heads of values, 1 or key size], and the strength of each head's write.
Gates = tuple[jax.Array, jax.Array]


class TextState(NamedTuple):
    """What the generation engine keeps of a text between two tokens, in float32."""

    recent: Any  # The projections of the last tokens, which the convolution still sees.
    memory_BHGKV: Any


def for_heads(*shape: int, mean: float = 0.0, std: float) -> nnx.Param:
    """Declares a small float32 weight, whose last axis tensor parallelism splits with the heads."""
    return declare(shape, WeightInfo((*[None] * (len(shape) - 1), "kv_heads"), mean, std, is_precise=True))


def precise_projection(x_BLD: jax.Array, kernel: jax.Array) -> jax.Array:
    """Projects to a value for each head. That is too narrow to gain from 8 bits, and a decay's error would compound."""
    return jnp.dot(x_BLD.astype(jnp.float32), kernel, precision="highest")


class Recurrent(Mixer):
    """Projects and convolves its input, and writes and reads a matrix of state for each head."""

    spec: RecurrentSpec

    def __init__(self, context: Context, spec: RecurrentSpec) -> None:
        super().__init__(context, spec)
        keys = spec.key_heads * spec.key_size
        values = spec.value_heads * spec.value_size
        sizes = (keys, keys, values)
        self.query, self.key, self.value = (matrix(spec.width, size, ("embed_attn", "kv_heads")) for size in sizes)
        self.query_conv, self.key_conv, self.value_conv = (
            for_heads(spec.taps, 1, size, std=spec.taps**-0.5) for size in sizes
        )
        self.query_conv_bias, self.key_conv_bias, self.value_conv_bias = (
            bias((size,), ("kv_heads",), spec.has_convolution_bias) for size in sizes
        )
        # As in Mamba-2, steps start near 0.01 and rates near 5, so that heads remember from a few tokens to hundreds.
        self.time_step_bias = for_heads(spec.value_heads * self._decays, mean=-4.6, std=1.3)
        self.log_decay_rate = for_heads(spec.value_heads, mean=1.7, std=0.7)
        self.out = matrix(values, spec.width, ("heads", "embed_attn"))

    # ---- What each kind supplies

    def gates(self, x_BLD: jax.Array) -> Gates:
        """Gives each token's gates, in float32."""
        raise NotImplementedError

    def with_skip(self, read_BLHGV: jax.Array, value_BLHGV: jax.Array) -> jax.Array:
        """Adds to what a token has read whatever passes the state by."""
        return read_BLHGV

    def gated(self, read_BLNV: jax.Array, x_BLD: jax.Array) -> jax.Array:
        """Norms and gates what each of the N heads of values has read, and gives it as [rows, length, channels]."""
        raise NotImplementedError

    def time_steps(self, projected_BLC: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Gives the time steps that a projection of the input stands for, and the log-decays over those steps."""
        steps = jax.nn.softplus(projected_BLC.astype(jnp.float32) + self.time_step_bias[...])
        by_head = steps.reshape(*steps.shape[:2], -1, self._decays)
        return steps, -jnp.exp(self.log_decay_rate[...])[:, None] * by_head

    # ---- Training and generation

    def __call__(self, x_BLD: jax.Array, sequences: Sequences, layer: LayerSpec) -> tuple[jax.Array, AuxiliaryLosses]:
        axes = self.context.layout.context_axes
        length = x_BLD.shape[1]
        segment_ids_BS = sequences.segment_ids_BS
        earlier_ids = jnp.pad(segment_ids_BS, [(0, 0), (1, 0)])[:, :-1]
        starts = own_part((segment_ids_BS != earlier_ids) & (segment_ids_BS != 0), 1, axes)
        first = jax.lax.axis_index(axes) * length if axes else 0
        padded_ids = jnp.pad(segment_ids_BS, [(0, 0), (self._reach, 0)])
        segment_ids = jax.lax.dynamic_slice_in_dim(padded_ids, first, self._reach + length, axis=1)

        projected = tuple(map(self._after_earlier_tokens, self._project(x_BLD)))
        tokens = self._tokens(self.gates(x_BLD), projected, segment_ids)
        read = across_shards(self._kernel, tokens, starts, axes)
        return self._output(self.with_skip(read, tokens.value_BLHGV), x_BLD), {}

    def declare_cache(self) -> RecurrentState:
        spec = self.spec
        shards = self.context.layout.size(self.context.layout.tensor_axes)
        key_heads = heads_on_a_shard(spec.key_heads, self.context.layout)
        channels = (spec.key_heads * spec.key_size,) * 2 + (spec.value_heads * spec.value_size,)
        recent = tuple(jax.ShapeDtypeStruct((self._reach, count // shards), jnp.float32) for count in channels)
        memory = (key_heads, spec.value_heads // shards // key_heads, spec.key_size, spec.value_size)
        return RecurrentState(TextState(recent, jax.ShapeDtypeStruct(memory, jnp.float32)))

    def extend(self, x_1TD: jax.Array, tokens: NewTokens, layer: LayerSpec, pool: Pool) -> tuple[jax.Array, Pool]:
        inputs_T = jax.tree.map(lambda x: x[0], (self.gates(x_1TD), self._project(x_1TD)))
        read, pool = run_recurrent(self._advance, inputs_T, tokens, pool)
        return self._output(read[None], x_1TD), pool

    def _advance(self, inputs: Any, is_token_BL: jax.Array, state: TextState) -> tuple[jax.Array, TextState]:
        gates, new = inputs
        pairs = zip(state.recent, new, strict=True)
        projected = tuple(jnp.concatenate([recent.astype(x.dtype), x], axis=1) for recent, x in pairs)
        segment_ids = jnp.pad(is_token_BL, [(0, 0), (self._reach, 0)], constant_values=True).astype(jnp.int32)
        tokens = self._tokens(gates, projected, segment_ids)
        if is_token_BL.shape[1] == 1:
            read, memory = self._kernel.step(tokens, state.memory_BHGKV)
        else:
            read, memory = self._kernel(tokens, jnp.zeros_like(is_token_BL), state.memory_BHGKV)
        last = is_token_BL.sum(axis=1)[:, None, None] + jnp.arange(self._reach)[:, None]
        recent = tuple(jnp.take_along_axis(x, last, 1).astype(jnp.float32) for x in projected)
        return self.with_skip(read, tokens.value_BLHGV), TextState(recent, memory)

    @property
    def _kernel(self) -> RecurrenceKernel:
        return RecurrenceChoice(self.context.layout.target, self.spec.shape, self.context.dtype).chosen()

    @property
    def _reach(self) -> int:
        """The number of earlier tokens that the convolution sees."""
        return self.spec.taps - 1

    @property
    def _decays(self) -> int:
        """The number of decays that a head has."""
        return self.spec.key_size if self.spec.decays_by_row else 1

    def _project(self, x_BLD: jax.Array) -> Projected:
        projected = (project(self.context, x_BLD, kernel) for kernel in (self.query, self.key, self.value))
        return tuple(map(checkpoint_name, projected, _PROJECTIONS))

    def _after_earlier_tokens(self, x_BLC: jax.Array) -> jax.Array:
        """Puts the last tokens of the shard before in front. The first shard gets zeros."""
        axes = self.context.layout.context_axes
        if not axes or not self._reach:
            return jnp.pad(x_BLC, [(0, 0), (self._reach, 0), (0, 0)])
        onwards = [(shard, shard + 1) for shard in range(jax.lax.axis_size(axes) - 1)]
        return jnp.concatenate([jax.lax.ppermute(x_BLC[:, -self._reach :], axes, onwards), x_BLC], axis=1)

    def _tokens(self, gates: Gates, projected: Projected, segment_ids: jax.Array) -> Tokens:
        """`projected` and `segment_ids` start the convolution's reach before the first token."""
        spec = self.spec
        kernels = (self.query_conv, self.key_conv, self.value_conv)
        biases = (self.query_conv_bias, self.key_conv_bias, self.value_conv_bias)
        query, key, value = (
            _convolved(x, kernel[...], 0.0 if offset is None else offset[...], segment_ids)
            for x, kernel, offset in zip(projected, kernels, biases, strict=True)
        )
        query, key = (own_heads(x, spec.key_heads, self.context.layout) for x in (query, key))
        if spec.corrects:  # A longer key would overshoot its correction.
            query = _with_length(query, spec.key_size**-0.5)
            key = _with_length(key, 1.0)
        by_head = (*key.shape[:3], -1)
        is_token = (segment_ids[:, self._reach :] != 0)[..., None]  # Padding neither decays the state nor writes to it.
        log_decay = jnp.where(is_token[..., None], gates[0], 0).reshape(*by_head, self._decays)
        strength = jnp.where(is_token, gates[1], 0).reshape(by_head)
        return Tokens(query, key, value.reshape(*by_head, spec.value_size), log_decay, strength)

    def _output(self, read_BLHGV: jax.Array, x_BLD: jax.Array) -> jax.Array:
        read = checkpoint_name(jax.lax.collapse(read_BLHGV, 2, 4).astype(x_BLD.dtype), "context")
        return project(self.context, self.gated(read, x_BLD), self.out)

    # ---- Planning

    def check_layout(self, layout: Layout, length: int) -> None:
        require_whole_heads(self.spec.key_of["value_heads"], self.spec.value_heads, layout)
        shards = layout.size(layout.context_axes)
        if shards > 1 and length // shards < self._reach:
            raise InputError(
                f"Context parallelism over {shards} devices leaves each fewer tokens than the convolution of "
                f"{self.spec.key_of['taps']}={self.spec.taps} looks back."
            )

    def multiply_adds(self, length: int, window: int) -> float:
        """A token reads the state and writes it. Under the delta rule it also reads it with its key."""
        spec = self.spec
        in_state = (2 + spec.corrects) * spec.key_size * spec.value_size
        in_gates = (spec.corrects + (not spec.decays_by_row)) * spec.width
        channels = 2 * spec.key_heads * spec.key_size + spec.value_heads * spec.value_size
        return spec.value_heads * (in_state + in_gates) + spec.taps * channels

    def footprint(self, layout: Layout, length: int, item_bytes: int) -> Footprint:
        spec = self.spec
        value_heads = spec.value_heads // layout.size(layout.tensor_axes)
        keys = heads_on_a_shard(spec.key_heads, layout) * spec.key_size * item_bytes
        values = value_heads * spec.value_size * item_bytes
        decays = value_heads * self._decays * _FLOAT32
        saved = dict(zip((*_PROJECTIONS, "context"), (keys, keys, values, values), strict=True))
        saved |= {"convolved": 2 * keys + values, "gate, normed and gated": 3 * values, "decays": 2 * decays}

        # Across shards, the delta rule's values are wider by the key size, and their outputs are kept in float32.
        is_widened = spec.corrects and bool(layout.context_axes)
        width = spec.value_size + spec.key_size * is_widened
        state = value_heads * spec.key_size * width
        tokens = length // layout.size(layout.context_axes)
        chunks = -(-tokens // chunk_length(spec.decays_by_row))
        state_item = item_bytes if layout.target.platform == "gpu" else _FLOAT32
        saved["chunks"] = state * state_item * chunks // tokens + _FLOAT32 * value_heads * width * is_widened
        # Beside the outputs' and the values' gradients, each head of values has its own of its query and its key.
        gradients = value_heads * (width * (_FLOAT32 + item_bytes) + 2 * spec.key_size * item_bytes) + 2 * decays
        gradients += value_heads * spec.value_size * _FLOAT32  # The convolution's.
        gradients += value_heads * (width * item_bytes + spec.key_size * _FLOAT32) * is_widened

        received = state * _FLOAT32 // tokens
        of_a_text = value_heads * spec.key_size * spec.value_size + self._reach * (2 * keys + values) // item_bytes
        cached = -(-SLOTS_OF_A_TEXT * _FLOAT32 * of_a_text // length)
        # The gates keep their input in float32, and the delta rule its queries and keys before their norms.
        residuals = _FLOAT32 * spec.width + 2 * keys * spec.corrects + 2 * decays
        working = sum(saved.values()) + gradients
        return Footprint(saved, working, gathered=received, received=received, cached=cached, residuals=residuals)


@recomputed
def _convolved(x_BLC: jax.Array, kernel: jax.Array, offset: jax.Array | float, segment_ids_BL: jax.Array) -> jax.Array:
    """Convolves each channel by itself, within each document. The result lacks the first taps - 1 tokens."""
    taps = len(kernel)
    length = x_BLC.shape[1] - taps + 1
    own_ids = segment_ids_BL[:, taps - 1 :]
    total = jnp.asarray(offset, jnp.float32)
    for tap in range(taps):
        is_seen = segment_ids_BL[:, tap : tap + length] == own_ids
        total += jnp.where(is_seen[..., None], x_BLC[:, tap : tap + length], 0) * kernel[tap]
    return jax.nn.silu(total).astype(x_BLC.dtype)


@recomputed
def _with_length(x: jax.Array, length: float) -> jax.Array:
    precise = x.astype(jnp.float32)
    return (precise * length * jax.lax.rsqrt(jnp.sum(precise**2, -1, keepdims=True) + _UNIT_EPSILON)).astype(x.dtype)
