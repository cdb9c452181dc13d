"""The whole config: its sections, and the sets of keys that other parts ask about."""

import functools
import math
import os
from types import ModuleType
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict

from maxmoe.config.fields import Section
from maxmoe.config.sections import architecture, host, step


class Config(BaseModel):
    """A resolved config. Read any key as an attribute, such as `config.steps`."""

    model_config = ConfigDict(frozen=True)

    run: host.RunConfig
    model: architecture.ModelConfig
    heads: architecture.AttentionConfig
    rope: architecture.RopeConfig
    mlp: architecture.MlpConfig
    moe: architecture.MoeConfig
    dispatch: step.DispatchConfig
    objective: step.ObjectiveConfig
    numerics: step.NumericsConfig
    kernels: step.KernelConfig
    tiles: step.TileConfig
    splash: step.SplashConfig
    compiling: host.CompilingConfig
    memory: step.MemoryConfig
    mesh: step.MeshConfig
    batch: step.BatchConfig
    data: host.DataConfig
    tokenizer: host.TokenizerConfig
    optimizer: step.OptimizerConfig
    schedule: step.ScheduleConfig
    evaluation: host.EvaluationConfig
    checkpoints: host.CheckpointConfig
    reporting: host.ReportingConfig
    hub: host.HubConfig
    sampling: host.SamplingConfig
    launch: host.LaunchConfig

    def __getattr__(self, key: str) -> Any:
        if key not in section_of_key():
            raise AttributeError(f"The config has no key {key}")
        return getattr(getattr(self, section_of_key()[key]), key)

    @property
    def directory(self) -> str:
        """The run's folder."""
        model = os.path.basename(self.hub.hf_model_path.rstrip("/.")) or self.run.model_name
        return os.path.join(os.path.expanduser(self.run.base_output_directory), self.run.run_name or model)

    @property
    def moe_layer_count(self) -> int:
        if self.moe.num_experts == 1:
            return 0
        return self.model.base_num_decoder_layers - self.moe.first_num_dense_layers

    @property
    def step_tokens_per_device(self) -> float:
        batch = self.batch
        return batch.per_device_batch_size * batch.gradient_accumulation_steps * batch.max_target_length

    @property
    def expert_size(self) -> int:
        return self.model.base_mlp_dim if self.moe.base_moe_mlp_dim == -1 else self.moe.base_moe_mlp_dim

    def replace(self, **keys: Any) -> "Config":
        """A copy with other values. Their types are checked, and their combination is not."""
        changed = {}
        for name, section in sections().items():
            if own := {key: value for key, value in keys.items() if section_of_key()[key] == name}:
                changed[name] = section(**dict(getattr(self, name)) | own)
        return self.model_copy(update=changed)

    def to_dict(self) -> dict[str, Any]:
        """Every key but the secrets, with its value as JSON would hold it."""
        return {key: value for section in self.model_dump(mode="json").values() for key, value in section.items()}

    def to_yaml(self) -> str:
        """A file that loads to an equal config."""
        settings = {"override_model_config": True, **self.to_dict()}
        return "".join(f"{key}: {_to_flow_yaml(value)}\n" for key, value in settings.items())


def _to_flow_yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_to_flow_yaml, value))}]"
    if isinstance(value, str):  # Always in quotes, so that no text reads as None.
        return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).strip()
    return yaml.safe_dump(value).splitlines()[0]


@functools.cache
def sections() -> dict[str, type[Section]]:
    return dict(Config.__annotations__)


@functools.cache
def section_of_key() -> dict[str, str]:
    return {key: name for name, section in sections().items() for key in section.model_fields}


def _keys_in(module: ModuleType) -> tuple[str, ...]:
    return tuple(key for key, name in section_of_key().items() if sections()[name].__module__ == module.__name__)


ARCHITECTURE_KEYS = _keys_in(architecture)
# All that a compiled train step depends on.
PROGRAM_KEYS = ("steps", "libtpu_flags", *ARCHITECTURE_KEYS, *_keys_in(step))
