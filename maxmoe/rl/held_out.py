"""Generates answers to held-out prompts, and gives their mean reward and pass@k."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from maxmoe.data.cache.indexing import Hosts
from maxmoe.data.dataset import Dataset
from maxmoe.data.prompt_dataset import PromptDataset
from maxmoe.generation.engine.request import Strategy
from maxmoe.io.errors import InputError
from maxmoe.model.decoder import Decoder
from maxmoe.rl.episode import Episode, summary_of
from maxmoe.rl.policy import Policy
from maxmoe.rl.reward_arguments import TrainerState
from maxmoe.rl.rounds import Order

_FEWEST_IN_ROUND = 128  # A round has at least this many episodes, however small a batch is, to keep the engine busy.
_ROUNDS_AT_ONCE = 2


class SetAnswers(NamedTuple):
    """The result on one set of prompts."""

    name: str
    scored: int  # This many answers have a reward.
    figures: dict[str, float]  # By the names of `HeldOutAnswers.metric_names`.


class Answers(NamedTuple):
    """The result on all held-out prompts."""

    sets: list[SetAnswers]
    figures: dict[str, float]
    episodes: list[dict[str, Any]]  # The first `logged_episodes`, as `Episode.as_log` gives them.


def pass_at(k: int, answers: int, passed: int) -> float:
    """Estimates without bias the chance that one of k answers passes, from more of them (arXiv:2107.03374)."""
    return 1 - math.comb(answers - passed, k) / math.comb(answers, k)


class HeldOutAnswers:
    """A run's held-out prompts. `rows` is the size of a batch, by which `eval_steps` counts.

    `opened` is the run's evaluation set, which serves if it holds prompts already.
    """

    def __init__(self, policy: Policy, rows: int, hosts: Hosts, opened: Dataset | None = None) -> None:
        settings = policy.settings
        evaluation = settings.evaluation
        self._policy = policy
        self._evaluation = evaluation
        self._episodes = settings.episodes
        self._seed = [settings.sampling.decode_seed, 0]
        by_default = settings.completions_per_prompt if policy.rows else 1
        self._size = by_default if evaluation.num_generations_eval == -1 else evaluation.num_generations_eval
        self._strategy = Strategy.of(settings.sampling)
        if self._size > 1:  # Greedy answers would all be the same.
            self._strategy = self._strategy._replace(temperature=settings.sampling.decode_sampling_temperature)
        self._most_prompts = None if evaluation.eval_steps == -1 else evaluation.eval_steps * max(rows // self._size, 1)
        self._round_prompts = math.ceil(max(rows, _FEWEST_IN_ROUND) / self._size)

        policy.check_code()
        if file := evaluation.eval_prompts_file:
            plain = {"use_sft": False, "use_dpo": False, "eval_data_columns": "prompt", "grain_file_type": ""}
            is_chat = settings.data.use_sft or settings.sampling.use_chat_template
            settings = settings.with_values(
                **plain, dataset_type="grain", grain_eval_files=file, use_chat_template=is_chat
            )
        if file or not isinstance(opened, PromptDataset):
            opened = PromptDataset(settings, rows, False, hosts)
        self._sets: dict[str, Any] = opened.sets()
        self._columns = policy.find_columns(opened)

    @property
    def metric_names(self) -> list[str]:
        rewards = [f"reward_{name}" for name in self._episodes.reward_names]
        return ["reward", *rewards, *(f"pass@{k}" for k in self._ks), "completion_length", "turns", "cut_share"]

    @property
    def _ks(self) -> list[int]:
        return sorted({*(1 << power for power in range(self._size.bit_length())), self._size})

    def score_model(self, model: Decoder, step: int, end_step: int) -> Answers:
        """Scores a trainer's weights, and then gives it the devices back."""
        self._policy.follow(model, step)
        answers = self.score(self._policy.trainer_state(step, end_step))
        self._policy.make_way()
        return answers

    def score(self, state: TrainerState) -> Answers:
        """Plays all sets with the policy's present weights. Each evaluation draws the same noise."""
        logged = self._episodes.logged_episodes
        shown: list[dict[str, Any]] = []
        sets = []
        of_all_sets: list[_Group] = []
        for name, dataset in self._sets.items():
            groups = []
            for episodes in self._play(dataset, state):
                room = len(episodes) if logged == -1 else max(logged - len(shown), 0)
                shown += [episode.as_log(self._episodes.reward_names) for episode in episodes[:room]]
                groups.append(_Group.of(episodes))
            scored = sum(int(np.isfinite(group.rewards[:, 0]).sum()) for group in groups)
            if not scored:
                raise InputError(f"No answer to the held-out prompts of {name} has a reward.")
            sets.append(SetAnswers(name, scored, self._figures(groups)))
            of_all_sets += groups
        return Answers(sets, self._figures(of_all_sets), shown)

    def _play(self, dataset: PromptDataset, state: TrainerState) -> Iterator[list[Episode]]:
        unread = itertools.islice((x for (x,), _ in dataset.prompts(None, 1)), self._most_prompts)
        under_way: deque[int] = deque()
        for first in itertools.count(0, self._round_prompts):
            if prompts := list(itertools.islice(unread, self._round_prompts)):
                order = Order(prompts, self._size, self._strategy, self._seed, first, self._columns, state)
                under_way.append(self._policy.start(order))
            if not under_way:
                return
            if not prompts or len(under_way) == _ROUNDS_AT_ONCE:
                yield from self._policy.finish(under_way.popleft()).groups

    def _figures(self, groups: list["_Group"]) -> dict[str, float]:
        """Each reward's mean is over the answers that have one. For pass@k, an answer without one has failed."""
        rewards = np.ma.masked_invalid(np.concatenate([group.rewards for group in groups])).mean(axis=0).filled(np.nan)
        totals = [group.rewards[:, 0] for group in groups if np.isfinite(group.rewards[:, 0]).any()]
        # A sum of fractions that should reach the threshold may fall short by rounding.
        passed = [int(np.sum(x >= self._evaluation.pass_threshold - 1e-9)) for x in totals]
        passes = [np.mean([pass_at(k, self._size, count) for count in passed]) for k in self._ks]
        summary = np.mean([list(group.summary.values()) for group in groups], axis=0)
        return dict(zip(self.metric_names, map(float, [*rewards, *passes, *summary]), strict=True))


class _Group(NamedTuple):
    """What is kept of one prompt's episodes."""

    rewards: np.ndarray  # As [episodes, 1 + functions], with the sum first.
    summary: dict[str, float]

    @classmethod
    def of(cls, episodes: list[Episode]) -> "_Group":
        return cls(np.array([[x.reward, *x.rewards] for x in episodes]), summary_of(episodes))
