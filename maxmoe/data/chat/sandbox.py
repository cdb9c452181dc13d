"""Runs a chat template in Jinja's sandbox, set up as transformers does it, so that both give the same text."""

import datetime
import functools
import itertools
import json
import re
import types
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
from jinja2 import runtime, sandbox, utils

from maxmoe.data.records.conversations import Conversation, Message
from maxmoe.io.errors import InputError, first_line

PROBE = "Q7c1e94Probe"  # This stands in a conversation to show where a template puts something.
QUESTION = {"role": "user", "content": "Why?"}
_SYSTEM_PROMPT = {"role": "system", "content": "Help."}
_TOOL = {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {"properties": {}}}}
# Some templates print the day. The real one would give a resumed run other tokens.
_TODAY = datetime.datetime(2025, 1, 1)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# These go around what such tags enclose. Unicode keeps them for uses such as this.
_OPEN = "\ufdd0"
_CLOSE = "\ufdd1"
RESERVED_TEXTS = (PROBE, _OPEN, _CLOSE)  # A conversation that holds one of these is refused.
_TAG_BOUND = re.compile(f"[{_OPEN}{_CLOSE}]")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_READING_METHODS = ("get", "items", "keys", "values")
_HARMLESS_TYPES = (str, runtime.LoopContext, utils.Namespace)


class JsonText(str):
    """A tool's output that was stored as an object. A template prints it as JSON, with `tojson` or without."""


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with shortcuts for what it always allows. Its checks are most of the time of a render."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict:
            if attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            if attribute in _READING_METHODS:
                return getattr(obj, attribute)
        elif kind in _HARMLESS_TYPES and not attribute.startswith(("_", "format")):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def call(self, context: runtime.Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is not types.BuiltinMethodType:
            return super().call(context, function, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return function(*args, **kwargs)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def _to_json(value: Any, **options: Any) -> str:
    options.setdefault("ensure_ascii", False)
    return str(value) if isinstance(value, JsonText) else json.dumps(value, **options)


@functools.lru_cache(8)
def compiled(source: str) -> jinja2.Template:
    """Compiles a template, with its generation tags turned into marks in the text that it renders."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters |= {"tojson": _to_json, "generated": lambda text: _OPEN + text + _CLOSE}
    environment.globals |= {"raise_exception": _refuse, "strftime_now": functools.lru_cache(_TODAY.strftime)}
    source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endfilter" if tag[2] else "filter generated") + tag[3], source)
    try:
        template = environment.from_string(source)
    except jinja2.TemplateError as error:
        raise InputError(f"The chat template is not valid Jinja: {first_line(error)}") from None
    template.globals = dict(template.globals)  # Each render copies them, which is slow for Jinja's chain of mappings.
    return template


class Template:
    """A chat template with its variables set. Its methods raise InputError where the template refuses."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source = source
        self._compiled = compiled(source)
        self._variables = {"documents": None, **variables}
        self._has_tags = bool(_GENERATION_TAG.search(source))

    def text(self, conversation: Conversation, asks: bool = False) -> str:
        """Renders a conversation. With `asks`, the text ends with the generation prompt."""
        text = self._tagged_text(conversation, asks)
        return text.replace(_OPEN, "").replace(_CLOSE, "") if self._has_tags else text

    def text_and_tags(self, conversation: Conversation, asks: bool = False) -> tuple[str, list[tuple[int, int]]]:
        """Returns the text, and where each part of it starts and ends that the template's generation tags enclose."""
        text = self._tagged_text(conversation, asks)
        if not self._has_tags:
            return text, []
        if reserved := _TAG_BOUND.search(json.dumps(conversation, ensure_ascii=False, default=str)):
            raise ValueError(f"the text holds {reserved[0]!a}, which is kept for finding the assistant's turns")
        parts = _TAG_BOUND.split(text)
        bounds = list(itertools.accumulate(map(len, parts[:-1])))
        return "".join(parts), list(zip(bounds[::2], bounds[1::2], strict=False))

    def _tagged_text(self, conversation: Conversation, asks: bool) -> str:
        messages = conversation.messages
        try:
            return self._compiled.render(
                self._variables, messages=messages, tools=conversation.tools, add_generation_prompt=asks
            )
        except Exception as error:  # A template can raise anything.
            start = json.dumps(messages[:8], default=str)[:200]
            raise InputError(f"The chat template refuses {start}: {first_line(error)}") from None

    def sample(self, *messages: Message, asks: bool = False) -> str:
        """Renders a made-up exchange, with a system prompt and a tool if the template insists on them."""
        try:
            return self.text(Conversation(list(messages)), asks)
        except InputError:
            return self.text(Conversation([_SYSTEM_PROMPT, *messages], [_TOOL]), asks)

    def sample_or_nothing(self, *messages: Message, asks: bool = False) -> str:
        try:
            return self.sample(*messages, asks=asks)
        except InputError:
            return ""

    def names(self, word: str) -> bool:
        """Says whether the template's source has this role or field, in quotes or after a dot."""
        return _names(self.source, word)


@functools.lru_cache(1024)
def _names(source: str, word: str) -> bool:
    return bool(re.search(rf"""['"]{re.escape(word)}['"]|\w\.{re.escape(word)}\b""", source))
