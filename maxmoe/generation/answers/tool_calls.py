"""Reads the tool calls that a model has written, in the format that its chat template teaches."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from maxmoe.io.errors import InputError

# The JSON Schema of each parameter, by the name of the tool and then of the parameter.
Schemas = dict[str, dict[str, Any]]


class Call(NamedTuple):
    """One call of a tool, and the part of the text that it was read from."""

    name: str
    arguments: dict[str, Any]
    span: tuple[int, int]
    id: str = ""  # Only some models write one.


class CallFormat(NamedTuple):
    """One way of writing tool calls."""

    sign: str  # A chat template that holds this text has the format.
    opener: str  # The calls start with this.
    markers: tuple[str, ...]  # The other marks that the format has, some of which may be special tokens.
    read: Callable[[str, Schemas], Iterator[Call]]
    other_openers: tuple[str, ...] = ()  # Some models write another mark than their template asks for.

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers)

    def calls_in(self, text: str, schemas: Schemas) -> tuple[list[Call], str]:
        """Gives the calls, and the words that are left. A text with no well-formed call is left as it is."""
        calls = list(self.read(text, schemas))
        if not calls:
            return [], text
        bounds = [0, *(bound for call in calls for bound in call.span), len(text)]
        left = "".join(text[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True))
        return calls, re.sub("|".join(map(re.escape, (*self.openers, *self.markers))), "", left).strip(" \n;")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """Gives the JSON value that starts here and its end, or None and the same place."""
    try:
        return _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _as_objects(text: str, _: Schemas) -> Iterator[Call]:
    """Reads JSON objects that have a name and arguments, alone or in lists."""
    end = 0
    for bracket in re.finditer(r"\{|\[\s*\{", text):
        if bracket.start() < end:
            continue
        value, end = _json_at(text, bracket.start())
        span = (bracket.start(), end)
        for item in value if isinstance(value, list) else [value]:
            arguments = item.get("arguments", item.get("parameters", {})) if isinstance(item, dict) else None
            arguments = _json_at(arguments, 0)[0] if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict) and isinstance(item.get("name"), str):
                yield Call(item["name"], arguments, span)
                span = (end, end)


def _named_by(pattern: str) -> Callable[[str, Schemas], Iterator[Call]]:
    """Gives a reader of calls whose name the pattern finds, with their arguments as JSON right after it."""

    def read(text: str, _: Schemas) -> Iterator[Call]:
        end = 0
        for head in re.finditer(pattern + r"\s*", text):
            arguments, stop = _json_at(text, head.end())
            if head.start() >= end and isinstance(arguments, dict):
                end = stop
                yield Call(head["name"], arguments, (head.start(), end), head.groupdict().get("id", ""))

    return read


def _in_tags(call_pattern: str, argument_pattern: str) -> Callable[[str, Schemas], Iterator[Call]]:
    """Gives a reader of calls that have a tag for each argument, whose value is plain text or JSON."""

    def read(text: str, schemas: Schemas) -> Iterator[Call]:
        for call in re.finditer(call_pattern, text, re.DOTALL):
            name, body = call.groups()
            pairs = re.findall(argument_pattern, body, re.DOTALL)
            yield Call(name, {key: _typed(value, schemas.get(name, {}).get(key)) for key, value in pairs}, call.span())

    return read


def _typed(text: str, schema: Any) -> Any:
    """Only the tool's schema tells the text "5" from the number. Some templates spell constants as Python does."""
    choices = [schema, *schema.get("anyOf", []), *schema.get("oneOf", [])] if isinstance(schema, dict) else []
    types = json.dumps([choice.get("type") for choice in choices if isinstance(choice, dict)])
    spelled = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text.strip())
    if '"string"' in types and not (spelled == "null" and '"null"' in types):
        return text
    value, end = _json_at(spelled, 0)
    return value if spelled and end == len(spelled) else text


