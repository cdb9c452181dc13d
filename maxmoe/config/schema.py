"""The whole config: its sections, and the sets of keys that other parts ask about."""

import functools
import os
from types import ModuleType
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError

from maxmoe.config import yaml_text
from maxmoe.config.fields import Section, faults_by_key
from maxmoe.config.layer_plan import LayerPlan, plan_layers
from maxmoe.config.origins import Origin
from maxmoe.config.sections import architecture, host, step, tuning
from maxmoe.errors import InputError, did_you_mean
from maxmoe.hub import ModelFolder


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
    lora: tuning.LoraConfig
    dpo: tuning.DpoConfig
    rl: tuning.GrpoConfig
    numerics: step.NumericsConfig
    kernels: step.KernelConfig
    tiles: step.TileConfig
    splash: step.SplashConfig
    compiling: host.CompilingConfig
    memory: step.MemoryConfig
    mesh: step.MeshConfig
    pipeline: step.PipelineConfig
    batch: step.BatchConfig
    rampup: host.RampupConfig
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

    _origins: dict[str, Origin] = PrivateAttr(default_factory=dict)

    def __eq__(self, other: object) -> bool:
        """Two configs are equal if their values are, wherever those came from."""
        return isinstance(other, Config) and dict(self) == dict(other)

    def __hash__(self) -> int:
        return hash(tuple(dict(self).values()))

    def origin(self, key: str) -> Origin:
        """Says who set a key."""
        return self._origins.get(key, Origin.DEFAULT)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):  # This is how pydantic serves a private attribute.
            return super().__getattr__(key)  # type: ignore[misc]
        if key not in section_of_key():
            raise AttributeError(f"The config has no key {key}")
        return getattr(getattr(self, section_of_key()[key]), key)

    @property
    def directory(self) -> str:
        """The folder that holds all that the run writes."""
        run = self.run
        return run_directory(run.base_output_directory, run.run_name, self.hub.hf_model_path, run.model_name)

    @property
    def model_folder(self) -> ModelFolder:
        return ModelFolder(self.hub.hf_model_path, self.hub.hf_access_token, self.hub.hf_revision)

    @property
    def tokenizer_folder(self) -> ModelFolder:
        """The folder or hub id of `tokenizer_path`, or else the model's own."""
        if not self.tokenizer.tokenizer_path:
            return self.model_folder
        return ModelFolder(self.tokenizer.tokenizer_path, self.hub.hf_access_token, self.tokenizer.tokenizer_revision)

    @property
    def layer_plan(self) -> LayerPlan:
        depths = self.objective.mtp_num_layers
        return plan_layers(self.model.base_num_decoder_layers, depths, self.heads, self.rope, self.moe)

    @property
    def moe_layer_count(self) -> int:
        return sum(map(self.moe.has_experts, range(self.model.base_num_decoder_layers)))

    @property
    def step_tokens_per_device(self) -> float:
        batch = self.batch
        return batch.per_device_batch_size * batch.gradient_accumulation_steps * batch.max_target_length

    @property
    def expert_size(self) -> int:
        return self.model.base_mlp_dim if self.moe.base_moe_mlp_dim == -1 else self.moe.base_moe_mlp_dim

    def replace(self, **keys: Any) -> Self:
        """Gives a copy with a user's changes. A loaded config also renews the defaults that follow from them."""
        return self._with(keys, Origin.KEYWORD)

    def with_values(self, **keys: Any) -> Self:
        """Gives a copy in which only these keys differ. It reads no file, and logs nothing.

        Their combination is checked when a model is built from the copy.
        """
        return self._with(keys, Origin.PROGRAM)

    def _with(self, keys: dict[str, Any], origin: Origin) -> Self:
        unknown = [key for key in keys if key not in section_of_key()]
        problems = [f"{key}: unknown key.{did_you_mean(key, section_of_key())}" for key in unknown]
        changed = {}
        for name, section in sections().items():
            if own := {key: value for key, value in keys.items() if section_of_key().get(key) == name}:
                try:
                    changed[name] = section(**dict(getattr(self, name)) | own)
                except ValidationError as error:
                    problems += [f"{key} (keyword argument): {fault}." for key, fault in faults_by_key(error).items()]
        if problems:
            raise config_error(problems)
        copy = self.model_copy(update=changed)
        copy._origins = self._origins | dict.fromkeys(keys, origin)
        return copy

    def to_dict(self) -> dict[str, Any]:
        """Gives every key but the secrets, with its value as JSON would hold it."""
        return {key: value for section in self.model_dump(mode="json").values() for key, value in section.items()}

    def to_yaml(self) -> str:
        """Writes a file that loads to an equal config."""
        settings = {"override_model_config": True, **self.to_dict()}
        return yaml_text.dump({key: _as_written(value) for key, value in settings.items()})


def _as_written(value: Any) -> Any:
    """Text is always in quotes, so that none reads as None, and each key has one line."""
    if isinstance(value, list):
        return tuple(map(_as_written, value))
    if isinstance(value, dict):
        return {yaml_text.Quoted(name): _as_written(item) for name, item in value.items()}
    return yaml_text.Quoted(value) if isinstance(value, str) else value


def run_directory(base_output_directory: str, run_name: str, hf_model_path: str, model_name: str) -> str:
    model = os.path.basename(hf_model_path.rstrip("/.")) or model_name
    return os.path.join(os.path.expanduser(base_output_directory), run_name or model)


def config_error(problems: list[str]) -> InputError:
    heading = "The config has a problem:" if len(problems) == 1 else f"The config has {len(problems)} problems:"
    return InputError("\n  - ".join([heading, *problems]))


@functools.cache
def sections() -> dict[str, type[Section]]:
    return {name: kind for name, kind in Config.__annotations__.items() if name in Config.model_fields}


@functools.cache
def section_of_key() -> dict[str, str]:
    return {key: name for name, section in sections().items() for key in section.model_fields}


def _keys_in(module: ModuleType) -> tuple[str, ...]:
    return tuple(key for key, name in section_of_key().items() if sections()[name].__module__ == module.__name__)


ARCHITECTURE_KEYS = _keys_in(architecture)
# All that a compiled train step depends on.
PROGRAM_KEYS = (
    *("steps", "libtpu_flags", "xla_flags", *ARCHITECTURE_KEYS, *_keys_in(step)),
    *(key for key in _keys_in(tuning) if key not in tuning.HOST_KEYS),
)
