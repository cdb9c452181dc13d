"""DeepSeek's multi-head latent attention (MLA, arXiv:2405.04434)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.sections.architecture import RopeConfig
from maxmoe.config.specs.mixers import LatentSpec
from maxmoe.model.layers import rope
from maxmoe.model.layers.basic import project, rms_norm, scaled
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.mixers.attention import Attention, Entries, split_heads
from maxmoe.model.layers.tuned import Adapted, unadapted
from maxmoe.model.layers.weights import bias, matrix, norm_scale

_LATENT_EPSILON = 1e-6  # DeepSeek's code does not pass its configured one to these norms.


class LatentAttention(Attention):
    """Attention whose keys and values expand from one small latent, beside one rotated key that all heads share."""

    spec: LatentSpec

    def __init__(self, context: Context, spec: LatentSpec) -> None:
        super().__init__(context, spec)
        self.plain_size = spec.sizes.key - spec.sizes.rotary  # RoPE leaves this part of each head alone.
        queries = spec.query_heads * spec.sizes.key
        if spec.query_rank:
            self.query_down = matrix(spec.width, spec.query_rank, ("embed_attn", "q_lora_up_proj"))
            self.query_down_bias = bias((spec.query_rank,), (None,), spec.has_bias)
            self.query_norm = norm_scale(spec.query_rank, spec.has_zero_centered_norms)
            self.query = matrix(spec.query_rank, queries, ("q_lora", "q_heads"))
        else:
            self.query = matrix(spec.width, queries, ("embed_attn", "q_heads"))
        compressed = spec.kv_rank + spec.sizes.rotary
        self.kv_down = matrix(spec.width, compressed, ("embed_attn", "kv_lora_up_proj"))
        self.kv_down_bias = bias((compressed,), (None,), spec.has_bias)
        self.kv_norm = norm_scale(spec.kv_rank, spec.has_zero_centered_norms)
        expanded = spec.query_heads * (self.plain_size + spec.sizes.value)
        self.kv_up = matrix(spec.kv_rank, expanded, ("kv_lora", "kv_heads"))

    def query_input(self, x_BLD: jax.Array) -> jax.Array:
        if not self.spec.query_rank:
            return x_BLD
        compressed = project(self.context, x_BLD, self.query_down, self.query_down_bias)
        return rms_norm(self.context, checkpoint_name(compressed, "query_wa_proj"), self.query_norm, _LATENT_EPSILON)

    def inputs(self, x_BLD: jax.Array, positions_BL: jax.Array, rotation: RopeConfig) -> tuple[jax.Array, Entries]:
        context = self.context
        query = split_heads(project(context, self.query_input(x_BLD), self.query), self.spec.sizes.key)
        query_plain, query_rotary = jnp.split(query, [self.plain_size], axis=-1)
        query = jnp.concatenate([query_plain, rope.rotate(rotation, query_rotary, positions_BL)], axis=-1)

        compressed = checkpoint_name(project(context, x_BLD, self.kv_down, self.kv_down_bias), "kv_wa_proj")
        latent, key_rotary = jnp.split(compressed[:, :, None], [self.spec.kv_rank], axis=-1)
        entries = (
            rms_norm(context, latent, self.kv_norm, _LATENT_EPSILON),
            rope.rotate(rotation, key_rotary, positions_BL),
        )
        return scaled(query, self.spec.sizes.key**-0.5 * rotation.latent_score_scale), entries

    def keys_and_values(self, entries: Entries) -> Entries:
        latent, key_rotary = entries
        expanded = split_heads(
            project(self.context, latent[:, :, 0], self.kv_up), self.plain_size + self.spec.sizes.value
        )
        key_plain, value = jnp.split(expanded, [self.plain_size], axis=-1)
        return jnp.concatenate([key_plain, jnp.repeat(key_rotary, key_plain.shape[2], axis=2)], axis=-1), value

    def for_entries(self, query_THK: jax.Array) -> jax.Array:
        """Attends in the latent space: the expansion moves to the query and the result, and the entries need none."""
        query_plain, query_rotary = jnp.split(query_THK, [self.plain_size], axis=-1)
        query_latent = self._through_kv_up(query_plain, "thk", "thc", slice(self.plain_size))
        return jnp.concatenate([query_latent, query_rotary], axis=-1)

    def from_entries(self, attended_THV: jax.Array) -> jax.Array:
        return self._through_kv_up(attended_THV, "thc", "thk", slice(self.plain_size, None))

    def _through_kv_up(self, x: jax.Array, axes: str, result_axes: str, columns: slice) -> jax.Array:
        """Multiplies by some columns of each head of kv_up, whose axes are chk: the latent, the head and the column."""

        def by_head(matrix: jax.Array) -> jax.Array:
            return split_heads(matrix, self.plain_size + self.spec.sizes.value)[..., columns]

        product = functools.partial(jnp.einsum, f"{axes},chk->{result_axes}", x, by_head(unadapted(self.kv_up)[...]))
        if not isinstance(self.kv_up, Adapted):
            return product()
        # Merged into a bfloat16 matrix, or added to a rounded product, a small adapter would be rounded away.
        factors = self.kv_up.lora_a[...], by_head(self.kv_up.lora_b[...])
        # Left to itself, einsum would order the two products by the number of tokens, and so round a token otherwise.
        order: list[tuple[int, ...]] = [(0, 1 if "c" in axes else 2), (0, 1)]
        change = scaled(jnp.einsum(f"{axes},cr,rhk->{result_axes}", x, *factors, optimize=order), self.kv_up.scale)
        return (product(preferred_element_type=jnp.float32) + change).astype(x.dtype)

    def logit_shares(self) -> dict[str, np.ndarray]:
        """All heads share the rotated key, so the query's rotated part takes the whole factor. Values take none."""
        query = np.repeat([0.5, 1], [self.plain_size, self.spec.sizes.rotary])
        kv_up = np.repeat([0.5, 0], [self.plain_size, self.spec.sizes.value])
        return {name: np.tile(x, (self.spec.query_heads, 1)) for name, x in [("query", query), ("kv_up", kv_up)]}

    def compressed_sizes(self) -> dict[str, int]:
        return {"query_wa_proj": self.spec.query_rank, "kv_wa_proj": self.spec.kv_rank + self.spec.sizes.rotary}
