"""Defines what a run trains for. Each objective declares its batch, its data, its loss and its metrics."""

from maxmoe.config.schema import Config
from maxmoe.io.errors import InputError
from maxmoe.objectives.distillation import Distillation, OnPolicyDistillation
from maxmoe.objectives.dpo import Dpo
from maxmoe.objectives.grpo import Grpo
from maxmoe.objectives.next_token import NextToken
from maxmoe.objectives.objective import Objective

# A run takes the first that applies to its config. The last applies to every config.
OBJECTIVES: list[type[Objective]] = [Dpo, Grpo, OnPolicyDistillation, Distillation, NextToken]


def choose_objective(config: Config) -> Objective:
    """Returns the objective that the config asks for."""
    return next(kind for kind in OBJECTIVES if kind.applies_to(config))(config)


def check_user_objective(objective: Objective, config: Config) -> None:
    """Refuses an objective of the user's that was made for another config, or that would ignore the config's."""
    theirs = objective.config.to_dict()
    if changed := [key for key, value in config.to_dict().items() if theirs[key] != value]:
        raise InputError(
            f"The objective was made with another config, which differs in {', '.join(changed)}. Pass its class."
        )
    if (switch := choose_objective(config).switch) and type(objective).loss is NextToken.loss:
        raise InputError(f"The next-token loss of {type(objective).__name__} would take the place of {switch}.")
