"""Finds the files that a config names, and presents them as one sequence of passages."""

import bisect
import glob
import itertools
import os
import sysconfig
import zlib
from pathlib import Path

from maxmoe.config.sections import DataConfig
from maxmoe.data.passages import JsonLinesFile, Passage, PassageFile, TextFile
from maxmoe.errors import InputError

_FILE_TYPES = {".txt": "text", ".text": "text", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}

# Other people's packages, tests with broken encodings, and generated tables.
_LEFT_OUT_OF_BUILTIN = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_HELD_OUT_SHARE = 20  # One file in this many.


class Corpus:
    def __init__(self, files: dict[Path, PassageFile]) -> None:
        self._files = list(files.values())
        self._ends = list(itertools.accumulate(map(len, self._files)))
        self.checksums = [[path.name, file.checksum] for path, file in files.items()]

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, index: int) -> Passage:
        number = bisect.bisect_right(self._ends, index)
        return self._files[number][index - self._ends[number] + len(self._files[number])]


def open_corpus(config: DataConfig, is_training: bool, passage_bytes: int) -> Corpus:
    if config.dataset_type == "builtin":
        return Corpus({path: TextFile(path, passage_bytes) for path in _standard_library(is_training)})
    key = "grain_train_files" if is_training else "grain_eval_files"
    (column,) = config.train_data_columns if is_training else config.eval_data_columns
    files: dict[Path, PassageFile] = {}
    for path in _find_files(key, getattr(config, key)):
        file_type = config.grain_file_type or _FILE_TYPES.get(path.suffix.lower())
        if file_type is None:
            raise InputError(
                f"Cannot tell the type of {path} from its extension, as with {', '.join(_FILE_TYPES)}. "
                f"Set grain_file_type, or narrow {key}."
            )
        files[path] = (
            TextFile(path, passage_bytes) if file_type == "text" else JsonLinesFile(path, column, passage_bytes)
        )
    corpus = Corpus(files)
    if not len(corpus):
        raise InputError(f"{key}={getattr(config, key)} holds no text.")
    return corpus


def _find_files(key: str, pattern: str) -> list[Path]:
    if not pattern:
        raise InputError(f"dataset_type=grain needs {key}.")
    expanded = os.path.expanduser(pattern)
    paths = []
    for match in [expanded] if os.path.exists(expanded) else glob.glob(expanded, recursive=True):
        paths += glob.glob(os.path.join(glob.escape(match), "**"), recursive=True) if os.path.isdir(match) else [match]
    files = sorted({Path(path) for path in paths if not os.path.isdir(path)})
    if not files:
        raise InputError(f"{key}={pattern} matches no file.")
    return files


def _standard_library(is_training: bool) -> list[Path]:
    root, paths = Path(sysconfig.get_path("stdlib")), []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name.isidentifier() and name not in _LEFT_OUT_OF_BUILTIN]
        for path in (Path(folder, name) for name in names if name.endswith(".py") and "sysconfigdata" not in name):
            is_held_out = zlib.crc32(path.relative_to(root).as_posix().encode()) % _HELD_OUT_SHARE == 0
            if is_held_out != is_training and path.is_file():
                paths.append(path)
    if not paths:
        raise InputError(f"dataset_type=builtin needs Python's own source files, and {root} has none.")
    return sorted(paths)
