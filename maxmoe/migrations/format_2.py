"""Moves a position of format 2 to today's ids, where its records or tokens were read differently then."""

import functools
import json
import logging
import os
from typing import Any

from maxmoe.data.cache.index import Index
from maxmoe.data.cache.parts import Part
from maxmoe.data.dataset import Dataset
from maxmoe.data.encoding.encoder import Encoder
from maxmoe.data.formats.token_arrays import TokenFile
from maxmoe.data.order.cursors import Place
from maxmoe.data.order.moved_places import indexed_again, moved_place
from maxmoe.data.order.positions import MIXTURE, TOKENIZER, Position, tokenizer_checksum
from maxmoe.data.tokenization.tokenizers import Tokenizer, load_tokenizer
from maxmoe.io import paths

logger = logging.getLogger(__name__)

# With one of these changed, other ids are the user's doing.
_READING_KEYS = (
    *("train_data_columns", "tokenize_train_data", "use_sft", "use_dpo", "use_grpo", "add_bos", "add_eos"),
    *("chat_template", "chat_template_kwargs", "use_chat_template", "system_prompt", "sft_train_on_completion_only"),
)


class _OtherFiles(Exception):
    """The error for a part whose files are not those that the position was saved with."""


class _OldTextEncoder(Encoder):
    """An encoder of text without the tokens that only the tokenizer's settings list, as format 2 read it."""

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._settings, adds_tokens=False)


class _OldIndex(Index):
    """An index that the old run has left on disk. Its files may have been copied since, and so have other times."""

    def __init__(self, index: Index, encoder: Encoder, stem: str, stamps: list[list[Any]]) -> None:
        super().__init__(index.sources, encoder, os.path.dirname(stem))
        self._stem = stem
        self._old_stamps = stamps

    def _stamps(self) -> list[list[Any]]:
        return self._old_stamps


def follow_new_ids(dataset: Dataset, position: Position, saved_keys: dict[str, Any], is_same_run: bool) -> None:
    """Rewrites `position` for each part whose ids differ only because this release reads its files differently."""
    present = dataset.position(dataset.progress(None))
    old_encoder = _OldTextEncoder(dataset.settings, dataset.encoder.field)
    has_new_tokens = False
    if dataset.tokenizes:
        if position["settings"].get(TOKENIZER) != tokenizer_checksum(old_encoder):
            return
        position["settings"][TOKENIZER] = present["settings"][TOKENIZER]
        has_new_tokens = old_encoder.tokenizer.checksum != dataset.encoder.tokenizer.checksum
    keys = dataset.settings.to_dict()
    is_text = dataset.encoder.field.kind == "text"
    if (is_text and not has_new_tokens) or any(saved_keys[key] != keys[key] for key in _READING_KEYS):
        return

    end = 0
    for share, (_, file_count) in zip(position["mixture"], position["settings"][MIXTURE], strict=True):
        end += file_count
        old_key = share[0]
        old_files = position["files"][end - file_count : end]
        for number, (key, part) in enumerate(zip(dataset.keys, dataset.parts, strict=True)):
            if key in position["parts"] or [source.name for source, _ in part.files] != [x for x, _ in old_files]:
                continue
            place = Place(**position["parts"][old_key]["place"])
            try:
                earlier = _earlier_part(dataset, part, [x for _, x in old_files], old_encoder if is_text else None)
            except _OtherFiles:
                continue
            if new_place := _new_place(dataset, number, place, earlier, is_same_run):
                del position["parts"][old_key]
                position["parts"][key] = {"name": part.name, "place": new_place._asdict()}
                share[0] = key
                position["files"][end - file_count : end] = part.named_checksums()
                break


def _new_place(dataset: Dataset, number: int, place: Place, earlier: Part | None, is_same_run: bool) -> Place | None:
    """Returns a part's place in today's ids, or None for a new stage that cannot tell that it has the same records."""
    part = dataset.parts[number]
    if dataset.encoder.field.kind == "prompts":  # Their place counts records, and not ids.
        is_trusted = is_same_run and not dataset.settings.data.skip_bad_records
        moved = place if (earlier.passage_count == part.passage_count if earlier else is_trusted) else None
    else:
        moved = moved_place(place, earlier, part) if earlier else None
    if moved:
        logger.info("%s is read differently since this run was saved, and goes on from the same record.", part.name)
    if moved or not is_same_run:
        return moved
    passes = place.pass_under_way(part.keeps_whole)
    if place.opened or place.unfinished:
        logger.warning(
            "%s is read differently since this run was saved, and no index of that time tells which records it has "
            "had. So that none is lost, its pass %d starts again.",
            *(part.name, passes + 1),
        )
    return Place(passes=passes, tokens=passes * dataset.order(None).parts[number].tokens)


def _earlier_part(dataset: Dataset, part: Part, checksums: list[int], old_encoder: Encoder | None) -> Part | None:
    """Returns the part with the ids that it had, if they can be made again or are still on disk."""
    pairs = zip(part.files, checksums, strict=True)
    if any(isinstance(source, TokenFile) and summary.checksum != old for (source, summary), old in pairs):
        raise _OtherFiles
    if old_encoder:
        earlier = indexed_again(part, old_encoder, dataset.indexer)
        if [summary.checksum for _, summary in earlier.files] != checksums:
            raise _OtherFiles
        return earlier
    remaining = iter(checksums)
    stored = paths.list_folder(paths.as_path(dataset.indexer.directory))
    summaries = [os.fspath(path) for path in stored if path.suffix == ".json"]
    found = [_old_index(x, dataset.encoder, [next(remaining) for _ in x.sources], summaries) for x in part.indexes]
    return Part(part.name, part.weight, list(filter(None, found))) if all(found) else None


def _old_index(index: Index, encoder: Encoder, checksums: list[int], summaries: list[str]) -> Index | None:
    """Finds the stored index, among the files `summaries`, that has these checksums for the files of `index`."""
    if [summary.checksum for summary in index.summaries] == checksums:
        return index
    for path in (x for x in summaries if os.path.basename(x).startswith(f"{index.sources[0].name[:80]}-")):
        try:
            kept = json.loads(paths.read_bytes(path))
        except ValueError:
            continue
        if [file["checksum"] for file in kept["files"]] == checksums:
            if [size for size, _ in kept["stamps"]] != [source.stamp.size for source in index.sources]:
                raise _OtherFiles
            old = _OldIndex(index, encoder, path.removesuffix(".json"), kept["stamps"])
            return old if old.load() else None
    return None
