"""Opens the data that the settings name as the weighted parts of a mixture, and reports what it leaves out."""

import logging
import os
import pkgutil
import sysconfig
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from maxmoe.config.groups.data import DataSettings
from maxmoe.config.sections.host import DataConfig
from maxmoe.config.tables.file_types import FILE_TYPES
from maxmoe.data.cache import indexing
from maxmoe.data.cache.index import Index
from maxmoe.data.cache.parts import Part
from maxmoe.data.encoding.encoder import Encoder
from maxmoe.data.encoding.pairs import PairEncoder, PairField
from maxmoe.data.encoding.prompts import PromptEncoder, PromptField
from maxmoe.data.formats.base import DataFile
from maxmoe.data.formats.hf_dataset import HfDataset
from maxmoe.data.formats.seeds import Seeds
from maxmoe.data.formats.spelling_task import SpellingTask
from maxmoe.data.formats.text import TextFile
from maxmoe.data.records.documents import PASSAGE_TOKENS, Field
from maxmoe.data.sources import files, listing, selection
from maxmoe.io import paths
from maxmoe.io.errors import InputError

logger = logging.getLogger(__name__)

# These hold other people's packages, tests with broken encodings, and generated tables.
_LEFT_OUT_OF_BUILTIN = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_HELD_OUT_SHARE = 20  # One file in this many is held out.
_TYPE_OF_EXTENSION = {extension: name for name, kind in FILE_TYPES.items() for extension in kind.extensions}
_FIELDS: dict[str, type[Field]] = {"pairs": PairField, "prompts": PromptField}
_ENCODERS: dict[str, type[Encoder]] = {"pairs": PairEncoder, "prompts": PromptEncoder}


class Sources(NamedTuple):
    """The files of one part, before they are indexed."""

    name: str
    weight: float
    files: list[DataFile]


def encoder_of(settings: DataSettings, is_training: bool) -> Encoder:
    """Returns the encoder for the kind of record that the settings ask for."""
    field = field_of(settings, is_training)
    return _ENCODERS.get(field.kind, Encoder)(settings, field)


def field_of(settings: DataSettings, is_training: bool) -> Field:
    """Returns what to take from each record of the training or the evaluation data."""
    kind = settings.record_kind(is_training)
    columns = settings.data.train_data_columns if is_training else settings.data.eval_data_columns
    if kind == "pairs" and len(columns) == 2:
        columns = ("prompt", *columns)
    split = "train" if is_training else "eval"
    return _FIELDS.get(kind, Field)(columns[0], kind, settings.model.vocab_size, split, columns[1:])


def _files_key(data: DataConfig, field: Field) -> str:
    return "hf_path" if data.dataset_type == "hf" else f"grain_{field.split}_files"


def open_sources(settings: DataSettings, field: Field, find_files: Callable[[str, str], list[str]]) -> list[Sources]:
    """Opens the files of each part, without reading them. `find_files` takes a key and one of its patterns."""
    data = settings.data
    key = _files_key(settings.data, field)
    is_training = field.split == "train"
    if data.dataset_type == "environment":
        return [Sources("the environment's seeds", 1.0, [Seeds("seeds", field, settings)])]
    if data.dataset_type == "builtin" and field.kind != "text":
        return [Sources("the built-in spelling task", 1.0, [SpellingTask("spelling task", field, settings)])]
    if data.dataset_type == "builtin":
        library = _standard_library(is_training)
        return [Sources("Python's standard library", 1.0, [TextFile(path, field, settings) for path in library])]
    if data.dataset_type == "hf":
        return [Sources(data.hf_path, 1.0, [HfDataset(settings, field, find_files)])]

    def open_file(path: str) -> DataFile:
        if not (name := data.grain_file_type or _TYPE_OF_EXTENSION.get(files.extension(path))):
            raise InputError(
                f"Cannot tell the type of {path} from its extension, as with {', '.join(_TYPE_OF_EXTENSION)}. "
                f"Set grain_file_type, or narrow {key}."
            )
        return pkgutil.resolve_name(f"maxmoe.data.formats.{FILE_TYPES[name].reader}")(path, field, settings)

    def open_files(pattern: str) -> list[DataFile]:
        threads = indexing.REMOTE_THREADS if paths.is_remote(pattern) else 1
        return indexing.in_threads(open_file, find_files(key, pattern), threads)

    mixture = listing.parse_mixture(key, getattr(data, key), needs_weights=is_training)
    return [Sources(pattern, weight, open_files(pattern)) for pattern, weight in mixture]


