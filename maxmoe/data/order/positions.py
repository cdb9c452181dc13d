"""Checks that a run resumes on the data that it was saved with."""

import logging
import zlib
from typing import Any

from maxmoe.config.groups.data import DataSettings
from maxmoe.data.encoding.encoder import Encoder
from maxmoe.io.errors import InputError

logger = logging.getLogger(__name__)

# This is what a checkpoint stores about the data, as JSON. docs/data.md says what is in it.
Position = dict[str, Any]

MIXTURE = "the mixture's weights and file counts"
TOKENIZER = "the tokenizer's checksum"
# Besides the files and the tokenizer, these decide which batch follows a position.
_ORDER_KEYS = (
    *("dataset_type", "max_target_length", "train_data_columns", "tokenize_train_data", "use_sft", "tokenizer_type"),
    *("add_bos", "add_eos", "packing", "enable_data_shuffling", "data_shuffle_seed"),
)


def is_of_dataset(position: Position) -> bool:
    """Says whether a `Dataset` saved this position. An objective's custom source may save any other form."""
    return "settings" in position and "files" in position


def order_settings(settings: DataSettings) -> dict[str, Any]:
    """Returns the keys that decide the order of the data, with their values."""
    return {key: value for key, value in settings.to_dict().items() if key in _ORDER_KEYS}


def tokenizer_checksum(encoder: Encoder) -> int:
    """Returns the checksum of an encoder's tokenizer, which for conversations covers the chat template too."""
    template = encoder.tokenizer.chat_template if encoder.is_for_conversations else ""
    return zlib.crc32(template.encode(), encoder.tokenizer.checksum)


def can_resume(position: Position, settings: dict[str, Any], files: list[Any]) -> bool:
    """Returns True if the position was saved with these settings and files, and otherwise raises InputError.

    `files` holds each file's name and checksum. The result is False only for the demo corpus after a Python upgrade.
    """
    differences = [
        f"{key} was {saved} and is {settings.get(key)}"
        for key, saved in position["settings"].items()
        if saved != settings.get(key)
    ]
    # Files may be moved or renamed.
    if [checksum for _, checksum in position["files"]] != [checksum for _, checksum in files]:
        if settings["dataset_type"] == "builtin" and all(MIXTURE in difference for difference in differences):
            logger.warning("Python's standard library has changed since the checkpoint: the data starts afresh.")
            return False
        if all(MIXTURE in difference for difference in differences):  # Otherwise a setting has changed their ids.
            differences += _file_differences(position["files"], files)
    if differences:
        raise InputError(
            f"Cannot resume on other data: {'; '.join(differences)}. "
            "To go on with it, start a new run_name with load_full_state_path."
        )
    return True


def _file_differences(saved: list[Any], present: list[Any]) -> list[str]:
    before = dict(saved)
    now = dict(present)
    differences = [f"{name} is gone" for name in before if name not in now]
    differences += [f"{name} is new" for name in now if name not in before]
    differences += [f"{name} has changed" for name in now if before.get(name, now[name]) != now[name]]
    if len(differences) > 5:
        differences[5:] = [f"and {len(differences) - 5} more"]
    return differences or ["the order of the files has changed"]
