"""The model and its losses from the papers' formulas: float64 NumPy, one document and one token at a time."""

import functools
import math

import numpy as np


def softmax(x):
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def norm(config, x, scale):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + config.normalization_layer_epsilon) * scale


def mlp(x, gate, up, down):
    return ((x @ gate) / (1 + np.exp(-(x @ gate))) * (x @ up)) @ down


def rope_frequency(config, pair, size):
    frequency = config.rope_max_timescale ** (-2 * pair / size)
    if config.rope_type == "default":
        return frequency
    low, high = (
        size
        * math.log(config.original_max_position_embeddings / (turns * 2 * math.pi))
        / (2 * math.log(config.rope_max_timescale))
        for turns in (config.beta_fast, config.beta_slow)
    )
    if config.rope_truncate:
        low, high = math.floor(low), math.ceil(high)
    return np.interp(pair, [max(low, 0), min(high, size - 1)], [frequency, frequency / config.rope_factor])


def rotate(config, x):
    """[length, size], as complex numbers."""
    size, result = x.shape[1], np.empty_like(x)
    gain = 0.1 * math.log(config.rope_factor) + 1 if config.rope_attention_scaling else 1
    for pair in range(size // 2):
        real, imaginary = (2 * pair, 2 * pair + 1) if config.rope_interleave else (pair, pair + size // 2)
        turned = (x[:, real] + 1j * x[:, imaginary]) * np.exp(
            1j * np.arange(len(x)) * rope_frequency(config, pair, size)
        )
        result[:, real], result[:, imaginary] = gain * turned.real, gain * turned.imag
    return result


def latent_heads(config, w, x):
    heads, plain, rank = config.base_num_query_heads, config.qk_nope_head_dim, config.kv_lora_rank
    query_input = norm(config, x @ w["query_down"], w["query_norm"]) if config.q_lora_rank else x
    compressed = x @ w["kv_down"]
    expanded = norm(config, compressed[:, :rank], w["kv_norm"]) @ w["kv_up"]
    gain = (0.1 * config.mscale * math.log(config.rope_factor) + 1) ** 2 if config.rope_type == "yarn" else 1
    for query, key_value in zip(np.hsplit(query_input @ w["query"], heads), np.hsplit(expanded, heads), strict=True):
        yield (
            gain * np.hstack([query[:, :plain], rotate(config, query[:, plain:])]),
            np.hstack([key_value[:, :plain], rotate(config, compressed[:, rank:])]),
            key_value[:, plain:],
        )


def grouped_heads(config, w, x):
    keys, values = (np.hsplit(x @ w[name], config.base_num_kv_heads) for name in ("key", "value"))
    for head, query in enumerate(np.hsplit(x @ w["query"], config.base_num_query_heads)):
        shared = head * config.base_num_kv_heads // config.base_num_query_heads
        yield rotate(config, query), rotate(config, keys[shared]), values[shared]


def attention(config, w, x):
    results = []
    for query, key, value in (latent_heads if config.attention_type == "mla" else grouped_heads)(config, w, x):
        scores = query @ key.T / math.sqrt(key.shape[1])
        if cap := config.attn_logits_soft_cap:
            scores = cap * np.tanh(scores / cap)
        results.append(softmax(np.where(np.tri(len(x)), scores, -np.inf)) @ value)
    return np.hstack(results) @ w["out"]


def choose(config, scores, bias):
    """One token's experts and their weights."""
    candidates, biased = range(config.num_experts), scores + bias
    if config.n_routing_groups > 0:
        groups = np.split(np.arange(config.num_experts), config.n_routing_groups)
        groups.sort(key=lambda group: -np.sort(biased[group])[-2:].sum())
        candidates = np.concatenate(groups[: config.topk_routing_group])
    experts = sorted(candidates, key=lambda expert: -biased[expert])[: config.num_experts_per_tok]
    weights = scores[experts] / (scores[experts].sum() if config.norm_topk_prob else 1)
    return experts, weights * config.routed_scaling_factor


def under(weights, prefix):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def feed_forward(config, w, x, routed):
    """Appends each token's scores and experts to `routed`."""
    output = mlp(x, w["mlp/gate"], w["mlp/up"], w["mlp/down"]) if "mlp/gate" in w else np.zeros_like(x)
    for index, token in enumerate(x if "router/kernel" in w else []):
        logits = token @ w["router/kernel"]
        scores = 1 / (1 + np.exp(-logits)) if config.routed_score_func == "sigmoid" else softmax(logits)
        experts, expert_weights = choose(config, scores, w.get("router/bias", 0))
        routed.append((scores, experts, logits))
        for expert, weight in zip(experts, expert_weights, strict=True):
            output[index] += weight * mlp(token, *(w[f"experts/{name}"][expert] for name in ("gate", "up", "down")))
    return output


def connect(w, x, half):
    """The plain residual path. A test of another replaces this and `through_layers`."""
    return x + half(x)


def through_layers(w, x, layers):
    return layers(x)


def block(config, w, x, routed):
    """A layer has the halves and the norms for which it has weights."""

    def half(name, x):
        normed = norm(config, x, w[f"{name}_norm"])
        y = (
            feed_forward(config, w, normed, routed)
            if name == "mlp"
            else attention(config, under(w, f"{name}/"), normed)
        )
        return norm(config, y, w[f"{name}_output_norm"]) if f"{name}_output_norm" in w else y

    for name in ("attention", "mlp"):
        if f"{name}_norm" in w:
            x = connect(under(w, f"{name}_connection/"), x, functools.partial(half, name))
    return x


def run_layers(config, weights, layers, routed, x):
    for layer in layers:
        w = {key: value[layer.place] for key, value in under(weights, f"{layer.stack}/").items()}
        x = block(config, w, x, routed.setdefault((layer.stack, layer.place), []))
    return x


def logits_by_depth(config, weights, tokens, routed):
    """Depth k predicts tokens[i + k + 1] from tokens[: i + k + 1]."""

    def run(prefix, layers, x):
        in_order = functools.partial(run_layers, config, weights, layers, routed)
        hidden = through_layers(under(weights, f"{prefix}residual/"), x, in_order)
        return hidden, norm(config, hidden, weights[f"{prefix}final_norm"])

    hidden, normed = run("", config.spec.layers, weights["embedding"][tokens])
    yield normed @ weights["head"]
    for depth in range(1, min(config.mtp_num_layers + 1, len(tokens))):
        w = under(weights, f"mtp/{depth - 1}/")
        embedded = norm(config, weights["embedding"][tokens[depth:]], w["embedding_norm"])
        earlier = normed if config.mtp_norm_main_hidden_state else hidden
        merged = np.hstack([embedded, norm(config, earlier[:-1], w["hidden_norm"])]) @ w["merge"]
        hidden, normed = run(f"mtp/{depth - 1}/", [config.spec.prediction_layers[depth - 1]], merged)
        yield normed @ weights["head"]


def balance_loss(config, routed):
    """Equations 17 to 20 of the DeepSeek-V3 report, for one sequence and one layer."""
    top_k, total = config.num_experts_per_tok, 0
    for expert in range(config.num_experts):
        load = config.num_experts / top_k * np.mean([expert in np.argsort(-scores)[:top_k] for scores, *_ in routed])
        total += load * np.mean([scores[expert] / scores.sum() for scores, *_ in routed])
    return total


def losses(config, weights, batch):
    weights = {name: np.asarray(value, np.float64) for name, value in weights.items()}
    token_losses, z_losses = [[] for _ in range(config.mtp_num_layers + 1)], []
    balance, counts, of_batch = {}, {}, {}
    for inputs, targets, segment_ids in zip(batch.inputs, batch.targets, batch.segment_ids, strict=True):
        routed = {}
        for segment in set(segment_ids) - {0}:
            inside = segment_ids == segment
            for depth, logits in enumerate(logits_by_depth(config, weights, inputs[inside], routed)):
                log_z = np.log(np.exp(logits).sum(axis=1))
                token_losses[depth] += list(log_z - logits[np.arange(len(logits)), targets[inside][depth:]])
                z_losses += list(log_z**2) if depth == 0 else []
        for layer, tokens in routed.items():
            if tokens:
                balance[layer] = balance.get(layer, 0) + balance_loss(config, tokens)
                of_batch.setdefault(layer, []).extend(tokens)
                chosen = np.concatenate([experts for _, experts, _ in tokens])
                counts[layer] = counts.get(layer, 0) + np.bincount(chosen, minlength=config.num_experts)
    rows = sum(row.any() for row in batch.segment_ids)
    z_loss = config.z_loss_multiplier * np.mean(z_losses)
    parts = {
        "lm_loss": np.mean(token_losses[0]) + z_loss,
        "mtp_loss": config.mtp_loss_scaling_factor * np.mean([np.mean(depth) for depth in token_losses[1:]] or 0),
        "moe_lb_loss": config.load_balance_loss_weight * np.mean(list(balance.values()) or 0) / rows,
    }
    if not (routings := [token for tokens in of_batch.values() for token in tokens]):
        return parts | {"loss": sum(parts.values()), "z_loss": z_loss}, counts
    if config.load_balance_scope == "global":  # The whole batch is one sequence, and a layer counts by its tokens.
        by_layer = [balance_loss(config, tokens) * len(tokens) / len(routings) for tokens in of_batch.values()]
        parts["moe_lb_loss"] = config.load_balance_loss_weight * sum(by_layer)
    log_partitions = [np.log(np.exp(logits).sum()) for *_, logits in routings]
    parts["router_z_loss"] = config.router_z_loss_weight * np.mean(np.square(log_partitions))
    shares = np.array([scores / scores.sum() for scores, *_ in routings])
    entropy = -np.mean(np.sum(shares * np.log(shares), axis=1))
    return parts | {"loss": sum(parts.values()), "z_loss": z_loss, "router_entropy": entropy}, counts
