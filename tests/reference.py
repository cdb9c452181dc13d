"""The model and its losses from the papers' formulas, in float64 NumPy and one document at a time.

It reads the config's keys itself, and takes from the package only the names under which weights are stored.
"""

import functools
import math
import types
from typing import NamedTuple

import numpy as np

from tests import reference_sparse as sparse
from tests.reference_mixers import RECURRENT, attention, linear, norm, sigmoid, softmax, under, unit_rms

# ---- MLPs and experts


class Routing(NamedTuple):
    scores: np.ndarray
    experts: list[int]
    logits: np.ndarray
    is_by_id: bool


def mlp(config, w, x):
    up = linear(w, "up", x, config.mlp_bias)
    if list(config.mlp_activations) == ["relu2"]:
        return linear(w, "down", np.maximum(up, 0) ** 2, config.mlp_bias)
    gate = linear(w, "gate", x, config.mlp_bias)
    if config.mlp_activations[0] == "gelu":
        gelu = gate / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)))
        return linear(w, "down", gelu * up, config.mlp_bias)
    if (limit := config.mlp_activations_limit) > 0:
        gate = np.minimum(gate, limit)
        up = np.clip(up, -limit, limit)
    hidden = gate * sigmoid(config.swiglu_alpha * gate) * (up + config.swiglu_up_offset)
    return linear(w, "down", hidden, config.mlp_bias)


def choose(config, scores, bias, from_table=None):
    """Gives one token's experts and their weights."""
    candidates = range(config.num_experts)
    biased = (scores + bias).tolist()
    if config.n_routing_groups > 0:
        size = config.num_experts // config.n_routing_groups
        groups = [candidates[start : start + size] for start in candidates[::size]]
        groups.sort(key=lambda group: -sum(sorted(biased[x] for x in group)[-config.routing_group_top_k :]))
        candidates = [expert for group in groups[: config.topk_routing_group] for expert in group]
    experts = sorted(candidates, key=lambda expert: -biased[expert])[: config.num_experts_per_tok]
    experts = experts if from_table is None else from_table.astype(int).tolist()
    weights = scores[experts]
    return experts, weights * (config.routed_scaling_factor / (weights.sum() if config.norm_topk_prob else 1))


def input_norm(config, w, name, x):
    """Qwen4's streams norm what they read, and its layers have no norms of their own."""
    return x if config.hc_count > 1 else norm(config, x, w[name])


def feed_forward(config, w, stream, routed, tokens=None):
    """Gives the sum of the dense MLP and the experts, and appends each token's routing to `routed`."""
    x = scored = input_norm(config, w, "mlp_norm", stream)
    output = mlp(config, under(w, "mlp/"), x) if "mlp/up" in w else np.zeros_like(x)
    if "router/kernel" not in w:
        return output
    if config.gated_shared_expert:
        output *= sigmoid(x @ w["shared_gate"])
    if config.separate_expert_norms:
        output = norm(config, output, w["shared_output_norm"]) if config.shared_experts else output
        scored = unit_rms(stream, config.normalization_layer_epsilon) * w["router_scale"] / math.sqrt(x.shape[1])
        x = norm(config, stream, w["experts_norm"])
    logits = scored @ w["router/kernel"] + (w["router/logit_bias"] if config.router_logit_bias else 0)
    functions = {"sigmoid": sigmoid, "softmax": softmax, "sqrtsoftplus": lambda x: np.sqrt(np.logaddexp(0, x))}
    scores = functions[config.routed_score_func](logits)
    shares = np.zeros_like(scores)
    is_by_id = "router/table" in w
    bias = w["router/bias"] if config.routed_bias and not is_by_id else 0
    for token in range(len(x)):
        from_table = w["router/table"][:, tokens[token]] if is_by_id else None
        experts, expert_weights = choose(config, scores[token], bias, from_table)
        shares[token, experts] = expert_weights
        routed.append(Routing(scores[token], experts, logits[token], is_by_id))
    # Every expert takes every token, and those that were not chosen have a share of 0.
    of_experts = {name: value if value.ndim == 3 else value[:, None] for name, value in under(w, "experts/").items()}
    shares *= w["router/expert_scale"] if config.routed_expert_scale else 1
    is_latent = config.moe_expert_input_dim != -1
    y = np.einsum("te,etd->td", shares, mlp(config, of_experts, x @ w["latent_down"] if is_latent else x))
    y = y @ w["latent_up"] if is_latent else y
    return output + (norm(config, y, w["experts_output_norm"]) if config.separate_expert_norms else y)


# ---- The model


def connect(w, x, half):
    """The plain residual path. A test of another replaces this and `through_layers`."""
    return (x + half(x)) * w.get("scale", 1)


def through_layers(w, x, layers):
    return layers(x)


def stream_count(config):
    return config.mhc_expansion_rate * config.hc_count


def block(config, w, x, routed, text):
    """A layer has the halves and the norms for which it has weights. `text` holds what layers share of a document."""
    mixer = RECURRENT.get(config.attention_type, attention)
    if config.attention_type == "compressed":
        mixer = functools.partial(sparse.compressed_attention, text=text)
    elif mixer is attention and config.use_indexer and not config.sliding_window_size:
        mixer = functools.partial(sparse.indexed_attention, text=text)
    through = functools.partial(sparse.connect_streams, config) if stream_count(config) > 1 else connect

    def half(name, x):
        if name == "mlp":
            y = feed_forward(config, w, x, routed, text.tokens)
        else:
            y = mixer(config, under(w, "attention/"), input_norm(config, w, "attention_norm", x))
        if f"{name}_output_norm" in w:
            y = norm(config, y, w[f"{name}_output_norm"])
        return config.residual_multiplier * y

    for name in ("attention", "mlp"):
        if f"{name}_norm" in w or f"{name}_connection/gains" in w:
            x = through(under(w, f"{name}_connection/"), x, functools.partial(half, name))
    return x


