"""The group that describes a text generator."""

from maxmoe.config.groups.weights import WeightSettings
from maxmoe.config.sections import host


class GenerationSettings(WeightSettings):
    """A model and its weights, with the keys that say how text is generated from it."""

    sampling: host.SamplingConfig
