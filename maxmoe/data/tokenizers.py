"""From text to ids and back."""

import base64
import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from maxmoe.config import Config
from maxmoe.config.hub import ModelFolder
from maxmoe.errors import InputError, first_line, require
from maxmoe.paths import as_path, is_remote

_FILE_NAMES = {"huggingface": "tokenizer.json", "sentencepiece": "tokenizer.model", "tiktoken": "tokenizer.model"}
# A tiktoken file holds only merges. As in MaxText, the rest is Llama 3's.
_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPECIALS = {
    "<|begin_of_text|>": 0,
    "<|end_of_text|>": 1,
    "<|start_header_id|>": 6,
    "<|end_header_id|>": 7,
    "<|eot_id|>": 9,
}
_BYTE_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


class Tokenizer:
    vocab_size: int
    specials: dict[str, int]  # Tokens that a chat template may write.
    named_tokens: dict[str, str] = {}  # Such as pad_token, for a chat template.  # noqa: RUF012
    bos, eos, chat_template, checksum = "", "", "", 0
    starts_with_bos = True  # Whether the library itself puts it before a prompt.

    def encode(self, texts: list[str]) -> list[Any]:
        """A sequence of ids for each text, with nothing added."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out special tokens, and ids past its own."""
        raise NotImplementedError

    def encode_with_specials(self, text: str) -> list[int]:
        parts = re.split(f"({'|'.join(map(re.escape, self.specials))})", text) if self.specials else [text]
        return [
            int(x)
            for part in parts
            for x in ([self.specials[part]] if part in self.specials else self.encode([part])[0])
        ]

    def marker(self, token: str, is_wanted: bool) -> list[int]:
        """`bos` or `eos` as a list, which is empty where the tokenizer has none."""
        return [self.specials[token]] if is_wanted and token in self.specials else []


