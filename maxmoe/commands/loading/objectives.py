"""Lets the keys that follow from a run's objective change with it."""

import logging

from maxmoe.config.defaults import parse_or
from maxmoe.config.sections.episodes import RolloutConfig
from maxmoe.config.sections.tuning import DpoConfig, GrpoConfig
from maxmoe.config.sources import Layer, Setting, read_base, saved_keys

logger = logging.getLogger(__name__)

COLUMN_KEYS = ("train_data_columns", "eval_data_columns")
_COLUMNS = {"use_dpo": ("prompt", "chosen", "rejected"), "use_grpo": ("prompt",), "use_sft": ("messages",)}


def default_columns(settings: Layer) -> tuple[str, ...]:
    """Gives the fields of a record that the run's objective reads, unless the user names others."""
    chosen = [key for key in _COLUMNS if key in settings and parse_or(False, key, settings)]
    return _COLUMNS[chosen[0]] if chosen else ("text",)


def with_columns_of_new_objective(from_files: Layer, above: Layer) -> Layer:
    """Gives another objective its default columns, in place of the defaults that a saved config spells out."""
    old = default_columns(from_files)
    new = default_columns(from_files | above)
    inherited = [key for key in COLUMN_KEYS if key in saved_keys(from_files) and parse_or(None, key, from_files) == old]
    return {key: Setting(new, "implied") for key in inherited if new != old}


def for_scoring(given: Layer) -> Layer:
    """Turns DPO and GRPO off, since `evaluate` scores text, conversations and answers whatever trained the weights.

    A GRPO run keeps its rewards, its group size and, in `train_data_columns`, its prompts' column.
    """
    base = read_base()
    is_dpo, is_grpo = (parse_or(False, key, base | given) for key in ("use_dpo", "use_grpo"))
    if not (is_dpo or is_grpo):
        return {}
    if is_dpo:
        logger.info("evaluate reads text, or with use_sft=true conversations. Only train scores pairs.")
    keys = (*DpoConfig.model_fields, *GrpoConfig.model_fields, *RolloutConfig.model_fields, "routing_replay")
    plain = {key: base[key] for key in keys}
    columns = Setting(default_columns(given | plain), "implied")
    plain |= {key: columns for key in COLUMN_KEYS[is_grpo:] if key in given and given[key].origin.is_file}
    if is_grpo and parse_or(-1, "num_generations_eval", base | given) == -1:
        plain["num_generations_eval"] = (base | given)["num_generations"]
    return plain
