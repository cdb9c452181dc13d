"""Makes GRPO's batches: it syncs the sampler, samples groups of completions, and has them scored."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from maxmoe.config.sections.host import SamplingConfig
from maxmoe.config.sections.tuning import GrpoConfig
from maxmoe.data import packing
from maxmoe.data.cache.parts import Part
from maxmoe.data.encoding.prompts import Prompt
from maxmoe.data.prompt_dataset import PromptDataset
from maxmoe.data.records.documents import with_context_marked
from maxmoe.data.tokenization.tokenizers import Tokenizer
from maxmoe.generation.engine.request import Strategy
from maxmoe.generation.groups import Completion, GroupSampler
from maxmoe.io import stopping
from maxmoe.objectives.feed import ReadAheadSource
from maxmoe.objectives.objective import Present
from maxmoe.objectives.rl.reward_arguments import Sample
from maxmoe.objectives.rl.rewards import RewardLog, advantages, total_rewards
from maxmoe.parallel.process import hosts

_SHOWN_COMPLETIONS = 8
_RECORDS_IN_ROUND = 512


class Rollouts(NamedTuple):
    """GRPO's batch. Each row is a prompt and one completion of it. Only the completion's tokens are in the loss."""

    rows: Any
    sampler_log_probs: Any  # By token.
    old_log_probs: Any  # The trainer's, by token, from the batch's first use. Until then they are NaN.
    sampled_experts: Any  # As [length, MoE layers, top-k] in each row. A dense model has None.
    advantages: Any  # This and the rest have one value for each row.
    rewards: Any  # By the name of the function, with NaN where it returned None.
    lengths: Any  # The completion's tokens. A row of padding has 0.
    is_cut: Any


class Actor:
    """The policy that generates rollouts: one sampler, kept in step with the trainer, for all prompts of a run.

    The sampler must hold the trainer's present weights when it is passed in.
    """

    def __init__(
        self, sampler: GroupSampler, settings: SamplingConfig, present: Callable[[], Present], tokenizer: Tokenizer
    ) -> None:
        self._sampler = sampler
        self._present = present
        self._synced_step = present().step
        self._tokenizer = tokenizer
        self._padding_id = tokenizer.added_tokens.get(tokenizer.named_tokens.get("pad_token", ""))
        self._seed = settings.decode_seed
        # Greedy completions of a prompt would all be the same, so that strategy also samples at this temperature.
        self._strategy = Strategy.of(settings)._replace(temperature=settings.decode_sampling_temperature)

    def complete(self, prompts: list[Prompt], rows: int, place: list[int]) -> list[Completion]:
        """Samples each prompt's group. `place` identifies the batch in the run, and seeds it with `decode_seed`."""
        step, _, model = self._present()
        if step != self._synced_step:
            self._sampler.sync_weights(model, only_trained=True)
            self._synced_step = step
        seed = np.random.SeedSequence([self._seed, *place]).generate_state(1)[0]
        return self._sampler.sample_groups([x.ids for x in prompts], rows, self._strategy, seed)

    def as_sample(self, prompt: Prompt, completion: Completion) -> Sample:
        """Decodes a completion for the rewards. The text leaves out only padding and the token that ended it."""
        ids = completion.ids.tolist()
        spelled = [x for x in ids[: len(ids) - (ids[-1] in self._sampler.stop_ids)] if x != self._padding_id]
        return Sample(prompt, self._tokenizer.decode(spelled, keep_special=True), ids, bool(completion.has_ended))


# This gives the samples' rewards as [samples, functions], and what the functions logged.
Score = Callable[[list[Sample]], tuple[np.ndarray, RewardLog]]


