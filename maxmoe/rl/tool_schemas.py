"""Describes a Python function as a tool, in the JSON Schema that transformers would give a chat template."""

import contextlib
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from maxmoe.io.errors import InputError

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_HEADING = re.compile(r"^(Args|Returns|Raises):[ \t]*", re.MULTILINE)
_ARGUMENT = re.compile(r"^\s*(\w+)(?: *\([^)\n]*\))?:", re.MULTILINE)
_CHOICES = re.compile(r"\s*\(choices:\s*(\[.*\])\)\s*$", re.IGNORECASE)


def tool_schema(name: str, function: Callable[..., Any], is_method: bool = False) -> dict[str, Any]:
    """Gives a tool in OpenAI's form, from a function's signature and its docstring in Google's style."""
    description, *parts = _HEADING.split(inspect.getdoc(function) or "")
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    named = {x.name: x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
    described = _descriptions(sections.get("Args", ""), named)
    properties = {}
    for parameter in named.values():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise InputError(
                f"The tool {name} takes {parameter.name} only by position, and a model names its arguments."
            )
        schema = _schema_of(_resolved(parameter.annotation, function))
        properties[parameter.name] = schema | _meaning(described.get(parameter.name))
    schema = {"type": "object", "properties": properties}
    if required := [x.name for x in named.values() if x.default is x.empty]:
        schema["required"] = required
    tool = {"name": name, "description": description.strip(), "parameters": schema}
    if (returned := inspect.signature(function).return_annotation) is not inspect.Signature.empty:
        meaning = {"description": sections["Returns"].strip()} if "Returns" in sections else {}
        tool["return"] = _schema_of(_resolved(returned, function)) | meaning
    return {"type": "function", "function": tool}


def _descriptions(section: str, names: Mapping[str, Any]) -> dict[str, str]:
    heads = [head for head in _ARGUMENT.finditer(section) if head[1] in names]
    ends = [*(head.start() for head in heads[1:]), len(section)]
    return {head[1]: " ".join(section[head.end() : end].split()) for head, end in zip(heads, ends, strict=False)}


def _meaning(description: str | None) -> dict[str, Any]:
    if description is None:
        return {}
    if choices := _CHOICES.search(description):
        with contextlib.suppress(ValueError):
            return {"enum": json.loads(choices[1]), "description": description[: choices.start()]}
    return {"description": description}


def _resolved(annotation: Any, function: Callable[..., Any]) -> Any:
    """Evaluates an annotation that is text, as under `from __future__ import annotations`."""
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    try:
        return typing.get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}))["hint"]
    except NameError:  # The file imports it only for a type checker.
        return object


def _schema_of(hint: Any) -> dict[str, Any]:
    kind = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    if kind in (Any, inspect.Parameter.empty):
        return {}
    if kind in _TYPE_NAMES:
        return {"type": _TYPE_NAMES[kind]}
    if kind is typing.Literal:
        return _either([_schema_of(kind) for kind in dict.fromkeys(map(type, arguments))]) | {"enum": list(arguments)}
    if kind in (typing.Union, types.UnionType):
        schema = _either([_schema_of(x) for x in arguments if x is not type(None)])
        return schema | {"nullable": True} if type(None) in arguments else schema
    if kind is tuple and arguments and ... not in arguments:
        return {"type": "array", "prefixItems": list(map(_schema_of, arguments))}
    if kind in (list, tuple, set, Sequence):
        return {"type": "array"} | ({"items": _schema_of(arguments[0])} if arguments else {})
    return {"type": "object"} | ({"additionalProperties": _schema_of(arguments[1])} if len(arguments) == 2 else {})


def _either(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    if len(schemas) == 1:
        return schemas[0]
    if all(schema.keys() == {"type"} for schema in schemas):
        return {"type": sorted(schema["type"] for schema in schemas)}
    return {"anyOf": schemas}
