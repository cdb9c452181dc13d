"""Turns the streams of format 1 into a place for each part, whose first pass goes over what they have not read."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from maxmoe.config.groups.data import DataSettings
from maxmoe.data.cache import indexing
from maxmoe.data.cache.parts import Part
from maxmoe.data.dataset import Dataset
from maxmoe.data.order.cursors import Place
from maxmoe.data.order.positions import Position, can_resume, order_settings
from maxmoe.data.sources import selection
from maxmoe.io.errors import InputError
from maxmoe.migrations.format_1.order import OldOrder
from maxmoe.migrations.format_1.unread import PartWithShortPass, index_of_unread

logger = logging.getLogger(__name__)

_ORIGIN = "format_1"  # Under this name, a part's entry in a position keeps what is needed to find its unread data.
# These keys of the old run are needed to find its passages again.
_OLD_KEYS = (
    *("dataset_type", "grain_train_files", "grain_file_type", "hf_path", "hf_name", "hf_data_dir", "hf_train_files"),
    *("train_split", "max_target_length", "packing", "enable_data_shuffling", "data_shuffle_seed", "add_bos"),
    *("add_eos", "train_data_columns", "tokenize_train_data", "use_sft", "chat_template"),
)


def from_streams(dataset: Dataset, saved: Position, saved_keys: dict[str, Any], is_same_run: bool) -> Position:
    """Returns the position in `dataset` after a saved one. The same run's data must be unchanged, unlike a stage's."""
    settings = dataset.settings
    position = dataset.position(dataset.progress(None))
    if saved_keys["dataset_type"] == "synthetic":
        position["rows"] = saved["streams"]["0"][0]
    if not (saved["files"] and dataset.parts):
        if is_same_run:
            can_resume(saved, order_settings(settings), position["files"])
        return position
    if not is_same_run and not {name for name, _ in saved["files"]} & {name for name, _ in position["files"]}:
        return position
    keys = settings.to_dict() if is_same_run else saved_keys
    origin = {"position": saved, "keys": {key: keys[key] for key in _OLD_KEYS}}
    try:
        order = _old_order(settings, origin, dataset.indexer)
    except InputError as error:
        if is_same_run:
            raise
        logger.warning("The data starts from its beginning, since the earlier run's cannot be opened. %s", error)
        return position
    if not order.is_same_data:
        return position
    old_paths = [{selection.real_path(file.source.path) for file in part.sources} for part in order.parts]
    taken: set[int] = set()  # Two parts may have the same files.
    for part, entry in zip(dataset.parts, position["parts"].values(), strict=True):
        paths = {selection.real_path(source.path) for source, _ in part.files}
        matches = [number for number, old in enumerate(old_paths) if paths <= old]
        if not matches or order.field.kind != dataset.encoder.field.kind:
            if any(paths & old for old in old_paths):
                logger.warning("%s starts from its beginning, since it is no part of the earlier run.", part.name)
            continue
        match = min(matches, key=lambda number: (number in taken, len(old_paths[number])))
        taken.add(match)
        passes = order.unread(match)[0]
        of_part = origin | {"part": match, "passes": passes}
        tokens = _shorten_pass(dataset, part, of_part, lambda: order)
        entry["place"] = Place(passes=passes - bool(tokens), tokens=passes * part.tokens - tokens)._asdict()
        entry |= {_ORIGIN: of_part} if tokens else {}
    return position


def reopen_unread(dataset: Dataset, position: Position) -> None:
    """Restores the short pass of each part whose position descends from format 1, or drops it once it is past."""
    parts = dict(zip(dataset.keys, dataset.parts, strict=True))
    for key, entry in position["parts"].items():
        if not (origin := entry.get(_ORIGIN)):
            continue
        place = Place(**entry["place"])
        if place.passes > origin["passes"] + 1:  # Records that are kept whole may wait for one pass more.
            del entry[_ORIGIN]
        elif key not in parts and (namesakes := [part for part in dataset.parts if part.name == entry["name"]]):
            # Its ids have changed since. Only a place in the part's own passages can follow them.
            passes = place.pass_under_way(namesakes[0].keeps_whole)
            if passes < origin["passes"]:
                logger.warning("%s has other ids by now, so its pass %d starts again.", entry["name"], passes + 1)
                entry["place"] = Place(passes=passes, tokens=passes * namesakes[0].tokens)._asdict()
            del entry[_ORIGIN]
        elif key in parts:
            alone = dataset.indexer._replace(hosts=indexing.ALONE)  # Only the host that builds the index opens it.
            _shorten_pass(dataset, parts[key], origin, functools.partial(_old_order, dataset.settings, origin, alone))


def _shorten_pass(dataset: Dataset, part: Part, origin: dict[str, Any], open_order: Callable[[], OldOrder]) -> int:
    """Lets the part's pass go over what the old run has not read, and returns the tokens in that."""
    index = index_of_unread(dataset.settings, dataset.encoder, part, origin, open_order)
    dataset.indexer.prepare([index])
    if tokens := index.summaries[0].tokens:
        dataset.parts[dataset.parts.index(part)] = PartWithShortPass(part, origin["passes"] - 1, index)
    return tokens


def _old_order(settings: DataSettings, origin: dict[str, Any], indexer: indexing.Indexer) -> OldOrder:
    """Rebuilds the old run's order, from its files where it had them, or else where `settings` has them."""
    old_settings = settings.with_values(use_dpo=False, use_grpo=False, **origin["keys"])
    try:
        return OldOrder(old_settings, origin["position"], indexer)
    except InputError as error:
        moved = old_settings.with_values(grain_train_files=settings.data.grain_train_files)
        try:
            return OldOrder(moved, origin["position"], indexer)
        except InputError:
            raise error from None