class RolloutSource(ReadAheadSource):
    """The `BatchSource` of GRPO, which samples and scores a batch of rollouts when it is taken.

    A batch depends on the weights, `decode_seed` and the position alone, so a resumed run samples the same one.
    """

    def __init__(
        self,
        settings: GrpoConfig,
        actor: Actor,
        score: Score,
        dataset: PromptDataset,
        declared: Rollouts,
        position: dict[str, Any] | None,
    ) -> None:
        self._reward_names = settings.reward_functions
        self._actor = actor
        self._score = score
        self._dataset = dataset
        self._declared = declared
        self._rows = declared.lengths.size
        self._size = settings.num_generations
        self._progress = dataset.progress(position)
        super().__init__(dataset.prompts(position, self._rows // self._size))

    def take(self) -> Rollouts:
        """Makes the next batch. If a reward fails or is interrupted, all hosts raise, and the position stays."""
        prompts, progress = self._next
        self.metrics = {}
        completions = self._actor.complete(prompts, self._rows, [self._dataset.is_training, self._progress.rows])
        batch = self._scored([prompt for prompt in prompts for _ in range(self._size)], completions)
        self._progress = progress
        self._read_ahead()
        return batch

    def _scored(self, prompts: list[Prompt], completions: list[Completion]) -> Rollouts:
        """Scores each completion, and lays it out after its prompt in a row of the batch, on the devices."""
        rewards = self._rewards([self._actor.as_sample(*pair) for pair in zip(prompts, completions, strict=True)])
        batch = jax.tree.map(lambda x: np.zeros((self._rows, *x.shape[2:]), x.dtype), self._declared)
        batch.old_log_probs.fill(np.nan)
        runs: list[list[np.ndarray]] = [[] for _ in range(self._rows)]
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            ids = np.concatenate([prompt.ids, completion.ids])
            runs[row].append(with_context_marked(ids, np.arange(len(ids)) >= len(prompt.ids)))
            batch.sampler_log_probs[row, len(prompt.ids) - 1 : len(ids) - 1] = completion.log_probs
            if completion.experts is not None:
                batch.sampled_experts[row, : len(ids) - 1] = completion.experts
            batch.lengths[row] = len(completion.ids)
            batch.is_cut[row] = not completion.has_ended
        batch.advantages[: len(rewards)] = advantages(total_rewards(rewards).reshape(-1, self._size)).ravel()
        for name, of_function in zip(self._reward_names, rewards.T, strict=True):
            batch.rewards[name][: len(rewards)] = of_function
        batch = batch._replace(rows=packing.pack(runs, batch.old_log_probs.shape[1]))
        return jax.tree.map(_on_devices, batch, self._declared)

    def _rewards(self, samples: list[Sample]) -> np.ndarray:
        """Returns [samples, functions]. Each host scores a share of the groups, and all hosts then get all scores."""
        groups = np.arange(len(samples)).reshape(-1, self._size)
        rows = groups[jax.process_index() :: jax.process_count()].ravel().tolist()
        share = [samples[row] for row in rows]
        rewards = np.zeros((len(samples), len(self._reward_names)))
        signal_number = np.zeros(1, np.int64)

        def score() -> None:
            rewards[rows], log = self._score(share)
            self.metrics = {f"rollouts/{name}": float(np.mean(values)) for name, values in log.metrics.items()}
            self.metrics["rollouts/completions"] = _shown(share, total_rewards(rewards[rows]), log, self._size)

        def score_until_signal() -> None:
            try:
                stopping.interruptibly(score if share else lambda: None)
            except stopping.Interrupted as interruption:
                signal_number[0] = interruption.signal_number

        hosts.after_long_work(score_until_signal)
        if number := int(hosts.largest_of_hosts(signal_number)[0]):
            raise stopping.Interrupted(number)
        # The scores travel as pairs of int32, since JAX would round a float64.
        return np.array(multihost_utils.process_allgather(rewards.view(np.int32))).view(np.float64).sum(axis=0)

    def position(self) -> dict[str, Any]:
        return self._dataset.position(self._progress)

    def close(self) -> None:
        """Does nothing, since nothing is read in the background."""


def _on_devices(whole: np.ndarray, declared: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.make_array_from_callback(declared.shape, declared.sharding, whole.reshape(declared.shape).__getitem__)


def _shown(samples: list[Sample], rewards: np.ndarray, log: RewardLog, size: int) -> str:
    """Returns Markdown for TensorBoard, in which indented lines keep a model's text from being read as markup."""

    def as_code(text: str) -> str:
        return "\n".join(f"    {line}" for line in text.splitlines() or [""])

    parts = []
    for row, sample in enumerate(samples[:_SHOWN_COMPLETIONS]):
        parts += ["**Prompt**", as_code(sample.prompt.text)] if row % size == 0 else []
        parts += [f"Reward {rewards[row]:.4g}", as_code(sample.text)]
        parts += [as_code(f"{name}: {values[row]}") for name, values in log.columns.items() if row < len(values)]
    return "\n\n".join(parts)


def columns_by_round(parts: list[Part]) -> Iterator[list[str]]:
    """Yields the columns of evenly spaced records of each part, and then those of others, until all have been read."""
    strides = [math.ceil(part.passage_count / _RECORDS_IN_ROUND) for part in parts]
    for offset in range(max(strides, default=0)):
        names: dict[str, Any] = {}
        for part, stride in zip(parts, strides, strict=True):
            if offset < stride:
                starts, tokens = np.array(part.passages(np.arange(offset, part.passage_count, stride))).T
                for document in part.ids(starts, tokens + 1):
                    names |= Prompt.from_document(document).columns
        yield list(names)
