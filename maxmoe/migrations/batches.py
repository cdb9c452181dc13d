"""Migrates the unfinished batch that a checkpoint may hold."""

from collections.abc import Collection

# GRPO's batch of format 2 has no old log-probabilities. Its earlier uses took the sampler's in their place.
_STAND_INS = {"old_log_probs": "sampler_log_probs"}


def saved_name(field: str, saved_fields: Collection[str]) -> str:
    """Returns the name of the saved array from which a field of today's batch is read."""
    return field if field in saved_fields else _STAND_INS.get(field, field)
