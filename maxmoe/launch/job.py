"""Turns a config into a job: a name, and the config as text that no shell or manifest can misread."""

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
_LONGEST_NAME = 40  # This is xpk's limit.
_FOR_THIS_HOST = {*LaunchConfig.model_fields, "compile_topology", "compile_topology_num_slices"}
# On a command line these mean more than in a file: they choose the weights, or turn a file's data off.
_STAY_ON_THE_LINE = (
    *("load_full_state_path", "load_parameters_path", "hf_model_path", "lora_restore_path"),
    *("run_name", "checkpoint_step", "dataset_type"),
)
_PLAIN = re.compile(r"[\w ./:,;=+*@-]", re.ASCII)


class Job(NamedTuple):
    """A command and its config, as every launcher sends them. It holds no secret.

    Each key comes from the same kind of place as it did for `submit`. So the job tells the user's choices from defaults
    as a run on this host would, and derives the defaults itself.
    """

    name: str  # It is a valid name in Kubernetes.
    module: str  # The job runs `python -m` on it.
    files: dict[str, list[str]]  # The lines of each file, by name. The job's command names CONFIG_FILE.
    arguments: list[str]  # The key=value words after that name.

    def container_command(self) -> str:
        """Gives one line for bash. It ends in exec, so that SIGTERM reaches the trainer itself."""
        writes = [f'''printf '%s\\n' {shlex.join(lines)} > "$folder/{name}"''' for name, lines in self.files.items()]
        start = [f'exec python -m {self.module} "$folder/{CONFIG_FILE}"', *map(_as_shell_word, self.arguments)]
        return " && ".join(["folder=$(mktemp -d)", *writes, " ".join(start)])


def job_config(config: Config) -> Job:
    """Gives the job of a config. It gets the keys that were set, less those about the launch."""
    command = config.launch.submit_command
    kept_here = _FOR_THIS_HOST | ({"report_file"} if command == "train" else set())
    settings = {key: value for key, value in config.to_dict().items() if key not in kept_here}
    # A saved config's metrics_file is renamed for a new run, which the job cannot derive again.
    given = [key for key in settings if config.origin(key) is not Origin.DEFAULT or key == "metrics_file"]
    chosen = [key for key in given if config.origin(key) not in (Origin.DEFAULT, Origin.SAVED_CONFIG)]

    def lines(keys: list[str]) -> list[str]:
        return ["override_model_config: true", *(f"{key}: {_as_yaml(settings[key])}" for key in keys)]

    files = {CONFIG_FILE: lines(chosen)}
    if any(config.origin(key) is Origin.SAVED_CONFIG for key in given):
        files = {_SAVED_FILE: lines(given), CONFIG_FILE: [f"base_config: {_SAVED_FILE}", *lines(chosen)]}
    arguments = [f"{key}={settings[key]}" for key in _STAY_ON_THE_LINE if config.origin(key).is_direct]
    name = config.run.run_name or os.path.basename(config.directory)
    name += "" if command == "train" else f"-{command}"  # It may run beside the run's training job.
    return Job(_as_kubernetes_name(name), f"maxmoe.{command}", files, arguments)


def _as_kubernetes_name(name: str) -> str:
    """Keeps a name that Kubernetes allows. Any other gets a similar one, which a hash makes unique."""
    if re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name) and len(name) <= _LONGEST_NAME:
        return name
    similar = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    similar = similar if similar[:1].isalpha() else f"run-{similar}"
    return f"{similar[: _LONGEST_NAME - 7].rstrip('-')}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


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
    """Quotes a word for bash. xpk and Kubernetes expand some characters even inside quotes, so those are escaped."""
    escaped = "".join(chr(byte) if _PLAIN.match(chr(byte)) else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return shlex.quote(word) if escaped == word else f"$'{escaped}'"
