"""`evaluate`: the loss of any weights on each evaluation set, the reward of their answers, and benchmark scores."""

import functools
import logging
import math
from collections.abc import Callable
from contextlib import closing

import jax

from maxmoe.checkpoint.choice import choose_weights, require_checkpoint
from maxmoe.checkpoint.provenance import as_trained
from maxmoe.checkpoint.storage.store import Checkpoint
from maxmoe.checkpoint.weights import load_model
from maxmoe.config.checks.unused_keys import refuse_unread_data
from maxmoe.config.defaults import base_config
from maxmoe.config.schema import Config
from maxmoe.data.dataset import Dataset
from maxmoe.evaluation import report
from maxmoe.evaluation.scoring import Scorer
from maxmoe.evaluation.sets import Model, OnTrainingMesh, Packed, SetResult, evaluate_set
from maxmoe.io.errors import InputError, check_writable, require
from maxmoe.objectives.feed import all_hosts
from maxmoe.parallel.process import hosts, runtime
from maxmoe.rl.held_out import Answers, HeldOutAnswers
from maxmoe.rl.policy import Policy
from maxmoe.training import guards

logger = logging.getLogger(__name__)

# These change what a layer computes in training, and no exported model does as they do.
_ONLY_FOR_TRAINING = ("quantization", "capacity_factor", "ragged_buffer_factor", "use_random_routing")
_KEYS_OF_ANSWERS = ("reward_functions", "environment", "eval_prompts_file")
_KEYS_OF_SETS = ("dataset_type", "grain_eval_files", "hf_eval_files", "hf_eval_split", "eval_tasks")


def evaluate(config: Config) -> int:
    """Runs the command. Data and tasks are opened before any weight is read, so a mistake in them costs no time."""
    check_writable("report_file", config.compiling.report_file)
    if config.evaluation.eval_tasks:
        require("lm_eval", "eval_tasks", extra="eval")
    refuse_unread_data(config)
    runtime.start(config)
    require_checkpoint(config)
    config = _as_exported(as_trained(config))
    with guards.advising_on_memory(), guards.reporting_lost_hosts(), closing(Policy(config)) as policy:
        prompts = _open_prompts(config, policy)
        has_only_prompts = prompts and not (config.data.use_sft or config.evaluation.eval_prompts_file)
        datasets = (
            {} if has_only_prompts else _open_sets(config, is_optional=bool(prompts or config.evaluation.eval_tasks))
        )
        scorer = functools.cache(lambda: Scorer(config))
        if config.evaluation.eval_tasks:
            from maxmoe.evaluation.tasks import Tasks  # It needs the extra.

            tasks = hosts.on_every_host(lambda: Tasks(config, config.evaluation))
        sets = _evaluate_sets(config, datasets, scorer) if datasets else []
        answers = _score_answers(policy, prompts) if prompts else None
        if results := tasks.evaluate(scorer()) if config.evaluation.eval_tasks else {}:
            report.show_tasks(results)
        hosts.on_first_host(lambda: _write_outputs(config, sets, results, answers))
    return 0


def _write_outputs(config: Config, sets: list[SetResult], tasks: report.TaskResults, answers: Answers | None) -> None:
    layers = [layer.number for layer in config.spec.moe_layers]
    report.write_report_file(config.compiling.report_file, layers, sets, tasks, answers)
    if sets and layers and config.reporting.enable_report:
        report.draw_loads(config.compiling.report_file, config.directory, layers, sets)


def _as_exported(config: Config) -> Config:
    plain = {key: getattr(base_config(), key) for key in _ONLY_FOR_TRAINING}
    if changed := [key for key in plain if getattr(config, key) != plain[key]]:
        logger.info("The model is evaluated as it would be exported, and so without %s.", ", ".join(changed))
    return config.with_values(**plain)


def _open_prompts(config: Config, policy: Policy) -> HeldOutAnswers | None:
    """Opens the prompts to answer. A run's own rewards do not stand in the way of data that is named for its loss."""
    if not config.episodes.reward_names:
        return None
    rows = math.ceil(config.batch.per_device_batch_size * config.batch.gradient_accumulation_steps * jax.device_count())
    try:
        return HeldOutAnswers(policy, rows, all_hosts())
    except InputError as error:
        are_rewards_asked_for = any(config.origin(key).is_direct for key in _KEYS_OF_ANSWERS)
        if are_rewards_asked_for or not any(config.origin(key).is_direct for key in _KEYS_OF_SETS):
            raise
        logger.info("The run's rewards are left out, and only the loss is taken. %s", error)
        return None


def _score_answers(policy: Policy, prompts: HeldOutAnswers) -> Answers:
    policy.load_weights()
    answers = prompts.score(policy.trainer_state(0, 0))
    policy.close()
    report.show_answers(answers)
    return answers


def _open_sets(config: Config, is_optional: bool) -> dict[str, Dataset]:
    data = config.data
    files = {"grain": data.grain_eval_files, "hf": data.hf_eval_files or data.hf_eval_split}
    for kind, key in (("grain", "grain_eval_files"), ("hf", "hf_eval_files or hf_eval_split")):
        if files[kind] and data.dataset_type not in files:
            raise InputError(f"To evaluate on {key}, set dataset_type={kind}.")
        if not files[kind] and data.dataset_type == kind and not is_optional:
            raise InputError(f"There is nothing to evaluate on. Set {key}, or eval_tasks.")
    if is_optional and not files.get(data.dataset_type, config.evaluation.eval_interval > 0):
        return {}
    dataset = Dataset(config, rows=1, is_training=False, hosts=all_hosts())
    if path := choose_weights(config).checkpoint:
        dataset.refuse_trained_files(Checkpoint(path).data_position or {})
    return dataset.sets()


def _evaluate_sets(config: Config, datasets: dict[str, Dataset], scorer: Callable[[], Scorer]) -> list[SetResult]:
    is_packed = config.sampling.moe_quant or config.sampling.dense_quant
    model: Model = (
        Packed(config.batch, scorer())
        if is_packed
        else OnTrainingMesh(config.batch, config.moe.num_experts, load_model(config))
    )
    if (steps := config.evaluation.eval_steps) != -1:
        logger.info("With eval_steps=%d, each set gives at most %d rows. -1 takes all.", steps, steps * model.rows)
    results = [evaluate_set(model, name, x, steps, config.tokenizer.tokenizer_type) for name, x in datasets.items()]
    report.show_sets(results)
    return results
