"""Lets the keys that follow from a run's objective change with it."""

import dataclasses
import logging

from maxmoe.config.defaults import TEACHER, parse_or
from maxmoe.config.sections.episodes import RolloutConfig
from maxmoe.config.sections.tuning import DistillationConfig, DpoConfig, GrpoConfig
from maxmoe.config.sources import Layer, Setting, read_base, saved_keys

logger = logging.getLogger(__name__)

COLUMN_KEYS = ("train_data_columns", "eval_data_columns")
_COLUMNS = {"use_dpo": ("prompt", "chosen", "rejected"), "use_grpo": ("prompt",), "use_sft": ("messages",)}
_COLUMNS["distill_on_policy"] = ("prompt",)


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


def with_teacher_in_one_key(layer: Layer) -> Layer:
    """Moves each `teacher_overrides.KEY` of a layer into the mapping `teacher_overrides`."""
    dotted = {name: layer[name] for name in layer if name.startswith(f"{TEACHER}.")}
    block = parse_or(None, TEACHER, layer) if TEACHER in layer else {}
    if not dotted or block is None:
        return layer
    keys = block | {name.partition(".")[2]: setting.value for name, setting in dotted.items()}
    others = {name: setting for name, setting in layer.items() if name not in dotted}
    return others | {TEACHER: dataclasses.replace(next(iter(dotted.values())), value=keys)}


def for_scoring(given: Layer) -> Layer:
    """Turns DPO and rollouts off, since `evaluate` scores text, conversations and answers whatever trained the weights.

    A GRPO run keeps its rewards, its group size and, in `train_data_columns`, its prompts' column.
    """
    base = read_base()
    switches = ("use_dpo", "use_grpo", "distill_on_policy")
    is_dpo, is_grpo, is_on_policy = (parse_or(False, key, base | given) for key in switches)
    if not (is_dpo or is_grpo or is_on_policy):
        return {}
    if is_dpo:
        logger.info("evaluate reads text, or with use_sft=true conversations. Only train scores pairs.")
    sections = (DpoConfig, GrpoConfig, DistillationConfig, RolloutConfig)
    keys = (*(key for section in sections for key in section.model_fields), "routing_replay")
    plain = {key: base[key] for key in keys}
    columns = Setting(default_columns(given | plain), "implied")
    plain |= {key: columns for key in COLUMN_KEYS[not is_dpo :] if key in given and given[key].origin.is_file}
    if is_grpo and parse_or(-1, "num_generations_eval", base | given) == -1:
        plain["num_generations_eval"] = (base | given)["num_generations"]
    return plain
