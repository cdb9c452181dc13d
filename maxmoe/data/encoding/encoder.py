"""Turns each kind of file into the token ids of its documents."""

import contextlib
import dataclasses
import functools
import math
import re
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from maxmoe.config.groups.data import DataSettings
from maxmoe.data.chat.template import ChatTemplate
from maxmoe.data.encoding.workers import Numbered, WorkerPool, in_groups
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
_LOADING_TOKENIZER = threading.Lock()
# Tokenizers split before a lone space anyway, so a cut there changes no token. Failing that, a line's start will do.
_GOOD_CUTS = (re.compile(r"(?<=\S) (?=\S)"), re.compile(r"(?<=\n)\S"))


class Chunk(NamedTuple):
    """The next ids of a file. A document can span several chunks."""

    ids: np.ndarray
    ends: np.ndarray  # These are the places in `ids` at which documents end.


class EncodedRecord(NamedTuple):
    """One record's token ids, and what of the record they leave out."""

    ids: np.ndarray
    cut_from: int = 0  # If the record was cut to fit a row, this is how many ids it has in full.
    drops_reasoning: bool = False  # The chat template has dropped the reasoning of an earlier turn.
    unread_variables: Sequence[str] = ()  # The template does not take these of the record's chat_template_kwargs.


@dataclasses.dataclass
class Skipped:
    """The counts of what is left out of a file: whole records, and parts of records."""

    nulls: int = 0
    bad: int = 0
    first_reason: str = ""
    cut: int = 0  # This many conversations are longer than a row, and keep the turns that fit.
    # In these no answer fits a row. Each has the number that its document would have had.
    too_long: list[int] = dataclasses.field(default_factory=list)
    longest: int = 0  # The longest of either kind has this many tokens.
    without_reasoning: int = 0  # In this many, the template drops the reasoning of an earlier turn.
    unread_variables: list[str] = dataclasses.field(default_factory=list)  # These are a record's chat_template_kwargs.

    def add(self, record: EncodedRecord, document_number: int) -> None:
        """Counts what one record has lost."""
        self.without_reasoning += record.drops_reasoning
        if record.unread_variables:
            self.unread_variables = sorted({*self.unread_variables, *record.unread_variables})[:_MOST_NAMES]
        if record.cut_from:
            self.longest = max(self.longest, record.cut_from - 1)
            if len(record.ids):
                self.cut += 1
            else:
                self.too_long.append(document_number)


class _Piece(NamedTuple):
    """A stretch of one document's text, which is tokenized in one call."""

    text: str
    before: str = ""  # This is the end of what precedes it in its document, if anything does.
    is_last: bool = True


