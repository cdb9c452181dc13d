"""The keys of generating during a run: rewards, tools and environments, and the sampler's place."""

from typing import Annotated, Any, Literal

from pydantic import Field

from maxmoe.config.parsing.conditions import WITH_ROLLOUTS, Applies, needs
from maxmoe.config.parsing.fields import Count, Names, Positive, PositiveOrUnset, Seconds, Section, at_most


def _has_prompts(config: Any) -> bool:
    return config.use_sft or config.use_dpo or bool(config.eval_prompts_file)


# A run that trains on rollouts generates in each step, and one with held-out prompts can in each evaluation.
GENERATING = Applies(
    lambda config: "eval_interval" if _has_prompts(config) else "use_grpo",
    lambda config: config.trains_on_rollouts or (config.eval_interval > 0 and _has_prompts(config)),
)
SCORING = Applies("reward_functions", lambda config: config.reward_functions or config.environment)
WITH_TURNS = Applies("environment", lambda config: config.episodes.have_turns)
Axis = Annotated[PositiveOrUnset, at_most(2**20)]


class EpisodeConfig(Section):
    """The user's code that a model meets while it generates, and that scores what it has written."""

    applies = (GENERATING,)

    reward_functions_path: str
    reward_functions: Names
    reward_functions_take_messages: bool
    reward_num_workers: Annotated[int, Field(ge=-1, le=1024)]
    reward_worker_timeout_seconds: Seconds
    tools_path: str
    tools: Names
    environment_path: str
    environment: str
    max_turns: Annotated[PositiveOrUnset, WITH_TURNS]
    max_concurrency: Annotated[Positive, at_most(4096), WITH_TURNS]
    logged_episodes: Annotated[int, Field(ge=-1), at_most(10**18)]

    @property
    def have_turns(self) -> bool:
        """Whether anything answers the model, so that an episode may have several turns."""
        return bool(self.tools or self.environment)

    @property
    def reward_names(self) -> tuple[str, ...]:
        """Names the parts of an episode's reward: each function's, and then the environment's."""
        return (*self.reward_functions, *filter(None, [self.environment]))


class RolloutConfig(Section):
    """Where the sampler of rollouts runs, how far ahead of the trainer, and how groups become a batch."""

    applies = (WITH_ROLLOUTS,)

    sampler_devices_fraction: Annotated[float, Field(gt=0, le=1)]
    rollout_data_parallelism: Axis
    rollout_expert_parallelism: Axis
    rollout_tensor_parallelism: Axis
    off_policy_steps: Annotated[Count, at_most(1000)]
    scale_rewards: Annotated[Literal["group", "batch", "none"], needs("use_grpo")]
    max_replaced_groups: Annotated[Count, at_most(10**6), needs("use_grpo")]
