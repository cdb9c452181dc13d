"""Chooses which of the files that a pattern matches are data, and names those that it leaves out."""

import contextlib
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable

from maxmoe.config.groups.data import DataSettings
from maxmoe.config.groups.weights import run_directory
from maxmoe.data.sources import files, listing
from maxmoe.io import paths
from maxmoe.io.errors import InputError

logger = logging.getLogger(__name__)

_SIDE_FILES = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|dataset_card)([-_.].*)?"
    r"|(dataset_infos?|dataset_dict|state|meta|metadata|manifest|features|stats)\.(json|ya?ml|pkl)"
    r"|cache-\w+\.arrow|.*\.(crc|lock|md5|sha256)|(md5|sha256)sums(\.txt)?|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_SHARD_EXTENSIONS = (".jsonl", ".ndjson", ".parquet", ".npy", ".bin")  # A license_texts.jsonl is data.
_HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_TRAINING_KEY_OF = {"grain_eval_files": "grain_train_files", "hf_eval_files": "hf_train_files"}

# Each reason for leaving files out, as a clause, with those files.
LeftOut = dict[str, list[str]]


class FileSelector:
    """Finds the data files of a pattern, without descriptions, copies, other splits and the output of runs."""

    def __init__(self, settings: DataSettings) -> None:
        run = settings.run
        self._data = settings.data
        self._base = run.base_output_directory
        self._output_paths = [
            self._base,
            os.path.join(self._base, "data_index"),
            run_directory(self._base, run.run_name, settings.hub.hf_model_path, run.model_name),
            run.jax_cache_dir,
            settings.index_directory,
            settings.reporting.metrics_file,
            settings.hub.export_path,
        ]

    def data_files(self, key: str, pattern: str, is_training: bool) -> list[str]:
        """Returns the data files of one of `key`'s patterns. It refuses an evaluation file that training reads too."""
        kept, left_out = self._choose(listing.find_files(key, pattern), is_training)
        for reason, names in left_out.items():
            logger.warning("%s leaves out %s, since %s.", key, some_of(names), reason)
        if key in _TRAINING_KEY_OF:
            self._refuse_training_files(key, kept)
        return kept

    def _refuse_training_files(self, key: str, held_out: list[str]) -> None:
        training_key = _TRAINING_KEY_OF[key]
        trained: set[str] = set()
        with contextlib.suppress(InputError):  # `evaluate` needs no access to the training data.
            trained = self._contents(training_key, is_training=True)
        if shared := [path for path in held_out if _content(path) in trained]:
            raise InputError(
                f"{key} has {some_of(shared)}, which {training_key} has too, so it is not held out. Name other files. "
                f"To score the training data itself, run evaluate with {training_key}=''."
            )

    def _contents(self, key: str, is_training: bool) -> set[str]:
        """Identifies the data files of all parts of a key, which may be empty."""
        if not (text := getattr(self._data, key)).strip():
            return set()
        patterns = [pattern for pattern, _ in listing.parse_mixture(key, text, needs_weights=False)]
        return {_content(path) for x in patterns for path in self._choose(listing.matching_files(x), is_training)[0]}

    def _choose(self, found: list[str], is_training: bool) -> tuple[list[str], LeftOut]:
        """Splits files into data and the rest. A rule that would leave out all of them is not applied."""
        splits = (self._data.train_split,) if is_training else _HELD_OUT_SPLITS
        key = "grain_train_files" if is_training else "grain_eval_files"
        rules: dict[str, Callable[[list[str]], set[str]]] = {
            "that is the output of runs": lambda names: _outputs(names, self._base, self._output_paths),
            "that describes the data": lambda names: set(filter(_is_side_file, names)),
            "that is another split of the data set": lambda names: _other_splits(found, names, splits, key),
            "that is a link to another of its files, or a compressed copy of one": _copies,
        }
        # This ignores eval_interval, so that turning evaluation on or off never changes the training data.
        if is_training and (held_out := self._contents("grain_eval_files", is_training=False)):
            rules["that is in grain_eval_files"] = lambda names: {x for x in names if _content(x) in held_out}
        kept = found
        left_out = {}
        for reason, rule in rules.items():
            if (unwanted := rule(kept)) and len(unwanted) < len(kept):
                kept = [path for path in kept if path not in unwanted]
                left_out[reason] = sorted(unwanted)
        # Outputs come and go as runs do, and nobody needs to be told that they are no data.
        left_out.pop("that is the output of runs", None)
        return kept, left_out


def some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def real_path(path: str) -> str:
    return os.fspath(paths.as_path(path)) if paths.is_remote(path) else os.path.realpath(os.path.expanduser(path))


def _content(path: str) -> str:
    """Returns a name that a file shares with its links and with its compressed copies."""
    return files.without_compression(real_path(path))


def _is_side_file(path: str) -> bool:
    return bool(_SIDE_FILES.fullmatch(os.path.basename(path))) and files.extension(path) not in _SHARD_EXTENSIONS


def _outputs(found: list[str], base: str, output_paths: list[str]) -> set[str]:
    """Selects the files that runs have written. `base` is the folder that holds the runs."""
    real = {path: real_path(path) for path in found}
    # Where the data and the runs share one folder, an earlier run is known by its config.
    configs = (path for path in real.values() if os.path.basename(path) == "config.yml")
    runs = [os.path.dirname(path) for path in configs if os.path.dirname(os.path.dirname(path)) == real_path(base)]
    outputs: set[str] = set()
    for place in {real_path(name) for name in output_paths + runs if name}:
        inside = {path for path in found if f"{real[path]}/".startswith(f"{place}/")}
        outputs |= inside if len(inside) < len(found) else set()
    return outputs


def _other_splits(found: list[str], kept: list[str], usual: tuple[str, ...], key: str) -> set[str]:
    """Selects the files of a saved DatasetDict that are outside the first of the `usual` splits that it has."""
    others = set()
    for root in (os.path.dirname(path) for path in found if os.path.basename(path) == "dataset_dict.json"):
        splits = defaultdict(list)
        for path in (path for path in kept if path.startswith(os.path.join(root, ""))):
            splits[os.path.relpath(path, root or os.curdir).split("/")[0]].append(path)
        wanted = next((name for name in usual if name in splits), None)
        if wanted is None and len(splits) > 1:
            raise InputError(f"{root} has the splits {', '.join(splits)}. Name the folder of one in {key}.")
        others |= {path for name, of_split in splits.items() if wanted not in (None, name) for path in of_split}
    return others


def _copies(found: list[str]) -> set[str]:
    """Selects the second names of files. A file is kept before a link to it, and before its compressed copy."""
    real = {path: real_path(path) for path in found}

    def preference(path: str) -> tuple[bool, bool]:
        return files.without_compression(path) != path, real[path] != os.path.abspath(path)

    seen: set[str] = set()
    copies = set()
    for path in sorted(found, key=preference):
        names = {files.without_compression(real[path]), files.without_compression(os.path.abspath(path))}
        if names & seen:
            copies.add(path)
        seen |= names
    return copies
