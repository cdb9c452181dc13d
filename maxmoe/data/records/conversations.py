"""Brings messages, tool calls and tool definitions, in every spelling that people store, into one form.

A message in that form has `role` and `content`. It may have `reasoning_content`, `tool_calls` in OpenAI's form, and
`weight`, which is 0 to keep it out of the loss and 1 where its author asks to train it. Other fields stay as they are.

The functions here raise ValueError with a reason, to which the caller adds the file and the record.
"""

import functools
import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

Message = dict[str, Any]

MAX_CHARACTERS = 8 << 20  # This limits a prompt, an answer, and a whole conversation after its template.
MAX_MESSAGES = 1 << 16
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot", "chatbot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "ipython", "observation"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result"), "tool"),
}
_PLAIN_ROLES = ("user", "assistant", "system")
MASK_COLUMN = "message_loss_mask"  # A record's list of this name has a value for each message.
_MASK_FIELDS = ("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask", "train", "training", MASK_COLUMN)
_MASK_NAME = re.compile(r"(?<![a-z])(mask(s|ed|ing)?|loss|weights?|train(ed|ing|able)?)(?![a-z])")
_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "content"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
    **dict.fromkeys(("tool_call", "tool_use"), "tool_calls"),
}


class Conversation(NamedTuple):
    """A list of messages, with the tools and the variables that a chat template also reads."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None  # These define what the assistant may call, in OpenAI's form.
    variables: Mapping[str, Any] = {}  # These are the record's chat_template_kwargs.

    def with_system(self, text: Any) -> "Conversation":
        """Opens the conversation with this system message, unless that is empty or the conversation has one."""
        if not text or self.messages[0]["role"] in ("system", "developer"):
            return self
        return self._replace(messages=[{"role": "system", "content": text_of(text)}, *self.messages])

    def up_to(self, count: int) -> "Conversation":
        return self._replace(messages=self.messages[:count])


class NullText(ValueError):
    """The error for a message with neither text nor a tool call. Its record is counted and left out."""


def messages_in(value: Any, column: str) -> list[Message]:
    """Returns the messages that a column holds, in the one form."""
    if isinstance(value, str) and value.lstrip().startswith("["):  # CSV and ArrayRecord hold a list as JSON text.
        value = parsed(value, f"the column {column}")
    if not isinstance(value, list) or not value or not all(isinstance(message, dict) for message in value):
        raise ValueError(f"the column {column} holds {excerpt(value)}, not a list of messages with a role and content")
    if len(value) > MAX_MESSAGES:
        raise ValueError(f"the column {column} holds {len(value):,} messages, and the limit is {MAX_MESSAGES:,}")
    messages: list[Message] = []
    for stored in value:
        if len(stored) == 2 and stored.get("role") in _PLAIN_ROLES and isinstance(stored.get("content"), str):
            messages.append(stored)
            check_size(stored["content"])
        elif _continues(messages, stored, message := _message(stored, column)):
            messages[-1] = messages[-1] | {"tool_calls": messages[-1].get("tool_calls", []) + message["tool_calls"]}
        else:
            messages.append(message)
    return messages


def _continues(messages: list[Message], stored: Message, message: Message) -> bool:
    """Says whether a message belongs to the previous turn, as each with the role tool_call does."""
    if stored.get("role", stored.get("from")) != "tool_call" or not messages or messages[-1]["role"] != "assistant":
        return False
    return "reasoning_content" not in message and messages[-1].get("weight", 1) == message.get("weight", 1)


def _message(stored: Message, column: str) -> Message:
    """Brings one stored message into the one form."""
    # Templates ask whether a field is there, so one that says nothing is left out.
    message = {key: value for key, value in stored.items() if value is not None and value != []}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    if "content" not in message:
        message["content"] = message.pop("value", None) if "value" in message else message.pop("refusal", None)
    if not isinstance(message.get("role"), str):
        raise ValueError(f"the message {excerpt(stored)} has no role")
    role = message["role"].strip().lower()
    message["role"] = ROLES.get(role, role)

    calls = _listed(message.pop("tool_calls", []), "a message's tool_calls")
    calls += _listed(message.pop("function_call", []), "a function_call")
    thoughts = [text_of(message.pop(name)) for name in REASONING_FIELDS if name in message]
    content = message["content"]
    if role in ("function_call", "tool_call"):
        calls += _listed(content, f"a {role}")
        content = None
    elif message["role"] == "assistant" and isinstance(content, list):
        parts = _parts(content)
        content = "".join(parts["content"])
        calls += parts["tool_calls"]
        thoughts.append("".join(parts["reasoning_content"]))
    if content is None and not calls and not any(thoughts):
        if "content" in stored or "from" in stored:
            raise NullText(f"a message in the column {column} is null")
        raise ValueError(f"the message {excerpt(stored)} has no content")

    is_tool_output = message["role"] == "tool" and isinstance(content, dict | list) and not _is_text_in_parts(content)
    message["content"] = content if is_tool_output else text_of(content)
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    if distinct := {thought for thought in thoughts if thought.strip()}:
        if len(distinct) > 1:
            raise ValueError(f"the message {excerpt(stored)} has different reasoning under two names")
        message["reasoning_content"] = distinct.pop()
    if message["role"] != "assistant" and (calls or "reasoning_content" in message):
        raise ValueError(f"a message of the role {role} has tool calls or reasoning, which only the assistant's may")
    return _with_weight(message)


def _with_weight(message: Message) -> Message:
    """Replaces a message's known mask fields by `weight`, and refuses any other that looks like a mask."""
    stated = {name: message.pop(name) for name in _MASK_FIELDS if name in message}
    refuse_masks(message, "a message's field", "Give each message a weight of 0 or 1 instead")
    for name, value in stated.items():
        if value not in (0, 1):
            raise ValueError(f"a message's {name} must be 0 or 1, not {excerpt(value)}")
    if not all(stated.values()):
        return message | {"weight": 0}
    # Files give a weight of 1 to any message as a default, so only the other fields ask for something.
    return message | {"weight": 1} if stated.keys() - {"weight"} else message