@functools.lru_cache(maxsize=64)
def keys_of_layer(config, number):
    """Gives the keys as a layer sees them, with its own mixer, window, heads and RoPE."""
    mixers = config.mixer_pattern or [config.attention_type]
    slides = config.sliding_window_pattern[number % len(config.sliding_window_pattern)]
    of_layer = {
        "layer": number,
        "use_index_share": config.use_index_share and number < config.base_num_decoder_layers,
        "attention_type": mixers[number % len(mixers)],
        "sliding_window_size": config.sliding_window_size * slides,
    }
    if of_layer["sliding_window_size"]:
        of_layer |= {"global_rope_proportion": 1, "share_kv_projections": False}
    else:
        of_layer["head_dim"] = config.global_head_dim or config.head_dim
        of_layer["base_num_kv_heads"] = config.global_num_kv_heads or config.base_num_kv_heads
        if config.global_rope_max_timescale != -1:
            of_layer["rope_max_timescale"] = config.global_rope_max_timescale
    return types.SimpleNamespace(**config.to_dict() | of_layer)


def logits_by_depth(config, weights, tokens, routed, divergences=None):
    """Depth k predicts tokens[i + k + 1] from tokens[: i + k + 1]. Each indexer adds to `divergences`."""
    text = types.SimpleNamespace(tokens=tokens, divergences=[] if divergences is None else divergences)

    def in_order(layers, x):
        for layer in layers:
            w = {key: value[layer.place] for key, value in under(weights, f"{layer.stack}/").items()}
            keys = keys_of_layer(config, layer.number)
            if ngrams := layer.spec.ngrams:
                found = weights[f"ngram_tables/{ngrams.number}"][sparse.ngram_rows(ngrams, tokens)]
                x = sparse.with_ngrams(keys, under(w, "ngrams/"), x, found.reshape(len(x), -1))
            x = block(keys, w, x, routed.setdefault((layer.stack, layer.place), []), text)
        return x

    def run(prefix, layers, x):
        w = under(weights, f"{prefix}residual/")
        if stream_count(config) > 1:
            hidden = sparse.read_streams(config, w, in_order(layers, np.stack([x] * stream_count(config), axis=1)))
        else:
            hidden = through_layers(w, x, functools.partial(in_order, layers))
        return hidden, input_norm(config, weights, f"{prefix}final_norm", hidden)

    def logits(normed):
        cap = config.final_logits_soft_cap
        return cap * np.tanh(before_cap(normed) / cap) if cap else before_cap(normed)

    def before_cap(normed):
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
    divergences: list[tuple[int, float]]  # Each indexer's layer, and its sum over the tokens.


def documents(config, weights, batch, temperature=1):
    """Gives the batch's documents in order, and for each row the routing of its tokens, by layer."""
    weights = merged(config, weights)
    found = []
    routed = [{} for _ in batch.inputs]
    for row, segment_ids in enumerate(batch.segment_ids):
        for segment in sorted(set(segment_ids.tolist()) - {0}):
            inside = segment_ids == segment
            found.append(Document(row, [], [], []))
            by_depth = logits_by_depth(config, weights, batch.inputs[row, inside], routed[row], found[-1].divergences)
            for depth, logits in enumerate(by_depth):
                counted = np.asarray(batch.loss_mask[row, inside][depth:]) != 0
                logits = logits[counted] / temperature
                log_partitions = np.log(np.exp(logits).sum(axis=1))
                targets = batch.targets[row, inside][depth:][counted]
                found[-1].log_probs.append(logits[np.arange(len(logits)), targets] - log_partitions)
                found[-1].log_partitions.append(log_partitions)
    return found, routed


def balance_loss(config, routed):
    """Equations 17 to 20 of the DeepSeek-V3 report, for one sequence and one layer."""
    if routed[0].is_by_id:
        return 0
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
    scores, _, logits, _ = map(np.array, zip(*routings, strict=True))
    shares = scores / scores.sum(axis=1, keepdims=True)
    weighted = {
        "moe_lb_loss": config.load_balance_loss_weight * balance,
        "router_z_loss": config.router_z_loss_weight * np.mean(np.log(np.exp(logits).sum(axis=1)) ** 2),
    }
    counts = {
        layer: np.bincount(np.ravel([token.experts for token in tokens]), minlength=config.num_experts)
        for layer, tokens in of_batch.items()
    }
    return weighted, {"router_entropy": -np.mean(np.sum(shares * np.log(shares), axis=1))}, counts


def indexer_loss(config, found, batch):
    """Gives the mean over layers, over rows and over each row's tokens. A prediction layer has fewer tokens."""
    by_layer = {}
    for document in found:
        segments = batch.segment_ids[document.row]
        for layer, total in document.divergences:
            depth = max(layer + 1 - config.base_num_decoder_layers, 0)
            tokens = np.maximum(np.bincount(segments)[1:] - depth, 0).sum()
            by_layer[layer] = by_layer.get(layer, 0) + total / tokens
    return (
        config.indexer_loss_scaling_factor * np.mean(list(by_layer.values())) / np.any(batch.segment_ids, axis=1).sum()
    )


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
    if config.use_indexer and config.indexer_loss_scaling_factor:
        parts["indexer_loss"] = indexer_loss(config, found, batch)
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
