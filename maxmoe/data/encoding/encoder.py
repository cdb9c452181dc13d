"""Turns each kind of file into the ids of its documents."""

import dataclasses
import functools
import math
import re
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from maxmoe.config.schema import Config
from maxmoe.data.chat.template import ChatTemplate
from maxmoe.data.formats.base import DataFile, RecordFile
from maxmoe.data.formats.text import TextFile
from maxmoe.data.formats.token_arrays import TokenFile
from maxmoe.data.records.conversations import Conversation
from maxmoe.data.records.documents import PASSAGE_TOKENS, Field, whole_answers, with_context_marked
from maxmoe.data.sources import files
from maxmoe.data.tokenization.tokenizers import Tokenizer, load_tokenizer
from maxmoe.io.errors import InputError

# A longer text is tokenized in pieces, which bounds memory and keeps all of the tokenizer's threads busy.
PIECE_CHARACTERS = 1 << 16
_CHUNK_SIZE = 1 << 21  # A chunk has about this many characters or ids.
_CONTEXT_CHARACTERS = 64
_MOST_NAMES = 10
_NO_ANSWER_FITS = np.zeros(0, np.uint32)  # This very object stands for such a conversation.
# Tokenizers split before a lone space anyway, so a cut there changes no token. Failing that, a line's start will do.
_GOOD_CUTS = (re.compile(r"(?<=\S) (?=\S)"), re.compile(r"(?<=\n)\S"))


class Chunk(NamedTuple):
    """The next ids of a file. A document can span several chunks."""

    ids: np.ndarray
    ends: np.ndarray  # These are the places in `ids` at which documents end.


@dataclasses.dataclass
class Skipped:
    """Counts what is left out of a file: whole records, and parts of records."""

    nulls: int = 0
    bad: int = 0
    first_reason: str = ""
    cut: int = 0  # This many conversations are longer than a row, and keep the turns that fit.
    # In these no answer fits a row. Each has the number that its document would have had.
    too_long: list[int] = dataclasses.field(default_factory=list)
    longest: int = 0  # The longest of either kind has this many tokens.
    without_reasoning: int = 0  # In this many, the template drops the reasoning of an earlier turn.
    unread_variables: list[str] = dataclasses.field(default_factory=list)  # These are a record's chat_template_kwargs.


class _Piece(NamedTuple):
    text: str
    before: str = ""  # This is the end of what precedes it in its document, if anything does.
    is_last: bool = True


