"""The tiny models and tokenizers that scripts/check_gguf.py has run in llama.cpp."""

import base64
import hashlib
import itertools
import json
import zlib
from pathlib import Path

import gguf
import numpy as np
import sentencepiece

import maxmoe
from maxmoe.commands.export import write_export
from maxmoe.gguf.splitting import RULES
from maxmoe.hf.export.byte_level import _spelt
from maxmoe.model.sources.adapters import declared_weights
from tests.support import FAMILIES, FIXTURES, family_config

RECORD = FIXTURES / "llama_cpp.json"

# The families' fixtures vary every setting, also those that llama.cpp lacks. These keys undo that.
_YARN = {"beta_fast": 32}
_NO_WINDOW = {"sliding_window_size": 0}
_SQUARE = {"base_emb_dim": 32}
_QWEN = {"norm_topk_prob": True, "attention_bias": False, "mlp_only_layers": [], "first_num_dense_layers": 0}
_DELTA_NET = {"gdn_key_head_dim": 8, "gdn_value_head_dim": 8}
_QWEN4 = _QWEN | _DELTA_NET | {"gdn_output_gate_activation": "sigmoid", "base_emb_dim": 24}
_INDEXER = {"indexer_head_dim": 64}
_FOUR_STREAMS = {"mhc_expansion_rate": 4}
_FITTING = {
    "deepseek_v2": _YARN | {"n_routing_groups": -1, "topk_routing_group": -1},
    "deepseek_v3": _YARN | {"attention_bias": False, "normalization_layer_epsilon": 1e-6},
    "deepseek_v32": _YARN | _INDEXER,
    "deepseek_v4": _YARN | _INDEXER | {"sparse_compress_ratio": 4, "compress_ratios": [0, 4, 128]} | _FOUR_STREAMS,
    "gemma4": {"attention_bias": False},
    "glm4_moe_lite": {"mlp_only_layers": [], "first_num_dense_layers": 1},
    "glm_moe_dsa": _INDEXER,
    "gpt_oss": {"mlp_activations_limit": 7, "rope_truncate": True},
    "kimi_k2": _YARN,
    "kimi_linear": {"kda_num_heads": 4},
    "mistral": _NO_WINDOW,
    "mixtral": _NO_WINDOW,
    "nemotron_h": {"mlp_only_layers": []},
    "olmoe": {"clip_qkv": -1, "base_num_kv_heads": 4},
    "qwen2": _SQUARE | _NO_WINDOW,
    "qwen2_moe": _SQUARE | _NO_WINDOW | {"mlp_only_layers": [], "first_num_dense_layers": 0},
    "qwen3": _YARN,
    "qwen3_moe": _QWEN | _NO_WINDOW,
    "qwen3_next": _QWEN | _DELTA_NET,
    **dict.fromkeys(["qwen3_5_moe", "qwen3_5_moe_text"], _DELTA_NET),
    "qwen4_moe": _QWEN4,
    "qwen4_moe_text": _QWEN4 | {"ple_embed_dim": 24},
}
# Models of one's own, whose RoPE, logits and biases llama.cpp has only through other weights.
_OWN = {"model_name": "default", "base_emb_dim": 16, "base_mlp_dim": 24, "base_num_decoder_layers": 2, "vocab_size": 41}
_OWN |= {"base_num_query_heads": 4, "base_num_kv_heads": 2, "dtype": "float32", "cpu_devices": 1}
_OWN |= {"tokenizer_type": "", "jax_cache_dir": ""}
_LATENT = {"attention_type": "mla", "base_num_kv_heads": 4, "q_lora_rank": 0, "kv_lora_rank": 8, "v_head_dim": 5}
_LATENT |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "num_experts": 4, "shared_experts": 2}
_STRETCHED = {"rope_type": "yarn", "rope_factor": 4, "original_max_position_embeddings": 64}
_OWN_MODELS = {
    "tied and scaled": {
        "head_dim": 8,
        "logits_via_embedding": True,
        "normalize_embedding_logits": True,
        "rope_interleave": False,
    },
    "pairs of neighbours": {
        "head_dim": 8,
        "use_qk_norm": True,
        "rope_interleave": True,
        "rope_linear_scaling_factor": 2,
    },
    "latent with a gain": _LATENT | _STRETCHED | {"rope_interleave": False, "rope_attention_scaling": True},
    "latent and linear": _LATENT | {"rope_linear_scaling_factor": 3},
}
MODELS = [*FAMILIES, "dense nemotron_h", *_OWN_MODELS]


