"""What the generation engine and a mixer know of each other: the new tokens of a step, and the two kinds of cache.

Attention keeps an entry for every token, in pages. A recurrent mixer keeps one state for a whole text, in a slot.
The engine decides which page or slot is whose, and a mixer reads and writes its own pool of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.kernels.paged.interface import PagedAttention, PagedTexts, texts_of_tokens
from maxmoe.kernels.sparse.interface import Keys
from maxmoe.model.layers.past import Past, Pooling, members_of
from maxmoe.parallel.layout import Layout

# One layer's cache on one device: an array of pages, or a tree of arrays with a leading axis of slots.
Pool = Any
# From a recurrent mixer's inputs as [texts, length, ...], which of those are tokens, and each text's state, this gives
# the outputs as [texts, length, ...] and the states after the last token. Padding follows the tokens.
Advance = Callable[[Any, jax.Array, Any], tuple[jax.Array, Any]]

SLOTS_OF_A_TEXT = 3  # The engine keeps its state, and a snapshot each of its prompt and its completion.
_TOKENS_OF_A_PIECE = 64


class TokenEntries(NamedTuple):
    """The cache of a mixer that keeps [heads, width] numbers of every token, in the model's type."""

    heads: int
    width: int
    window: int | None = None  # Only so many last tokens are read, or all with 0. By default it is the layer's window.
    rate: int = 1  # One entry stands for this many tokens.

    def rows(self, page_size: int) -> int:
        """Counts the entries of a page."""
        return -(-page_size // self.rate)


class RecurrentState(NamedTuple):
    """The cache of a mixer that keeps one state of a text: a tree of `jax.ShapeDtypeStruct`. It starts as zeros."""

    shapes: Any


# A mixer that works through `Past` has any number of caches, by the names that it uses there.
NamedCaches = dict[str, TokenEntries]


class NewTokens(NamedTuple):
    """The tokens that one step of the engine adds to its texts. They lie text after text, and padding comes last."""

    positions_T: jax.Array
    is_token_T: jax.Array
    texts: PagedTexts  # A recurrent mixer has no page table.
    # The page or the slot that each token writes. Padding has a number past the pool's end.
    writes_T: jax.Array
    reads_T: jax.Array  # For a recurrent mixer, the slot that holds the state before each token.
    attend: PagedAttention
    is_batch_invariant: bool  # If so, a token's bits must not depend on the other tokens of the step.


def write_entries(pool_NGPW: jax.Array, entries_TGW: jax.Array, tokens: NewTokens) -> jax.Array:
    """Puts the new tokens' entries into their pages. A CPU's pool holds their bits as integers."""
    stored = jax.lax.bitcast_convert_type(entries_TGW, pool_NGPW.dtype)
    return pool_NGPW.at[tokens.writes_T, :, tokens.positions_T % pool_NGPW.shape[2]].set(stored, mode="drop")


def pooled_caches(name: str, size: int, width: int, rate: int, span: int) -> NamedCaches:
    """Declares the two caches that `Past.pooled` uses, for members of this size and entries of this width."""
    return {name: TokenEntries(1, width, window=0, rate=rate), members_of(name): TokenEntries(1, size, window=span)}


class InPages(Past):
    """The earlier tokens of the texts of one step of the engine. It adds the new tokens to `pools`.

    `tokens` has the places in each cache, and no text is longer than `longest`.
    """

    def __init__(
        self, layout: Layout, tokens: dict[str, NewTokens], pools: dict[str, Pool], page_size: int, longest: int
    ) -> None:
        any_tokens = next(iter(tokens.values()))
        super().__init__(layout, any_tokens.positions_T[None])
        self.pools = dict(pools)
        self._tokens = tokens
        self._page_size = page_size
        self._longest = longest
        self._texts = len(any_tokens.texts.counts_S)
        self._text_T, positions_T = texts_of_tokens(any_tokens.texts, len(any_tokens.positions_T))
        self._counts_T = positions_T + 1

    def _keys(self, name: str, rate: int = 1) -> Keys:
        texts = self._tokens[name].texts
        bases = texts.starts_S[self._text_T][None] * self._page_size
        most = max(self._longest // rate, 1)
        return Keys(
            self.pools[name], texts.table, bases, self._counts_T[None] // rate, None, rate, self._page_size, most
        )

    def entries(self, name: str, entries_BLGW: jax.Array) -> Keys:
        self.pools[name] = write_entries(self.pools[name], entries_BLGW[0], self._tokens[name])
        return self._keys(name)

    def _before(
        self, name: str, x_1TC: jax.Array, places_N: jax.Array, distances: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Gives what lies so far before some of the new tokens, as [places, distances, size], and whether it exists."""
        keys = self.entries(name, x_1TC[:, :, None])
        positions = self._counts_T[places_N, None] - 1 - distances
        pages, rows = keys.place_of(keys.bases[0, places_N, None], jnp.maximum(positions, 0))
        found = jax.lax.bitcast_convert_type(keys.entries_NGRW[keys.pages[pages], 0, rows], x_1TC.dtype)
        return jnp.where(positions[..., None] >= 0, found, 0), positions >= 0

    def recent(self, name: str, x_BLC: jax.Array, distances: Sequence[int]) -> list[jax.Array]:
        found, _ = self._before(name, x_BLC, jnp.arange(x_BLC.shape[1]), jnp.array(distances))
        return list(jnp.unstack(found[None], axis=2))

    def pooled(self, name: str, x_BLC: jax.Array, rate: int, span: int, pooling: Pooling) -> Keys:
        count = x_BLC.shape[1]
        is_end_T = (self._counts_T > 0) & (self._counts_T % rate == 0)
        most_ends = min(count, count // rate + self._texts)
        ends_N = jnp.argsort(~is_end_T, stable=True)[:most_ends]
        members, exists = self._before(members_of(name), x_BLC, ends_N, span - 1 - jnp.arange(span))
        positions_N = self.positions_BL[0, ends_N]
        entries = pooling(members[None], exists.at[:, -1].set(True)[None], positions_N[None] + 1 - rate)[0]
        pool = self.pools[name]
        pages_N = jnp.where(is_end_T[ends_N], self._tokens[name].writes_T[ends_N], len(pool))
        stored = jax.lax.bitcast_convert_type(entries, pool.dtype)
        self.pools[name] = pool.at[pages_N, 0, positions_N % self._page_size // rate].set(stored, mode="drop")
        return self._keys(name, rate)


def run_recurrent(advance: Advance, inputs_T: Any, tokens: NewTokens, pool: Pool) -> tuple[jax.Array, Pool]:
    """Runs a recurrent mixer over the new tokens, from and to the slots that the engine has named.

    `inputs_T` is a tree of arrays with a row for each token. For batch invariance, tokens go one at a time. Otherwise
    the first new tokens of all texts go together, and the others in pieces.
    """
    count = len(tokens.positions_T)
    length = 1 if tokens.is_batch_invariant else min(count, _TOKENS_OF_A_PIECE)

    def run(places_BL: jax.Array, is_token_BL: jax.Array, carry: tuple[jax.Array, Pool]) -> tuple[jax.Array, Pool]:
        outputs_T, pool = carry
        first_B = places_BL[:, 0]
        is_start_B = tokens.positions_T[first_B] == 0

        def read(slots: jax.Array) -> jax.Array:
            return jnp.where(is_start_B.reshape(-1, *[1] * (slots.ndim - 1)), 0, slots[tokens.reads_T[first_B]])

        outputs, states = advance(jax.tree.map(lambda x: x[places_BL], inputs_T), is_token_BL, jax.tree.map(read, pool))
        writes_B = jnp.where(is_token_BL[:, 0], tokens.writes_T[first_B], jnp.iinfo(jnp.int32).max)
        pool = jax.tree.map(lambda slots, new: slots.at[writes_B].set(new, mode="drop"), pool, states)
        return outputs_T.at[jnp.where(is_token_BL, places_BL, count)].set(outputs, mode="drop"), pool

    one_token = jax.tree.map(lambda x: x[None, :1], inputs_T), jnp.ones((1, 1), bool)
    output = jax.eval_shape(advance, *one_token, jax.tree.map(lambda slots: slots[:1], pool))[0]
    carry = jnp.zeros((count, *output.shape[2:]), output.dtype), pool
    is_due_T = tokens.is_token_T
    if not tokens.is_batch_invariant:
        counts_S = tokens.texts.counts_S
        firsts_S = jnp.cumsum(counts_S) - counts_S
        carry = run(firsts_S[:, None], counts_S[:, None] > 0, carry)
        is_due_T = is_due_T.at[firsts_S].set(False, mode="drop")
    next_due = jnp.append(jax.lax.cummin(jnp.where(is_due_T, jnp.arange(count), count), reverse=True), count)

    def run_piece(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        """A piece is a run of tokens that write the same slot, and so belong to the same text."""
        first, carry = state
        places_L = first + jnp.arange(length)
        is_token_L = (places_L < count) & (tokens.writes_T[places_L] == tokens.writes_T[first])
        return next_due[first + is_token_L.sum()], run(places_L[None], is_token_L[None], carry)

    return jax.lax.while_loop(lambda state: state[0] < count, run_piece, (next_due[0], carry))[1]
