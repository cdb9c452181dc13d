"""Finds the places that set keys: shipped files, presets, the user's files and the environment."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxmoe.config import values, yaml_text
from maxmoe.errors import InputError, did_you_mean

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the configs inside the package, and a checkout beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs/base.yml").is_file() else _PACKAGE.parent / "configs"
BASE = SHIPPED / "base.yml"
NO_PRESET = "default"


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str
    from_file: bool = False


Layer = dict[str, Setting]


def read_file(path: Path) -> Layer:
    name = path.relative_to(SHIPPED) if path.is_relative_to(SHIPPED) else path
    entries = yaml_text.read_mapping(path)
    return {key: Setting(node.value, f"{name}, line {node.line}", from_file=True) for key, node in entries.items()}


def read_chain(name: str | os.PathLike[str]) -> list[Layer]:
    """A file and its `base_config` ancestors, lowest first, less the shipped base.yml."""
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
            raise InputError(f"base_config ({parent.origin}) must name one file.")
        path = _find(parent.value, named_by=path)
    return layers


def read_user_chain(name: str | os.PathLike[str]) -> list[Layer]:
    path = _find(os.fspath(name), named_by=None)
    if path.resolve() in presets().values():
        raise InputError(f"{name} is a preset. Choose it with: base.yml model_name={path.stem}")
    return read_chain(path)


def _is_base(path: Path) -> bool:
    # By content, so that a checkout's copy counts when the package is installed from a wheel.
    return (
        os.path.isfile(path) and path.stat().st_size == BASE.stat().st_size and path.read_bytes() == BASE.read_bytes()
    )


def _find(name: str, named_by: Path | None) -> Path:
    local = (named_by.parent if named_by else Path()) / os.path.expanduser(name)
    shipped = SHIPPED / name.removeprefix("configs/")
    names_itself = named_by is not None and os.path.exists(local) and local.samefile(named_by)
    if os.path.isfile(shipped) and (names_itself or not os.path.exists(local)):
        return shipped
    if os.path.exists(local):
        return local
    reference = f", the base_config of {named_by}" if named_by else ""
    hint = did_you_mean(name, (path.name for path in SHIPPED.glob("*.yml")))
    raise InputError(f"Cannot find the config file {name}{reference}.{hint}")


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted((SHIPPED / "models").glob("*.yml"))}


def read_environment() -> Layer:
    return {
        name[2:].lower(): Setting(value, f"environment variable {name}")
        for name, value in os.environ.items()
        if name.startswith("M_")
    }