class Encoder:
    """Checks and tokenizes the documents of files: text, stored ids or conversations, as `field` says."""

    def __init__(self, config: Config, field: Field) -> None:
        self._config = config
        self.field = field
        self._row_length = min(config.batch.max_target_length, PASSAGE_TOKENS)
        self.is_for_conversations = field.kind == "messages"
        # Stored ids can come with a mask, which takes a bit of its own.
        fits_16_bits = field.kind == "text" and field.vocab_size <= 2**16
        self.dtype = np.dtype("<u2" if fits_16_bits else "<u4")
        self._loading = threading.Lock()

    @property
    def tokenizer(self) -> Tokenizer:
        with self._loading:
            return self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._config)

    @functools.cached_property
    def _chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._config.tokenizer.chat_template_kwargs)

    def tokenizes(self, file: DataFile) -> bool:
        return self.field.kind != "ids" and not isinstance(file, TokenFile)

    def identity(self, file: DataFile) -> list[Any]:
        """Gives every setting that decides the file's ids, and whether they pass the checks."""
        config, field = self._config, self.field
        settings: list[Any] = [field.column, field.answers, field.kind, config.data.skip_bad_records, self.dtype.name]
        if not self.tokenizes(file):
            return [*settings, field.vocab_size, None if isinstance(file, TokenFile) else self._row_length]
        tokenizer = self.tokenizer
        settings += [config.tokenizer.tokenizer_type, tokenizer.checksum]
        if field.kind != "text":
            templates = {name: zlib.crc32(text.encode()) for name, text in tokenizer.chat_templates.items()}
            settings += [templates, config.tokenizer.chat_template_kwargs, config.sampling.system_prompt]
            settings += [tokenizer.bos, tokenizer.eos, sorted(tokenizer.named_tokens.items())]
        if self.is_for_conversations:
            return [*settings, config.data.sft_train_on_completion_only, self._row_length]
        return [*settings, self._bos.tolist(), self._eos.tolist()]

    @functools.cached_property
    def _bos(self) -> np.ndarray:
        return np.array(self.tokenizer.marker(self.tokenizer.bos, self._config.tokenizer.add_bos), self.dtype)

    @functools.cached_property
    def _eos(self) -> np.ndarray:
        return np.array(self.tokenizer.marker(self.tokenizer.eos, self._config.tokenizer.add_eos), self.dtype)

    def chunks(self, file: DataFile, skipped: Skipped, advance: files.Advance) -> Iterator[Chunk]:
        if isinstance(file, TokenFile):
            return token_chunks(file, advance)
        if isinstance(file, TextFile):
            return self._text_chunks(_pieces(file.blocks(advance)))
        assert isinstance(file, RecordFile)
        documents = self._documents(file, skipped, advance)
        if self.field.kind == "text":
            return self._text_chunks(piece for text in documents for piece in _pieces_of_record(text))
        return whole_chunks(documents)

    def _documents(self, file: RecordFile, skipped: Skipped, advance: files.Advance) -> Iterator[Any]:
        """Checks every record, since one that was repaired in the middle of a run would change that run's data."""
        if self.is_for_conversations:
            _ = self._chat  # A fault of the template itself is no fault of a record.
        count = 0
        for number, stored in file.stored(advance):
            try:
                document: Any = self.field.document(file.parsed(stored))
                document = None if document is None else self.encoded(document, skipped)
            except (ValueError, RecursionError) as error:
                reason = f"{file.path}, {file.unit} {number}: {str(error).rstrip('.')}."
                if not self._config.data.skip_bad_records:
                    raise InputError(f"{reason} To leave such records out, set skip_bad_records=true.") from None
                skipped.bad += 1
                skipped.first_reason = skipped.first_reason or reason
                continue
            if document is None:
                skipped.nulls += 1
                continue
            if document is _NO_ANSWER_FITS:
                skipped.too_long.append(count)
            else:
                yield document
            count += len(document) > 1 or document is _NO_ANSWER_FITS

    def encoded(self, document: Any, skipped: Skipped) -> Any:
        """Gives a document's ids. Plain text stays text, since many texts are tokenized at once."""
        if isinstance(document, str):
            return document
        most_ids = self._row_length + 1  # A row's first id is no target.
        if isinstance(document, Conversation):
            answers_only = self._config.data.sft_train_on_completion_only
            ids, whole_length = self._chat_ids(document, skipped, answers_only, most_ids)
        else:
            ids, whole_length = whole_answers(document, most_ids), len(document)
        if len(ids) == whole_length:
            return ids
        skipped.longest = max(skipped.longest, whole_length - 1)
        skipped.cut += bool(len(ids))
        return ids if len(ids) else _NO_ANSWER_FITS

    def _chat_ids(
        self, conversation: Conversation, skipped: Skipped, answers_only: bool = True, most_ids: float = math.inf
    ) -> tuple[np.ndarray, int]:
        """Gives the marked ids, and how many the conversation has before it is cut."""
        encoded = self._chat.encode(self._completed(conversation, skipped), answers_only, most_ids)
        skipped.without_reasoning += encoded.drops_reasoning
        return with_context_marked(encoded.ids, encoded.is_trained), encoded.whole_length

    def _completed(self, conversation: Conversation, skipped: Skipped) -> Conversation:
        """Adds the config's system prompt, and notes the variables that the template does not take."""
        if unread := self._chat.unread(conversation.variables):
            skipped.unread_variables = sorted({*skipped.unread_variables, *unread})[:_MOST_NAMES]
        return conversation.with_system(self._config.sampling.system_prompt)

    def _text_chunks(self, pieces: Iterable[_Piece]) -> Iterator[Chunk]:
        """One group of pieces is tokenized while the next is parsed, since tokenizers leave the interpreter free."""
        with ThreadPoolExecutor(1, "tokenizer") as thread:
            pending = None
            for group in _groups(pieces, lambda piece: len(piece.text)):
                texts = [piece.before + piece.text for piece in group]
                earlier, pending = pending, (group, thread.submit(self.tokenizer.encode_plain, texts))
                if earlier:
                    yield self._text_chunk(earlier[0], earlier[1].result())
            if pending:
                yield self._text_chunk(pending[0], pending[1].result())

    def _text_chunk(self, pieces: list[_Piece], encoded: list[Any]) -> Chunk:
        runs, ends, size, bos, eos = [], [], 0, self._bos, self._eos
        for piece, ids in zip(pieces, encoded, strict=True):
            if piece.before:
                ids = ids_after_context(self.tokenizer.encode_plain, piece.before, piece.text, ids)
            else:
                runs.append(bos)
                size += len(bos)
            runs.append(ids)
            size += len(ids)
            if piece.is_last:
                runs.append(eos)
                size += len(eos)
                ends.append(size)
        return Chunk(np.concatenate(runs, dtype=self.dtype, casting="unsafe"), np.array(ends, np.int64))


