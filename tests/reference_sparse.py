"""Sparse attention, residual streams and n-gram embeddings for tests/reference.py, with masks over dense scores."""

import math
import types

import numpy as np

from tests.reference_mixers import (
    attention,
    by_head,
    in_window,
    linear,
    norm,
    rotate,
    sigmoid,
    silu,
    softmax,
    under,
    unit_rms,
)


def changed(config, **keys):
    return types.SimpleNamespace(**vars(config) | keys)


def warms_up(config):
    return config.indexer_loss_scaling_factor > 0 and not config.indexer_sparse_training


# ---- Indexers


def weighted_scores(w, x, queries, keys):
    """Is equation 1 of the DeepSeek-V3.2 report, for queries of [heads, length, size]."""
    return np.einsum("th,hts->ts", x @ w["head_weights"], np.maximum(queries @ keys.T, 0)) / math.sqrt(
        queries[:, 0].size
    )


def best(scores, has_ended, count):
    ranks = np.argsort(np.argsort(np.where(has_ended, -scores, np.inf), axis=1, kind="stable"), axis=1)
    return has_ended & (ranks < count)


def divergence(shares, scores, is_chosen):
    """Sums each query's KL divergence of the indexer's softmax from attention's shares, over the chosen keys."""
    total = 0
    for share, score, chosen in zip(shares, scores, is_chosen, strict=True):
        if chosen.any():
            target = share[chosen] / share[chosen].sum()
            total += target @ np.log(target / softmax(score[chosen]))
    return total


