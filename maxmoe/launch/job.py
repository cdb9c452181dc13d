"""What every launcher sends: a name, and the user's config as text that no shell or manifest can misread."""

import hashlib
import json
import os
import re
import shlex
from typing import Any, NamedTuple

from maxmoe.config.origins import Origin
from maxmoe.config.schema import Config
from maxmoe.config.sections.host import LaunchConfig

CONFIG_FILE = "config.yml"
_SAVED_FILE = "saved.yml"
_LONGEST_NAME = 40  # xpk's limit.
_FOR_THIS_HOST = {*LaunchConfig.model_fields, "compile_topology", "compile_topology_num_slices"}
# On a command line these mean more than in a file: they choose the weights, or turn a file's data off.
_STAY_ON_THE_LINE = (
    *("load_full_state_path", "load_parameters_path", "hf_model_path", "lora_restore_path"),
    *("run_name", "checkpoint_step", "dataset_type"),
)
_PLAIN = re.compile(r"[\w ./:,;=+*@-]", re.ASCII)


class JobConfig(NamedTuple):
    """A config as a job receives it. Each key comes from the same kind of place as it did for `submit`.

    So the job tells the user's choices from defaults as a run on this host would, and derives the defaults itself.
    """

    files: dict[str, list[str]]  # The lines of each file, by name. The job's command names CONFIG_FILE.
    arguments: list[str]  # The key=value words after it.


def workload_name(config: Config) -> str:
    """The run's name if Kubernetes allows it. Otherwise a likeness of it, which no other run's name gives."""
    name, command = config.run.run_name or os.path.basename(config.directory), config.launch.submit_command
    name += "" if command == "train" else f"-{command}"  # It may run beside the run's own job.
    if re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name) and len(name) <= _LONGEST_NAME:
        return name
    likeness = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    likeness = likeness if likeness[:1].isalpha() else f"run-{likeness}"
    return f"{likeness[: _LONGEST_NAME - 7].rstrip('-')}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def job_config(config: Config) -> JobConfig:
    """Gives the keys that were set, less those about the launch, and less any secret."""
    kept_here = _FOR_THIS_HOST | ({"report_file"} if config.launch.submit_command == "train" else set())
    settings = {key: value for key, value in config.to_dict().items() if key not in kept_here}
    # A saved config's metrics_file is renamed for a new run, which the job cannot derive again.
    given = [key for key in settings if config.origin(key) is not Origin.DEFAULT or key == "metrics_file"]
    chosen = [key for key in given if config.origin(key) not in (Origin.DEFAULT, Origin.SAVED_CONFIG)]

    def lines(keys: list[str]) -> list[str]:
        return ["override_model_config: true", *(f"{key}: {_as_yaml(settings[key])}" for key in keys)]

    files = {CONFIG_FILE: lines(chosen)}
    if any(config.origin(key) is Origin.SAVED_CONFIG for key in given):
        files = {_SAVED_FILE: lines(given), CONFIG_FILE: [f"base_config: {_SAVED_FILE}", *lines(chosen)]}
    return JobConfig(files, [f"{key}={settings[key]}" for key in _STAY_ON_THE_LINE if config.origin(key).is_direct])


def _as_yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    if isinstance(value, dict):  # A mapping may be given as text, in which its braces can be escaped.
        return _as_yaml(json.dumps(value, ensure_ascii=False))
    if not isinstance(value, str):
        return str(value)
    escapes = (x if _PLAIN.match(x) else f"\\x{ord(x):02x}" if ord(x) < 256 else f"\\U{ord(x):08x}" for x in value)
    return f'"{"".join(escapes)}"'


def _as_shell_word(word: str) -> str:
    """xpk and Kubernetes expand some characters even inside quotes, so bash gets those as escapes."""
    escaped = "".join(chr(byte) if _PLAIN.match(chr(byte)) else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return shlex.quote(word) if escaped == word else f"$'{escaped}'"


def job_module(config: Config) -> str:
    return f"maxmoe.{config.launch.submit_command}"


def container_command(config: Config) -> str:
    """Gives one line for bash. It ends in exec, so that SIGTERM reaches the trainer itself."""
    files, arguments = job_config(config)
    writes = [f'''printf '%s\\n' {shlex.join(lines)} > "$folder/{name}"''' for name, lines in files.items()]
    start = [f'exec python -m {job_module(config)} "$folder/{CONFIG_FILE}"', *map(_as_shell_word, arguments)]
    return " && ".join(["folder=$(mktemp -d)", *writes, " ".join(start)])
