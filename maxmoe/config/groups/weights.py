"""The group that says where a model's weights are."""

import os

from maxmoe.config.groups.data import TokenizerSettings
from maxmoe.config.groups.model import ModelSettings
from maxmoe.config.sections import host


class WeightSettings(ModelSettings, TokenizerSettings):
    """A model and its tokenizer, with the keys that name its weights: a run's folder, a checkpoint or the hub."""

    run: host.RunConfig
    checkpoints: host.CheckpointConfig

    @property
    def directory(self) -> str:
        """The folder that holds all that the run writes."""
        run = self.run
        return run_directory(run.base_output_directory, run.run_name, self.hub.hf_model_path, run.model_name)


def run_directory(base_output_directory: str, run_name: str, hf_model_path: str, model_name: str) -> str:
    """Gives a run's folder. A run without a name is named after its model."""
    model = os.path.basename(hf_model_path.rstrip("/.")) or model_name
    return os.path.join(os.path.expanduser(base_output_directory), run_name or model)
