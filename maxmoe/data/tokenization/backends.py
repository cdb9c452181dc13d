"""The `Tokenizer` interface, and its implementations for bytes, `tokenizers`, SentencePiece and tiktoken."""

import base64
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maxmoe.data.tokenization.added_tokens import listed_tokens
from maxmoe.io.errors import require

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
    "{{ bos_token }}{{ 'tools: ' ~ tools | tojson ~ '\\n' if tools }}"
    "{% for message in messages %}{{ message.role }}: "
    "{{ message.content if message.content is string else message.content | tojson }}"
    "{% for call in message.tool_calls %}<tool_call>{{ (call.function or call) | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


class Tokenizer:
    """Turns text into token ids and back, and holds the special tokens and chat templates that go with them."""

    vocab_size: int
    specials: dict[str, int]  # These are BOS, EOS and any other token that a chat template may write.
    named_tokens: dict[str, str] = {}  # A chat template sees these, such as pad_token.  # noqa: RUF012
    chat_templates: Mapping[str, str] = {}  # Jinja text by name, such as "default" and "tool_use".
    bos = ""
    eos = ""
    checksum = 0
    starts_with_bos = True  # It says whether the library itself puts BOS before a prompt.

    @property
    def chat_template(self) -> str:
        """The default chat template, or empty text. One that is assigned replaces all of `chat_templates`."""
        return self.chat_templates.get("default", "")

    @chat_template.setter
    def chat_template(self, template: str) -> None:
        self.chat_templates = {"default": template} if template else {}

    @property
    def added_tokens(self) -> dict[str, int]:
        """The id of each token that stands for a whole marker, such as <|im_end|>."""
        return self.specials

    def encode(self, texts: list[str]) -> list[Any]:
        """Returns a sequence of ids for each text, with nothing added."""
        raise NotImplementedError

    def encode_plain(self, texts: list[str]) -> list[Any]:
        """Encodes as `encode` does, except that text which spells a special token stays text."""
        return self.encode(texts)

    def encode_with_specials(self, text: str) -> list[int]:
        """Returns the ids of a text in which each special token stands for itself, as in a rendered chat template."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        """Returns the text of ids. It omits those past the vocabulary, and special ones unless `keep_special`."""
        raise NotImplementedError

    def marker(self, token: str, is_wanted: bool) -> list[int]:
        """Returns `bos` or `eos` as a list, which is empty where the tokenizer has none."""
        return [self.specials[token]] if is_wanted and token in self.specials else []


class _PlainTextTokenizer(Tokenizer):
    """A tokenizer whose library takes only plain text. Its added tokens are found and spelt here."""

    def __init__(self, specials: dict[str, int], vocab_size: int, settings: dict[str, Any]) -> None:
        listed = listed_tokens(settings)
        self.specials = specials | {x["content"]: x["id"] for x in listed if x["special"]}
        # The library itself finds the ordinary tokens that its vocabulary has.
        self._ordinary = {x["content"]: x["id"] for x in listed if not x["special"] and x["id"] >= vocab_size}
        self._added = self._ordinary | self.specials
        self._spellings = {number: token for token, number in self._added.items()}
        self._any_added = _pattern_of(self._added)
        self._any_ordinary = _pattern_of(self._ordinary)
        self.vocab_size = max([vocab_size, *(number + 1 for number in self._spellings)])

    @property
    def added_tokens(self) -> dict[str, int]:
        return self._added

    def _encode_text(self, text: str) -> np.ndarray:
        raise NotImplementedError

    def _decode_text(self, ids: list[int]) -> str:
        """Returns the text of the ids that the library knows."""
        raise NotImplementedError

    def encode(self, texts: list[str]) -> list[Any]:
        if self._ordinary:
            return [self._encode_around(self._any_ordinary, text) for text in texts]
        return list(map(self._encode_text, texts))

    def encode_with_specials(self, text: str) -> list[int]:
        return self._encode_around(self._any_added, text)

    def _encode_around(self, markers: re.Pattern[str], text: str) -> list[int]:
        ids: list[int] = []
        for number, part in enumerate(markers.split(text)):
            ids += [self._added[part]] if number % 2 else self._encode_text(part).tolist()
        return ids

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        spellings = self._spellings
        kept = (x for x in ids if keep_special or spellings.get(x) not in self.specials)
        return "".join(
            "".join(spellings[x] for x in run) if are_added else self._decode_text(list(run))
            for are_added, run in itertools.groupby(kept, spellings.__contains__)
        )


def _pattern_of(tokens: dict[str, int]) -> re.Pattern[str]:
    """Matches the longest of the tokens, as a group. With no tokens it matches nothing."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


