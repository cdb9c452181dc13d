"""The group that says where a model's weights are."""

import os
from typing import Any

from maxmoe.config.groups.data import TokenizerSettings
from maxmoe.config.groups.model import ModelSettings
from maxmoe.config.sections import host

# A config in which one of these was set describes a training run, and not just a model. The first say what it learns.
TRAINING_TASK_KEYS = (
    *("grain_train_files", "hf_train_files", "use_dpo", "use_grpo"),
    *("teacher_overrides", "trainable_parameters_mask"),
)
TRAINING_KEYS = (*TRAINING_TASK_KEYS, "steps", "num_epoch", "learning_rate")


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


def may_train_on_chat(keys: dict[str, Any], tokenizer_type: str) -> bool:
    """Says whether a run with these keys may have taught its model to end a turn with the chat template's token.

    Pairs and prompts may have been messages too. The byte tokenizer's turns end with EOS, so there it does not matter.
    """
    others = () if tokenizer_type == "byte" else ("use_dpo", "use_grpo", "distill_on_policy")
    return any(map(keys.get, ("use_sft", *others)))
