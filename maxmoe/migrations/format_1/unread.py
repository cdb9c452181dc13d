"""Presents what a run of format 1 has not read of a part as a file, which is indexed like any other."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from maxmoe.config.groups.data import DataSettings
from maxmoe.data.cache.index import Index
from maxmoe.data.cache.parts import Part
from maxmoe.data.encoding.encoder import Chunk, Encoder, Skipped, ids_after_context, whole_chunks
from maxmoe.data.formats.base import DataFile, RecordFile
from maxmoe.data.records.documents import PASSAGE_TOKENS
from maxmoe.data.sources import files, selection
from maxmoe.migrations.format_1.order import OldOrder
from maxmoe.migrations.format_1.passages import Piece


def index_of_unread(
    settings: DataSettings, encoder: Encoder, part: Part, origin: dict[str, Any], open_order: Callable[[], OldOrder]
) -> Index:
    """Returns the index of what is unread in the old part that `origin` names. Only building it opens the old order."""
    unread = _Unread(settings, encoder, part, origin, open_order)
    reader = encoder if encoder.is_for_conversations else _RunEncoder(settings, encoder.field)
    return Index([unread], reader, settings.index_directory, watches_files=False)


class PartWithShortPass(Part):
    """A part in which one pass goes over the passages of `unread`, in place of the part's own."""

    def __init__(self, part: Part, short_pass: int, unread: Index) -> None:
        super().__init__(part.name, part.weight, part.indexes)
        self._short_pass = short_pass
        self._unread_count = unread.summaries[0].passages
        self._read_from([*part.indexes, unread])

    def pass_size(self, number: int) -> int:
        return self._unread_count if number == self._short_pass else super().pass_size(number)

    def passage_numbers(self, records: np.ndarray, pass_number: int = -1) -> np.ndarray:
        return self.passage_count + records if pass_number == self._short_pass else super().passage_numbers(records)


class _Unread(RecordFile):
    """The unread conversations of a part as records, or its unread text as runs of ids."""

    def __init__(
        self,
        settings: DataSettings,
        encoder: Encoder,
        part: Part,
        origin: dict[str, Any],
        open_order: Callable[[], OldOrder],
    ) -> None:
        self._settings = settings
        self._encoder = encoder
        self._part = part
        self._origin = origin
        self._open_order = open_order
        super().__init__(f"the rest of {part.files[0][0].name}", encoder.field, settings)

    def current_stamp(self) -> files.Stamp:
        return files.Stamp(sum(source.stamp.size for source, _ in self._part.files), self._part.key)

    @property
    def identity(self) -> list[Any]:
        return [self._part.key, json.dumps(self._origin, sort_keys=True)]

    def _lacking(self, order: OldOrder) -> list[tuple[int, int, int]]:
        """Lists the unread passages of the files that are still data. Of several names for a file, the first counts."""
        passages = order.parts[self._origin["part"]]
        paths = [selection.real_path(file.source.path) for file in passages.sources]
        first_of_path = {path: number for number, path in reversed(list(enumerate(paths)))}
        kept = {first_of_path[selection.real_path(source.path)] for source, _ in self._part.files}
        return [lacking for lacking in order.unread(self._origin["part"])[1] if passages.locate(lacking[1])[0] in kept]

    def stored(self, advance: files.Advance) -> Iterator[tuple[int, Any]]:
        """Yields the unread conversations. One that was read in part comes again, so no answer lacks its prompt."""
        order = self._open_order()
        passages = order.parts[self._origin["part"]]
        located = [(in_pass, *passages.locate(number)) for in_pass, number, _ in self._lacking(order)]
        for (_, file), group in itertools.groupby(located, key=lambda place: place[:2]):
            wanted = {record for *_, record in group}
            source: Any = passages.sources[file].source
            for record, (number, stored) in enumerate(source.stored(lambda _: None)):
                if record in wanted:
                    yield number, (source, stored)

    def parsed(self, stored: Any) -> Any:
        source, record = stored
        return source.parsed(record)

    def runs(self) -> Iterator[np.ndarray]:
        """Yields the unread text as runs of ids. Neighbouring pieces of a document are joined, for longer rows."""
        order = self._open_order()
        pending: list[np.ndarray] = []
        pending_ids = 0
        previous = -2
        for _, number, offset in self._lacking(order):
            pieces = order.parts[self._origin["part"]][number]
            if not pieces or isinstance(pieces[0].content, np.ndarray):
                runs = [x.content if x.before is None else np.concatenate([x.before, x.content]) for x in pieces]
            else:  # An offset counts the tokens of format 1, in which text could spell a special token.
                encode = order.tokenizer.encode if offset else self._encoder.tokenizer.encode_plain
                runs = self._text_runs(encode, pieces)
            runs = _after_tokens(runs, offset) if offset else runs
            goes_on = pieces and pieces[0].before is not None and number == previous + 1 and not offset
            if goes_on and pending and len(runs[0]) and pending[-1][-1] == runs[0][0] and pending_ids < PASSAGE_TOKENS:
                rest = runs.pop(0)[1:]
                pending += [rest] if len(rest) else []
                pending_ids += len(rest)
            for run in filter(len, runs):
                yield from [np.concatenate(pending)] if pending else []
                pending = [run]
                pending_ids = len(run)
            previous = number
        yield from [np.concatenate(pending)] if pending else []

    def _text_runs(self, encode: Callable[[list[str]], list[Any]], pieces: list[Piece]) -> list[np.ndarray]:
        """Returns the ids of each piece. One that starts within its document starts with the id before it."""
        tokenizer = self._encoder.tokenizer
        bos = tokenizer.marker(tokenizer.bos, self._settings.tokenizer.add_bos)
        eos = tokenizer.marker(tokenizer.eos, self._settings.tokenizer.add_eos)
        runs = []
        for piece, ids in zip(pieces, encode([(x.before or "") + x.content for x in pieces]), strict=True):
            start = encode([piece.before])[0][-1:] if piece.before else bos
            rest = ids_after_context(encode, piece.before, piece.content, ids) if piece.before else ids
            runs.append(np.concatenate([start, rest, eos * piece.is_last], dtype=np.uint32, casting="unsafe"))
        return runs


def _after_tokens(runs: list[np.ndarray], count: int) -> list[np.ndarray]:
    """Leaves out the first `count` tokens, and the runs that have none."""
    rest = []
    for run in runs:
        if len(run) - 1 > count:
            rest.append(run[count:])
        count = max(count - max(len(run) - 1, 0), 0)
    return rest


class _RunEncoder(Encoder):
    """An encoder that passes on the runs of ids of an `_Unread`."""

    def identity(self, file: DataFile) -> list[Any]:
        return []  # The part's key covers its ids.

    def chunks(self, file: Any, skipped: Skipped, advance: files.Advance) -> Iterator[Chunk]:
        return whole_chunks(file.runs())
