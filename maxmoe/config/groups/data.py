"""The groups that describe a tokenizer and a data set."""

import os
from typing import Literal

from maxmoe.config.groups.group import Group
from maxmoe.config.sections import architecture, episodes, host, step, tuning
from maxmoe.io.hub import ModelFolder

RecordKind = Literal["text", "ids", "messages", "pairs", "prompts"]


class TokenizerSettings(Group):
    """The keys that say where a model's tokenizer is, and how it is used."""

    model: architecture.ModelConfig
    hub: host.HubConfig
    tokenizer: host.TokenizerConfig

    @property
    def model_folder(self) -> ModelFolder:
        return ModelFolder(self.hub.hf_model_path, self.hub.hf_access_token, self.hub.hf_revision)

    @property
    def tokenizer_folder(self) -> ModelFolder:
        """The folder or hub id of `tokenizer_path`, or else the model's own."""
        if not self.tokenizer.tokenizer_path:
            return self.model_folder
        return ModelFolder(self.tokenizer.tokenizer_path, self.hub.hf_access_token, self.tokenizer.tokenizer_revision)


class DataSettings(TokenizerSettings):
    """The keys that decide which rows of token ids a data set gives."""

    data: host.DataConfig
    batch: step.BatchConfig
    sampling: host.SamplingConfig  # It holds the system prompt.
    dpo: tuning.DpoConfig
    rl: tuning.GrpoConfig
    distillation: tuning.DistillationConfig
    episodes: episodes.EpisodeConfig
    evaluation: host.EvaluationConfig
    # These two say where runs write, so that their output is never taken for data.
    run: host.RunConfig
    reporting: host.ReportingConfig

    @property
    def trains_on_rollouts(self) -> bool:
        """Whether the run learns from what its own model writes."""
        distillation = self.distillation
        return self.rl.use_grpo or bool(distillation.teacher_overrides and distillation.distill_on_policy)

    @property
    def learns_from_rewards(self) -> bool:
        """Whether the run learns from the scores of its completions, and not from given tokens."""
        return self.rl.use_grpo

    @property
    def completions_per_prompt(self) -> int:
        return self.rl.num_generations if self.rl.use_grpo else 1

    @property
    def uses_per_batch(self) -> int:
        """The number of steps in a row that a batch of rollouts serves."""
        return self.rl.num_iterations if self.rl.use_grpo else 1

    def record_kind(self, is_training: bool = True) -> RecordKind:
        """Says what each record of the training or the evaluation data holds."""
        data = self.data
        if self.dpo.use_dpo:
            return "pairs"
        if self.trains_on_rollouts and not data.use_sft:
            return "prompts"
        is_tokenized_here = data.tokenize_train_data if is_training else data.tokenize_eval_data
        if not is_tokenized_here and not data.is_built_in:
            return "ids"
        return "messages" if data.use_sft else "text"

    @property
    def index_directory(self) -> str:
        """The folder that caches the token ids of data files."""
        return self.data.data_index_directory or os.path.join(self.run.base_output_directory, "data_index")
