"""What a run trains for. Each objective declares its batch, its data, its loss and its metrics."""

from maxmoe.config.schema import Config
from maxmoe.objectives.dpo import Dpo
from maxmoe.objectives.grpo import Grpo
from maxmoe.objectives.next_token import NextToken
from maxmoe.objectives.objective import Objective

# A run takes the first that applies to its config. The last applies to every config.
OBJECTIVES: list[type[Objective]] = [Dpo, Grpo, NextToken]


def choose_objective(config: Config) -> Objective:
    return next(kind for kind in OBJECTIVES if kind.applies_to(config))(config)
