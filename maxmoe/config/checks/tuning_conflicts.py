"""Combinations of the keys of DPO, GRPO and episodes that are impossible."""

from collections.abc import Iterator

from maxmoe.config.parsing.conditions import Conflict
from maxmoe.config.schema import Config


def tuning_conflicts(config: Config) -> Iterator[Conflict]:
    """Gives each impossible combination of an objective with the other keys."""
    objectives = tuple(key for key in ("use_sft", "use_dpo", "use_grpo") if getattr(config, key))
    if len(objectives) > 1:
        yield objectives, "a run has one objective. Start the next from its checkpoint, with load_parameters_path."
    sampling = ("use_grpo" if config.rl.use_grpo else "distill_on_policy",) * config.trains_on_rollouts
    for key in {*objectives, *sampling} - {"use_sft"}:
        if config.data.dataset_type == "synthetic":
            yield (key, "dataset_type"), "random ids have no prompts. Use dataset_type=builtin, grain or hf."
        for tokenizes in ("tokenize_train_data", "tokenize_eval_data"):
            if not getattr(config, tokenizes):
                yield (key, tokenizes), "its records hold text or messages, and not ids."
    if config.rl.use_grpo:
        yield from _grpo_conflicts(config)
    for key in sampling:
        yield from _rollout_conflicts(config, key)
    yield from _episode_conflicts(config)


def _episode_conflicts(config: Config) -> Iterator[Conflict]:
    episodes = config.episodes
    for key in ("reward_functions", "tools", "environment"):
        named = getattr(episodes, key)
        if getattr(episodes, f"{key}_path") and not named:
            yield (f"{key}_path", key), f"say in {key} what to take from that file."
        elif named and not getattr(episodes, f"{key}_path") and named != ("exact_match",):
            yield (key, f"{key}_path"), "name the Python file that defines it."
    if len(set(episodes.reward_names)) < len(episodes.reward_names):
        yield ("reward_functions",), "a function is named twice. To weight it, scale what it returns."
    if episodes.tools and not episodes.reward_names and not config.trains_on_rollouts:
        yield ("tools", "reward_functions"), "name the functions that score an episode."
    if config.data.dataset_type == "environment" and not episodes.environment:
        yield ("dataset_type", "environment"), "name the environment whose reset gives the prompts."
    if config.evaluation.num_generations_eval > 1 and not config.sampling.decode_sampling_temperature:
        yield ("num_generations_eval", "decode_sampling_temperature"), "at 0 a prompt's answers would all be the same."


def _grpo_conflicts(config: Config) -> Iterator[Conflict]:
    rl = config.rl
    if not (config.episodes.reward_names or config.episodes.reward_functions_path):
        keys = ("use_grpo", "reward_functions_path", "reward_functions")
        yield keys, "name a Python file, and the functions in it that score completions. Or name an environment."
    if config.rollouts.max_replaced_groups and config.run.steps == config.schedule.learning_rate_schedule_steps == -1:
        yield ("max_replaced_groups", "steps"), "nobody can tell how long the prompts last, so give steps a number."
    if not config.sampling.decode_sampling_temperature:
        yield ("use_grpo", "decode_sampling_temperature"), "at 0 a group's completions would all be the same."
    if rl.num_iterations > 1:
        for key in ("enable_rampup_batch_size", "skip_data_steps"):
            if getattr(config, key):
                yield ("num_iterations", key), "a batch that serves several steps can neither grow nor be passed over."


def _rollout_conflicts(config: Config, switch: str) -> Iterator[Conflict]:
    if config.data.reuse_example_batch:
        yield (switch, "reuse_example_batch"), "each batch is sampled from the weights of its step."
    if config.rollouts.off_policy_steps and config.rampup.enable_rampup_batch_size:
        yield ("off_policy_steps", "enable_rampup_batch_size"), "a batch that runs ahead cannot grow."