def ids_after_context(encode: Callable[[list[str]], list[Any]], before: str, text: str, ids_of_both: Any) -> Any:
    """Tokenized after what precedes it, a piece gets the ids that it has in the whole document."""
    (context,) = encode([before])
    is_split_between = np.array_equal(ids_of_both[: len(context)], context)
    return ids_of_both[len(context) :] if is_split_between else encode([text])[0]


def _pieces_of_record(text: str) -> Iterable[_Piece]:
    return _pieces([text]) if len(text) > PIECE_CHARACTERS else (_Piece(text),)


def _pieces(blocks: Iterable[str]) -> Iterator[_Piece]:
    """Cuts one document. The cuts depend on its text alone, and not on the blocks that it arrives in."""
    text, before = "", ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > 2 * PIECE_CHARACTERS:
            earliest = start + PIECE_CHARACTERS
            cuts = (pattern.search(text, earliest, earliest + PIECE_CHARACTERS) for pattern in _GOOD_CUTS)
            cut = next((found.start() for found in cuts if found), earliest)
            yield _Piece(text[start:cut], before, is_last=False)
            before, start = (before + text[start:cut])[-_CONTEXT_CHARACTERS:], cut
        text = text[start:]
    if text:
        yield _Piece(text, before)


def _groups(things: Iterable[Any], size_of: Callable[[Any], int]) -> Iterator[list[Any]]:
    group, size = [], 0
    for thing in things:
        group.append(thing)
        size += size_of(thing) + 64  # Many tiny things take memory too.
        if size >= _CHUNK_SIZE:
            yield group
            group, size = [], 0
    if group:
        yield group


def whole_chunks(documents: Iterable[np.ndarray]) -> Iterator[Chunk]:
    for group in _groups(documents, len):
        yield Chunk(np.concatenate(group), np.cumsum([len(ids) for ids in group], dtype=np.int64))


def token_chunks(file: TokenFile, advance: files.Advance) -> Iterator[Chunk]:
    lengths, start, first_end = file.lengths(), 0, 0
    ends = np.cumsum(lengths, dtype=np.int64)
    for ids in file.checked_blocks(lengths, advance):
        last_end = int(ends.searchsorted(start + len(ids), side="right"))
        yield Chunk(ids, ends[first_end:last_end] - start)
        start, first_end = start + len(ids), last_end