def open_parts(settings: DataSettings, encoder: Encoder, indexer: indexing.Indexer) -> list[Part]:
    """Indexes the files of each part. It raises InputError for a part that gives nothing to train."""
    field = encoder.field
    is_builtin = settings.data.is_built_in
    is_training = field.split == "train"
    key = _files_key(settings.data, field)
    selector = selection.FileSelector(settings)
    mixture = open_sources(settings, field, lambda key, pattern: selector.data_files(key, pattern, is_training))
    directory = "" if is_builtin else indexer.directory
    indexes = [
        [Index(bundle, encoder, directory, watches_files=not is_builtin) for bundle in indexing.bundles(sources.files)]
        for sources in mixture
    ]
    indexer.prepare([index for of_part in indexes for index in of_part])
    parts = [Part(sources.name, sources.weight, of_part) for sources, of_part in zip(mixture, indexes, strict=True)]
    row_length = min(settings.batch.max_target_length, PASSAGE_TOKENS)
    for part in parts:
        _report_skipped_records(part)
        _report_long_conversations(part, row_length)
        if not part.tokens:
            raise InputError(f"{key}={part.name} holds no text, or no document with a token to predict.")
        if part.context_tokens == part.tokens:
            raise InputError(f"{key}={part.name} has nothing to train: all its labels are -100, or its weights 0.")
        if field.kind == "pairs":
            _refuse_long_pairs(part, row_length)
    _warn_of_shared_files(parts, key)
    return parts


def _report_skipped_records(part: Part) -> None:
    skipped = [summary.skipped for _, summary in part.files]
    if nulls := sum(of_file.nulls for of_file in skipped):
        logger.warning("%s: left out %s whose text is null.", part.name, _counted(nulls, "record"))
    if bad := sum(of_file.bad for of_file in skipped):
        first = next(of_file.first_reason for of_file in skipped if of_file.bad)
        logger.warning("%s: left out %s. The first is %s", part.name, _counted(bad, "bad record"), first)
    if count := sum(of_file.without_reasoning for of_file in skipped):
        logger.warning(
            "%s: in %s, the chat template drops the reasoning of earlier turns, as it does when the model is served. "
            "To train a turn's reasoning, add a record that ends with that turn.",
            *(part.name, _counted(count, "record")),
        )
    if names := sorted({name for of_file in skipped for name in of_file.unread_variables}):
        logger.warning("%s: the chat template does not take %s of chat_template_kwargs.", part.name, ", ".join(names))


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _refuse_long_pairs(part: Part, row_length: int) -> None:
    lengths = part.lengths()
    if too_long := sum(count for length, count in lengths.items() if length > row_length):
        raise InputError(
            f"{part.name}: {too_long:,} of its {lengths.total():,} pairs are longer than a row of {row_length:,} "
            "tokens. A row holds both sides of a pair, each with the prompt. "
            f"max_target_length={max(lengths)} would hold them all, and skip_bad_records=true would leave those out."
        )


def _report_long_conversations(part: Part, row_length: int) -> None:
    skipped = [summary.skipped for _, summary in part.files]
    cut = sum(of_file.cut for of_file in skipped)
    left_out = sum(len(of_file.too_long) for of_file in skipped)
    if not cut + left_out:
        return
    report = (
        f"{part.name}: {cut + left_out:,} of its {part.passage_count + left_out:,} conversations are longer than a "
        f"row of {row_length:,} tokens. Cut to the whole turns that fit: {cut:,}. Left out, since no answer fits: "
        f"{left_out:,}. max_target_length={max(of_file.longest for of_file in skipped)} would hold them all."
    )
    if not part.tokens:
        raise InputError(report)
    logger.warning("%s", report)


def _warn_of_shared_files(parts: list[Part], key: str) -> None:
    if len(parts) > 1:
        counts = Counter(selection.real_path(source.path) for part in parts for source, _ in part.files)
        if shared := [path for path, count in counts.items() if count > 1]:
            logger.warning("Several parts of %s have %s, which each of them reads.", key, selection.some_of(shared))


def _standard_library(is_training: bool) -> list[str]:
    """Lists the source files of Python's standard library that the demo corpus trains on, or holds out."""
    root = Path(sysconfig.get_path("stdlib"))
    found = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name.isidentifier() and name not in _LEFT_OUT_OF_BUILTIN]
        for path in (Path(folder, name) for name in names if name.endswith(".py") and "sysconfigdata" not in name):
            is_held_out = zlib.crc32(path.relative_to(root).as_posix().encode()) % _HELD_OUT_SHARE == 0
            if is_held_out != is_training and path.is_file():
                found.append(str(path))
    if not found:
        raise InputError(f"dataset_type=builtin needs Python's own source files, and {root} has none.")
    return sorted(found)