class ByteTokenizer(_PlainTextTokenizer):
    """A tokenizer that needs no file, in which each byte of UTF-8 is its own id."""

    vocab_size = 258
    bos = "<s>"
    eos = "</s>"

    def __init__(self) -> None:
        super().__init__({self.bos: 256, self.eos: 257}, self.vocab_size, {})
        self.chat_template = _BYTE_TEMPLATE

    def _encode_text(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)

    def _decode_text(self, ids: list[int]) -> str:
        return bytes(x for x in ids if x < 256).decode(errors="replace")


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Returns the tokens with a role, such as `pad_token`. One that the settings mark as absent is empty text."""
    named = {key: x.get("content") if isinstance(x, dict) else x for key, x in settings.items()}
    return {key: x or "" for key, x in named.items() if key.endswith("_token") and isinstance(x, str | None)}


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer.json, run by the `tokenizers` library."""

    def __init__(self, content: bytes, settings: dict[str, Any]) -> None:
        require("tokenizers", "tokenizer_type=huggingface", extra="hf")
        self.content = content
        self._parsed = parsed = self._parse()
        self.vocab_size = max(parsed.get_vocab().values()) + 1
        self.named_tokens = _named_tokens(settings)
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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_parsed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Parses the file again, since the library's compiled tokenizer cannot be pickled."""
        vars(self).update(state)
        self._parsed = self._parse()

    def _parse(self) -> Any:
        import tokenizers

        parsed = tokenizers.Tokenizer.from_str(self.content.decode("utf-8-sig"))
        # A file can ask for truncation and padding, which would lose or invent tokens.
        self._is_version_1 = hasattr(parsed, "compile")
        if self._is_version_1:
            parsed.truncation = parsed.padding = None
            return parsed.compile()
        parsed.no_truncation()
        parsed.no_padding()
        return parsed

    @functools.cached_property
    def _parsed_for_plain_text(self) -> Any:
        """A copy that ignores special tokens, which before version 1 of the library no call can ask for."""
        parsed = self._parse()
        parsed.encode_special_tokens = True
        return parsed

    @property
    def added_tokens(self) -> dict[str, int]:
        added = self._parsed.added_tokens if self._is_version_1 else self._parsed.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items()} | self.specials

    def encode(self, texts: list[str]) -> list[Any]:
        return [encoding.ids for encoding in self._parsed.encode_batch(texts, add_special_tokens=False)]

    def encode_plain(self, texts: list[str]) -> list[Any]:
        if not self._is_version_1:
            return [x.ids for x in self._parsed_for_plain_text.encode_batch_fast(texts, add_special_tokens=False)]
        encodings = self._parsed.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
        return [np.from_dlpack(x.ids_dlpack) if len(x) else [] for x in encodings]  # No list of ints is made.

    def encode_with_specials(self, text: str) -> list[int]:
        return self._parsed.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self._parsed.decode([x for x in ids if x < self.vocab_size], skip_special_tokens=not keep_special)


class SentencePieceTokenizer(_PlainTextTokenizer):
    """A SentencePiece model."""

    def __init__(self, content: bytes, settings: dict[str, Any]) -> None:
        require("sentencepiece", "tokenizer_type=sentencepiece", extra="data")
        import sentencepiece

        self.content = content
        self._model = model = sentencepiece.SentencePieceProcessor(model_proto=content)
        self._plain = model.vocab_size()
        self.named_tokens = _named_tokens(settings)
        self.bos, self.eos = (model.id_to_piece(x) if x >= 0 else "" for x in (model.bos_id(), model.eos_id()))
        super().__init__({x: model.piece_to_id(x) for x in (self.bos, self.eos) if x}, self._plain, settings)

    def _encode_text(self, text: str) -> np.ndarray:
        return np.array(self._model.encode(text), np.int32)

    def _decode_text(self, ids: list[int]) -> str:
        return self._model.decode([x for x in ids if x < self._plain])


class TiktokenTokenizer(_PlainTextTokenizer):
    """A tiktoken file of merges, with Llama 3's splitting pattern and special tokens."""

    bos = "<|begin_of_text|>"
    eos = "<|end_of_text|>"
    pattern = _LLAMA3_PATTERN

    def __init__(self, content: bytes, settings: dict[str, Any]) -> None:
        require("tiktoken", "tokenizer_type=tiktoken", extra="data")
        import tiktoken

        lines = (line.split() for line in content.decode("utf-8-sig").splitlines() if line.strip())
        self.ranks = ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        specials = {token: len(ranks) + offset for token, offset in _LLAMA3_SPECIALS.items()}
        super().__init__(specials, len(ranks) + 256, settings)
        self._encoding = tiktoken.Encoding("file", pat_str=self.pattern, mergeable_ranks=ranks, special_tokens={})

    def _encode_text(self, text: str) -> np.ndarray:
        return self._encoding.encode_to_numpy(text, disallowed_special=())

    def _decode_text(self, ids: list[int]) -> str:
        return self._encoding.decode([x for x in ids if x < len(self.ranks)])
