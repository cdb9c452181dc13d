"""The mixers of tests/reference.py from the papers' formulas, in float64 NumPy and for one document."""

import math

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


# ---- Attention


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


def rotate(config, x, size, step=1):
    """Rotates the first `size` elements of [heads, length, head size] as complex numbers. Tokens are `step` apart."""
    if config.rope_type == "nope":
        return x
    pairs = np.arange(size // 2)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if config.rope_interleave else (pairs, pairs + size // 2)
    angles = np.outer(step * np.arange(x.shape[1]), rope_frequencies(config, size))
    angles[:, int(config.global_rope_proportion * size / 2) :] = 0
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
        y = linear(w, "key" if name == "value" and config.share_kv_projections else name, x, config.attention_bias)
        if name == "value" and config.use_value_norm:
            y = unit_rms(by_head(y, heads), config.normalization_layer_epsilon)
        elif not config.use_qk_norm or name == "value":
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


def in_window(config, length):
    distances = np.subtract.outer(np.arange(length), np.arange(length))
    return (distances >= 0) & (distances < (config.sliding_window_size or length))


def attention(config, w, x, narrowed=lambda scores: scores):
    """`narrowed` may hide more of the scores, which are [heads, queries, keys]."""
    heads = (latent_heads if config.attention_type == "mla" else grouped_heads)(config, w, x)
    queries, keys, values = map(np.array, zip(*heads, strict=True))
    scores = queries @ keys.swapaxes(1, 2) / math.sqrt(keys.shape[2])
    if cap := config.attn_logits_soft_cap:
        scores = cap * np.tanh(scores / cap)
    scores = narrowed(np.where(in_window(config, len(x)), scores, -np.inf))
    if config.attention_sink:  # One more score, with no value.
        scores = np.dstack([scores, np.repeat(w["sinks"][:, None], len(x), axis=1)])
    result = np.hstack(softmax(scores)[..., : len(x)] @ values)
    if config.gated_attention:
        result *= sigmoid(linear(w, "gate", x, config.attention_bias))
    return linear(w, "out", result, config.attention_bias and config.attention_out_bias)


# ---- Recurrent mixers


def silu(x):
    return x * sigmoid(x)


def convolved(w, name, x, heads, copies=1, has_bias=False):
    """Gives a projection after its causal convolution, as [length, heads x copies, size]."""
    taps = w[f"{name}_conv"]
    padded = np.vstack([np.zeros((len(taps) - 1, w[name].shape[1])), x @ w[name]])
    y = sum(padded[tap : tap + len(x)] * weight for tap, weight in enumerate(taps))
    return np.repeat(silu(y + (w[f"{name}_conv_bias"] if has_bias else 0)).reshape(len(x), heads, -1), copies, axis=1)


def delta_rule(config, w, x, key_heads, value_heads, time_steps):
    """Gives the normed reads, one token at a time. `time_steps` has one or a key's size for each token and head."""

    def unit(y):
        return y / np.sqrt((y**2).sum(axis=-1, keepdims=True) + 1e-6)

    queries, keys = (unit(convolved(w, name, x, key_heads, value_heads // key_heads)) for name in ("query", "key"))
    values = convolved(w, "value", x, value_heads)
    steps = np.logaddexp(0, time_steps + w["time_step_bias"]).reshape(len(x), value_heads, -1)
    decays = np.exp(-np.exp(w["log_decay_rate"])[:, None] * steps)
    state = np.zeros((value_heads, keys.shape[2], values.shape[2]))
    reads = []
    for query, key, value, decay, strength in zip(
        queries, keys, values, decays, sigmoid(x @ w["strength"]), strict=True
    ):
        state = state * decay[..., None]
        state = state + (strength[:, None] * key)[:, :, None] * (value[:, None] - key[:, None] @ state)
        reads.append((query[:, None] @ state)[:, 0] / math.sqrt(keys.shape[2]))
    return (unit_rms(np.array(reads), config.normalization_layer_epsilon) * w["out_norm"]).reshape(len(x), -1)


def delta_net(config, w, x):
    """Runs Gated DeltaNet (arXiv:2412.06464)."""
    reads = delta_rule(config, w, x, config.gdn_num_key_heads, config.gdn_num_value_heads, x @ w["time_step"])
    activation = {"silu": silu, "sigmoid": sigmoid}[config.gdn_output_gate_activation]
    return (reads * activation(x @ w["gate"])) @ w["out"]


def kimi_delta(config, w, x):
    """Runs Kimi's delta attention (arXiv:2510.26692)."""
    heads = config.kda_num_heads
    reads = delta_rule(config, w, x, heads, heads, x @ w["time_step_down"] @ w["time_step"])
    return (reads * sigmoid(x @ w["gate_down"] @ w["gate"])) @ w["out"]


def mamba(config, w, x):
    """Runs Mamba-2 (arXiv:2405.21060), one token at a time."""
    heads = config.mamba_num_heads
    groups = config.mamba_num_groups
    inputs = convolved(w, "value", x, heads, 1, config.mamba_conv_bias)
    all_b, all_c = (convolved(w, name, x, groups, heads // groups, config.mamba_conv_bias) for name in ("key", "query"))
    steps = np.logaddexp(0, x @ w["time_step"] + w["time_step_bias"])
    state = np.zeros((heads, config.mamba_head_dim, config.mamba_state_dim))
    outputs = []
    for u, b, c, step in zip(inputs, all_b, all_c, steps[..., None, None], strict=True):
        state = np.exp(-step * np.exp(w["log_decay_rate"])[:, None, None]) * state + step * u[..., None] * b[:, None]
        outputs.append((state @ c[..., None])[..., 0] + w["skip"][:, None] * u)
    gated = np.reshape(outputs, (len(x), -1)) * silu(x @ w["gate"])
    normed = unit_rms(gated.reshape(len(x), groups, -1), config.normalization_layer_epsilon).reshape(len(x), -1)
    return (normed * w["out_norm"]) @ w["out"]


RECURRENT = {"gated_delta_net": delta_net, "kda": kimi_delta, "mamba2": mamba}
