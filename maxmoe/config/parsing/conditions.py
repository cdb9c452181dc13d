"""Lets a key declare when it applies, so that one which is set to no effect can be named.

A condition goes in the key's annotation, as in `Annotated[int, only("rope_type", "yarn")]`, or in the `applies` of its
section. It is given the whole config.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# The keys that cannot have their values together, and why.
Conflict = tuple[tuple[str, ...], str]


@dataclass(frozen=True)
class Applies:
    """A condition that must hold for a key to have an effect."""

    # The key to name as the reason when the condition fails, or a function of the config that finds that key.
    cause: str | Callable[[Any], str]
    holds: Callable[[Any], Any]

    def cause_in(self, config: Any) -> str:
        return self.cause if isinstance(self.cause, str) else self.cause(config)


def only(key: str, *values: Any) -> Applies:
    """Gives a condition that holds where `key` has one of these values."""
    return Applies(key, lambda config: getattr(config, key) in values)


def unless(key: str, *values: Any) -> Applies:
    """Gives a condition that holds where `key` has none of these values."""
    return Applies(key, lambda config: getattr(config, key) not in values)


def needs(key: str) -> Applies:
    """Gives a condition that holds where `key` is true, or is neither 0 nor empty."""
    return Applies(key, lambda config: getattr(config, key))


def with_mixer(*names: str) -> Applies:
    """Gives a condition that holds where some layer has one of these kinds of mixer."""
    return Applies("attention_type", lambda config: any(name in config.heads.mixers for name in names))


WITH_EXPERTS = Applies(
    lambda config: "num_experts" if config.moe.num_experts == 1 else "first_num_dense_layers",
    lambda config: config.moe_layer_count > 0,
)
WITH_ROLLOUTS = Applies("use_grpo", lambda config: config.trains_on_rollouts)
WITHOUT_ROLLOUTS = Applies(
    lambda config: "use_grpo" if config.use_grpo else "distill_on_policy", lambda config: not config.trains_on_rollouts
)
