"""Migrates a checkpoint's JSON record."""

import re
from typing import Any

import numpy as np

from maxmoe.config.defaults import base_config

FORMAT_VERSION = 3

# What a run did before there was a key for it, where that is not the key's default.
_BEFORE_THEIR_KEYS = {"checkpoint_period_seconds": 0.0, "mtp_norm_main_hidden_state": False}
_OLD_FINGERPRINT = re.compile(r"[0-9a-f]{16}")


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a record of any format with every present fact, and with every present key in its config.

    Its data position stays as it was saved, for `positions.migrate_position`.
    """
    facts = {"timed_steps": [], "pacing": {}, "idle_experts": [], "steps_fit_data": False, "frozen": {}}
    config = base_config().to_dict() | _BEFORE_THEIR_KEYS | record["config"]
    return facts | record | {"config": config, "has_ordered_checksums": record["format_version"] >= 3}


def is_old_fingerprint(fingerprint: str) -> bool:
    """Tells a frozen weight's fingerprint of format 2, which `old_fingerprint` can check."""
    return bool(_OLD_FINGERPRINT.fullmatch(fingerprint))


def old_fingerprint(bits: np.ndarray, index: tuple[slice, ...], shape: tuple[int, ...]) -> int:
    """Returns one part's share of a fingerprint of format 2: each row's sum of bfloat16 bits, times the row's place."""
    places = np.ravel_multi_index(np.ogrid[(slice(0, 1), *index[:-1])], (1, *shape[:-1])) + 1
    return int((bits.sum(axis=-1, dtype=np.uint64) * places.astype(np.uint64)).sum())
