"""A round is some groups of episodes that are started together, and scored together once all have ended."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from maxmoe.data.encoding.prompts import Prompt
from maxmoe.generation.engine.request import Strategy
from maxmoe.parallel.process import hosts
from maxmoe.rl.calls import Call
from maxmoe.rl.episode import Episode
from maxmoe.rl.play import Player, Rules, Seat, Steps
from maxmoe.rl.reward_arguments import TrainerState
from maxmoe.rl.scoring import Scorer, Scores


class Order(NamedTuple):
    """The request for a round."""

    prompts: list[Prompt]
    size: int  # Each prompt gets this many episodes.
    strategy: Strategy
    seed: list[int]
    first_number: int  # With `seed`, each prompt's number in its data seeds its group.
    columns: list[str]  # The reward functions are offered these, even if no record of the round has them.
    state: TrainerState


class Played(NamedTuple):
    """The result of a round."""

    groups: list[list[Episode]]
    metrics: dict[str, float]  # The mean of what the reward functions have reported by `log_metric`.
    hung: list[str]  # For each episode whose scoring was given up, the function that had not returned.


class Round:
    """A round that is under way. Each host runs the tools, environments and reward functions of some of its groups."""

    def __init__(self, order: Order, rules: Rules, scorer: Scorer, weights_step: Callable[[], int]) -> None:
        self._order = order
        self._rules = rules
        self._scorer = scorer
        self._groups = [
            [Player(rules, Episode(prompt), self._seat(number, member), weights_step) for member in range(order.size)]
            for number, prompt in enumerate(order.prompts)
        ]
        self.players = [player for group in self._groups for player in group]
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._hung: list[str] = []

    def _seat(self, group: int, member: int) -> Seat:
        order = self._order
        return Seat(order.strategy, [*order.seed, order.first_number + group], member, group % hosts.count())

    def score(self, host: int) -> Steps:
        """Scores the episodes of one host's groups. One with no token of the model's gets no reward."""
        names = len(self._scorer.names)
        has_environment = bool(self._rules.world.name)
        groups = self._groups[host :: hosts.count()]
        for episode in (player.episode for group in groups for player in group):
            episode.rewards = [math.nan] * names + [episode.environment_reward] * has_environment
        groups = list(filter(None, ([x for x in group if x.episode.turns] for group in groups)))
        if not (groups and names):
            return

        def score() -> list[Scores]:
            has_turns = self._rules.has_turns
            samples = [[x.episode.as_sample(has_turns, x.visit.environment) for x in group] for group in groups]
            return self._scorer.score(
                samples, self._order.columns, self._order.state._replace(is_world_process_zero=not host)
            )

        episodes = (player.episode for group in groups for player in group)
        for scores in map(Scores._make, (yield Call(score, host, (self, host) if self._scorer.worker_count else None))):
            for name, values in scores.metrics.items():
                self._metrics[name] += values
            for row, (rewards, episode) in enumerate(zip(scores.rewards, episodes, strict=False)):
                episode.rewards[:names] = rewards
                episode.notes = {name: values[row] for name, values in scores.columns.items() if row < len(values)}
                if scores.hung:  # A part of its reward would rank it wrongly.
                    episode.rewards = [math.nan] * len(episode.rewards)
                    self._hung.append(scores.hung)

    def result(self) -> Played:
        metrics = {name: float(np.mean(values)) for name, values in self._metrics.items()}
        return Played([[player.episode for player in group] for group in self._groups], metrics, self._hung)
