"""The training or evaluation set of a config, as a sequence of batches with a position that can be saved."""

import copy
import dataclasses
import logging
import math
import zlib
from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from maxmoe.config.schema import Config
from maxmoe.data import corpus, packing
from maxmoe.data.batch import Batch
from maxmoe.data.cache.indexing import ALONE, Hosts
from maxmoe.data.cache.parts import Part
from maxmoe.data.order import positions
from maxmoe.data.order.cursors import Place
from maxmoe.data.order.held_out import HeldOutOrder
from maxmoe.data.order.moved_places import indexed_again, moved_place
from maxmoe.data.order.positions import Position
from maxmoe.data.order.rows import Order, Row, Rules
from maxmoe.data.synthetic import random_ids, row_count

logger = logging.getLogger(__name__)

_PREFETCHED_BATCHES = 2


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far an iterator has come. Every host has the same."""

    rows: int  # This many rows have been given, in all stages of the run.
    places: tuple[Place, ...]
    mixed: tuple[int, ...]  # These are each part's tokens since the mixture last changed.
    tokens_by_part: tuple[int, ...] = ()  # These are those of the last batch.

    def __deepcopy__(self, _: Any) -> "Progress":
        return self  # Grain copies the state after each batch, and nothing in it can change.


class Dataset:
    """A training or evaluation set. Its rows depend on the data keys and the length alone, and not on `rows`."""

    def __init__(self, config: Config, rows: int, is_training: bool, hosts: Hosts = ALONE) -> None:
        self.config = config
        self.rows = rows
        self.is_training = is_training
        self.hosts = hosts
        self.encoder = corpus.encoder_of(config, is_training)
        self.parts = [] if config.data.dataset_type == "synthetic" else corpus.open_parts(config, self.encoder, hosts)
        self._files = [file for part in self.parts for file in part.named_checksums()]
        self._settings = positions.order_settings(config)
        self._settings[positions.MIXTURE] = [[part.weight, len(part.files)] for part in self.parts]
        self.tokenizes = any(self.encoder.tokenizes(source) for part in self.parts for source, _ in part.files)
        if self.tokenizes:
            self._note_tokenizer()
        self._named_parts = self.parts
        if self.parts and not is_training:  # Evaluation ignores the weights, and covers every part once.
            self.parts = [Part("evaluation", 1.0, [index for part in self.parts for index in part.indexes])]
        self.keys = _distinct([part.key for part in self.parts])
        self._entries: dict[str, Any] = {}  # A position has one for each part of this stage and of earlier ones.

    def sets(self) -> dict[str, "Dataset"]:
        """Gives each `;` part of the evaluation files as a data set by itself, by the name that the user gave it."""
        sets = {}
        for name, part in zip(_distinct([part.name for part in self._named_parts]), self._named_parts, strict=True):
            sets[name] = copy.copy(self)
            sets[name].parts = [part]
        return sets or {"synthetic": self}

    def _note_tokenizer(self) -> None:
        config, tokenizer = self.config, self.encoder.tokenizer
        template = tokenizer.chat_template.encode() * config.data.use_sft
        self._settings[positions.TOKENIZER] = zlib.crc32(template, tokenizer.checksum)
        if config.data.use_sft:
            self._settings["sft_train_on_completion_only"] = config.data.sft_train_on_completion_only
        if not self.is_training:
            return
        if config.tokenizer.add_eos and not config.data.use_sft and not tokenizer.marker(tokenizer.eos, True):
            logger.warning(
                "add_eos has no effect, since the tokenizer names no EOS token, so the model will not learn to stop. "
                "Give eos_token in a tokenizer_config.json beside its tokenizer.json, or set add_eos=false."
            )

    def describe(self) -> str:
        config = self.config
        if not self.parts:
            return "synthetic, uniformly random tokens"
        name = config.data.grain_train_files if len(self.parts) > 1 else self.parts[0].name
        files = "1 file" if len(self._files) == 1 else f"{len(self._files):,} files"
        ids = f"{config.tokenizer.tokenizer_type} tokenizer" if self.tokenizes else "stored ids"
        return f"{name} ({files}, {sum(part.tokens for part in self.parts):,} tokens), {ids}"

    def batches(
        self, position: Position | None = None, own_rows: Sequence[int] | None = None, rows: int | None = None
    ) -> Any:
        """Iterates over these rows of each batch, from a saved position. It reads ahead until it is closed.

        Its `get_state()` gives the Progress after the batch that it gave last. `rows` sets another batch size.
        """
        rows, progress = rows or self.rows, self.progress(position)
        own = range(rows) if own_rows is None else own_rows
        batches = _Batches(self.config, self.is_training, self.parts, self._order(progress), progress.rows, rows, own)
        return grain.experimental.ThreadPrefetchDatasetIterator(batches, _PREFETCHED_BATCHES)

    def order(self, position: Position | None) -> Order:
        """Gives the rows that follow a position, to count or to rehearse."""
        return self._order(self.progress(position))

    def _order(self, progress: Progress) -> Order:
        data = self.config.data
        seed = data.data_shuffle_seed if data.enable_data_shuffling else None
        pass_limit = math.inf if data.dataset_type == "builtin" else data.num_epoch
        rules = Rules(self.config.batch.max_target_length, data.packing, seed, pass_limit)
        if self.parts and not self.is_training:
            return HeldOutOrder(self.parts[0], rules)
        return Order(self.parts, rules, progress.places, progress.mixed)

    def can_resume(self, position: Position) -> bool:
        return positions.can_resume(position, self._settings, self._files)

    def progress(self, position: Position | None) -> Progress:
        if position is None or not self.can_resume(position):
            return Progress(0, (Place(),) * len(self.parts), (0,) * len(self.parts))
        self._entries = position["parts"]
        places = tuple(Place(**self._entries[key]["place"]) for key in self.keys)
        return Progress(position["rows"], places, tuple(position["mixed"]))

    def position(self, progress: Progress) -> Position:
        """Gives what a checkpoint stores."""
        entries = dict(self._entries)
        for key, part, place in zip(self.keys, self.parts, progress.places, strict=True):
            entries[key] = entries.get(key, {}) | {"name": part.name, "place": place._asdict()}
        mixture = [[key, part.weight] for key, part in zip(self.keys, self.parts, strict=True)]
        state = {"rows": progress.rows, "parts": entries, "mixture": mixture, "mixed": progress.mixed}
        return {"settings": self._settings, "files": self._files, **state}

    def tokens_by_part(self, progress: Progress) -> list[int]:
        return list(progress.tokens_by_part)

    def next_stage(self, saved: Position) -> Position:
        """Gives the position at which this data goes on from another run's. A part that both have keeps its place."""
        self._entries = dict(saved["parts"])
        self._follow_row_length(saved)
        self._warn_of_lost_places(saved)
        places = tuple(Place(**self._entries.get(key, {}).get("place", {})) for key in self.keys)
        position = self.position(Progress(saved["rows"], places, (0,) * len(self.parts)))
        # Under other weights, no part has to make up for the past.
        return position | {"mixed": saved["mixed"]} if position["mixture"] == saved["mixture"] else position

    def _follow_row_length(self, saved: Position) -> None:
        """Conversations are cut to the length of a row, so a part may have had other ids in the earlier stage."""
        length = saved["settings"]["max_target_length"]
        if length == self.config.batch.max_target_length or self.encoder.field.kind not in ("messages", "ids"):
            return
        encoder = corpus.encoder_of(self.config.with_values(max_target_length=length), is_training=True)
        names = {name for name, _ in saved["files"]}
        for key, part in zip(self.keys, self.parts, strict=True):
            if key not in self._entries and part.files[0][0].name in names:
                earlier = indexed_again(part, encoder, self.config, self.hosts)
                old_key = key.replace(part.key, earlier.key)
                entry = self._entries.get(old_key)
                if entry and (place := moved_place(Place(**entry["place"]), earlier, part)):
                    self._entries[key] = self._entries.pop(old_key) | {"place": place._asdict()}

    def _warn_of_lost_places(self, saved: Position) -> None:
        names, checksums = {entry["name"] for entry in saved["parts"].values()}, {x for _, x in saved["files"]}
        for key, part in zip(self.keys, self.parts, strict=True):
            seems_known = part.name in names or any(x in checksums for _, x in part.named_checksums())
            if seems_known and key not in self._entries:
                logger.warning(
                    "%s starts from its beginning, so some data may come again: its files or their ids are not those "
                    "of a part of the earlier run. To add files, give them a part of their own.",
                    part.name,
                )


