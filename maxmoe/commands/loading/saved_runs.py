"""Adapts a run's saved config.yml when it serves as the start of another run, which must not inherit all of it."""

import logging
import os
from pathlib import Path

from maxmoe.commands.loading import model
from maxmoe.commands.loading.model import HF_MODEL, REVISION_KEYS
from maxmoe.config import sources
from maxmoe.config.defaults import flatten, parse_or
from maxmoe.config.sections.host import TOKENIZER_IDENTITY_KEYS
from maxmoe.config.sections.step import INDEXER_STAGE_KEYS
from maxmoe.config.sources import Layer, Setting

logger = logging.getLogger(__name__)


def without_stale_keys(files: list[Layer], above: Layer) -> list[Layer]:
    """Gives the layers of the config files, less what the keys `above` them have outdated."""
    from_files = flatten(files)
    stale = {revision for key, revision in REVISION_KEYS.items() if _is_replaced(key, from_files, above)}
    saved = sources.saved_keys(from_files)
    stale |= _stale_start(saved, above) | _stale_tokenizer(saved, from_files | above)
    if _is_replaced("use_indexer", saved, above):  # The saved run had no use for these.
        stale |= saved.keys() & set(INDEXER_STAGE_KEYS)
    kept = [{key: setting for key, setting in layer.items() if key not in stale} for layer in files]
    return [*kept, _new_metrics_file(from_files, above) if "metrics_file" in saved else {}]


def _is_replaced(key: str, lower: Layer, above: Layer) -> bool:
    return key in above and key in lower and parse_or("", key, above) != parse_or("", key, lower)


def _stale_start(saved: Layer, above: Layer) -> set[str]:
    """Lists the keys that name the saved run's start, and that would outrank a new `load_parameters_path`."""
    if not (_is_replaced("load_parameters_path", saved, above) and parse_or("", "load_parameters_path", above)):
        return set()
    starts = ("load_full_state_path", "lora_restore_path")
    stale = [key for key in starts if key in saved and key not in above and parse_or("", key, saved)]
    for key in stale:
        logger.info("%s is where the saved run started, and gives way to load_parameters_path.", key)
    return set(stale)


def _stale_tokenizer(saved: Layer, given: Layer) -> set[str]:
    """Lists the saved keys of a tokenizer that nobody asked for with these weights, which then bring theirs."""
    settings = sources.read_base() | given
    weight_keys = (HF_MODEL, "load_parameters_path", "load_full_state_path")
    if any(_is_replaced(key, saved, given) and parse_or("", key, given) for key in weight_keys):
        return saved.keys() & set(TOKENIZER_IDENTITY_KEYS)
    kind = parse_or("", "tokenizer_type", saved) if "tokenizer_type" in saved else None
    if parse_or("", "tokenizer_path", settings):
        return {"tokenizer_type"} if kind in ("byte", "") else set()
    # An empty type records that the model has no tokenizer, and stays true. Bytes may have been only the default.
    return {"tokenizer_type"} if kind == "byte" and parse_or("", HF_MODEL, settings) else set()


def _new_metrics_file(from_files: Layer, above: Layer) -> Layer:
    """Gives a run in another folder a metrics file of its own."""
    settings = sources.read_base() | from_files
    old = parse_or("", "metrics_file", settings)
    directory = model.directory_of(settings | above)
    is_same_run = os.path.abspath(directory) == os.path.abspath(model.directory_of(settings))
    if not old or is_same_run or "metrics_file" in above:
        return {}
    if "://" in directory:
        new = f"{os.path.splitext(old)[0]}.{Path(directory).name}.jsonl"
    else:
        new = os.path.join(directory, os.path.basename(old))
    logger.info("metrics_file=%s is the saved run's, so this one has %s", old, new)
    return {"metrics_file": Setting(new, "implied")}
