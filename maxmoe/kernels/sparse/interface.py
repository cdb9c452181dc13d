"""The interface of the kernels of sparse attention. Training and the generation engine call the same ones.

Axes: T tokens, H query heads, G key heads, C the places of a token's list, N pages, R the rows of a page, and W the
width of an entry. Tokens may also come as [batch, length], which the public methods flatten.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxmoe.kernels.paged.interface import NO_SCORE, Softmax, first_peaks


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Keys:
    """A table of entries, and for each token the list of those that it sees.

    An entry stands for `rate` tokens, and lies in the page of the last of them. Think of all `pages` as one run of
    tokens: a token's entry number c then ends at `bases + (c + 1) x rate - 1` of that run. The token sees entries 0 to
    `counts - 1`, or else the first `counts` of those that are `listed`. Whatever else the table holds, even NaN,
    reaches no result.
    """

    entries_NGRW: Any
    pages: Any
    bases: Any
    counts: Any
    listed: Any
    rate: int = dataclasses.field(metadata={"static": True})
    page_tokens: int = dataclasses.field(metadata={"static": True})
    most: int = dataclasses.field(metadata={"static": True})  # No count is larger. It is the length C of a list.

    def by_token(self, function: Callable[[jax.Array], jax.Array]) -> "Keys":
        """Applies a function to each array that has a part for each token."""
        bases, counts, listed = jax.tree.map(function, (self.bases, self.counts, self.listed))
        return dataclasses.replace(self, bases=bases, counts=counts, listed=listed)

    def only(self, listed: jax.Array, counts: jax.Array | None = None) -> "Keys":
        """Narrows each token's entries to a list, which by default is full unless the token has fewer entries."""
        most = listed.shape[-1]
        counts = jnp.minimum(self.counts, most) if counts is None else counts
        return dataclasses.replace(self, listed=listed, counts=counts, most=most)

    def last(self, count: int) -> "Keys":
        """Narrows each token's entries to a window of the newest. A count of 0 leaves them all."""
        if not 0 < count < self.most:
            return self
        passed = jnp.maximum(self.counts - count, 0)
        return dataclasses.replace(self, bases=self.bases + passed * self.rate, counts=self.counts - passed, most=count)

    def is_seen(self) -> jax.Array:
        """Says which places of each token's list hold an entry."""
        return jnp.arange(self.most) < self.counts[..., None]

    def place_of(self, bases: jax.Array, numbers: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Gives the index into `pages` and the row of some entries."""
        ends = bases + (numbers + 1) * self.rate - 1
        within = jax.lax.rem(ends, jnp.int32(self.page_tokens))
        return jax.lax.div(ends, jnp.int32(self.page_tokens)), jax.lax.div(within, jnp.int32(self.rate))


class Values(NamedTuple):
    """Where the value lies in an entry, which starts with the key. The two may overlap."""

    start: int
    size: int


class Attended(NamedTuple):
    """The results of attention. Only `out_THV` has a gradient."""

    out_THV: jax.Array
    log_sums_TH: jax.Array
    peaks_TH: jax.Array  # The largest score.
    shares_TC: jax.Array | None  # If asked for, the probability of each place of the last table, summed over heads.


class Incoming(NamedTuple):
    """What the backward pass of attention is given."""

    dout_THV: jax.Array
    log_sums_TH: jax.Array
    offsets_TH: jax.Array  # Each head's result times its gradient.


@dataclass(frozen=True)
class SparseKernel:
    """Attention to listed keys, and the indexer's scores. A subclass supplies the last five methods.

    The indexer's score of a key is the sum over its heads of weight x relu(query . key).
    """

    def attend(
        self, query_BLHK: jax.Array, tables: Sequence[Keys], values: Values, sinks_H: Any, with_shares: bool = False
    ) -> Attended:
        """Takes one softmax over the keys of all tables. The queries are scaled already."""
        sinks_H = first_peaks(sinks_H, query_BLHK.shape[2])
        tables = [keys.by_token(_flat) for keys in tables]
        out, *others = _attend(self, values, with_shares, _flat(query_BLHK), tables, sinks_H)
        found = Attended._make([out, *jax.lax.stop_gradient(others)])
        return jax.tree.map(lambda x: x.reshape(*query_BLHK.shape[:2], *x.shape[1:]), found)

    def scores(self, query_BLHD: jax.Array, weights_BLH: jax.Array, keys: Keys) -> jax.Array:
        """Gives the indexer's score of each place in float32, and 0 where there is no entry."""
        flat = _scores(self, _flat(query_BLHD), _flat(weights_BLH).astype(jnp.float32), keys.by_token(_flat))
        return jnp.where(keys.is_seen(), flat.reshape(*keys.counts.shape, -1), 0)

    def top_k(self, query_BLHD: jax.Array, weights_BLH: jax.Array, keys: Keys, count: int) -> jax.Array:
        """Lists the numbers of each token's best entries in rising order, and then 0s. The earlier one wins a tie."""
        count = min(count, keys.most)
        if count == keys.most:
            listed = jnp.arange(count)
        else:
            operands = jax.lax.stop_gradient((_flat(query_BLHD), _flat(weights_BLH).astype(jnp.float32), keys))
            listed = self.select(*operands[:2], operands[2].by_token(_flat), count).reshape(*keys.counts.shape, -1)
        return jnp.where(jnp.arange(count) < keys.counts[..., None], listed, 0)

    def describe(self) -> str:
        raise NotImplementedError

    # In these, a place that holds no entry may get any value. Gradients may have any float type.

    def forward(
        self, query_THK: jax.Array, tables: list[Keys], values: Values, sinks_H: jax.Array, with_shares: bool
    ) -> Attended:
        raise NotImplementedError

    def backward(
        self, query_THK: jax.Array, tables: list[Keys], values: Values, incoming: Incoming
    ) -> tuple[jax.Array, list[jax.Array]]:
        """Gives the gradients of the queries and of each table's entries."""
        raise NotImplementedError

    def scores_forward(self, query_THD: jax.Array, weights_TH: jax.Array, keys: Keys) -> jax.Array:
        raise NotImplementedError

    def scores_backward(
        self, query_THD: jax.Array, weights_TH: jax.Array, keys: Keys, incoming_TC: jax.Array
    ) -> Sequence[jax.Array]:
        """Gives the gradients of the queries, the weights and the entries."""
        raise NotImplementedError

    def select(self, query_THD: jax.Array, weights_TH: jax.Array, keys: Keys, count: int) -> jax.Array:
        raise NotImplementedError


def empty_softmax(*heads: int) -> Softmax:
    """Gives the softmax over no key, without any sum of values."""
    return Softmax(jnp.full((*heads, 1), NO_SCORE, jnp.float32), jnp.ones((*heads, 1)), jnp.zeros(()))


def with_sinks(softmax: Softmax, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Ends a softmax. It gives the factor that turns its weighted values into the result, and the log of its sum."""
    peak = jnp.maximum(softmax.peak, sinks)
    fading = jnp.exp(softmax.peak - peak)
    total = softmax.total * fading + jnp.exp(sinks - peak)
    return fading / total, peak + jnp.log(total)


def _flat(x: jax.Array) -> jax.Array:
    return jax.lax.collapse(x, 0, 2)


def _as_gradient(keys: Keys, of_entries: jax.Array) -> Keys:
    cast = of_entries.astype(keys.entries_NGRW.dtype)
    return dataclasses.replace(keys, entries_NGRW=cast, pages=None, bases=None, counts=None, listed=None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _attend(
    kernel: SparseKernel, values: Values, with_shares: bool, query: jax.Array, tables: list[Keys], sinks: jax.Array
) -> Attended:
    out, log_sums, peaks, shares = kernel.forward(query, tables, values, sinks, with_shares)
    shares = None if shares is None else jnp.where(tables[-1].is_seen(), shares, 0)
    return Attended(out.astype(query.dtype), log_sums, peaks, shares)


def _attend_forward(kernel: SparseKernel, values: Values, with_shares: bool, *inputs: Any) -> tuple[Attended, Any]:
    found = jax.tree.map(lambda x: checkpoint_name(x, "context"), _attend(kernel, values, with_shares, *inputs))
    return found, (*inputs, found.out_THV, found.log_sums_TH)


def _attend_backward(kernel: SparseKernel, values: Values, _: bool, kept: Any, incoming: Attended) -> tuple[Any, ...]:
    query, tables, sinks, out, log_sums = kept
    offsets = jnp.sum(out.astype(jnp.float32) * incoming.out_THV.astype(jnp.float32), axis=-1)
    of_query, of_entries = kernel.backward(query, tables, values, Incoming(incoming.out_THV, log_sums, offsets))
    of_sinks = -jnp.sum(jnp.exp(sinks - log_sums) * offsets, axis=0)
    return of_query.astype(query.dtype), list(map(_as_gradient, tables, of_entries)), of_sinks


_attend.defvjp(_attend_forward, _attend_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(kernel: SparseKernel, query: jax.Array, weights: jax.Array, keys: Keys) -> jax.Array:
    return kernel.scores_forward(query, weights, keys)


def _scores_backward(kernel: SparseKernel, kept: tuple[jax.Array, jax.Array, Keys], incoming: jax.Array) -> Any:
    query, weights, keys = kept
    of_query, of_weights, of_entries = kernel.scores_backward(query, weights, keys, incoming)
    return of_query.astype(query.dtype), of_weights, _as_gradient(keys, of_entries)


_scores.defvjp(lambda kernel, *inputs: (_scores(kernel, *inputs), inputs), _scores_backward)


def over_blocks(function: Callable[[Any, Any], tuple[Any, Any]], carry: Any, by_token: Any, size: int) -> Any:
    """Scans over blocks of tokens, which the arrays of `by_token` have as their first axis. It pads with zeros."""
    count = len(jax.tree.leaves(by_token)[0])
    if count <= size:
        return function(carry, by_token)

    def cut(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, -count % size), *[(0, 0)] * (x.ndim - 1)]).reshape(-1, size, *x.shape[1:])

    carry, results = jax.lax.scan(function, carry, jax.tree.map(cut, by_token))
    return carry, jax.tree.map(lambda x: _flat(x)[:count], results)


def lists_of(keys: Keys) -> tuple[Any, Any, Any]:
    """Gives the arrays that have a part for each token, for `over_blocks`."""
    return keys.bases, keys.counts, keys.listed


def with_lists(keys: Keys, lists: tuple[Any, Any, Any]) -> Keys:
    """Undoes `lists_of`."""
    return dataclasses.replace(keys, bases=lists[0], counts=lists[1], listed=lists[2])
