"""The whole config: its sections, and the sets of keys that other parts ask about."""

from types import ModuleType
from typing import Any, Self

from maxmoe.config.groups.generation import EpisodeSettings
from maxmoe.config.groups.model import ARCHITECTURE_KEYS
from maxmoe.config.origins import Origin
from maxmoe.config.parsing import yaml_text
from maxmoe.config.sections import host, step, tuning


class Config(EpisodeSettings):
    """A resolved config, with every section. Read any key as an attribute, such as `config.steps`."""

    optimizer: step.OptimizerConfig
    compiling: host.CompilingConfig
    rampup: host.RampupConfig
    schedule: step.ScheduleConfig
    evaluation: host.EvaluationConfig
    reporting: host.ReportingConfig
    serving: host.ServingConfig
    pruning: host.PruningConfig
    launch: host.LaunchConfig

    @property
    def step_tokens_per_device(self) -> float:
        batch = self.batch
        return batch.per_device_batch_size * batch.gradient_accumulation_steps * batch.max_target_length

    def replace(self, **keys: Any) -> Self:
        """Gives a copy with a user's changes. A loaded config also renews the defaults that follow from them."""
        return self._with(keys, Origin.KEYWORD)

    def of_another_model(self, **keys: Any) -> Self:
        """Gives the config that has only these keys above the defaults that follow from them."""
        raise NotImplementedError("Only a config from load_config can find another model's files.")

    def to_yaml(self) -> str:
        """Writes a file that loads to an equal config."""
        settings = {"override_model_config": True, **self.to_dict()}
        return yaml_text.dump({key: _as_written(value) for key, value in settings.items()})


def _as_written(value: Any) -> Any:
    """Prepares a value for YAML. Text goes in quotes, so that none reads as None, and a list stays on one line."""
    if isinstance(value, list):
        return tuple(map(_as_written, value))
    if isinstance(value, dict):
        return {yaml_text.Quoted(name): _as_written(item) for name, item in value.items()}
    return yaml_text.Quoted(value) if isinstance(value, str) else value


def _keys_in(module: ModuleType) -> tuple[str, ...]:
    sections = [section for section in Config.sections().values() if section.__module__ == module.__name__]
    return tuple(key for section in sections for key in section.model_fields)


# Only the host reads these, though their sections describe the step.
_HOST_KEYS = ("kernel_check", "lora_restore_path", "teacher_overrides")
# A compiled train step depends on these keys, and on no others.
PROGRAM_KEYS = (
    *("steps", "libtpu_flags", "xla_flags", "reward_functions", "environment", *ARCHITECTURE_KEYS),
    *(key for key in (*_keys_in(step), *_keys_in(tuning)) if key not in _HOST_KEYS),
)