def model_config(name, **keys):
    keys = {"export_format": "gguf", "gguf_type": "float32", "export_path": "model.gguf"} | keys
    if name in _OWN_MODELS:
        return maxmoe.load_config(**_OWN | _OWN_MODELS[name] | keys)
    if name == "dense nemotron_h":
        return family_config("nemotron_h", num_experts=1, n_routing_groups=-1, **keys)
    return family_config(name, **_FITTING.get(name, {}) | keys)


class Drawn:
    """A source in which every weight is random."""

    def __init__(self, config):
        self._declared = declared_weights(config)

    def describe(self):
        return "a test"

    def whole(self, name):
        weight = self._declared[name]
        if weight.info.start:
            return np.full(weight.shape, weight.info.start(), np.float32)
        generator = np.random.RandomState(zlib.crc32(name.encode()))
        return generator.normal(weight.info.mean, weight.info.std or 0.2, weight.shape).astype(np.float32)

    def read(self, name, index, out):
        out[...] = self.whole(name)[index]


def write(config):
    write_export(config, Drawn(config))
    return config.export_path


def contents(path):
    """Gives a file's metadata, and its tensors as float32."""
    reader = gguf.GGUFReader(path)
    metadata = {name: field.contents() for name, field in reader.fields.items()}
    return metadata, {
        x.name: gguf.dequantize(x.data, x.tensor_type) if x.data.dtype == np.uint8 else x.data for x in reader.tensors
    }


def summary_of(path):
    """Gives a digest of the metadata and the shapes, and one number that moves with each value."""
    metadata, tensors = contents(path)
    exact = json.dumps([metadata, {name: x.shape for name, x in tensors.items()}], sort_keys=True)
    weights = {
        name: np.random.RandomState(zlib.crc32(name.encode())).normal(size=x.shape) for name, x in tensors.items()
    }
    total = sum(np.vdot(np.tanh(x.astype(np.float64)), weights[name]) for name, x in tensors.items())
    return {"digest": hashlib.sha256(exact.encode()).hexdigest()[:16], "sum": round(float(total), 4)}


# ---- Tokenizers, with their patterns as their makers spell them

TEXTS = [
    "Déjà vu:  naïve cafés sell 1234567 crêpes,   don't they? I'M SURE they'LL.",
    "  leading spaces\n\n\tand    runs of spaces   \n x = f(3.14159) / 20;  \r\n",
    " Привет, 你好世界 and こんにちは 🙂🙂 camelCaseHTTPServer's 007",
    "<|end|>after a marker<|end|> and 12 spaces            .",
]
_PLAIN = " ".join(TEXTS).replace("<|end|>", "")
_END = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LLAMA3 = _END + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN2 = _LLAMA3.replace("{1,3}", "")


def _split(pattern, behavior="Isolated"):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": behavior == "Removed"}


def _bytes(*steps, use_regex=False):
    last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, last]}}


def _of_rule(name):
    return _bytes(*map(_split, next(rule.patterns for rule in RULES if name in rule)))


_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
_METASPACE = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "first", "split": False}
# By the name that llama.cpp has for each. The last three merge characters, and not bytes.
JSON_TOKENIZERS = {
    "gpt-2": _bytes(use_regex=True),
    "smollm": _bytes({"type": "Digits", "individual_digits": True}, use_regex=True),
    "dbrx": _bytes(_split(_LLAMA3, "Removed")),
    "qwen2": _bytes(_split(_QWEN2)) | {"normalizer": {"type": "NFC"}},
    "qwen35": _bytes(_split(_QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}"))),
    **{name: _of_rule(name) for name in ("tekken", "gpt-4o", "kimi-k2", "deepseek-v3", "deepseek-llm")},
    "llama": {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "\u2581"}, _SPACES]}},
    "domyn-small": {"pre_tokenizer": _METASPACE},
    "gemma4": {"normalizer": _SPACES},
}
TOKENIZERS = [*JSON_TOKENIZERS, "byte", "tiktoken", "sentencepiece"]


