"""The groups that describe a tokenizer and a data set."""

from maxmoe.config.groups.group import Group
from maxmoe.config.sections import architecture, host
from maxmoe.io.hub import ModelFolder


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
