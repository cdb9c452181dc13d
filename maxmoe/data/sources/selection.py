"""Chooses which of the files that a pattern matches are data, and names those that it leaves out."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable

from maxmoe.config.schema import Config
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

# Each reason for leaving files out, as a clause, with those files.
LeftOut = dict[str, list[str]]


def data_files(config: Config, key: str, pattern: str, is_training: bool) -> list[str]:
    kept, left_out = choose(config, listing.find_files(key, pattern), is_training)
    for reason, names in left_out.items():
        logger.warning("%s leaves out %s, since %s.", key, some_of(names), reason)
    if is_training and (shared := sorted(filter(_evaluation_test(config), kept))):
        logger.warning("%s also has %s, so the evaluation is not held out.", key, some_of(shared))
    return kept


def choose(config: Config, found: list[str], is_training: bool) -> tuple[list[str], LeftOut]:
    """A rule that would leave out every file is not applied, since the user then means those very files."""
    rules: dict[str, Callable[[list[str]], set[str]]] = {
        "that is the output of runs": lambda names: _outputs(config, names),
        "that describes the data": lambda names: set(filter(_is_side_file, names)),
        "that is another split of the data set": lambda names: _other_splits(config, found, names, is_training),
        "that is a link to another of its files, or a compressed copy of one": _copies,
    }
    if is_training:
        rules["that is in grain_eval_files"] = lambda names: set(filter(_evaluation_test(config), names))
    kept, left_out = found, {}
    for reason, rule in rules.items():
        if (unwanted := rule(kept)) and len(unwanted) < len(kept):
            kept, left_out[reason] = [path for path in kept if path not in unwanted], sorted(unwanted)
    # Outputs come and go as runs do, and nobody needs to be told that they are no data.
    left_out.pop("that is the output of runs", None)
    return kept, left_out


def some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def real_path(path: str) -> str:
    return os.fspath(paths.as_path(path)) if paths.is_remote(path) else os.path.realpath(os.path.expanduser(path))


def _is_side_file(path: str) -> bool:
    return bool(_SIDE_FILES.fullmatch(os.path.basename(path))) and files.extension(path) not in _SHARD_EXTENSIONS


def _outputs(config: Config, found: list[str]) -> set[str]:
    base = config.run.base_output_directory
    named = [base, os.path.join(base, "data_index"), config.directory, config.data.data_index_directory]
    named += [config.reporting.metrics_file, config.run.jax_cache_dir, config.hub.export_path]
    real = {path: real_path(path) for path in found}
    # Where the data and the runs share one folder, an earlier run is known by its config.
    configs = (path for path in real.values() if os.path.basename(path) == "config.yml")
    named += [os.path.dirname(path) for path in configs if os.path.dirname(os.path.dirname(path)) == real_path(base)]
    outputs: set[str] = set()
    for place in {real_path(name) for name in named if name}:
        inside = {path for path in found if f"{real[path]}/".startswith(f"{place}/")}
        outputs |= inside if len(inside) < len(found) else set()
    return outputs


def _other_splits(config: Config, found: list[str], kept: list[str], is_training: bool) -> set[str]:
    """A folder from DatasetDict.save_to_disk has a subfolder for each split."""
    others = set()
    for root in (os.path.dirname(path) for path in found if os.path.basename(path) == "dataset_dict.json"):
        splits = defaultdict(list)
        for path in (path for path in kept if path.startswith(os.path.join(root, ""))):
            splits[os.path.relpath(path, root or os.curdir).split("/")[0]].append(path)
        usual = (config.data.train_split,) if is_training else _HELD_OUT_SPLITS
        wanted = next((name for name in usual if name in splits), None)
        if wanted is None and len(splits) > 1:
            key = "grain_train_files" if is_training else "grain_eval_files"
            raise InputError(f"{root} has the splits {', '.join(splits)}. Name the folder of one in {key}.")
        others |= {path for name, own in splits.items() if wanted not in (None, name) for path in own}
    return others


def _copies(found: list[str]) -> set[str]:
    """Of several names for one content, the file itself is kept before a link, and a plain file before a packed one."""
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


def _evaluation_test(config: Config) -> Callable[[str], bool]:
    """It does not depend on eval_interval, so that turning evaluation on or off never changes the training data."""
    text, held_out = config.data.grain_eval_files, set()
    for pattern, _ in listing.parse_mixture("grain_eval_files", text, needs_weights=False) if text.strip() else ():
        found = listing.matching_files(pattern)
        kept = choose(config, found, is_training=False)[0]
        held_out |= {files.without_compression(real_path(path)) for path in kept}
    return lambda path: bool(held_out) and files.without_compression(real_path(path)) in held_out
