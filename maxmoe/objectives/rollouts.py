"""Makes batches of rollouts: it orders groups of episodes in the order of their prompts, and lays them out as rows."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from maxmoe.data import packing
from maxmoe.data.dataset import Progress
from maxmoe.data.prompt_dataset import PromptDataset
from maxmoe.data.records.documents import with_context_marked
from maxmoe.generation.engine.request import Strategy
from maxmoe.objectives.feed import ReadAheadSource
from maxmoe.objectives.objective import Present
from maxmoe.rl.episode import Episode, summary_of
from maxmoe.rl.policy import Policy
from maxmoe.rl.rewards import advantages
from maxmoe.rl.rounds import Order


class Rollouts(NamedTuple):
    """A batch in which each row is one episode. Only the tokens that the model has sampled are in the loss."""

    rows: Any
    sampler_log_probs: Any  # By token.
    old_log_probs: Any  # The trainer's, by token, from the batch's first use. Until then they are NaN.
    sampled_experts: Any  # As [length, MoE layers, top-k] in each row. A dense model has None.
    advantages: Any  # This and the rest have one value for each row.
    rewards: Any  # By the name of the function or the environment, with NaN where it gave none.
    lengths: Any  # The model's own tokens. A row of padding has 0.
    is_cut: Any


class _Group(NamedTuple):
    episodes: list[Episode]
    progress: Progress  # The place in the data after its prompt.

    @property
    def has_advantages(self) -> bool:
        return len({x.reward for x in self.episodes if not math.isnan(x.reward)}) > 1


class RolloutSource(ReadAheadSource):
    """The `BatchSource` of an objective that trains on rollouts.

    A batch takes the groups in the order of their prompts, however long each has taken, so that none drifts towards
    short episodes. The position is that after the last group taken: a resumed run plays again those that ran ahead.
    Where sampler and trainer take turns, a batch depends on the weights, `decode_seed` and the position alone.
    """

    def __init__(
        self,
        policy: Policy,
        dataset: PromptDataset,
        columns: list[str],
        declared: Rollouts,
        position: dict[str, Any] | None,
        present: Callable[[], Present],
    ) -> None:
        settings = policy.settings
        self._policy = policy
        self._dataset = dataset
        self._columns = columns
        self._declared = declared
        self._present = present
        self._size = settings.completions_per_prompt
        self._uses = settings.uses_per_batch
        self._prompts = declared.lengths.size // self._size
        # Greedy completions of a prompt would all be the same, so that strategy also samples at this temperature.
        self._strategy = Strategy.of(settings.sampling)._replace(
            temperature=settings.sampling.decode_sampling_temperature
        )
        if dataset.is_training:
            policy.epochs_a_step = self._prompts / (self._uses * sum(part.passage_count for part in dataset.parts))
        self._most_replaced = settings.rollouts.max_replaced_groups * settings.rl.use_grpo
        self._progress = dataset.progress(position)
        self._under_way: deque[tuple[int, list[Progress]]] = deque()  # Each round's number, and its groups' places.
        self._played: deque[_Group] = deque()
        self._reported: dict[str, float] = {}
        super().__init__(dataset.prompts(position, 1))

    @property
    def _ordered(self) -> int:
        """Counts the groups that have been started, and that no batch has taken."""
        return len(self._played) + sum(len(places) for _, places in self._under_way)

    @property
    def has_data(self) -> bool:
        return bool(self._ordered) or super().has_data

    def take(self) -> Rollouts:
        """Makes the next batch. If the user's code fails or is interrupted, all hosts raise, and the position stays."""
        step, _, model = self._present()
        self._policy.follow(model, step)
        self._reported = {"rollouts/reward_timeouts": 0}
        kept: list[_Group] = []
        replaced: list[_Group] = []
        while len(kept) < self._prompts and self.has_data:
            self._order(self._prompts - len(kept), next_batch_step=step + self._uses)
            group = self._next_group()
            may_be_replaced = len(replaced) < self._most_replaced and self.has_data
            (replaced if may_be_replaced and not group.has_advantages else kept).append(group)
        self._policy.make_way()
        self._progress = kept[-1].progress
        episodes = [episode for group in kept for episode in group.episodes]
        self.metrics = self._metrics_of(episodes, [x for group in replaced for x in group.episodes], step)
        return jax.tree.map(_on_devices, self._laid_out(episodes), self._declared)

    def between_uses(self, uses_left: int) -> None:
        """Lets the sampler take each update's weights, and run ahead, while one batch serves several steps."""
        step, _, model = self._present()
        if self._batches_ahead(step + uses_left):
            self._policy.follow(model, step)
            self._order(0, next_batch_step=step + uses_left)
            self._policy.make_way()

    def _batches_ahead(self, next_batch_step: int) -> int:
        """Counts the later batches that may start now: those that the run will reach within `off_policy_steps`."""
        if not self._dataset.is_training:
            return 0
        step, end_step, _ = self._present()
        last = min(step + self._policy.settings.rollouts.off_policy_steps, end_step - 1)
        return len(range(next_batch_step, last + 1, self._uses))

    def _order(self, missing: int, next_batch_step: int) -> None:
        """Starts the groups that the present batch still lacks, and then a round for each batch that may run ahead.

        A group that is replaced only brings the later ones forward, so none gets staler than was planned.
        """
        if self._played and missing:  # So that replacements are ordered together.
            return
        for batches in range(self._batches_ahead(next_batch_step) + 1):
            records: list[Any] = []
            while self._ordered + len(records) < missing + batches * self._prompts and super().has_data:
                records.append(self._next)
                self._read_ahead()
            if records:
                places = [progress for _, progress in records]
                seed = [self._policy.settings.sampling.decode_seed, int(self._dataset.is_training)]
                prompts = [prompt for (prompt,), _ in records]
                state = self._policy.trainer_state(*self._present()[:2])
                order = Order(prompts, self._size, self._strategy, seed, places[0].rows, self._columns, state)
                self._under_way.append((self._policy.start(order), places))

    def _next_group(self) -> _Group:
        if not self._played:
            number, places = self._under_way.popleft()
            played = self._policy.finish(number)
            self._played += itertools.starmap(_Group, zip(played.groups, places, strict=True))
            self._reported |= {f"rollouts/{name}": value for name, value in played.metrics.items()}
            self._reported["rollouts/reward_timeouts"] += len(played.hung)
        return self._played.popleft()

    def _metrics_of(self, episodes: list[Episode], replaced: list[Episode], step: int) -> dict[str, Any]:
        settings = self._policy.settings
        metrics: dict[str, Any] = self._reported | {
            "learning/turns": summary_of(episodes)["turns"],
            "learning/staleness": max(step - x.first_step for x in episodes),
        }
        if calls := sum(x.tool_calls for x in episodes):
            metrics["rollouts/failed_call_share"] = sum(x.failed_calls for x in episodes) / calls
        if settings.episodes.have_turns:
            metrics["rollouts/tool_calls"] = calls / len(episodes)
        if self._most_replaced:
            rewards = np.ma.masked_invalid([x.reward for x in episodes + replaced])
            metrics["rollouts/replaced_groups"] = len(replaced) // self._size
            metrics["rollouts/reward_before_replacing"] = float(np.ma.filled(rewards.mean(), np.nan))
        logged = episodes[: None if settings.episodes.logged_episodes == -1 else settings.episodes.logged_episodes]
        names = settings.episodes.reward_names
        return metrics | {"episodes": [x.as_log(names) | {"staleness": step - x.first_step} for x in logged]}

    def _laid_out(self, episodes: list[Episode]) -> Rollouts:
        """Gives each episode a row, which holds exactly the ids that the sampler saw and chose."""
        rows = self._declared.lengths.size
        batch = jax.tree.map(lambda x: np.zeros((rows, *x.shape[2:]), x.dtype), self._declared)
        batch.old_log_probs.fill(np.nan)
        runs: list[list[np.ndarray]] = [[] for _ in range(rows)]
        for row, episode in enumerate(episodes):
            for name, reward in zip(self._policy.settings.episodes.reward_names, episode.rewards, strict=True):
                batch.rewards[name][row] = reward
            batch.is_cut[row] = episode.is_cut
            if not episode.turns:  # Its prompt alone is longer than a row.
                continue
            runs[row].append(with_context_marked(np.array(episode.ids), np.array(episode.is_sampled)))
            batch.sampler_log_probs[row, np.flatnonzero(episode.is_sampled[1:])] = episode.log_probs
            if episode.experts is not None:
                batch.sampled_experts[row, : len(episode.ids) - 1] = episode.experts
            batch.lengths[row] = len(episode.log_probs)
        rewards_PG = np.reshape([x.reward for x in episodes], (-1, self._size))
        batch.advantages[: len(episodes)] = advantages(rewards_PG, self._policy.settings.rollouts.scale_rewards).ravel()
        return batch._replace(rows=packing.pack(runs, batch.old_log_probs.shape[1]))

    def position(self) -> dict[str, Any]:
        return self._dataset.position(self._progress)

    def close(self) -> None:
        """Does nothing, since the policy ends any rounds that have run ahead."""


def _on_devices(whole: np.ndarray, declared: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.make_array_from_callback(declared.shape, declared.sharding, whole.reshape(declared.shape).__getitem__)