def _distinct(keys: list[str]) -> list[str]:
    """Two parts with the same content still have a place each."""
    return [key + "+" * keys[:number].count(key) for number, key in enumerate(keys)]


class _Batches(grain.DatasetIterator):
    """An iterator that ends on every host at the same batch, which is the only one with empty rows."""

    def __init__(
        self,
        config: Config,
        is_training: bool,
        parts: list[Part],
        order: Order,
        done: int,
        rows: int,
        own: Sequence[int],
    ) -> None:
        super().__init__()
        self._config, self._is_training, self._parts, self._order = config, is_training, parts, order
        self._done, self._rows, self._own_rows = done, rows, own
        self._tokens_by_part: tuple[int, ...] = ()

    def __next__(self) -> Batch:
        ids = self._stored_rows() if self._parts else self._random_rows()
        self._done += self._rows
        return packing.pack(ids, self._config.batch.max_target_length)

    def _stored_rows(self) -> list[list[np.ndarray]]:
        before = list(self._order.mixed)
        rows: list[Row] = [self._order.next_row() for _ in range(self._rows)]
        if not rows[0]:
            raise StopIteration
        self._tokens_by_part = tuple(now - then for now, then in zip(self._order.mixed, before, strict=True))
        return packing.read_rows(self._parts, [rows[number] for number in self._own_rows])

    def _random_rows(self) -> list[list[np.ndarray]]:
        if self._done >= row_count(self._config, self._is_training, self._rows):
            raise StopIteration
        self._tokens_by_part = (self._rows * self._config.batch.max_target_length,)
        return [[random_ids(self._config, self._is_training, self._done + number)] for number in self._own_rows]

    def get_state(self) -> Any:
        return Progress(self._done, self._order.places(), tuple(self._order.mixed), self._tokens_by_part)

    def set_state(self, state: Any) -> None:
        raise NotImplementedError("Start another iterator with Dataset.batches, from a position.")
