"""What a token can know of the earlier tokens of its text. A mechanism that asks this way is written only once.

In training those tokens lie in the same row, perhaps on other devices. In generation they lie in the engine's pages:
see `mixers/cache.py`. All arrays are [rows, length, ...], with the tokens of all tensor-parallel peers.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from maxmoe.kernels.attention.shards import balanced, unbalanced
from maxmoe.kernels.attention.visibility import Visibility
from maxmoe.kernels.sparse.interface import Keys
from maxmoe.parallel.collectives import gather, own_part
from maxmoe.parallel.layout import Layout

# From the members of each run as [rows, runs, span, size], which of them exist, and the position at which each run
# starts, this gives the runs' entries as [rows, runs, width].
Pooling = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
# From each token's queries, the weights of their heads and its keys, this gives its list of the best ones.
Choose = Callable[[jax.Array, jax.Array, Keys], jax.Array]


class Past:
    """The earlier tokens of each token's text. Each `name` is that of a cache which the caller has declared."""

    def __init__(self, layout: Layout, positions_BL: jax.Array) -> None:
        self.layout = layout
        self.positions_BL = positions_BL

    def entries(self, name: str, entries_BLGW: jax.Array) -> Keys:
        """Takes each token's entry, and lets it see its own and all earlier ones."""
        raise NotImplementedError

    def recent(self, name: str, x_BLC: jax.Array, distances: Sequence[int]) -> list[jax.Array]:
        """Gives the value that lies each of these distances back, or 0 before the start of the text."""
        raise NotImplementedError

    def pooled(self, name: str, x_BLC: jax.Array, rate: int, span: int, pooling: Pooling) -> Keys:
        """Makes an entry of each whole run of `rate` tokens, and lets a token see those that have ended.

        The members of a run are its last `span` tokens. The cache of those has the name `members_of(name)`.
        """
        raise NotImplementedError

    def chosen(self, choose: Choose, query_BLHD: jax.Array, weights_BLH: jax.Array, keys: Keys) -> jax.Array:
        """Calls `choose` so that each tensor-parallel peer does a part of the work."""
        axes = self.layout.tensor_axes

        def own(x: jax.Array) -> jax.Array:
            return own_part(x, 1, axes)

        return gather(choose(own(query_BLHD), own(weights_BLH), keys.by_token(own)), ((), axes))


def members_of(name: str) -> str:
    return f"members of {name}"


class InRows(Past):
    """The earlier tokens of packed rows. Each context shard's piece of a row is one page of a table."""

    def __init__(self, layout: Layout, positions_BL: jax.Array, segment_ids_BS: jax.Array) -> None:
        super().__init__(layout, positions_BL)
        self._axes = layout.context_axes
        self._rows, self._length = segment_ids_BS.shape
        self._piece = positions_BL.shape[1]
        firsts_BL, ends_BL = jnp.unstack(Visibility(segment_ids_BS, self._axes).ranges(), axis=-1)
        self._bases_BL = firsts_BL + self._length * jnp.arange(self._rows)[:, None]
        # The tokens of its text up to each token, and none for padding.
        self._counts_BL = jnp.where(own_part(segment_ids_BS, 1, self._axes) != 0, ends_BL - firsts_BL, 0)

    def _keys(self, entries_BLGW: jax.Array, rate: int) -> Keys:
        by_page = gather(entries_BLGW.swapaxes(1, 2), (self._axes,))
        pages = jnp.arange(len(by_page)).reshape(-1, self._rows).T.ravel()
        most = max(self._length // rate, 1)
        return Keys(by_page, pages, self._bases_BL, self._counts_BL // rate, None, rate, self._piece, most)

    def _after_earlier_tokens(self, x_BLC: jax.Array, reach: int) -> jax.Array:
        """Puts the `reach` tokens before this piece of the row in front of it, or zeros."""
        if not self._axes or not reach:
            return jnp.pad(x_BLC, [(0, 0), (reach, 0), (0, 0)])
        tail = min(reach, self._piece)
        tails = jnp.pad(gather(x_BLC[:, -tail:], ((), self._axes)), [(0, 0), (reach, 0), (0, 0)])
        earlier = jax.lax.dynamic_slice_in_dim(tails, jax.lax.axis_index(self._axes) * tail, reach, axis=1)
        return jnp.concatenate([earlier, x_BLC], axis=1)

    def entries(self, name: str, entries_BLGW: jax.Array) -> Keys:
        return self._keys(entries_BLGW, rate=1)

    def recent(self, name: str, x_BLC: jax.Array, distances: Sequence[int]) -> list[jax.Array]:
        reach = max(distances)
        longer = self._after_earlier_tokens(x_BLC, reach)
        counts = self._counts_BL[..., None]
        return [jnp.where(counts > x, longer[:, reach - x : reach - x + self._piece], 0) for x in distances]

    def pooled(self, name: str, x_BLC: jax.Array, rate: int, span: int, pooling: Pooling) -> Keys:
        # Runs end at least `rate` tokens apart, so each stretch of so many tokens holds one end at most.
        is_end_BL = (self._counts_BL > 0) & (self._counts_BL % rate == 0)
        by_stretch = jnp.pad(is_end_BL, [(0, 0), (0, -self._piece % rate)]).reshape(self._rows, -1, rate)
        ends_BN = by_stretch.argmax(axis=2) + jnp.arange(0, self._piece, rate)
        rows = jnp.arange(self._rows)[:, None]
        members = self._after_earlier_tokens(x_BLC, span - 1)[rows[..., None], ends_BN[..., None] + jnp.arange(span)]
        exists = jnp.maximum(self._counts_BL[rows, ends_BN], 1)[..., None] >= span - jnp.arange(span)
        entries = pooling(members, exists, self.positions_BL[rows, ends_BN] + 1 - rate)
        return self._keys(entries[:, :, None], rate)

    def chosen(self, choose: Choose, query_BLHD: jax.Array, weights_BLH: jax.Array, keys: Keys) -> jax.Array:
        """A later token has more keys to score, so the context shards also trade tokens, as dense attention's do."""
        halves_evenly = self._piece % 2 == 0
        if not (self._axes and self.layout.config.context_parallel_load_balance and halves_evenly):
            return super().chosen(choose, query_BLHD, weights_BLH, keys)

        def traded(x: jax.Array) -> jax.Array:
            return balanced(x, self._axes)

        listed = super().chosen(choose, traded(query_BLHD), traded(weights_BLH), keys.by_token(traded))
        return unbalanced(listed, self._axes)
