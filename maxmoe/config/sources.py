"""Finds the places that set keys: shipped files, presets, the user's files and the environment."""

import functools
import logging
import os
import re
import reprlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from maxmoe.config.origins import Origin
from maxmoe.config.parsing import values, yaml_text
from maxmoe.io.errors import InputError, did_you_mean
from maxmoe.io.paths import read_bytes

logger = logging.getLogger(__name__)

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the configs inside the package, and a checkout beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs/base.yml").is_file() else _PACKAGE.parent / "configs"
BASE = SHIPPED / "base.yml"
NO_PRESET = "default"
SECRET_KEY = "hf_access_token"
SECRET_KEYS = (SECRET_KEY, "serve_api_key")
HIDDEN = "***"

# A file that has all of these spells out every key: it is a run's saved config, or a copy of base.yml.
_MARKS_OF_A_SAVED_CONFIG = {
    "override_model_config",
    "run_name",
    "metrics_file",
    "adam_eps_root",
    "wo_tile_drhs_mlp_dim",
}
_MAXTEXT_CONFIGS = re.compile(r"(?:.*/)?maxtext/configs/(.*)", re.IGNORECASE)
_SECRETS = re.compile(rf"hf_[A-Za-z0-9]{{20,}}|(?:{'|'.join(f'(?<={key})' for key in SECRET_KEYS)})\W+\S+")


def without_secrets(text: str) -> str:
    """Hides anything in a message that looks like a token for the hub, or follows the name of a secret."""
    return _SECRETS.sub(HIDDEN, text)


@dataclass(frozen=True)
class Setting:
    """One key's value as it was written, before validation."""

    value: Any
    place: str  # Where it was written, in words for an error.
    origin: Origin = Origin.DEFAULT

    def describe(self, key: str) -> str:
        """Says what a key was set to and where, for an error about it."""
        if key in (*SECRET_KEYS, "logical_axis_rules"):
            return f"{key} ({self.place})"
        is_short_text = isinstance(self.value, str) and len(self.value) < 200
        return f"{key}={without_secrets(self.value if is_short_text else reprlib.repr(self.value))} ({self.place})"


Layer = dict[str, Setting]  # The keys that one place sets, such as a file or the command line.


def read_file(path: Path) -> Layer:
    """Reads one YAML file, without its `base_config`."""
    name = path.relative_to(SHIPPED) if path.is_relative_to(SHIPPED) else path
    entries = yaml_text.parse_file(read_bytes(path, end=yaml_text.MAX_BYTES + 1), str(path))
    return {key: Setting(value, f"{name}, line {line}") for key, (value, line) in entries.items()}


@functools.cache
def read_base() -> Layer:
    return read_file(BASE)


def read_chain(name: str | os.PathLike[str]) -> list[Layer]:
    """Reads a file and its `base_config` ancestors, lowest first, less the shipped base.yml."""
    layers: list[Layer] = []
    visited: list[Path] = []
    path = _find(os.fspath(name), named_by=None)
    while not _is_base(path):
        if any(path.samefile(earlier) for earlier in visited):
            raise InputError(f"base_config forms a cycle: {' -> '.join(map(str, [*visited, path]))}.")
        visited.append(path)
        layers.insert(0, read_file(path))
        parent = layers[0].pop("base_config", None)
        if parent is None or values.is_nothing(parent.value):
            break
        if not isinstance(parent.value, str):
            raise InputError(f"base_config ({parent.place}) must name one file.")
        path = _find(parent.value, named_by=path)
    return layers


def read_user_chain(name: str | os.PathLike[str]) -> list[Layer]:
    """Reads the chain of the file that a user has named, and gives each key its origin."""
    path = _find(os.fspath(name), named_by=None)
    if path.resolve() in presets().values():
        raise InputError(f"{name} is a preset. Choose it with: base.yml model_name={path.stem}")
    return [_with_origins(layer) for layer in read_chain(path)]


def _with_origins(layer: Layer) -> Layer:
    """Tells the keys that a user wrote from those that a saved config spells out. No other code decides this."""
    base = read_base()
    spells_out_keys = layer.keys() >= _MARKS_OF_A_SAVED_CONFIG
    is_copy_of_base = SECRET_KEY in layer  # A saved config never has this key.

    def origin(key: str) -> Origin:
        is_edited = key not in base or (is_copy_of_base and layer[key].value != base[key].value)
        return Origin.SAVED_CONFIG if spells_out_keys and not is_edited else Origin.FILE

    return {key: replace(setting, origin=origin(key)) for key, setting in layer.items()}


def saved_keys(layer: Layer) -> Layer:
    """Gives the part of a layer that comes from a run's saved config."""
    return {key: setting for key, setting in layer.items() if setting.origin is Origin.SAVED_CONFIG}


def _is_base(path: Path) -> bool:
    # By content, so that a checkout's copy counts when the package is installed from a wheel.
    return (
        os.path.isfile(path) and path.stat().st_size == BASE.stat().st_size and path.read_bytes() == BASE.read_bytes()
    )


def _find(name: str, named_by: Path | None) -> Path:
    """Finds a config file beside the one that names it, or in the working folder, or else among the shipped ones."""
    local = (named_by.parent if named_by else Path()) / os.path.expanduser(name)
    shipped = SHIPPED / name.removeprefix("configs/")
    names_itself = named_by is not None and os.path.exists(local) and local.samefile(named_by)
    if os.path.isfile(shipped) and (names_itself or not os.path.exists(local)):
        return shipped
    in_maxtext = _MAXTEXT_CONFIGS.fullmatch(os.path.normpath(local))
    if in_maxtext and in_maxtext[1] == "base.yml" and not _has_only_our_keys(local):
        logger.info("%s is MaxText's, and is not read. maxmoe's base.yml stands in for it.", name)
        return BASE
    if os.path.exists(local):
        return local
    reference = f", the base_config of {named_by}" if named_by else ""
    hint = did_you_mean(name, (path.name for path in SHIPPED.glob("*.yml")))
    if in_maxtext:
        hint = " Of MaxText's files only base.yml has a stand-in here, so use that and give the other's keys."
    raise InputError(f"Cannot find the config file {without_secrets(name)}{reference}.{hint}")


def _has_only_our_keys(path: Path) -> bool:
    return os.path.isfile(path) and read_file(path).keys() <= {*read_base(), "base_config"}


def presets() -> dict[str, Path]:
    """Gives the file of each value of `model_name`."""
    return {path.stem: path for path in sorted((SHIPPED / "models").glob("*.yml"))}


def read_environment() -> Layer:
    """Reads the M_<KEY> variables."""
    return {
        name[2:].lower(): Setting(value, f"environment variable {name}", origin=Origin.COMMAND_LINE)
        for name, value in os.environ.items()
        if name.startswith("M_")
    }
