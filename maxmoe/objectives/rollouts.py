"""GRPO's source of batches: it syncs the sampler, samples groups of completions, and has them scored."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from maxmoe.config import Config
from maxmoe.data import packing
from maxmoe.data.documents import with_context_marked
from maxmoe.data.prompt_dataset import PromptDataset
from maxmoe.data.prompts import Prompt
from maxmoe.data.tokenizers import Tokenizer
from maxmoe.errors import InputError, RunError
from maxmoe.model.decoder import Decoder
from maxmoe.objectives.rewards import RewardFunctions, advantages
from maxmoe.parallel import hosts
from maxmoe.sampling.choice import Strategy
from maxmoe.sampling.groups import Completion, GroupSampler

logger = logging.getLogger(__name__)

_SHOWN_COMPLETIONS = 8


class Rollouts(NamedTuple):
    """GRPO's batch. Each row is a prompt and one completion of it. Only the completion's tokens are in the loss."""

    rows: Any
    sampler_log_probs: Any  # By token.
    old_log_probs: Any  # The trainer's, by token, from the batch's first use. Until then they are NaN.
    sampled_experts: Any  # As [length, MoE layers, top-k] in each row. A dense model has None.
    advantages: Any  # This and the rest have one value for each row.
    rewards: Any  # By the name of the function.
    lengths: Any  # The completion's tokens. A row of padding has 0.
    is_cut: Any


def rollout_strategy(config: Config) -> Strategy:
    sampling = config.sampling
    return Strategy.of(sampling)._replace(temperature=sampling.decode_sampling_temperature)


class Actor:
    """Keeps one sampler in step with the trainer, for the training prompts and the held-out ones alike."""

    def __init__(self, config: Config, present: Callable[[], tuple[int, Decoder]], tokenizer: Tokenizer) -> None:
        """`present` gives the number of finished steps, and the model after them."""
        self._config, self._present, self.tokenizer = config, present, tokenizer
        if config.sampling.decode_sampling_strategy == "greedy":
            logger.info("Rollouts are sampled: decode_sampling_strategy=greedy is taken as weighted.")
        self._synced_step, model = present()
        devices = list(model.context.layout.mesh.devices.flat)
        self._sampler = GroupSampler(config, model=model, devices=devices, tokenizer=tokenizer)

    def complete(self, prompts: list[Prompt], rows: int, seed: int) -> list[Completion]:
        step, model = self._present()
        if step != self._synced_step:
            self._sampler.sync_weights(model, only_trained=True)
            self._synced_step = step
        return self._sampler.sample_groups([x.ids for x in prompts], rows, rollout_strategy(self._config), seed)


class RolloutSource:
    """A batch depends on the weights, `decode_seed` and the position alone, so a resumed run samples the same one."""

    error: InputError | RunError | None = None

    def __init__(
        self,
        config: Config,
        actor: Actor,
        score: RewardFunctions,
        dataset: PromptDataset,
        declared: Rollouts,
        position: dict[str, Any] | None,
    ) -> None:
        self._config, self._actor, self._score, self._dataset, self._declared = config, actor, score, dataset, declared
        self._rows, self._size = declared.lengths.size, config.rl.num_generations
        self._uses = config.rl.num_iterations if dataset.is_training else 1
        self._progress, self._prompts = dataset.progress(position), dataset.prompts(position, self._rows // self._size)
        self._batch: Rollouts | None = None
        self._uses_left = 0
        self.metrics: dict[str, Any] = {}
        self._read_ahead()

    def _read_ahead(self) -> None:
        try:
            self._next = next(self._prompts, None)
        except (InputError, RunError) as error:
            self._next, self.error = None, error

    @property
    def has_data(self) -> bool:
        return self._uses_left > 0 or self._next is not None

    def take(self) -> Rollouts:
        """If a reward function fails, all hosts raise its error, and the position stays before the batch."""
        self.metrics = {}
        if not self._uses_left:
            assert self._next is not None
            prompts, progress = self._next
            words = [self._config.sampling.decode_seed, self._dataset.is_training, self._progress.rows]
            completions = self._actor.complete(prompts, self._rows, np.random.SeedSequence(words).generate_state(1)[0])
            self._batch = self._scored([prompt for prompt in prompts for _ in range(self._size)], completions)
            self._progress, self._uses_left = progress, self._uses
            self._read_ahead()
        self._uses_left -= 1
        assert self._batch is not None
        return self._batch

    def _scored(self, prompts: list[Prompt], completions: list[Completion]) -> Rollouts:
        # The token that ended a completion is no part of its text, even if the tokenizer would spell it out.
        texts = [self._actor.tokenizer.decode(x.ids[: len(x.ids) - x.has_ended].tolist()) for x in completions]
        rewards = self._rewards(prompts, texts, [x.has_ended for x in completions])
        totals = rewards.sum(axis=1)
        self.metrics = {"rollouts/completions": _shown(prompts, texts, totals, self._size)}

        batch = jax.tree.map(lambda x: np.zeros((self._rows, *x.shape[2:]), x.dtype), self._declared)
        batch.old_log_probs.fill(np.nan)
        runs: list[list[np.ndarray]] = [[] for _ in range(self._rows)]
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            ids = np.concatenate([prompt.ids, completion.ids])
            runs[row].append(with_context_marked(ids, np.arange(len(ids)) >= len(prompt.ids)))
            batch.sampler_log_probs[row, len(prompt.ids) - 1 : len(ids) - 1] = completion.log_probs
            if completion.experts is not None:
                batch.sampled_experts[row, : len(ids) - 1] = completion.experts
            batch.lengths[row], batch.is_cut[row] = len(completion.ids), not completion.has_ended
        batch.advantages[: len(totals)] = advantages(totals.reshape(-1, self._size)).ravel()
        for name, own in zip(self._config.rl.reward_functions, rewards.T, strict=True):
            batch.rewards[name][: len(own)] = own
        batch = batch._replace(rows=packing.pack(runs, self._config.batch.max_target_length))
        return jax.tree.map(_on_devices, batch, self._declared)

    def _rewards(self, prompts: list[Prompt], texts: list[str], ended: list[bool]) -> np.ndarray:
        """Each host scores whole groups, and all then use those scores, also of a function that is not repeatable."""
        groups = np.arange(len(texts)).reshape(-1, self._size)
        own = groups[jax.process_index() :: jax.process_count()].ravel().tolist()
        rewards = np.zeros((len(texts), len(self._config.rl.reward_functions)))

        def score() -> None:
            fields = ([x.text for x in prompts], texts, ended, [x.columns for x in prompts])
            if own:
                rewards[own] = self._score(*([field[row] for row in own] for field in fields))  # type: ignore[arg-type]

        hosts.after_long_work(score)
        # The scores travel as pairs of int32, since JAX would round a float64.
        return np.array(multihost_utils.process_allgather(rewards.view(np.int32))).view(np.float64).sum(axis=0)

    def keep(self, by_token: jax.Array) -> None:
        """Takes the trainer's log-probabilities from a step, as the old ones for the later uses of that batch."""
        assert self._batch is not None
        self._batch = self._batch._replace(
            old_log_probs=jax.device_put(by_token, self._declared.old_log_probs.sharding)
        )

    def position(self) -> dict[str, Any]:
        return self._dataset.position(self._progress) | {"uses_left": self._uses_left}

    def unfinished_batch(self) -> Rollouts | None:
        """The weights that sampled it are gone, so a checkpoint must hold it."""
        return self._batch if self._uses_left else None

    def go_on_with(self, batch: Rollouts, position: dict[str, Any]) -> None:
        self._batch, self._uses_left = batch, position["uses_left"]

    def close(self) -> None:
        """It reads nothing in the background."""


def _on_devices(whole: np.ndarray, declared: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.make_array_from_callback(declared.shape, declared.sharding, whole.reshape(declared.shape).__getitem__)


def _shown(prompts: list[Prompt], texts: list[str], rewards: np.ndarray, size: int) -> str:
    """Gives Markdown for TensorBoard, in which indented lines keep a model's text from being read as markup."""

    def as_code(text: str) -> str:
        return "\n".join(f"    {line}" for line in text.splitlines() or [""])

    parts = []
    for row in range(min(len(texts), _SHOWN_COMPLETIONS)):
        parts += ["**Prompt**", as_code(prompts[row].text)] if row % size == 0 else []
        parts += [f"Reward {rewards[row]:.4g}", as_code(texts[row])]
    return "\n\n".join(parts)
