"""Combinations of the keys of DPO and GRPO that are impossible."""

from collections.abc import Iterator

from maxmoe.config.parsing.conditions import Conflict
from maxmoe.config.schema import Config


def tuning_conflicts(config: Config) -> Iterator[Conflict]:
    """Gives each impossible combination of an objective with the other keys."""
    objectives = tuple(key for key in ("use_sft", "use_dpo", "use_grpo") if getattr(config, key))
    if len(objectives) > 1:
        yield objectives, "a run has one objective. Start the next from its checkpoint, with load_parameters_path."
    for key in set(objectives) - {"use_sft"}:
        if config.data.dataset_type == "synthetic":
            yield (key, "dataset_type"), "random ids have no prompts. Use dataset_type=builtin, grain or hf."
        for tokenizes in ("tokenize_train_data", "tokenize_eval_data"):
            if not getattr(config, tokenizes):
                yield (key, tokenizes), "its records hold text or messages, and not ids."
    if config.rl.use_grpo:
        yield from _grpo_conflicts(config)


def _grpo_conflicts(config: Config) -> Iterator[Conflict]:
    rl = config.rl
    if not (rl.reward_functions_path and rl.reward_functions):
        keys = ("use_grpo", "reward_functions_path", "reward_functions")
        yield keys, "name a Python file, and the functions in it that score completions."
    if len(set(rl.reward_functions)) < len(rl.reward_functions):
        yield ("reward_functions",), "a function is named twice. To weight it, scale what it returns."
    if not config.sampling.decode_sampling_temperature:
        yield ("use_grpo", "decode_sampling_temperature"), "at 0 a group's completions would all be the same."
    if config.data.reuse_example_batch:
        yield ("use_grpo", "reuse_example_batch"), "each batch is sampled from the weights of its step."
    if rl.num_iterations > 1:
        for key in ("enable_rampup_batch_size", "skip_data_steps"):
            if getattr(config, key):
                yield ("num_iterations", key), "a batch that serves several steps can neither grow nor be passed over."