class Encoder:
    """A reader that checks and tokenizes the documents of files: text, stored ids or conversations, as `field` says.

    A subclass reads another kind of record by overriding `encode`, and `identity` for any setting that it adds.
    """

    def __init__(self, settings: DataSettings, field: Field) -> None:
        self._settings = settings
        self.field = field
        self._row_length = min(settings.batch.max_target_length, PASSAGE_TOKENS)
        self.is_for_conversations = field.kind == "messages"
        # Stored ids can come with a mask, which takes a bit of its own.
        fits_16_bits = field.kind == "text" and field.vocab_size <= 2**16
        self.dtype = np.dtype("<u2" if fits_16_bits else "<u4")
        self._workers: WorkerPool | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Returns what a worker process needs. That has the loaded tokenizer, so a worker asks no disk or hub."""
        sections = {name: getattr(self._settings, name) for name in DataSettings.sections()}
        state = {name: value for name, value in vars(self).items() if name != "_chat"}
        return state | {"_settings": DataSettings(**sections), "_tokenizer": self.tokenizer, "_workers": None}

    @contextlib.contextmanager
    def in_processes(self, count: int) -> Iterator[None]:
        """Shares the work of `encode` among `count` worker processes, for as long as the context lasts."""
        with contextlib.closing(WorkerPool(self._try_to_encode, count)) as self._workers:
            try:
                yield
            finally:
                self._workers = None

    @property
    def tokenizer(self) -> Tokenizer:
        with _LOADING_TOKENIZER:
            return self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._settings)

    @functools.cached_property
    def _chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._settings.tokenizer.chat_template_kwargs)

    def tokenizes(self, file: DataFile) -> bool:
        """Says whether a file holds text to tokenize, as opposed to stored ids."""
        return self.field.kind != "ids" and not isinstance(file, TokenFile)

    def identity(self, file: DataFile) -> list[Any]:
        """Returns every setting that decides the file's ids, and whether they pass the checks."""
        settings = self._settings
        field = self.field
        facts: list[Any] = [field.column, field.answers, field.kind, settings.data.skip_bad_records, self.dtype.name]
        if not self.tokenizes(file):
            return [*facts, field.vocab_size, None if isinstance(file, TokenFile) else self._row_length]
        tokenizer = self.tokenizer
        facts += [settings.tokenizer.tokenizer_type, tokenizer.checksum]
        if field.kind != "text":
            templates = {name: zlib.crc32(text.encode()) for name, text in tokenizer.chat_templates.items()}
            facts += [templates, settings.tokenizer.chat_template_kwargs, settings.sampling.system_prompt]
            facts += [tokenizer.bos, tokenizer.eos, sorted(tokenizer.named_tokens.items())]
        if self.is_for_conversations:
            return [*facts, settings.data.sft_train_on_completion_only, self._row_length]
        return [*facts, self._bos.tolist(), self._eos.tolist()]

    @functools.cached_property
    def _bos(self) -> np.ndarray:
        return np.array(self.tokenizer.marker(self.tokenizer.bos, self._settings.tokenizer.add_bos), self.dtype)

    @functools.cached_property
    def _eos(self) -> np.ndarray:
        return np.array(self.tokenizer.marker(self.tokenizer.eos, self._settings.tokenizer.add_eos), self.dtype)

    def chunks(self, file: DataFile, skipped: Skipped, advance: files.Advance) -> Iterator[Chunk]:
        """Yields all ids of a file, and counts in `skipped` what it leaves out."""
        if isinstance(file, TokenFile):
            return token_chunks(file, advance)
        if isinstance(file, TextFile):
            return self._text_chunks(_pieces(file.blocks(advance)))
        assert isinstance(file, RecordFile)
        documents = self._documents(file, advance)
        if self.field.kind == "text":
            texts = self._usable(file, documents, skipped)
            return self._text_chunks(piece for text in texts for piece in _pieces_of_record(text))
        if self.is_for_conversations:
            _ = self._chat  # A fault of the template itself must not be blamed on a record.
        if self._workers and self.field.kind != "ids":
            encoded = self._workers.map(documents)
        else:
            encoded = ((number, self._try_to_encode(document)) for number, document in documents)
        return whole_chunks(_counted_ids(self._usable(file, encoded, skipped), skipped))

    def _documents(self, file: RecordFile, advance: files.Advance) -> Iterator[Numbered]:
        """Yields each record's number, and its document, or None if that is null, or the error that it raised."""
        for number, stored in file.stored(advance):
            try:
                document = self.field.document(file.parsed(stored))
            except (ValueError, RecursionError) as error:
                document = error
            yield number, document

    def _try_to_encode(self, document: Any) -> EncodedRecord | Exception | None:
        """Returns a record's error in place of raising it, so that errors are reported in the order of the file."""
        if document is None or isinstance(document, Exception):
            return document
        try:
            return self.encode(document)
        except (ValueError, RecursionError) as error:
            return error

    def _usable(self, file: RecordFile, results: Iterable[Numbered], skipped: Skipped) -> Iterator[Any]:
        """Counts and leaves out null records. A bad one is an InputError, unless `skip_bad_records` is set."""
        for number, result in results:
            if result is None:
                skipped.nulls += 1
            elif isinstance(result, Exception):
                reason = f"{file.path}, {file.unit} {number}: {str(result).rstrip('.')}."
                if not self._settings.data.skip_bad_records:
                    raise InputError(f"{reason} To leave such records out, set skip_bad_records=true.")
                skipped.bad += 1
                skipped.first_reason = skipped.first_reason or reason
            else:
                yield result

    def encode(self, document: Any) -> EncodedRecord:
        """Encodes what `field.document` has returned, unless that is plain text, which is tokenized in batches.

        It raises ValueError with a reason, for a record that cannot be trained as it stands.
        """
        most_ids = self._row_length + 1  # A row's first id is no target.
        if isinstance(document, Conversation):
            return self._encode_conversation(document, self._settings.data.sft_train_on_completion_only, most_ids)
        ids = whole_answers(document, most_ids)
        return EncodedRecord(ids, cut_from=len(document) if len(ids) < len(document) else 0)

    def _encode_conversation(
        self, conversation: Conversation, answers_only: bool = True, most_ids: float = math.inf
    ) -> EncodedRecord:
        conversation = conversation.with_system(self._settings.sampling.system_prompt)
        encoded = self._chat.encode(conversation, answers_only, most_ids)
        return EncodedRecord(
            ids=with_context_marked(encoded.ids, encoded.is_trained),
            cut_from=encoded.whole_length if len(encoded.ids) < encoded.whole_length else 0,
            drops_reasoning=encoded.drops_reasoning,
            unread_variables=self._chat.unread(conversation.variables),
        )

    def _text_chunks(self, pieces: Iterable[_Piece]) -> Iterator[Chunk]:
        """Tokenizes text. One group is tokenized while the next is parsed, since tokenizers release the GIL."""
        with ThreadPoolExecutor(1, "tokenizer") as thread:
            pending = None
            for group in in_groups(pieces, lambda piece: len(piece.text), _CHUNK_SIZE):
                texts = [piece.before + piece.text for piece in group]
                earlier = pending
                pending = (group, thread.submit(self.tokenizer.encode_plain, texts))
                if earlier:
                    yield self._text_chunk(earlier[0], earlier[1].result())
            if pending:
                yield self._text_chunk(pending[0], pending[1].result())

    def _text_chunk(self, pieces: list[_Piece], encoded: list[Any]) -> Chunk:
        runs = []
        ends = []
        size = 0
        bos = self._bos
        eos = self._eos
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


