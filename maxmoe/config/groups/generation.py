"""The groups that describe a text generator, and episodes that it plays."""

import math

from maxmoe.config.groups.data import DataSettings
from maxmoe.config.groups.weights import WeightSettings
from maxmoe.config.sections import episodes, host


class GenerationSettings(WeightSettings):
    """A model and its weights, with the keys that say how text is generated from it."""

    sampling: host.SamplingConfig


class EpisodeSettings(GenerationSettings, DataSettings):
    """A text generator with its prompts, the user's code that it meets, and its place among the devices."""

    rollouts: episodes.RolloutConfig

    @property
    def sampler_fraction(self) -> float:
        """The share of the devices that only sample, or 1 if the trainer has them all."""
        return self.rollouts.sampler_devices_fraction if self.trains_on_rollouts else 1

    @property
    def sampler_lag(self) -> int:
        """The most updates by which the sampler's weights may be behind the trainer's."""
        return self.rollouts.off_policy_steps if self.trains_on_rollouts else 0

    @property
    def batches_in_sampler(self) -> int:
        """The most batches whose episodes are under way at once."""
        return 1 + math.ceil(self.rollouts.off_policy_steps / self.uses_per_batch)
