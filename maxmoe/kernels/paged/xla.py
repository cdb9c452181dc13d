"""Paged attention in plain XLA. It runs anywhere, and gathers one page for every token at a time."""

import jax
import jax.numpy as jnp

from maxmoe.kernels.paged.interface import (
    PagedShape,
    PagedTexts,
    Softmax,
    first_peaks,
    first_visible,
    is_visible,
    texts_of_tokens,
)


def attend_in_xla(
    query_THK: jax.Array, pool_NGPW: jax.Array, texts: PagedTexts, shape: PagedShape, sinks_H: jax.Array | None
) -> jax.Array:
    tokens, heads, key_size = query_THK.shape
    _, key_heads, page_size, _ = pool_NGPW.shape
    text_T, positions_T = texts_of_tokens(texts, tokens)
    first_pages_T = first_visible(positions_T, shape.window) // page_size
    query_TGRK = query_THK.reshape(tokens, key_heads, -1, key_size)
    precision = "highest" if query_THK.dtype == jnp.float32 else None

    def product(equation: str, first: jax.Array, second: jax.Array) -> jax.Array:
        return jnp.einsum(equation, first, second, precision=precision, preferred_element_type=jnp.float32)

    def add_page(step: jax.Array, softmax: Softmax) -> Softmax:
        pages_T = first_pages_T + step
        entries = pool_NGPW[texts.table[texts.starts_S[text_T] + pages_T]]
        key_positions_TP = pages_T[:, None] * page_size + jnp.arange(page_size)
        is_seen_TP = is_visible(key_positions_TP, positions_T[:, None], shape.window)
        entries = jnp.where(is_seen_TP[:, None, :, None], jax.lax.bitcast_convert_type(entries, query_THK.dtype), 0)
        scores = product("tgrk,tgpk->tgrp", query_TGRK, entries[..., :key_size])
        softmax, weights = softmax.after(scores, is_seen_TP[:, None, None], shape.soft_cap)
        values = entries[..., shape.value_start : shape.value_start + shape.value_size]
        added = product("tgrp,tgpv->tgrv", weights.astype(values.dtype), values)
        return softmax._replace(weighted=softmax.weighted + added)

    rows = query_TGRK.shape[:3]
    peaks = jnp.broadcast_to(first_peaks(sinks_H, heads).reshape(key_heads, -1, 1), (*rows, 1))
    start = Softmax(peaks, jnp.ones_like(peaks), jnp.zeros((*rows, shape.value_size)))
    softmax = jax.lax.fori_loop(0, jnp.max(positions_T // page_size + 1 - first_pages_T), add_page, start)
    return (softmax.weighted / softmax.total).reshape(tokens, heads, -1).astype(query_THK.dtype)