@functools.lru_cache(1024)
def looks_like_mask(name: str) -> bool:
    return name != "attention_mask" and bool(_MASK_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def refuse_masks(fields: Mapping[str, Any], what: str, advice: str) -> None:
    """Refuses a field that may say what is trained, unless it says that everything is."""
    for name, value in fields.items():
        if value is None or not looks_like_mask(name):
            continue
        values = value if isinstance(value, list) else [value]
        # A mask may be true where the loss is or where it is not, so it is never taken to say "everything".
        if "mask" in name.lower() or not all(map(_is_one_or_a_note, values)):
            raise ValueError(f"{what} {name} looks like a loss mask, and is none that is known. {advice}")


def _is_one_or_a_note(value: Any) -> bool:
    """Says whether a value masks nothing: it is 1 or true, even as a CSV file's text, or it is free text."""
    if not isinstance(value, str):
        return value == 1
    try:
        return json.loads(value.lower()) == 1
    except (ValueError, RecursionError):
        return True


def _parts(content: list[Any]) -> dict[str, list[Any]]:
    """Sorts the parts of a message's content into its text, its reasoning and its calls."""
    parts: dict[str, list[Any]] = {kind: [] for kind in _PART_KINDS.values()}
    for part in content:
        name = str(part.get("type")) if isinstance(part, dict) else ""
        if not (kind := _PART_KINDS.get(name)):
            raise ValueError(f"a message holds {excerpt(content)}, which is neither text nor parts of text")
        refuse_masks(part, "the field of a message's part", "Give whole messages a weight of 0 or 1 instead")
        value = next((part[key] for key in ("text", "value", "content", name) if part.get(key) is not None), None)
        if kind == "tool_calls":
            parts[kind] += _listed(part if value is None else value, f"a {name}")
        elif isinstance(value, str):
            parts[kind].append(value)
        else:
            raise ValueError(f"the part {excerpt(part)} of a message has no text")
    return parts


def _is_text_in_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict)
        and _PART_KINDS.get(str(part.get("type"))) == "content"
        and any(isinstance(part.get(key), str) for key in ("text", "value", "content"))
        for part in content
    )


def text_of(content: Any) -> str:
    """Returns a message's content as one text, from text, parts of text or a number."""
    if content is None or isinstance(content, str):
        return check_size(content or "")
    if _is_text_in_parts(content):
        return check_size("".join(_parts(content)["content"]))
    if type(content) in (int, float):  # An answer such as 42 is often stored as a number.
        return str(content)
    raise ValueError(f"a message holds {excerpt(content)}, which is neither text nor parts of text")


def check_size(text: str) -> str:
    """Returns the text back, unless it is too long or no tokenizer would take it."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"a text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("a text holds half of a surrogate pair, which is no character") from None
    return text


def _call(stored: Any) -> dict[str, Any]:
    """Brings a tool call into OpenAI's form. Its arguments stay an object or JSON text, for the template to choose."""
    call = _wrapped(stored, "tool call", kept_outside=("id",))
    function = call["function"]
    if function.get("arguments") is None:
        name = next((name for name in ("parameters", "args", "input") if name in function), "arguments")
        others = {key: value for key, value in function.items() if key != name}
        call["function"] = others | {"arguments": function.get(name) or {}}
    return call


def tools_in(value: Any, column: str) -> list[dict[str, Any]] | None:
    """Returns the tool definitions that a column holds, in OpenAI's form."""
    tools = [_wrapped(tool, "tool") for tool in _listed(value or [], f"the column {column}")]
    for tool in tools:
        if "input_schema" in (function := tool["function"]):
            tool["function"] = {"parameters" if key == "input_schema" else key: x for key, x in function.items()}
    return tools or None


def _wrapped(stored: Any, what: str, kept_outside: tuple[str, ...] = ()) -> dict[str, Any]:
    """Returns a call or a tool as {"type": "function", "function": {"name": ...}}, however it was wrapped."""
    outer = parsed(stored, f"a {what}")
    if isinstance(outer, dict) and outer.get("function") is None:
        inner = {key: x for key, x in outer.items() if key not in ("type", "function", *kept_outside)}
        outer = {key: outer[key] for key in kept_outside if key in outer} | {"function": inner}
    function = parsed(outer["function"], f"a {what}") if isinstance(outer, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(f"the {what} {excerpt(stored)} names no function")
    return ({} if "type" in outer else {"type": "function"}) | outer | {"function": function}


def _listed(value: Any, what: str) -> list[Any]:
    value = parsed(value, what)
    return list(value) if isinstance(value, list) else [value]


def parsed(value: Any, what: str) -> Any:
    """Parses a value that is stored as JSON text, and returns any other as it is. `what` names it in an error."""
    if not isinstance(value, str):
        return value
    check_size(value)
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError(f"{what} holds text that is not JSON") from None


def excerpt(value: Any) -> str:
    """Returns the start of a value as JSON, for an error message."""
    try:
        return json.dumps(value[:60] if isinstance(value, str | list) else value, default=repr)[:60]
    except RecursionError:
        return reprlib.repr(value)


def functions_called(message: Message) -> list[dict[str, Any]]:
    """Returns the name and arguments of each call."""
    return [call["function"] for call in message.get("tool_calls", ())]
