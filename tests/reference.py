"""The model and its losses from the papers' formulas, in float64 NumPy and one document at a time.

It reads the config's keys itself, and takes from the package only the names under which weights are stored.
"""

import functools
import math
import types
from typing import NamedTuple

import numpy as np


def softmax(x):
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def unit_rms(x, epsilon):
    return x / np.sqrt((x**2).sum(axis=-1, keepdims=True) / x.shape[-1] + epsilon)


def norm(config, x, weight, epsilon=None):
    return unit_rms(x, epsilon or config.normalization_layer_epsilon) * (weight + config.zero_centered_norms)


def linear(w, name, x, has_bias):
    return x @ w[name] + (w[f"{name}_bias"] if has_bias else 0)


def under(weights, prefix):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


# ---- Mixers


def rope_frequencies(config, size):
    pairs = np.arange(size // 2)
    plain = config.rope_max_timescale ** (-2 * pairs / size)
    if config.rope_type == "default":
        return plain / config.rope_linear_scaling_factor
    if config.rope_type == "llama3.1":
        turns = config.llama3_original_context * plain / (2 * math.pi)
        bounds = [config.llama3_low_freq_factor, config.llama3_high_freq_factor]
        return plain * np.interp(turns, bounds, [1 / config.llama3_rope_factor, 1])
    low, high = (
        size
        * math.log(config.original_max_position_embeddings / (turns * 2 * math.pi))
        / (2 * math.log(config.rope_max_timescale))
        for turns in (config.beta_fast, config.beta_slow)
    )
    if config.rope_truncate:
        low, high = math.floor(low), math.ceil(high)
    return plain * np.interp(pairs, [max(low, 0), min(high, size - 1)], [1, 1 / config.rope_factor])


def rope_gain(config):
    if config.rope_type == "yarn" and config.rope_attention_factor > 0:
        return config.rope_attention_factor
    return 0.1 * math.log(config.rope_factor) + 1 if config.rope_type == "yarn" and config.rope_attention_scaling else 1


def rotate(config, x, size):
    """Rotates the first `size` elements of [heads, length, head size], taking pairs as complex numbers."""
    pairs = np.arange(size // 2)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if config.rope_interleave else (pairs, pairs + size // 2)
    angles = np.outer(np.arange(x.shape[1]), rope_frequencies(config, size))
    turned = rope_gain(config) * (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)
    result = x.copy()
    result[..., real] = turned.real
    result[..., imaginary] = turned.imag
    return result


def by_head(x, heads):
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)


def latent_heads(config, w, x):
    """Gives each head's queries, keys and values."""
    heads = config.base_num_query_heads
    plain = config.qk_nope_head_dim
    rank = config.kv_lora_rank
    query_input = x
    if config.q_lora_rank:
        query_input = norm(config, linear(w, "query_down", x, config.attention_bias), w["query_norm"], 1e-6)
    compressed = linear(w, "kv_down", x, config.attention_bias)
    expanded = by_head(norm(config, compressed[:, :rank], w["kv_norm"], 1e-6) @ w["kv_up"], heads)
    queries = by_head(query_input @ w["query"], heads)
    queries[..., plain:] = rotate(config, queries[..., plain:], config.qk_rope_head_dim)
    (shared_key,) = rotate(config, compressed[None, :, rank:], config.qk_rope_head_dim)
    if config.rope_type == "yarn" and config.max_position_embeddings > config.original_max_position_embeddings:
        queries *= (0.1 * config.mscale * math.log(config.rope_factor) + 1) ** 2
    for query, key_value in zip(queries, expanded, strict=True):
        yield query, np.hstack([key_value[:, :plain], shared_key]), key_value[:, plain:]


def grouped_heads(config, w, x):
    """Gives each head's queries, keys and values."""

    def projected(name, heads):
        y = linear(w, name, x, config.attention_bias)
        if not config.use_qk_norm or name == "value":
            y = by_head(y, heads)
        elif config.qk_norm_across_heads:
            y = by_head(norm(config, y, w[f"{name}_norm"]), heads)
        else:
            y = norm(config, by_head(y, heads), w[f"{name}_norm"])
        if config.clip_qkv > 0:
            y = np.clip(y, -config.clip_qkv, config.clip_qkv)
        return y if name == "value" else rotate(config, y, int(config.head_dim * config.partial_rotary_factor))

    keys = projected("key", config.base_num_kv_heads)
    values = projected("value", config.base_num_kv_heads)
    gain = config.attention_multiplier * math.sqrt(config.head_dim) if config.attention_multiplier > 0 else 1
    for head, query in enumerate(projected("query", config.base_num_query_heads)):
        shared = head * config.base_num_kv_heads // config.base_num_query_heads
        yield gain * query, keys[shared], values[shared]


def attention(config, w, x):
    heads = (latent_heads if config.attention_type == "mla" else grouped_heads)(config, w, x)
    queries, keys, values = map(np.array, zip(*heads, strict=True))
    scores = queries @ keys.swapaxes(1, 2) / math.sqrt(keys.shape[2])
    if cap := config.attn_logits_soft_cap:
        scores = cap * np.tanh(scores / cap)
    distances = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
    scores = np.where((distances >= 0) & (distances < (config.sliding_window_size or len(x))), scores, -np.inf)
    if config.attention_sink:  # One more score, with no value.
        scores = np.dstack([scores, np.repeat(w["sinks"][:, None], len(x), axis=1)])
    result = np.hstack(softmax(scores)[..., : len(x)] @ values)
    if config.gated_attention:
        result *= sigmoid(linear(w, "gate", x, config.attention_bias))
    return linear(w, "out", result, config.attention_bias and config.attention_out_bias)


def delta_net(config, w, x):
    """Runs Gated DeltaNet (arXiv:2412.06464), one token at a time."""

    def convolved(name, heads):
        taps = config.gdn_conv_kernel_dim
        padded = np.vstack([np.zeros((taps - 1, w[name].shape[1])), x @ w[name]])
        y = sum(padded[tap : tap + len(x)] * w[f"{name}_conv"][tap] for tap in range(taps))
        return np.repeat((y * sigmoid(y)).reshape(len(x), heads, -1), config.gdn_num_value_heads // heads, axis=1)

    def unit(y):
        return y / np.sqrt((y**2).sum(axis=-1, keepdims=True) + 1e-6)

    queries = unit(convolved("query", config.gdn_num_key_heads)) / math.sqrt(config.gdn_key_head_dim)
    keys = unit(convolved("key", config.gdn_num_key_heads))
    values = convolved("value", config.gdn_num_value_heads)
    decays = np.exp(-np.exp(w["log_decay_rate"]) * np.logaddexp(0, x @ w["time_step"] + w["time_step_bias"]))
    strengths = sigmoid(x @ w["strength"])
    state = np.zeros((config.gdn_num_value_heads, config.gdn_key_head_dim, config.gdn_value_head_dim))
    reads = []
    for query, key, value, decay, strength in zip(queries, keys, values, decays, strengths, strict=True):
        state = state * decay[:, None, None]
        state = state + (strength[:, None] * key)[:, :, None] * (value[:, None] - key[:, None] @ state)
        reads.append((query[:, None] @ state)[:, 0])
    normed = (unit_rms(np.array(reads), config.normalization_layer_epsilon) * w["out_norm"]).reshape(len(x), -1)
    gate = x @ w["gate"]
    return (normed * gate * sigmoid(gate)) @ w["out"]


# ---- MLPs and experts


def mlp(config, w, x):
    gate = linear(w, "gate", x, config.mlp_bias)
    up = linear(w, "up", x, config.mlp_bias)
    if (limit := config.mlp_activations_limit) > 0:
        gate = np.minimum(gate, limit)
        up = np.clip(up, -limit, limit)
    hidden = gate * sigmoid(config.swiglu_alpha * gate) * (up + config.swiglu_up_offset)
    return linear(w, "down", hidden, config.mlp_bias)


def choose(config, scores, bias):
    """Gives one token's experts and their weights."""
    candidates = range(config.num_experts)
    biased = (scores + bias).tolist()
    if config.n_routing_groups > 0:
        size = config.num_experts // config.n_routing_groups
        groups = [candidates[start : start + size] for start in candidates[::size]]
        groups.sort(key=lambda group: -sum(sorted(biased[x] for x in group)[-config.routing_group_top_k :]))
        candidates = [expert for group in groups[: config.topk_routing_group] for expert in group]
    experts = sorted(candidates, key=lambda expert: -biased[expert])[: config.num_experts_per_tok]
    weights = scores[experts]
    return experts, weights * (config.routed_scaling_factor / (weights.sum() if config.norm_topk_prob else 1))


def feed_forward(config, w, x, routed):
    """Gives the sum of the dense MLP and the experts, and appends each token's routing to `routed`."""
    output = mlp(config, under(w, "mlp/"), x) if "mlp/gate" in w else np.zeros_like(x)
    if "router/kernel" not in w:
        return output
    if config.gated_shared_expert:
        output *= sigmoid(x @ w["shared_gate"])
    logits = x @ w["router/kernel"] + (w["router/logit_bias"] if config.router_logit_bias else 0)
    scores = sigmoid(logits) if config.routed_score_func == "sigmoid" else softmax(logits)
    shares = np.zeros_like(scores)
    for token in range(len(x)):
        experts, expert_weights = choose(config, scores[token], w["router/bias"] if config.routed_bias else 0)
        shares[token, experts] = expert_weights
        routed.append((scores[token], experts, logits[token]))
    # Every expert takes every token, and those that were not chosen have a share of 0.
    of_experts = {name: value if value.ndim == 3 else value[:, None] for name, value in under(w, "experts/").items()}
    return output + np.einsum("te,etd->td", shares, mlp(config, of_experts, x))


# ---- The model


def connect(w, x, half):
    """The plain residual path. A test of another replaces this and `through_layers`."""
    return x + half(x)


def through_layers(w, x, layers):
    return layers(x)


def block(config, w, x, routed):
    """A layer has the halves and the norms for which it has weights."""
    mixer = delta_net if config.attention_type == "gated_delta_net" else attention

    def half(name, x):
        normed = norm(config, x, w[f"{name}_norm"])
        y = feed_forward(config, w, normed, routed) if name == "mlp" else mixer(config, under(w, f"{name}/"), normed)
        if f"{name}_output_norm" in w:
            y = norm(config, y, w[f"{name}_output_norm"])
        return config.residual_multiplier * y

    for name in ("attention", "mlp"):
        if f"{name}_norm" in w:
            x = connect(under(w, f"{name}_connection/"), x, functools.partial(half, name))
    return x


@functools.lru_cache(maxsize=64)
def keys_of_layer(config, number):
    """Gives the keys as a layer sees them, with its own `attention_type` and `sliding_window_size`."""
    mixers = config.mixer_pattern or [config.attention_type]
    slides = config.sliding_window_pattern[number % len(config.sliding_window_pattern)]
    of_layer = {
        "attention_type": mixers[number % len(mixers)],
        "sliding_window_size": config.sliding_window_size * slides,
    }
    return types.SimpleNamespace(**config.to_dict() | of_layer)


def logits_by_depth(config, weights, tokens, routed):
    """Depth k predicts tokens[i + k + 1] from tokens[: i + k + 1]."""

    def in_order(layers, x):
        for layer in layers:
            w = {key: value[layer.place] for key, value in under(weights, f"{layer.stack}/").items()}
            x = block(keys_of_layer(config, layer.number), w, x, routed.setdefault((layer.stack, layer.place), []))
        return x

    def run(prefix, layers, x):
        hidden = through_layers(under(weights, f"{prefix}residual/"), x, functools.partial(in_order, layers))
        return hidden, norm(config, hidden, weights[f"{prefix}final_norm"])

    def logits(normed):
        if not config.logits_via_embedding:
            return normed @ weights["head"] / config.logits_scaling
        divisor = math.sqrt(config.base_emb_dim) if config.normalize_embedding_logits else 1
        return normed @ weights["embedding"].T / divisor / config.logits_scaling

    embedded = config.embedding_multiplier * weights["embedding"][tokens]
    hidden, normed = run("", config.spec.layers, embedded)
    yield logits(normed)
    for depth in range(1, min(config.mtp_num_layers + 1, len(tokens))):
        w = under(weights, f"mtp/{depth - 1}/")
        earlier = normed if config.mtp_norm_main_hidden_state else hidden
        halves = [norm(config, embedded[depth:], w["embedding_norm"]), norm(config, earlier[:-1], w["hidden_norm"])]
        layers = [config.spec.prediction_layers[depth - 1]]
        hidden, normed = run(f"mtp/{depth - 1}/", layers, np.hstack(halves) @ w["merge"])
        yield logits(normed)


def merged(config, weights):
    """Gives the weights in float64, with each adapter added to its matrix. The experts' up may use their gate's A."""
    weights = {name: np.asarray(value, np.float64) for name, value in weights.items()}
    for name in [name.removesuffix("_lora_b") for name in weights if name.endswith("_lora_b")]:
        a = weights.get(f"{name}_lora_a", weights.get(f"{name.removesuffix('up')}gate_lora_a"))
        scale = config.lora_alpha / config.lora_rank if config.lora_alpha else 1
        weights[name] = weights[name] + scale * a @ weights[f"{name}_lora_b"]
    return {name: value for name, value in weights.items() if "_lora_" not in name}


# ---- Losses


class Document(NamedTuple):
    """One segment of a row. By depth, it has an array with a value for each target that is in the loss."""

    row: int
    log_probs: list[np.ndarray]
    log_partitions: list[np.ndarray]


def documents(config, weights, batch, temperature=1):
    """Gives the batch's documents in order, and for each row the routing of its tokens, by layer."""
    weights = merged(config, weights)
    found = []
    routed = [{} for _ in batch.inputs]
    for row, segment_ids in enumerate(batch.segment_ids):
        for segment in sorted(set(segment_ids.tolist()) - {0}):
            inside = segment_ids == segment
            found.append(Document(row, [], []))
            for depth, logits in enumerate(logits_by_depth(config, weights, batch.inputs[row, inside], routed[row])):
                counted = np.asarray(batch.loss_mask[row, inside][depth:]) != 0
                logits = logits[counted] / temperature
                log_partitions = np.log(np.exp(logits).sum(axis=1))
                targets = batch.targets[row, inside][depth:][counted]
                found[-1].log_probs.append(logits[np.arange(len(logits)), targets] - log_partitions)
                found[-1].log_partitions.append(log_partitions)
    return found, routed


def balance_loss(config, routed):
    """Equations 17 to 20 of the DeepSeek-V3 report, for one sequence and one layer."""
    scores = np.array([scores for scores, *_ in routed])
    best = np.argsort(-scores, axis=1)[:, : config.num_experts_per_tok]
    loads = config.num_experts * np.bincount(best.ravel(), minlength=config.num_experts) / best.size
    return loads @ np.mean(scores / scores.sum(axis=1, keepdims=True), axis=0)


def router_terms(config, routed_by_row):
    """Gives the routers' two losses, their entropy, and the tokens that each layer's experts got."""
    by_sequence = {}
    of_batch = {}
    for routed in routed_by_row:
        for layer, tokens in routed.items():
            if tokens:
                by_sequence[layer] = by_sequence.get(layer, 0) + balance_loss(config, tokens)
                of_batch.setdefault(layer, []).extend(tokens)
    if not (routings := [token for tokens in of_batch.values() for token in tokens]):
        return {"moe_lb_loss": 0}, {}, {}
    if config.load_balance_scope == "global":  # The whole batch is one sequence, and a layer counts by its tokens.
        balance = sum(balance_loss(config, tokens) * len(tokens) / len(routings) for tokens in of_batch.values())
    else:
        balance = np.mean(list(by_sequence.values())) / sum(map(bool, routed_by_row))
    scores, _, logits = map(np.array, zip(*routings, strict=True))
    shares = scores / scores.sum(axis=1, keepdims=True)
    weighted = {
        "moe_lb_loss": config.load_balance_loss_weight * balance,
        "router_z_loss": config.router_z_loss_weight * np.mean(np.log(np.exp(logits).sum(axis=1)) ** 2),
    }
    counts = {
        layer: np.bincount(np.ravel([experts for _, experts, _ in tokens]), minlength=config.num_experts)
        for layer, tokens in of_batch.items()
    }
    return weighted, {"router_entropy": -np.mean(np.sum(shares * np.log(shares), axis=1))}, counts


def losses(config, weights, batch):
    """Gives the terms of the next-token loss by the names of their metrics, and each layer's counts of tokens."""
    found, routed = documents(config, weights, batch)
    by_depth = [
        -np.concatenate([x.log_probs[depth] for x in found if depth < len(x.log_probs)]).mean()
        for depth in range(config.mtp_num_layers + 1)
    ]
    z_loss = config.z_loss_multiplier * np.mean(np.concatenate([x.log_partitions[0] for x in found]) ** 2)
    parts, metrics, counts = router_terms(config, routed)
    parts["lm_loss"] = by_depth[0] + z_loss
    parts["mtp_loss"] = config.mtp_loss_scaling_factor * np.mean(by_depth[1:] or 0)
    return parts | metrics | {"loss": sum(parts.values()), "z_loss": z_loss}, counts


def dpo_loss(config, start, batch):
    """Gives DPO's loss (arXiv:2305.18290) as a function of the weights. Each chosen side precedes its rejected one."""
    at_start = np.array([x.log_probs[0].sum() for x in documents(config, start, batch)[0]])

    def loss(weights):
        found, routed = documents(config, weights, batch)
        rewards = config.dpo_beta * (np.array([x.log_probs[0].sum() for x in found]) - at_start)
        margins = rewards[0::2] - rewards[1::2]
        flipped = config.dpo_label_smoothing
        by_pair = -(1 - flipped) * np.log(sigmoid(margins)) - flipped * np.log(sigmoid(-margins))
        return by_pair.mean() + sum(router_terms(config, routed)[0].values())

    return loss


def grpo_loss(config, start, sampling, batch, advantages):
    """Gives GRPO's loss (arXiv:2402.03300) as a function of weights near `sampling`, where no ratio is clipped."""

    def run(weights):
        return documents(config, weights, batch, config.decode_sampling_temperature)

    at_start = run(start)[0]
    sampled = run(sampling)[0]

    def loss(weights):
        found, routed = run(weights)
        by_completion = []
        for now, old, first in zip(found, sampled, at_start, strict=True):
            ratios = np.exp(now.log_probs[0] - old.log_probs[0])
            to_start = first.log_probs[0] - now.log_probs[0]
            divergences = np.expm1(to_start) - to_start
            by_completion.append(np.mean(-advantages[now.row] * ratios + config.grpo_beta * divergences))
        return np.mean(by_completion) + sum(router_terms(config, routed)[0].values())

    return loss
