"""A run's training or evaluation set, as a sequence of batches with a position that can be saved."""

import copy
import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from maxmoe.config.groups.data import DataSettings
from maxmoe.data import corpus, packing
from maxmoe.data.batch import Batch
from maxmoe.data.cache.indexing import ALONE, Hosts, Indexer
from maxmoe.data.cache.parts import Part
from maxmoe.data.encoding.encoder import Encoder
from maxmoe.data.order import positions
from maxmoe.data.order.cursors import Place
from maxmoe.data.order.held_out import HeldOutOrder
from maxmoe.data.order.moved_places import indexed_again, moved_place
from maxmoe.data.order.positions import Position
from maxmoe.data.order.rows import Order, Row, Rules
from maxmoe.data.sources import selection
from maxmoe.io.errors import InputError

logger = logging.getLogger(__name__)

_PREFETCHED_BATCHES = 2
_SYNTHETIC_EVAL_BATCHES = 8


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far an iterator has come in its data set, which is the same on every host."""

    rows: int  # This many rows have been given, in all stages of the run.
    places: tuple[Place, ...]
    mixed: tuple[int, ...]  # These are each part's tokens since the mixture last changed.
    tokens_by_part: tuple[int, ...] = ()  # These are those of the last batch.

    def __deepcopy__(self, _: Any) -> "Progress":
        return self  # Grain copies the state after each batch, and nothing in it can change.


class Dataset:
    """A training or evaluation set. Making one indexes its files, so all of `hosts` must do that together.

    The data is one sequence of rows, which depends on the data's keys and the row length alone. A batch is the next
    `rows` of them. `parts` are the weighted parts of the mixture, of which synthetic data has none, and `keys` identify
    them by their content.
    """

    def __init__(self, settings: DataSettings, rows: int, is_training: bool, hosts: Hosts = ALONE) -> None:
        self.settings = settings
        self.rows = rows
        self.is_training = is_training
        self.indexer = Indexer(settings.index_directory, settings.data.grain_worker_count, hosts)
        self.encoder = self._new_encoder()
        is_synthetic = settings.data.dataset_type == "synthetic"
        self.parts = [] if is_synthetic else corpus.open_parts(settings, self.encoder, self.indexer)
        self._files = [file for part in self.parts for file in part.named_checksums()]
        self._order_settings = positions.order_settings(settings)
        self._order_settings[positions.MIXTURE] = [[part.weight, len(part.files)] for part in self.parts]
        self.tokenizes = any(self.encoder.tokenizes(source) for part in self.parts for source, _ in part.files)
        if self.tokenizes:
            self._note_tokenizer()
        if self.tokenizes and is_training:
            self._check_eos()
        self._named_parts = self.parts
        if self.parts and not is_training:  # Evaluation ignores the weights, and covers every part once.
            self.parts = [Part("evaluation", 1.0, [index for part in self.parts for index in part.indexes])]
        self.keys = _distinct([part.key for part in self.parts])
        self._entries: dict[str, Any] = {}  # A position has one for each part of this stage and of earlier ones.

    def _new_encoder(self) -> Encoder:
        return corpus.encoder_of(self.settings, self.is_training)

    def sets(self) -> dict[str, "Dataset"]:
        """Returns each `;` part of the evaluation files as a data set by itself, by the name that the user gave it."""
        sets = {}
        for name, part in zip(_distinct([part.name for part in self._named_parts]), self._named_parts, strict=True):
            sets[name] = copy.copy(self)
            sets[name].parts = [part]
        return sets or {"synthetic": self}

    def _note_tokenizer(self) -> None:
        """Adds the tokenizer to the settings that a resumed run must keep."""
        self._order_settings[positions.TOKENIZER] = positions.tokenizer_checksum(self.encoder)
        if self.encoder.is_for_conversations:
            self._order_settings["sft_train_on_completion_only"] = self.settings.data.sft_train_on_completion_only

    def _check_eos(self) -> None:
        """Refuses `add_eos=true` where it can have no effect. As a mere default it only means "if there is one"."""
        tokenizer = self.encoder.tokenizer
        appends_eos = self.settings.tokenizer.add_eos and self.encoder.field.kind in ("text", "pairs")
        if not appends_eos or tokenizer.marker(tokenizer.eos, True):
            return
        advice = "Give eos_token in a tokenizer_config.json beside its tokenizer.json"
        if self.settings.origin("add_eos").is_chosen:
            raise InputError(f"add_eos=true, but the tokenizer names no EOS token. {advice}, or leave add_eos out.")
        logger.warning("The tokenizer names no EOS token, so documents end with none. %s, if it has one.", advice)

    def describe(self) -> str:
        """Returns one line about the data, for the summary at the start of a run."""
        settings = self.settings
        if not self.parts:
            return "synthetic, uniformly random tokens"
        name = settings.data.grain_train_files if len(self.parts) > 1 else self.parts[0].name
        files = "1 file" if len(self._files) == 1 else f"{len(self._files):,} files"
        ids = f"{settings.tokenizer.tokenizer_type} tokenizer" if self.tokenizes else "stored ids"
        return f"{name} ({files}, {sum(part.tokens for part in self.parts):,} tokens), {ids}"

    def batches(
        self, position: Position | None = None, own_rows: Sequence[int] | None = None, rows: int | None = None
    ) -> Any:
        """Returns an iterator over `own_rows` of each batch after `position`, which prefetches until it is closed.

        Its `get_state()` returns the Progress after the last batch that it gave. `rows` sets another batch size.
        """
        rows = rows or self.rows
        progress = self.progress(position)
        local_rows = range(rows) if own_rows is None else own_rows
        batches = _Batches(self, self._order(progress), progress.rows, rows, local_rows)
        return grain.experimental.ThreadPrefetchDatasetIterator(batches, _PREFETCHED_BATCHES)

    def order(self, position: Position | None) -> Order:
        """Returns the rows that follow a position, to count or to rehearse."""
        return self._order(self.progress(position))

    def _order(self, progress: Progress) -> Order:
        data = self.settings.data
        seed = data.data_shuffle_seed if data.enable_data_shuffling else None
        pass_limit = math.inf if data.is_built_in else data.num_epoch
        rules = Rules(self.settings.batch.max_target_length, data.packing, seed, pass_limit)
        if self.parts and not self.is_training:
            return HeldOutOrder(self.parts[0], rules)
        return Order(self.parts, rules, progress.places, progress.mixed)

    def can_resume(self, position: Position) -> bool:
        """Checks that a position was saved on this data, as `positions.can_resume` does."""
        return positions.can_resume(position, self._order_settings, self._files)

    def refuse_trained_files(self, position: Position) -> None:
        """Refuses an evaluation set that has a file whose ids a checkpoint with this position was trained on."""
        trained = {checksum for _, checksum in position.get("files", ())}
        parts = self._named_parts if self.settings.data.grain_train_files or self.settings.data.hf_train_files else []
        named = (pair for part in parts for pair in zip(part.files, part.named_checksums(), strict=True))
        if shared := [source.path for (source, summary), (_, x) in named if summary.tokens and x in trained]:
            raise InputError(
                f"The run was trained on {selection.some_of(shared)}, so that is not held out. Name other files. "
                f"To score the training data itself, set {self.settings.data.dataset_type}_train_files=''."
            )

    def progress(self, position: Position | None) -> Progress:
        """Reads a saved position, and keeps its entries for earlier stages' parts, which `position` saves again."""
        if position is None or not self.can_resume(position):
            return Progress(0, (Place(),) * len(self.parts), (0,) * len(self.parts))
        self._entries = position["parts"]
        places = tuple(Place(**self._entries[key]["place"]) for key in self.keys)
        return Progress(position["rows"], places, tuple(position["mixed"]))

    def position(self, progress: Progress) -> Position:
        """Returns the JSON that a checkpoint stores for this progress."""
        entries = dict(self._entries)
        for key, part, place in zip(self.keys, self.parts, progress.places, strict=True):
            entries[key] = entries.get(key, {}) | {"name": part.name, "place": place._asdict()}
        mixture = [[key, part.weight] for key, part in zip(self.keys, self.parts, strict=True)]
        state = {"rows": progress.rows, "parts": entries, "mixture": mixture, "mixed": progress.mixed}
        return {"settings": self._order_settings, "files": self._files, **state}

    def tokens_by_part(self, progress: Progress) -> list[int]:
        return list(progress.tokens_by_part)

    def next_stage(self, saved: Position) -> Position:
        """Returns the position at which this data goes on from another run's. A part that both have keeps its place."""
        self._entries = dict(saved["parts"])
        self._follow_row_length(saved)
        self._warn_of_lost_places(saved)
        places = tuple(Place(**self._entries.get(key, {}).get("place", {})) for key in self.keys)
        position = self.position(Progress(saved["rows"], places, (0,) * len(self.parts)))
        # Under other weights, no part has to make up for the past.
        return position | {"mixed": saved["mixed"]} if position["mixture"] == saved["mixture"] else position

    def _follow_row_length(self, saved: Position) -> None:
        """Moves the places of parts whose ids differ only because the earlier stage cut them to another length."""
        length = saved["settings"]["max_target_length"]
        if length == self.settings.batch.max_target_length or self.encoder.field.kind not in ("messages", "ids"):
            return
        encoder = corpus.encoder_of(self.settings.with_values(max_target_length=length), is_training=True)
        names = {name for name, _ in saved["files"]}
        for key, part in zip(self.keys, self.parts, strict=True):
            if key not in self._entries and part.files[0][0].name in names:
                earlier = indexed_again(part, encoder, self.indexer)
                old_key = key.replace(part.key, earlier.key)
                entry = self._entries.get(old_key)
                if entry and (place := moved_place(Place(**entry["place"]), earlier, part)):
                    self._entries[key] = self._entries.pop(old_key) | {"place": place._asdict()}

    def _warn_of_lost_places(self, saved: Position) -> None:
        """Reports each part that resembles one of the earlier stage, but starts from its beginning."""
        names = {entry["name"] for entry in saved["parts"].values()}
        checksums = {x for _, x in saved["files"]}
        for key, part in zip(self.keys, self.parts, strict=True):
            seems_known = part.name in names or any(x in checksums for _, x in part.named_checksums())
            if seems_known and key not in self._entries:
                logger.warning(
                    "%s starts from its beginning, so some data may come again: its files or their ids are not those "
                    "of a part of the earlier run. To add files, give them a part of their own.",
                    part.name,
                )


