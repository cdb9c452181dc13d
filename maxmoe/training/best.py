"""Follows one held-out metric, to keep the best checkpoint and to stop when it no longer improves."""

import logging
from collections.abc import Sequence
from typing import Any

from maxmoe.checkpoint.storage.ranking import Ranking
from maxmoe.config.sections.host import EvaluationConfig
from maxmoe.io.errors import InputError
from maxmoe.parallel.process import hosts

logger = logging.getLogger(__name__)

_LOSS = "avg_loss"


def watched_metric(config: EvaluationConfig, of_answers: Sequence[str]) -> str:
    """Gives the full name of `metric_for_best_model`, which may be spelt as in transformers, or refuses it."""
    name = config.metric_for_best_model.removeprefix("eval/").removeprefix("eval_")
    name = _LOSS if name in ("", "loss") else name
    if name != _LOSS and name not in of_answers:
        hint = "" if of_answers else " Name reward_functions to score generated answers too."
        raise InputError(
            f"metric_for_best_model={config.metric_for_best_model} is none of this run's held-out metrics, which are: "
            f"{', '.join(['loss', *of_answers])}.{hint}"
        )
    return f"eval/{name}"


class BestStep:
    """The ranking of a run that has finished `step` steps. It forgets later ones, which will be evaluated again."""

    def __init__(self, config: EvaluationConfig, metric: str, directory: str, step: int) -> None:
        self._patience = config.early_stopping_patience
        self._directory = directory
        is_loss = metric == f"eval/{_LOSS}"
        self._ranking = Ranking(metric, not is_loss if config.greater_is_better is None else config.greater_is_better)
        saved = hosts.on_every_host(lambda: Ranking.read(directory) if step else None)
        if saved and (saved.metric, saved.greater_is_better) == (metric, self._ranking.greater_is_better):
            self._ranking.values = {earlier: value for earlier, value in saved.values.items() if earlier <= step}
        elif saved:
            logger.info("The best checkpoint is now chosen by %s, from this step on.", metric)

    @property
    def step(self) -> int | None:
        return self._ranking.best_step()

    @property
    def has_stalled(self) -> bool:
        return 0 < self._patience <= self._ranking.evaluations_since_best

    def add(self, step: int, scalars: dict[str, Any]) -> None:
        self._ranking.values[step] = scalars[self._ranking.metric]
        hosts.on_first_host(lambda: self._ranking.write(self._directory))

    def log(self) -> None:
        ranking = self._ranking
        if self.has_stalled:
            count = ranking.evaluations_since_best
            logger.info("Stopped early: %s has not improved in the last %d evaluations.", ranking.metric, count)
        if self.step is not None:
            value = ranking.values[self.step]
            logger.info(
                "Best:    %s=%.4g after %d steps, which is checkpoint_step=best", ranking.metric, value, self.step
            )
