"""Rebuilds the order of format 1, as far as is needed to tell which passages a run has read."""

import itertools
import zlib
from typing import Any

import grain

from maxmoe.config.groups.data import DataSettings
from maxmoe.data import corpus
from maxmoe.data.cache import indexing
from maxmoe.data.order import positions
from maxmoe.data.order.positions import Position
from maxmoe.data.sources import listing
from maxmoe.data.tokenization.tokenizers import Tokenizer, load_tokenizer
from maxmoe.migrations.format_1.passages import DocumentIndex, Documents, Passages, Unpacker, is_of_ids

_ROWS_IN_A_PASSAGE = 8
_PASSAGES_FOR_A_STREAM = 16
_BYTES_IN_A_TOKEN = 4


class OldOrder:
    """The passages of each part of a run's mixture. It raises InputError if the data is not that of `position`."""

    def __init__(self, settings: DataSettings, position: Position, indexer: indexing.Indexer) -> None:
        self._data = settings.data
        self._streams: dict[str, Any] = position["streams"]
        self.field = corpus.field_of(settings, is_training=True)
        mixture = corpus.open_sources(settings, self.field, listing.find_files)
        is_builtin = settings.data.dataset_type == "builtin"
        directory = "" if is_builtin else indexer.directory
        indexes = [
            [
                DocumentIndex(bundle, Unpacker(settings, self.field, holds_ids), directory, not is_builtin)
                for holds_ids, alike in itertools.groupby(sources.files, is_of_ids)
                for bundle in indexing.bundles(list(alike))
            ]
            for sources in mixture
        ]
        indexer.prepare([index for of_part in indexes for index in of_part])
        parts = [[Documents(x, number) for x in of_part for number in range(len(x.sources))] for of_part in indexes]

        order_settings = positions.order_settings(settings)
        order_settings[positions.MIXTURE] = [[sources.weight, len(sources.files)] for sources in mixture]
        if not all(file.holds_ids for files in parts for file in files):
            self.tokenizer: Tokenizer = load_tokenizer(settings, adds_tokens=False)
            order_settings[positions.TOKENIZER] = self._tokenizer_checksum(settings, position)
        checksums = [[file.source.name, file.summary.checksum] for files in parts for file in files]
        self.is_same_data = positions.can_resume(position, order_settings, checksums)

        def token_size(file: Documents) -> int:
            return 1 if file.holds_ids or settings.tokenizer.tokenizer_type == "byte" else _BYTES_IN_A_TOKEN

        length = settings.batch.max_target_length
        tokens = [sum(file.size // token_size(file) for file in files) for files in parts]
        rows_for_a_stream = min(tokens) // length // (_PASSAGES_FOR_A_STREAM * len(self._streams))
        passage_tokens = length * min(max(rows_for_a_stream, 1), _ROWS_IN_A_PASSAGE)
        is_by_record = self.field.kind == "messages"
        self.parts = [Passages(files, 1 if is_by_record else passage_tokens * token_size(files[0])) for files in parts]
        self._shares = [
            sources.weight * (1 if is_by_record else len(part) / max(count, 1))
            for sources, part, count in zip(mixture, self.parts, tokens, strict=True)
        ]

    def _tokenizer_checksum(self, settings: DataSettings, position: Position) -> int | None:
        """Returns the checksum that format 1 would have saved for this tokenizer."""
        has_messages = self.field.kind == "messages"
        if has_messages and settings.tokenizer.tokenizer_type == "byte" and not settings.tokenizer.chat_template:
            return position["settings"].get(positions.TOKENIZER)  # The built-in template was another one then.
        return zlib.crc32(self.tokenizer.chat_template.encode() * has_messages, self.tokenizer.checksum)

    def unread(self, part: int) -> tuple[int, list[tuple[int, int, int]]]:
        """Returns the passes that a part has begun, and what they lack: each pass and passage, with its tokens read."""
        turns = [grain.MapDataset.range(2**40).map(lambda turn, x=x: (x, turn)) for x in range(len(self.parts))]
        mixed = grain.MapDataset.mix(turns, self._shares) if len(turns) > 1 else turns[0]
        indexes = [index for index, _ in self._streams.values()]
        # A part's turns count its passages in the order of the run. None marks one that has been read to its end.
        offsets: dict[int, int | None] = {}
        number = min(indexes)
        while number <= max(indexes) or not offsets:
            owner, turn = mixed[number]
            index, offset = self._streams[str(number % len(self._streams))]
            if owner == part:
                offsets[turn] = None if number < index else offset if number == index else 0
            number += 1
        count = len(self.parts[part])
        begun = max((turn + 1 for turn, offset in offsets.items() if offset != 0), default=min(offsets))
        passes = -(-begun // count)
        order = grain.MapDataset.range(count)
        if self._data.enable_data_shuffling:
            order = order.shuffle(seed=self._data.data_shuffle_seed)
        order = order.repeat()
        lacking = ((turn, offsets.get(turn, 0)) for turn in range(min(offsets), passes * count))
        return passes, sorted((turn // count, order[turn], offset) for turn, offset in lacking if offset is not None)
