"""Spells a conversation as one chat template reads it. Made-up exchanges show once what the template knows."""

import functools
import itertools
import json
import re
from typing import Any

from maxmoe.data.chat.sandbox import PROBE, QUESTION, JsonText, Template
from maxmoe.data.records.conversations import REASONING_FIELDS, Conversation, Message, excerpt, functions_called, parsed

_TOOL_ROLES = ("tool", "tool_response", "function", "observation", "ipython", "environment")
# Only some templates read these fields of a message. Any other would drop what they hold.
_RARE_FIELDS = frozenset(
    ("tools", "functions", "tool_call", "function_calls", "tool_responses", "tool_results", "thinking_blocks")
)
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_GRANITE_CALL = "<|tool_call|>"  # Granite's template asks for this and a JSON list, and prints only a message's text.
# Granite 3.1's template has these words, but its models never learned that token, and adapters cannot teach it.
_GRANITE_3_1_SIGN = f"respond with {_GRANITE_CALL}"
_GRANITE_3_1_CALL = "<tool_call>"  # They write this text instead.
_CALL_ID = "call00001"  # Some templates insist on nine letters or digits.


class Dialect:
    """The roles, fields and forms of tool calls that a template renders."""

    def __init__(self, template: Template) -> None:
        self._template = template

    def spell(self, conversation: Conversation) -> Conversation:
        """Returns a conversation in the template's roles and fields, or raises ValueError for one that has no place."""
        messages = conversation.messages
        if any(len(message.get("tool_calls", ())) > 1 for message in messages) and not self.takes_parallel_calls:
            messages = _with_one_call_each(messages)
        messages = [self._message(message) for message in messages]
        if len(messages) > 1 and messages[1]["role"] in ("system", "developer"):
            messages = self._with_instructions_joined(messages)
        return conversation._replace(messages=messages)

    def _message(self, message: Message) -> Message:
        role = message["role"]
        if role == "assistant":
            message = self._with_calls(self._with_reasoning(message))
        elif role == "tool":
            content = message["content"]
            text = content if isinstance(content, str) else JsonText(_json(content))
            message = message | {"role": self.tool_role, "content": text}
        elif role == "developer":
            message = message if self._knows_developer else message | {"role": "system"}
        elif role not in ("user", "system") and not self._template.names(role):
            raise ValueError(f"the role {excerpt(role)} is unknown. Use system, user, assistant or tool")
        if len(message) > 2:
            for name in _RARE_FIELDS.intersection(message):
                if message[name] and not self._template.names(name):
                    raise ValueError(f"the chat template does not read a message's field {name}")
        return message

    def _with_reasoning(self, message: Message) -> Message:
        """Moves a message's reasoning to the template's field for it, or into <think> tags if there is none."""
        content = message["content"]
        reasoning = message.get("reasoning_content")
        if reasoning is None:
            # A template that has a field for reasoning, and does not know these tags, would take them for the answer.
            block = _THINK_BLOCK.match(content) if "</think>" in content else None
            if not block or not self.reasoning_field or "</think>" in self._template.source:
                return message
            reasoning = block[1].strip()
            content = content[block.end() :]
        others = {name: value for name, value in message.items() if name != "reasoning_content"}
        if self.reasoning_field:
            return others | {"content": content} | ({self.reasoning_field: reasoning} if reasoning else {})
        return others | {"content": f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"}

    def _with_calls(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        if self._writes_calls_as_text:
            calls = _json([{"name": x["name"], "arguments": arguments_of(x)} for x in functions_called(message)])
            others = {name: value for name, value in message.items() if name != "tool_calls"}
            opener = _GRANITE_3_1_CALL if _GRANITE_3_1_SIGN in self._template.source else _GRANITE_CALL
            return others | {"content": message["content"] + opener + calls}
        return message | {"tool_calls": [self._call(call) for call in message["tool_calls"]]}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        arguments = arguments_of(function)
        if self._arguments_form is str:
            is_text = isinstance(function["arguments"], str) and function["arguments"]
            arguments = function["arguments"] if is_text else _json(arguments)
        return call | {"function": function | {"arguments": arguments}}

    def _with_instructions_joined(self, messages: list[Message]) -> list[Message]:
        """Joins the opening system and developer messages, unless the template renders both."""
        opening = list(itertools.takewhile(lambda message: message["role"] in ("system", "developer"), messages))
        if len(opening) < 2 or self._shows_both(opening[0]["role"], opening[1]["role"]):
            return messages
        text = "\n\n".join(message["content"] for message in opening if message["content"])
        return [opening[0] | {"content": text}, *messages[len(opening) :]]

    def _shows_both(self, first_role: str, second_role: str) -> bool:
        messages = [{"role": role, "content": PROBE} for role in (first_role, second_role)]
        return self._template.sample_or_nothing(*messages, QUESTION).count(PROBE) >= 2

    def _shows(self, *messages: Message) -> bool:
        return PROBE in self._template.sample_or_nothing(*messages)

    def sample_call(self, name: str = "look", **fields: Any) -> Message:
        """Returns a made-up message with a call that the template takes."""
        return _calling(name, "{}" if self._arguments_form is str else {}) | fields

    def sample_output(self, content: str, role: str = "") -> Message:
        return {"role": role or self.tool_role, "name": "look", "tool_call_id": _CALL_ID, "content": content}

    @functools.cached_property
    def _arguments_form(self) -> type | None:
        """The type in which the template takes a call's arguments: dict, str, or None if it prints no calls."""
        arguments = {"at": PROBE}
        text = self._template.sample_or_nothing(QUESTION, _calling("look", arguments))
        if PROBE in text and repr(arguments) not in text:
            return dict
        return str if self._shows(QUESTION, _calling("look", _json(arguments))) else None

    @functools.cached_property
    def _writes_calls_as_text(self) -> bool:
        return self._arguments_form is None and _GRANITE_CALL in self._template.source

    @functools.cached_property
    def takes_parallel_calls(self) -> bool:
        calls = [*self.sample_call()["tool_calls"], *self.sample_call(PROBE)["tool_calls"]]
        return self._arguments_form is None or self._shows(QUESTION, self.sample_call(tool_calls=calls))

    @functools.cached_property
    def tool_role(self) -> str:
        """The role under which the template renders a tool's output."""
        shown = (x for x in _TOOL_ROLES if self._shows(QUESTION, self.sample_call(), self.sample_output(PROBE, x)))
        return next(shown, "tool")

    @functools.cached_property
    def _knows_developer(self) -> bool:
        return self._template.names("developer") and self._shows({"role": "developer", "content": PROBE}, QUESTION)

    @functools.cached_property
    def reasoning_field(self) -> str:
        """The field in which the template looks for reasoning, or empty text if it has none."""
        for name in filter(self._template.names, REASONING_FIELDS):
            answers = ({"role": "assistant", "content": "So.", name: PROBE}, self.sample_call(**{name: PROBE}))
            if any(self._shows(QUESTION, answer) for answer in answers):
                return name
        return ""

    @functools.cached_property
    def takes_words_for_reasoning(self) -> bool:
        """Whether the words beside a call count as reasoning, which gpt-oss drops once an answer follows."""
        return bool(self.reasoning_field) and self._shows(QUESTION, self.sample_call(content=PROBE))


def arguments_of(function: dict[str, Any]) -> Any:
    try:
        return parsed(function["arguments"] or "{}", "")
    except ValueError:
        raise ValueError(f"the arguments of a call of {function['name']} are not JSON") from None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _calling(name: str, arguments: Any) -> Message:
    call = {"type": "function", "id": _CALL_ID, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _with_one_call_each(messages: list[Message]) -> list[Message]:
    """Makes a turn of each of a message's calls, and puts that call's output right after it."""
    result: list[Message] = []
    place = 0
    while place < len(messages):
        message = messages[place]
        place += 1
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        first_output = place
        while place < len(messages) and messages[place]["role"] == "tool":
            place += 1
        outputs = _in_order_of(calls, messages[first_output:place])
        later = {"role": "assistant", "content": ""} | {name: message[name] for name in ("weight",) if name in message}
        for number, call in enumerate(calls):
            result += [(later if number else message) | {"tool_calls": [call]}, *outputs[number : number + 1]]
    return result


def _in_order_of(calls: list[dict[str, Any]], outputs: list[Message]) -> list[Message]:
    """Sorts outputs to match their calls: by their ids, or else by their names, or else as they stand."""
    if outputs and len(outputs) != len(calls):
        raise ValueError(
            f"the chat template takes one call at a time, and {len(outputs)} tool messages follow {len(calls)} calls "
            f"that start with {calls[0]['function']['name']}. Give each call a message with its output"
        )
    keys = {"tool_call_id": [x.get("id") for x in calls], "name": [x["function"]["name"] for x in calls]}
    for field, wanted in keys.items():
        by_key = {str(output[field]): output for output in outputs if field in output}
        if len(by_key) == len(calls) and by_key.keys() == set(map(str, wanted)):
            return [by_key[str(key)] for key in wanted]
    return outputs