def _learnt_merges(words, count):
    """Merges the most frequent pair, so many times."""
    merges = []
    for _ in range(count):
        pairs = [pair for word in words for pair in itertools.pairwise(word) if "\n" not in "".join(pair)]
        if not pairs:
            break
        merges.append(best := max(dict.fromkeys(pairs), key=pairs.count))
        words = ["\0".join(["", *word, ""]) for word in words]
        for _ in range(2):  # Neighbouring pairs share a separator.
            words = [word.replace(f"\0{best[0]}\0{best[1]}\0", f"\0{best[0]}{best[1]}\0") for word in words]
        words = [word.split("\0")[1:-1] for word in words]
    return merges


def tokenizer_json(name):
    """Its merges reach across every boundary of words, so that any other cut gives other ids."""
    has_bytes = "ByteLevel" in json.dumps(JSON_TOKENIZERS[name])
    if has_bytes:
        alphabet = [_spelt(bytes([byte])) for byte in range(256)]
        symbols = _spelt(_PLAIN.encode())
    else:
        symbols = _PLAIN.replace(" ", "\u2581").replace("🙂", "").replace("\n", "")
        alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + sorted(set(symbols))
    merges = _learnt_merges([list(symbols)], 150)
    if name == "deepseek-llm":  # llama.cpp takes it for granted that no token of this one has several digits.
        merges = [pair for pair in merges if sum(map(str.isdigit, "".join(pair))) < 2]
    texts = [*dict.fromkeys([*alphabet, *map("".join, merges)])]
    merges = [pair for pair in merges if set(pair) <= set(texts)]
    if name == "llama":  # So transformers converts a SentencePiece model.
        merges = [(x[:cut], x[cut:]) for x in texts for cut in range(1, len(x)) if {x[:cut], x[cut:]} <= set(texts)]
    vocab = {text: number for number, text in enumerate([*texts, "<s>", "</s>", "<|end|>"])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": vocab[x], "content": x, "special": True, **flags} for x in ("<s>", "</s>", "<|end|>")]
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": not has_bytes}
    model["ignore_merges"] = name == "tekken"
    return {"version": "1.0", "added_tokens": added, "model": model} | JSON_TOKENIZERS[name]


def tokenizer_config(name, content=None, **keys):
    """Writes the tokenizer to the working folder, and gives the config of a model that has it."""
    keys = {"tokenizer_type": "byte", "vocab_size": 800} | keys
    if name in JSON_TOKENIZERS:
        Path("tokens.json").write_text(json.dumps(content or tokenizer_json(name)))
        keys |= {"tokenizer_type": "huggingface", "tokenizer_path": "tokens.json"}
    elif name == "tiktoken":
        pairs = _learnt_merges([list(_PLAIN.encode().decode("latin-1"))], 150)
        texts = dict.fromkeys([*map(chr, range(256)), *map("".join, pairs)])
        lines = (f"{base64.b64encode(text.encode('latin-1')).decode()} {rank}\n" for rank, text in enumerate(texts))
        Path("tokens.tiktoken").write_text("".join(lines))
        keys |= {"tokenizer_type": "tiktoken", "tokenizer_path": "tokens.tiktoken"}
    elif name == "sentencepiece":
        plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
        with open("tokens.model", "wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(TEXTS),
                model_writer=file,
                model_type="bpe",
                vocab_size=400,
                minloglevel=2,
                **plain,
            )
        keys |= {"tokenizer_type": "sentencepiece", "tokenizer_path": "tokens.model"}
    return model_config("tied and scaled", **keys)
