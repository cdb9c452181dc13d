"""Gated DeltaNet, as in Qwen3-Next: linear attention, whose state has one size however long the text is."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.mixers import DeltaNetSpec
from maxmoe.io.errors import InputError
from maxmoe.kernels.ops import delta_rule
from maxmoe.kernels.ops.delta_rule import Tokens
from maxmoe.kernels.passes.xla import recomputed
from maxmoe.model.layers.basic import project, rms_norm
from maxmoe.model.layers.context import Context, Sequences
from maxmoe.model.layers.mixers.cache import SLOTS_OF_A_TEXT, NewTokens, Pool, RecurrentState, run_recurrent
from maxmoe.model.layers.mixers.key_heads import heads_on_a_shard, own_heads, require_whole_heads
from maxmoe.model.layers.mixers.mixer import AuxiliaryLosses, Footprint, Mixer
from maxmoe.model.layers.weights import WeightInfo, declare, matrix, norm_scale
from maxmoe.parallel.collectives import own_part
from maxmoe.parallel.layout import Layout

_UNIT_EPSILON = 1e-6
_PROJECTIONS = ("query_proj", "key_proj", "value_proj")  # As remat policies know them.

Projected = tuple[jax.Array, ...]  # Queries, keys and values before their convolution, as [rows, length, channels].


class DeltaState(NamedTuple):
    """What the generation engine keeps of a text between two tokens, in float32."""

    recent: Any  # The projections of the last tokens, which the convolution still sees.
    memory_BHGKV: Any


class GatedDeltaNet(Mixer):
    """Projects and convolves its input, and reads and writes a matrix of state for each head by the delta rule."""

    kernel_note = "Gated DeltaNet runs in chunks of XLA's own products"
    spec: DeltaNetSpec

    def __init__(self, context: Context, spec: DeltaNetSpec) -> None:
        super().__init__(context, spec)
        width = spec.width
        value_heads = spec.value_heads
        keys = spec.key_heads * spec.key_size
        values = value_heads * spec.value_size

        def for_heads(*shape: int, mean: float = 0.0, std: float) -> nnx.Param:
            axes = (*[None] * (len(shape) - 1), "kv_heads")
            return declare(shape, WeightInfo(axes, mean, std, is_precise=True))

        self.query, self.key, self.value, self.gate = (
            matrix(width, size, ("embed_attn", "kv_heads")) for size in (keys, keys, values, values)
        )
        self.query_conv, self.key_conv, self.value_conv = (
            for_heads(spec.taps, 1, size, std=spec.taps**-0.5) for size in (keys, keys, values)
        )
        self.strength, self.time_step = (for_heads(width, value_heads, std=width**-0.5) for _ in range(2))
        # As in Mamba 2, steps start near 0.01 and rates near 5, so that heads remember from a few tokens to hundreds.
        self.time_step_bias = for_heads(value_heads, mean=-4.6, std=1.3)
        self.log_decay_rate = for_heads(value_heads, mean=1.7, std=0.7)
        self.out_norm = norm_scale(spec.value_size)  # It is never centred on zero.
        self.out = matrix(values, width, ("heads", "embed_attn"))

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
        tokens = self._tokens(self._gates(x_BLD), projected, segment_ids)
        read = (
            self._across_shards(tokens, starts)
            if axes
            else self._in_chunks(tokens, starts, self._empty_state(tokens))[0]
        )
        return self._output(read, x_BLD), {}

    def declare_cache(self) -> RecurrentState:
        spec = self.spec
        shards = self.context.layout.size(self.context.layout.tensor_axes)
        key_heads = heads_on_a_shard(spec.key_heads, self.context.layout)
        channels = (spec.key_heads * spec.key_size,) * 2 + (spec.value_heads * spec.value_size,)
        recent = tuple(jax.ShapeDtypeStruct((self._reach, count // shards), jnp.float32) for count in channels)
        memory = (key_heads, spec.value_heads // shards // key_heads, spec.key_size, spec.value_size)
        return RecurrentState(DeltaState(recent, jax.ShapeDtypeStruct(memory, jnp.float32)))

    def extend(self, x_1TD: jax.Array, tokens: NewTokens, layer: LayerSpec, pool: Pool) -> tuple[jax.Array, Pool]:
        inputs_T = jax.tree.map(lambda x: x[0], (self._gates(x_1TD), self._project(x_1TD)))
        read, pool = run_recurrent(self._advance, inputs_T, tokens, pool)
        return self._output(read[None], x_1TD), pool

    def _advance(self, inputs: Any, is_token_BL: jax.Array, state: DeltaState) -> tuple[jax.Array, DeltaState]:
        gates, new = inputs
        pairs = zip(state.recent, new, strict=True)
        projected = tuple(jnp.concatenate([recent.astype(x.dtype), x], axis=1) for recent, x in pairs)
        segment_ids = jnp.pad(is_token_BL, [(0, 0), (self._reach, 0)], constant_values=True).astype(jnp.int32)
        tokens = self._tokens(gates, projected, segment_ids)
        if is_token_BL.shape[1] == 1:
            read, memory = delta_rule.one_step(tokens, state.memory_BHGKV)
        else:
            read, memory = self._in_chunks(tokens, jnp.zeros_like(is_token_BL), state.memory_BHGKV)
        last = is_token_BL.sum(axis=1)[:, None, None] + jnp.arange(self._reach)[:, None]
        return read, DeltaState(tuple(jnp.take_along_axis(x, last, 1).astype(jnp.float32) for x in projected), memory)

    @property
    def _reach(self) -> int:
        """The number of earlier tokens that the convolution sees."""
        return self.spec.taps - 1

    def _gates(self, x_BLD: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Gives each token's log-decay and the strength of its write, for each head of values."""
        # These are too narrow to gain from 8 bits, and a decay's error would compound along the row.
        kernel = jnp.concatenate([self.strength[...], self.time_step[...]], axis=1)
        strength, time_step = jnp.split(jnp.dot(x_BLD.astype(jnp.float32), kernel, precision="highest"), 2, axis=-1)
        log_decay = -jnp.exp(self.log_decay_rate[...]) * jax.nn.softplus(time_step + self.time_step_bias[...])
        return log_decay, jax.nn.sigmoid(strength)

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

    def _tokens(self, gates: tuple[jax.Array, jax.Array], projected: Projected, segment_ids: jax.Array) -> Tokens:
        """`projected` and `segment_ids` start the convolution's reach before the first token."""
        kernels = (self.query_conv, self.key_conv, self.value_conv)
        query, key, value = (_convolved(x, w[...], segment_ids) for x, w in zip(projected, kernels, strict=True))
        query, key = (own_heads(x, self.spec.key_heads, self.context.layout) for x in (query, key))
        by_head = (*key.shape[:3], -1)
        is_token = (segment_ids[:, self._reach :] != 0)[..., None]  # Padding neither decays the state nor writes to it.
        return Tokens(
            _with_length(query, self.spec.key_size**-0.5),
            _with_length(key, 1.0),
            value.reshape(*by_head, self.spec.value_size),
            *(jnp.where(is_token, gate, 0).reshape(by_head) for gate in gates),
        )

    def _in_chunks(self, tokens: Tokens, starts_BL: jax.Array, state_BHGKV: jax.Array) -> tuple[jax.Array, jax.Array]:
        # XLA's own products of bfloat16 are the slower on a CPU.
        operand_type = jnp.float32 if self.context.layout.target.is_host else jnp.dtype(self.context.dtype)
        return delta_rule.in_chunks(tokens, starts_BL, state_BHGKV, operand_type)

    def _empty_state(self, tokens: Tokens) -> jax.Array:
        rows, _, *heads, value_size = tokens.value_BLHGV.shape
        return jnp.zeros((rows, *heads, self.spec.key_size, value_size))

    def _across_shards(self, tokens: Tokens, starts_BL: jax.Array) -> jax.Array:
        """A shard's outputs and last state are affine in its first state, so no shard need wait for another.

        Each runs on a wider state that starts as [0 | identity], with zeros for the further values. The first part
        then gives the constant, and the second the factor. Only those of the last states travel.
        """
        axes = self.context.layout.context_axes
        empty = self._empty_state(tokens)
        *leading, key_size, value_size = empty.shape
        wide_state = jnp.concatenate([empty, jnp.broadcast_to(jnp.eye(key_size), (*leading, key_size, key_size))], -1)
        wide_values = jnp.pad(tokens.value_BLHGV, [(0, 0)] * 4 + [(0, key_size)])
        wide_read, wide_last = self._in_chunks(tokens._replace(value_BLHGV=wide_values), starts_BL, wide_state)

        def pass_through(state: jax.Array, wide: jax.Array) -> tuple[jax.Array, jax.Array]:
            return wide[..., :value_size] + jnp.matmul(wide[..., value_size:], state, precision="highest"), state

        _, firsts = jax.lax.scan(pass_through, empty, jax.lax.all_gather(wide_last, axes))
        own_first = firsts[jax.lax.axis_index(axes)]
        inherited = jnp.einsum("blhgk,bhgkv->blhgv", wide_read[..., value_size:], own_first, precision="highest")
        return wide_read[..., :value_size] + inherited

    def _output(self, read_BLHGV: jax.Array, x_BLD: jax.Array) -> jax.Array:
        read = checkpoint_name(read_BLHGV.astype(x_BLD.dtype), "context")
        gate = project(self.context, x_BLD, self.gate)
        return project(
            self.context, _gated(rms_norm(self.context, read, self.out_norm).reshape(gate.shape), gate), self.out
        )

    # ---- Planning

    def check_layout(self, layout: Layout, length: int) -> None:
        require_whole_heads("gdn_num_value_heads", self.spec.value_heads, layout)
        shards = layout.size(layout.context_axes)
        if shards > 1 and length // shards < self._reach:
            raise InputError(
                f"Context parallelism over {shards} devices leaves each fewer tokens than the convolution of "
                f"gdn_conv_kernel_dim={self.spec.taps} looks back."
            )

    def multiply_adds(self, length: int, window: int) -> float:
        spec = self.spec
        in_state = delta_rule.multiply_adds(spec.key_size, spec.value_size)
        in_gates = 2 * spec.width
        channels = 2 * spec.key_heads * spec.key_size + spec.value_heads * spec.value_size
        return spec.value_heads * (in_state + in_gates) + spec.taps * channels

    def footprint(self, layout: Layout, length: int, item_bytes: int) -> Footprint:
        key_size = self.spec.key_size
        value_size = self.spec.value_size
        value_heads = self.spec.value_heads // layout.size(layout.tensor_axes)
        key_heads = heads_on_a_shard(self.spec.key_heads, layout)
        keys = key_heads * key_size * item_bytes
        values = value_heads * value_size * item_bytes
        saved = dict(zip((*_PROJECTIONS, "context"), (keys, keys, values, values), strict=True))
        saved |= {"convolved": 2 * keys + values, "gate, normed and gated": 3 * values}

        # Across shards the values are wider by the key size, and their outputs are kept in float32.
        width = value_size + key_size * bool(layout.context_axes)
        kept, gradients = delta_rule.backward_bytes(key_size, width, item_bytes, layout.target.lanes)
        kept += 4 * width * bool(layout.context_axes)
        tokens = length // layout.size(layout.context_axes)
        padded = tokens + -tokens % min(delta_rule.CHUNK, tokens)
        saved["chunks"] = value_heads * kept * padded // tokens
        working = sum(saved.values()) + value_heads * gradients * padded // tokens

        received = value_heads * key_size * width * 4 // tokens
        state = 4 * (value_heads * key_size * value_size + self._reach * (2 * keys + values) // item_bytes)
        cached = -(-SLOTS_OF_A_TEXT * state // length)
        # In float32: the input of the gates, and for each head of keys its queries, its keys and two squares.
        residuals = 4 * (self.spec.width + 2 * key_heads * (key_size + delta_rule.CHUNK))
        return Footprint(saved, working, gathered=received, received=received, cached=cached, residuals=residuals)


@recomputed
def _convolved(x_BLC: jax.Array, kernel: jax.Array, segment_ids_BL: jax.Array) -> jax.Array:
    """Convolves each channel by itself, within each document. The result lacks the first taps - 1 tokens."""
    taps = len(kernel)
    length = x_BLC.shape[1] - taps + 1
    own_ids = segment_ids_BL[:, taps - 1 :]
    total = jnp.zeros((), jnp.float32)
    for tap in range(taps):
        is_seen = segment_ids_BL[:, tap : tap + length] == own_ids
        total += jnp.where(is_seen[..., None], x_BLC[:, tap : tap + length], 0) * kernel[tap]
    return jax.nn.silu(total).astype(x_BLC.dtype)


@recomputed
def _with_length(x: jax.Array, length: float) -> jax.Array:
    precise = x.astype(jnp.float32)
    return (precise * length * jax.lax.rsqrt(jnp.sum(precise**2, -1, keepdims=True) + _UNIT_EPSILON)).astype(x.dtype)


@recomputed
def _gated(x: jax.Array, gate: jax.Array) -> jax.Array:
    return (x * jax.nn.silu(gate.astype(jnp.float32))).astype(x.dtype)