def _counted_ids(records: Iterable[EncodedRecord], skipped: Skipped) -> Iterator[np.ndarray]:
    """Yields the ids of each record in which an answer fits a row, and counts in `skipped` what is left out."""
    documents = 0
    for record in records:
        skipped.add(record, documents)
        is_too_long = bool(record.cut_from) and not len(record.ids)
        documents += is_too_long or len(record.ids) > 1  # A single id has no target, and so makes no document.
        if not is_too_long:
            yield record.ids


def ids_after_context(encode: Callable[[list[str]], list[Any]], before: str, text: str, ids_of_both: Any) -> Any:
    """Returns the ids that a piece has in its whole document, given the ids of `before` and the piece together."""
    (context,) = encode([before])
    is_split_between = np.array_equal(ids_of_both[: len(context)], context)
    return ids_of_both[len(context) :] if is_split_between else encode([text])[0]


def _pieces_of_record(text: str) -> Iterable[_Piece]:
    return _pieces([text]) if len(text) > PIECE_CHARACTERS else (_Piece(text),)


def _pieces(blocks: Iterable[str]) -> Iterator[_Piece]:
    """Cuts one document. The cuts depend on its text alone, and not on the blocks that it arrives in."""
    text = ""
    before = ""
    for block in blocks:
        text = text + block
        start = 0
        while len(text) - start > 2 * PIECE_CHARACTERS:
            earliest = start + PIECE_CHARACTERS
            cuts = (pattern.search(text, earliest, earliest + PIECE_CHARACTERS) for pattern in _GOOD_CUTS)
            cut = next((found.start() for found in cuts if found), earliest)
            yield _Piece(text[start:cut], before, is_last=False)
            before = (before + text[start:cut])[-_CONTEXT_CHARACTERS:]
            start = cut
        text = text[start:]
    if text:
        yield _Piece(text, before)


def whole_chunks(documents: Iterable[np.ndarray]) -> Iterator[Chunk]:
    """Joins the ids of whole documents into chunks."""
    for group in in_groups(documents, len, _CHUNK_SIZE):
        yield Chunk(np.concatenate(group), np.cumsum([len(ids) for ids in group], dtype=np.int64))


def token_chunks(file: TokenFile, advance: files.Advance) -> Iterator[Chunk]:
    """Yields the stored ids of a file as chunks."""
    lengths = file.lengths()
    start = 0
    first_end = 0
    ends = np.cumsum(lengths, dtype=np.int64)
    for ids in file.checked_blocks(lengths, advance):
        last_end = int(ends.searchsorted(start + len(ids), side="right"))
        yield Chunk(ids, ends[first_end:last_end] - start)
        start = start + len(ids)
        first_end = last_end
