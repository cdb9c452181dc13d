"""Parses a value by its field's type, alike from YAML, the environment, the command line and Python."""

import json
import os
import re
import types
import typing
from decimal import Decimal, InvalidOperation
from typing import Any

from maxmoe.config.parsing import yaml_text

_COMMA = re.compile(r",(?![^{]*\})")  # Not one within a regular expression's {1,2}.
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?")
_NOTHING = {"", "~", "none", "null"}


def prepare(value: Any, annotation: Any) -> Any:
    """Brings `value` to a form that pydantic validates against `annotation`."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is typing.Annotated:
        return prepare(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        if typing.get_origin(arguments[-1]) is typing.Literal:  # A number, or one of some words.
            return value if value in typing.get_args(arguments[-1]) else prepare(value, arguments[0])
        return None if is_nothing(value) else prepare(value, arguments[0])
    if origin is tuple:
        items = _as_list(value)
        if any(map(is_nothing, items)) and arguments[-1] is ...:
            raise ValueError("the list has an empty item")
        kinds = arguments[:1] * len(items) if arguments[-1] is ... else arguments
        if len(items) != len(kinds):
            raise ValueError(f"expected {len(kinds)} items in {items}")
        return tuple(prepare(item, kind) for item, kind in zip(items, kinds, strict=True))
    if origin is dict:
        return _as_mapping(value)
    if origin is typing.Literal and "none" in arguments and value != "" and is_nothing(value):
        return "none"
    if origin is typing.Literal and isinstance(value, str):
        return _as_text(value).strip("'\"")  # Scripts written for MaxText let quotes through the shell.
    if annotation is str or origin is typing.Literal:
        return _as_text(value)
    if annotation in (int, float):
        return _as_number(value, annotation)
    return value.strip() if isinstance(value, str) else value


def is_nothing(value: Any) -> bool:
    """Tells whether a value is empty, or is one of the spellings of None without quotes."""
    if isinstance(value, yaml_text.Quoted):
        return value == ""
    return value is None or (isinstance(value, str) and value.lower() in _NOTHING)


def _as_text(value: Any) -> Any:
    if is_nothing(value):
        return ""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and "\0" in value:
        raise ValueError("text cannot hold a NUL character")
    return str(value) if isinstance(value, str | int | float) else value


def _as_number(value: Any, kind: type) -> Any:
    if isinstance(value, bool) or is_nothing(value):
        raise ValueError("expected a number")
    if not isinstance(value, str):
        return value
    try:
        number = Decimal(value)
    except InvalidOperation:
        raise ValueError("expected a number") from None
    if not number.is_finite():
        raise ValueError("expected a finite number")
    if kind is float:
        return float(number)
    if number.adjusted() > 30:  # This is past every key's limit, and writing out its digits could take minutes.
        return 10**30 if number > 0 else -(10**30)
    if number != number.to_integral_value():
        raise ValueError("expected a whole number")
    return int(number)


def _as_list(value: Any) -> list[Any]:
    if is_nothing(value):
        return []
    if isinstance(value, str):
        if value.lstrip().startswith("["):
            return _as_list(yaml_text.parse_value(value, "the list"))
        return [value] if isinstance(value, yaml_text.Quoted) else [item.strip() for item in _COMMA.split(value)]
    if not isinstance(value, list | tuple):
        raise ValueError("expected a list")
    return list(value)


def _as_mapping(value: Any) -> dict[str, Any]:
    if is_nothing(value):
        return {}
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = yaml_text.parse_value(value, "the mapping")
    if not isinstance(value, dict):
        raise ValueError("expected a mapping, such as {enable_thinking: false}")
    return {name: _typed(item) for name, item in value.items()}


def _typed(value: Any) -> Any:
    """Types the values of a free-form mapping, which has no annotation to go by. Text in quotes stays text."""
    if isinstance(value, dict):
        return {name: _typed(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_typed(item) for item in value]
    if not isinstance(value, yaml_text.Plain):
        return str(value) if isinstance(value, str) else value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if _JSON_NUMBER.fullmatch(value):
        return json.loads(value)
    return None if value.lower() in ("", "~", "null") else str(value)