class ByteTokenizer(Tokenizer):
    vocab_size, bos, eos, chat_template = 258, "<s>", "</s>", _BYTE_TEMPLATE

    def __init__(self) -> None:
        self.specials = {self.bos: 256, self.eos: 257}

    def encode(self, texts: list[str]) -> list[Any]:
        return [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(x for x in ids if x < 256).decode(errors="replace")


def _named_tokens(folder: ModelFolder | None) -> dict[str, str]:
    """Empty text for one that the settings say is absent."""
    settings = folder.read_json("special_tokens_map.json") | folder.read_json("tokenizer_config.json") if folder else {}
    named = {key: x.get("content") if isinstance(x, dict) else x for key, x in settings.items()}
    return {key: x or "" for key, x in named.items() if key.endswith("_token") and isinstance(x, str | None)}


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, content: bytes, folder: ModelFolder | None) -> None:
        require("tokenizers", "tokenizer_type=huggingface", extra="hf")
        import tokenizers

        parsed = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        # A file can ask for truncation and padding, which would lose or invent tokens.
        if hasattr(parsed, "compile"):  # Since version 1.
            parsed.truncation = parsed.padding = None
            parsed = parsed.compile()
        else:
            parsed.no_truncation(), parsed.no_padding()
        self._parsed, self.vocab_size = parsed, max(parsed.get_vocab().values()) + 1
        self.named_tokens = _named_tokens(folder)
        guesses = {
            "bos": ("<s>", "<bos>", "<|begin_of_text|>"),
            "eos": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
        }
        self.specials = {}
        for role, usual in guesses.items():
            named = self.named_tokens.get(f"{role}_token")
            for token in usual if named is None else [named]:
                if token and not getattr(self, role) and (found := parsed.token_to_id(token)) is not None:
                    self.specials[token] = found
                    setattr(self, role, token)
        self.starts_with_bos = parsed.encode("a").ids[:1] == self.marker(self.bos, True)

    def encode(self, texts: list[str]) -> list[Any]:
        encodings = getattr(self._parsed, "encode_batch_fast", self._parsed.encode_batch)(
            texts, add_special_tokens=False
        )
        return [np.from_dlpack(x.ids_dlpack) if hasattr(x, "ids_dlpack") and len(x) else x.ids for x in encodings]

    def encode_with_specials(self, text: str) -> list[int]:
        return self._parsed.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._parsed.decode([x for x in ids if x < self.vocab_size])


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, content: bytes, folder: ModelFolder | None) -> None:
        require("sentencepiece", "tokenizer_type=sentencepiece", extra="data")
        import sentencepiece

        self._model = model = sentencepiece.SentencePieceProcessor(model_proto=content)
        self.vocab_size, self.named_tokens = model.vocab_size(), _named_tokens(folder)
        self.bos, self.eos = (model.id_to_piece(x) if x >= 0 else "" for x in (model.bos_id(), model.eos_id()))
        self.specials = {token: model.piece_to_id(token) for token in (self.bos, self.eos) if token}

    def encode(self, texts: list[str]) -> list[Any]:
        return [self._model.encode(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([x for x in ids if x < self.vocab_size])


class TiktokenTokenizer(Tokenizer):
    bos, eos = "<|begin_of_text|>", "<|end_of_text|>"

    def __init__(self, content: bytes, _: ModelFolder | None) -> None:
        require("tiktoken", "tokenizer_type=tiktoken", extra="data")
        import tiktoken

        lines = (line.split() for line in content.decode("utf-8-sig").splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        self._plain, self.vocab_size = len(ranks), len(ranks) + 256
        self.specials = {token: len(ranks) + offset for token, offset in _LLAMA3_SPECIALS.items()}
        self._encoding = tiktoken.Encoding("file", pat_str=_LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={})

    def encode(self, texts: list[str]) -> list[Any]:
        return [self._encoding.encode_to_numpy(text, disallowed_special=()) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode([x for x in ids if x < self._plain])


def find_tokenizer(config: Config) -> tuple[Any, ModelFolder | None]:
    """Its file if there is one, and the folder of its settings if there is one."""
    kind, name = config.tokenizer.tokenizer_type, config.tokenizer.tokenizer_path or config.hub.hf_model_path
    if not name:
        raise InputError(f"tokenizer_type={kind} needs tokenizer_path.")
    path = as_path(name)
    if is_remote(name) or path.is_file():
        is_in_its_folder = path.name == _FILE_NAMES[kind] and not is_remote(name)
        return path, ModelFolder(str(path.parent)) if is_in_its_folder else None
    if not path.exists() and path.suffix.lower() in (".json", ".model", ".tiktoken"):
        raise InputError(f"tokenizer_path={name} does not exist.")
    folder = ModelFolder(name, config.hub.hf_access_token)
    return folder.find(_FILE_NAMES[kind]), folder


def has_tokenizer(config: Config) -> bool:
    """Whether ids stand for text that is known here. Bytes are only a default, which does not fit every model."""
    if config.tokenizer.tokenizer_type != "byte":
        return True
    is_foreign = config.hub.hf_model_path and config.data.dataset_type in ("builtin", "synthetic")
    return config.model.vocab_size >= ByteTokenizer.vocab_size and not is_foreign


def end_ids(config: Config, tokenizer: Tokenizer | None) -> list[int]:
    return list(config.sampling.eos_token_ids) or (tokenizer.marker(tokenizer.eos, True) if tokenizer else [])


def load_tokenizer(config: Config) -> Tokenizer:
    kind = config.tokenizer.tokenizer_type
    loaded = ByteTokenizer() if kind == "byte" else _from_file(kind, *find_tokenizer(config))
    loaded.chat_template = config.tokenizer.chat_template or loaded.chat_template
    if loaded.vocab_size > config.model.vocab_size:
        raise InputError(
            f"The {kind} tokenizer has {loaded.vocab_size} ids, more than vocab_size={config.model.vocab_size}."
        )
    return loaded


def _from_file(kind: str, path: Any, folder: ModelFolder | None) -> Tokenizer:
    if path is None:
        raise InputError(
            f"{folder and folder.name} has no {_FILE_NAMES[kind]}. A tokenizer that needs the model's own code is "
            "never run: convert it to a tokenizer.json, and name that in tokenizer_path."
        )
    classes = {
        "huggingface": HuggingFaceTokenizer,
        "sentencepiece": SentencePieceTokenizer,
        "tiktoken": TiktokenTokenizer,
    }
    try:
        content = path.read_bytes()
        tokenizer: Tokenizer = classes[kind](content, folder)
    except InputError:
        raise
    except Exception as error:  # Each library raises its own kinds.
        raise InputError(f"Cannot read {path} with tokenizer_type={kind}: {first_line(error)}") from None
    tokenizer.checksum = zlib.crc32(content)
    if folder and (file := folder.find("chat_template.jinja")):
        tokenizer.chat_template = file.read_text("utf-8-sig")
    elif folder:
        found = folder.read_json("tokenizer_config.json").get("chat_template") or ""
        tokenizer.chat_template = (
            found if isinstance(found, str) else {x["name"]: x["template"] for x in found}.get("default", "")
        )
    return tokenizer