def token_index_scores(config, w, x):
    """Gives the scores of DeepSeek's indexer for each token, or of Qwen's for each block."""
    own = under(w, "indexer/")
    is_latent = config.attention_type == "mla"
    size = config.qk_rope_head_dim if is_latent else int(config.head_dim * config.partial_rotary_factor)
    size = min(size, config.indexer_head_dim // 2 * 2)
    config = changed(config, rope_interleave=config.indexer_rope_interleave)
    keys = x @ own["keys"]
    if block := config.index_select_block_size:
        queries = rotate(
            config, norm(config, by_head(x @ own["queries"], config.indexer_n_heads), own["query_norm"]), size
        )
        means = keys[: len(x) // block * block].reshape(1, -1, block, keys.shape[1]).mean(axis=2)
        (keys,) = rotate(config, norm(config, means, own["key_norm"]), size, block)
        return np.maximum(queries @ keys.T, 0).sum(axis=0) / math.sqrt(config.indexer_head_dim)
    source = x
    if is_latent and config.q_lora_rank:
        source = norm(config, linear(w, "query_down", x, config.attention_bias), w["query_norm"], 1e-6)
    keys = unit_rms(keys - keys.mean(axis=1, keepdims=True), 1e-6) * own["key_norm"] + own["key_norm_bias"]
    queries = rotate(config, by_head(source @ own["queries"], config.indexer_n_heads), size)
    return weighted_scores(own, x, queries, rotate(config, keys[None], size)[0])


def indexed_attention(config, w, x, text):
    """`text` carries the last indexer's choice to later layers, and collects each indexer's divergence."""
    block = config.index_select_block_size or 1
    places = np.arange(len(x))
    in_block = places[:, None] // block == np.arange(len(x) // block)
    has_ended = (np.arange(len(x) // block) + 1) * block <= places[:, None] + 1
    has_indexer = (
        not config.use_index_share or config.index_share_pattern[config.layer % len(config.index_share_pattern)] == "F"
    )
    if has_indexer:
        index_scores = token_index_scores(config, w, x)
        text.chosen = has_ended if warms_up(config) else best(index_scores, has_ended, config.indexer_topk // block)

    def narrowed(scores):
        is_in_tail = places >= (places[:, None] + 1) // block * block
        scores = np.where((text.chosen @ in_block.T) | is_in_tail, scores, -np.inf)
        if has_indexer:
            sinks = np.broadcast_to(
                w["sinks"][:, None, None] if config.attention_sink else -np.inf, (len(scores), len(x), 1)
            )
            shares = softmax(np.dstack([scores, sinks]))[..., :-1].sum(axis=0)
            text.divergences.append((config.layer, divergence(shares @ in_block, index_scores, text.chosen)))
        return scores

    return attention(config, w, x, narrowed)


# ---- Compressed attention


def rotate_last(config, x, step=1):
    size = config.qk_rope_head_dim
    return np.concatenate([x[..., :-size], rotate(config, x[..., -size:], size, step)], axis=-1)


def compressed(config, w, x, rate, overlaps):
    values = x @ w["values"]
    scores = x @ w["scores"] + w["place_scores"].T[np.arange(len(x)) % rate]
    size = len(w["norm"])
    entries = np.zeros((len(x) // rate, size))
    for number, first in enumerate(range(0, len(x) - rate + 1, rate)):
        earlier = slice(first - rate, first) if overlaps and first else slice(0)
        of_values, of_scores = (
            np.vstack([y[earlier, :size], y[first : first + rate, -size:]]) for y in (values, scores)
        )
        entries[number] = np.sum(softmax(of_scores.T) * of_values.T, axis=1)
    return rotate_last(config, norm(config, entries, w["norm"])[None], rate)[0]


def compressed_attention(config, w, x, text):
    """Runs DeepSeek-V4's attention."""
    rate = config.compress_ratios[config.layer % len(config.compress_ratios)]
    overlaps = rate == config.sparse_compress_ratio
    of_rope = {"rope_max_timescale": config.compressed_rope_max_timescale} if rate else {"rope_type": "default"}
    config = changed(config, **of_rope)
    source = norm(config, x @ w["query_down"], w["query_norm"]) if config.q_lora_rank else x
    queries = unit_rms(by_head(source @ w["query"], config.base_num_query_heads), config.normalization_layer_epsilon)
    (entries,) = rotate_last(config, norm(config, x @ w["kv_down"], w["kv_norm"])[None])
    is_chosen = np.zeros((len(x), 0), bool)
    if rate:
        entries = np.vstack([entries, compressed(config, under(w, "compressor/"), x, rate, overlaps)])
        is_chosen = (np.arange(len(x) // rate) + 1) * rate <= np.arange(len(x))[:, None] + 1
    if has_indexer := overlaps and config.use_indexer:
        own = under(w, "indexer/")
        index_queries = rotate_last(config, by_head(source @ own["queries"], config.indexer_n_heads))
        index_scores = weighted_scores(
            own, x, index_queries, compressed(config, under(own, "compressor/"), x, rate, True)
        )
        is_chosen = is_chosen if warms_up(config) else best(index_scores, is_chosen, config.indexer_topk)
    scores = rotate_last(config, queries) @ entries.T / math.sqrt(config.head_dim)
    scores = np.where(np.hstack([in_window(config, len(x)), is_chosen]), scores, -np.inf)
    weights = softmax(np.dstack([scores, np.repeat(w["sinks"][:, None], len(x), axis=1)]))[..., :-1]
    if has_indexer:
        text.divergences.append((config.layer, divergence(weights.sum(axis=0)[:, len(x) :], index_scores, is_chosen)))
    results = np.hstack(rotate_last(config, weights @ entries, step=-1))
    if groups := config.o_groups:
        results = np.hstack(
            [y @ z for y, z in zip(np.hsplit(results, groups), np.hsplit(w["out_groups"], groups), strict=True)]
        )
    return results @ w["out"]


# ---- Residual streams, as [length, streams, width]


def hyper_logits(config, w, streams):
    count = streams.shape[1]
    scales = np.repeat(w["logits/scale"], [count, count, count**2][: len(w["logits/scale"])])
    normed = unit_rms(streams.reshape(len(streams), -1), config.normalization_layer_epsilon)
    return np.hsplit(normed @ w["logits/kernel"] * scales + w["logits/offset"], [count, 2 * count])


def norm_each(config, streams, weight):
    return norm(config, streams, weight.reshape(streams.shape[1:]))


def read_streams(config, w, streams):
    count = streams.shape[1]
    if config.mhc_expansion_rate > 1:
        return np.einsum("tn,tnd->td", sigmoid(hyper_logits(config, w, streams)[0]) + config.mhc_epsilon, streams)
    normed = norm_each(config, streams, w["reader/norm"])
    gates = sigmoid(silu(normed.reshape(len(normed), -1) @ w["reader/down"] / count) @ w["reader/up"])
    return np.mean(gates.reshape(normed.shape) * normed, axis=1)


def connect_streams(config, w, streams, half):
    """Runs mHC (arXiv:2512.24880), or Qwen4's gates."""
    length, count, _ = streams.shape
    output = half(read_streams(config, w, streams))
    if config.hc_count > 1:
        gains = norm_each(config, streams, w["reader/norm"]).reshape(length, -1) @ w["gains"] / count
    else:
        _, gains, mixing = hyper_logits(config, w, streams)
        mixing = softmax(mixing.reshape(length, count, count)) + config.mhc_epsilon
        for axis in [1, *[2, 1] * (config.sinkhorn_iterations - 1)]:
            mixing /= mixing.sum(axis=axis, keepdims=True) + config.mhc_epsilon
        streams = np.einsum("tnm,tnd->tmd", mixing, streams)
    return streams + 2 * sigmoid(gains)[..., None] * output[:, None]


# ---- N-gram embeddings


def ngram_rows(spec, tokens):
    """Hashes with Python's own integers. The constants are checked against transformers' when a folder loads."""
    found = []
    for place, token in enumerate(map(int, tokens)):
        ids = [token]
        for distance in range(1, spec.longest):
            has_ended = place < distance or spec.end_id in ids[1:]
            ids.append(spec.end_id if has_ended else int(tokens[place - distance]))
        hashes = np.bitwise_xor.accumulate([x * y for x, y in zip(ids, spec.multipliers, strict=True)])[1:]
        found.append(np.repeat(hashes, len(spec.sizes) // len(hashes)) % spec.sizes + spec.first_rows)
    return np.array(found)


def with_ngrams(config, w, stream, embedded):
    streams = stream.reshape(len(stream), -1, config.base_emb_dim)
    keys = norm_each(config, (embedded @ w["key"]).reshape(streams.shape), w["key_norm"])
    agreement = np.sum(keys * norm_each(config, streams, w["query_norm"]), axis=2) / math.sqrt(config.base_emb_dim)
    gated = sigmoid(np.sign(agreement) * np.sqrt(np.abs(agreement)))[..., None] * (embedded @ w["value"])[:, None]
    normed = norm_each(config, gated, w["conv_norm"]).reshape(len(stream), -1)
    padded = np.pad(normed, [((len(w["conv"]) - 1) * config.ngram_size, 0), (0, 0)])
    convolved = sum(padded[tap * config.ngram_size :][: len(stream)] * weight for tap, weight in enumerate(w["conv"]))
    return stream + gated.reshape(stream.shape) + silu(convolved).reshape(stream.shape)