def _as_gemma_writes(text: str, _: Schemas) -> Iterator[Call]:
    """Reads calls whose arguments are JSON with bare keys, and with a token on either side of each unescaped text."""

    def as_json(found: re.Match[str]) -> str:
        quoted, key = found.groups()
        return json.dumps(quoted) if quoted is not None else f"{json.dumps(key.strip())}:" if key else "null"

    quote = re.escape(_GEMMA_QUOTE)
    for call in re.finditer(rf"<\|tool_call>call:{_NAME}(.*?)<tool_call\|>", text, re.DOTALL):
        spelled = re.sub(rf'(?s){quote}(.*?){quote}|(?<=[{{,])([^{{}}\[\],:<"]+):|\bNone\b', as_json, call[2])
        if isinstance(arguments := _json_at(spelled, 0)[0], dict):
            yield Call(call["name"], arguments, call.span())


_GEMMA_QUOTE = '<|"|>'
_NAME = r"(?P<name>[\w.-]+)"
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DEEPSEEK = {
    word: f"<{_BAR}tool▁{word}{_BAR}>" for word in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
}
_KIMI = ("<|tool_calls_section_end|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>")
HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")

# The first whose sign a template holds is that template's format.
FORMATS = {
    "gpt-oss": CallFormat(
        "<|channel|>", "to=functions.", HARMONY_MARKERS, _named_by(rf"(?s)^.*?to=functions\.{_NAME}.*?<\|message\|>")
    ),
    "DeepSeek": CallFormat(
        _DEEPSEEK["calls▁begin"],
        _DEEPSEEK["calls▁begin"],
        (*_DEEPSEEK.values(), "```"),
        _named_by(rf"{_DEEPSEEK['call▁begin']}(?:function{_DEEPSEEK['sep']})?{_NAME}(?:{_DEEPSEEK['sep']}|\s*```json)"),
    ),
    "Kimi": CallFormat(
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_begin|>",
        _KIMI,
        _named_by(rf"<\|tool_call_begin\|>\s*(?P<id>(?:functions\.)?{_NAME}:\d+)\s*<\|tool_call_argument_begin\|>"),
    ),
    "Gemma": CallFormat(
        "<|tool_call>", "<|tool_call>", ("<tool_call|>", "<|tool_response>", _GEMMA_QUOTE), _as_gemma_writes
    ),
    "MiniMax": CallFormat(
        "<minimax:tool_call>",
        "<minimax:tool_call>",
        ("</minimax:tool_call>",),
        _in_tags(r'<invoke name="([^"]+)">(.*?)</invoke>', r'<parameter name="([^"]+)">(.*?)</parameter>'),
    ),
    "GLM": CallFormat(
        "<arg_key>",
        "<tool_call>",
        ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        _in_tags(
            r"<tool_call>\s*([\w.-]+)(.*?)</tool_call>", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
        ),
    ),
    "Qwen3.5": CallFormat(
        "<parameter=",
        "<tool_call>",
        ("</tool_call>",),
        _in_tags(r"<function=([^>]+)>(.*?)</function>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"),
    ),
    "Hermes": CallFormat("<tool_call>", "<tool_call>", ("</tool_call>",), _as_objects),
    "Granite": CallFormat("<|tool_call|>", "<|tool_call|>", (), _as_objects, other_openers=("<tool_call>",)),
    "Mistral": CallFormat("[ARGS]", "[TOOL_CALLS]", ("[ARGS]",), _named_by(rf"\[TOOL_CALLS\]{_NAME}\[ARGS\]")),
    "Mistral 7B": CallFormat("[TOOL_CALLS]", "[TOOL_CALLS]", (), _as_objects),
    "Llama 3": CallFormat("<|start_header_id|>ipython", '{"name"', (), _as_objects),
}


def format_of(template: str) -> CallFormat | None:
    return next((format for format in FORMATS.values() if format.sign in template), None)


def require_format(templates: Iterable[str]) -> CallFormat:
    """Gives the format of a tokenizer's chat templates, or raises InputError if they have none."""
    if not (format := format_of(" ".join(templates))):
        raise InputError(f"The chat template has none of the known formats of tool calls: {', '.join(FORMATS)}.")
    return format


def schemas_of(tools: Iterable[dict[str, Any]]) -> Schemas:
    """Takes the parameters' schemas out of tools in OpenAI's form."""

    def properties_of(parameters: Any) -> dict[str, Any]:
        properties = parameters.get("properties") if isinstance(parameters, dict) else None
        return properties if isinstance(properties, dict) else {}

    return {tool["function"]["name"]: properties_of(tool["function"].get("parameters")) for tool in tools}