def _distinct(keys: list[str]) -> list[str]:
    """Makes repeated keys distinct, so that two parts with the same content have a place each."""
    return [key + "+" * keys[:number].count(key) for number, key in enumerate(keys)]


class _Batches(grain.DatasetIterator):
    """An iterator over one host's rows. All hosts end at the same batch, which alone may have empty rows."""

    def __init__(self, dataset: Dataset, order: Order, done: int, rows: int, local_rows: Sequence[int]) -> None:
        super().__init__()
        self._dataset = dataset
        self._order = order
        self._done = done
        self._rows = rows
        self._local_rows = local_rows
        self._tokens_by_part: tuple[int, ...] = ()

    def __next__(self) -> Batch:
        ids = self._stored_rows() if self._order.parts else self._random_rows()
        self._done += self._rows
        return packing.pack(ids, self._order.length)

    def _stored_rows(self) -> list[list[np.ndarray]]:
        before = list(self._order.mixed)
        rows: list[Row] = [self._order.next_row() for _ in range(self._rows)]
        if not rows[0]:
            raise StopIteration
        self._tokens_by_part = tuple(now - then for now, then in zip(self._order.mixed, before, strict=True))
        return packing.read_rows(self._order.parts, [rows[number] for number in self._local_rows])

    def _random_rows(self) -> list[list[np.ndarray]]:
        """Draws synthetic rows, each from the seed and its own number. Those for training never end."""
        settings = self._dataset.settings
        is_training = self._dataset.is_training
        length = self._order.length
        if not is_training and self._done >= max(settings.evaluation.eval_steps, _SYNTHETIC_EVAL_BATCHES) * self._rows:
            raise StopIteration
        self._tokens_by_part = (self._rows * length,)
        seeds = ([settings.data.data_shuffle_seed, is_training, self._done + row] for row in self._local_rows)
        return [[np.random.default_rng(seed).integers(settings.model.vocab_size, size=length + 1)] for seed in seeds]

    def get_state(self) -> Any:
        return Progress(self._done, self._order.places(), tuple(self._order.mixed), self._tokens_by_part)

    def set_state(self, state: Any) -> None:
        raise NotImplementedError("Start another iterator with Dataset.batches, from a position.")
