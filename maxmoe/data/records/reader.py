"""Reads the records of SFT, DPO, GRPO and `decode`: which columns hold the prompt and the answers, in each known form.

The functions here raise ValueError with a reason, to which the caller adds the file and the record.
"""

import contextlib
import itertools
from collections.abc import Collection
from typing import Any

from maxmoe.data.records.conversations import (
    MASK_COLUMN,
    ROLES,
    Conversation,
    Message,
    NullText,
    excerpt,
    looks_like_mask,
    messages_in,
    parsed,
    refuse_masks,
    text_of,
    tools_in,
)

Record = dict[str, Any]
Turns = str | list[Message]  # A column holds plain text, or messages.

_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = ("prompt", "question", *_MESSAGE_COLUMNS[1:], "messages")
# These stand beside the prompt, in any form of record.
CONTEXT_COLUMNS = ("instruction", "input", "system", "history", "tools", "functions", "chat_template_kwargs")
CONVERSATION_COLUMNS = (*_MESSAGE_COLUMNS, *CONTEXT_COLUMNS, "output", "prompt", "completion", MASK_COLUMN)
_DEEPEST_COLUMN = 100  # Python copies and prints values by recursion, and has room for only some hundred levels.
_MASK_ADVICE = "Give each message a weight of 0 or 1 instead, or rename the column if it is no mask"
NO_PROMPT = "there is no prompt, and the chosen and the rejected answer have no start in common"


def holds_conversation(columns: Collection[str]) -> bool:
    """Says whether a record with these columns is a conversation in one of the known forms."""
    pairs = (("instruction", "output"), ("prompt", "completion"))
    return any(name in columns for name in _MESSAGE_COLUMNS) or any(a in columns and b in columns for a, b in pairs)


def prompt_columns(column: str) -> tuple[str, ...]:
    """Returns the columns that may hold the prompt: the one that the user has named, or else the usual ones."""
    return _PROMPT_COLUMNS if column == _PROMPT_COLUMNS[0] else (column,)


def columns_to_read(present: Collection[str], known: Collection[str]) -> list[str]:
    """Selects a table's columns to read: the known ones, and those that look like masks, to refuse them."""
    return [name for name in present if name in known or looks_like_mask(name)]


def check_depth(record: Record) -> None:
    """Refuses a record whose columns could not be handed on, to reward functions or into another file."""
    for name, value in record.items():
        level = [value]
        for _ in range(_DEEPEST_COLUMN + 1):
            if not (containers := [x for x in level if isinstance(x, list | dict)]):
                break
            level = [item for x in containers for item in (x.values() if isinstance(x, dict) else x)]
        else:
            raise ValueError(f"the column {name} is nested more than {_DEEPEST_COLUMN} levels deep")


def conversation_of(record: Record, column: str, completion_column: str = "") -> Conversation | None:
    """Reads a conversation to train on, from the named columns or in any known form. Null text gives None."""
    try:
        messages = _trained_messages(record, column, completion_column)
    except NullText:
        return None
    refuse_masks({name: x for name, x in record.items() if name != MASK_COLUMN}, "the column", _MASK_ADVICE)
    return None if messages is None else in_context(messages, record)


def _trained_messages(record: Record, column: str, completion_column: str) -> list[Message] | None:
    listed = [] if completion_column else [x for x in (column, *_MESSAGE_COLUMNS) if record.get(x) is not None]
    if listed:
        return messages_in(_with_mask(record[listed[0]], listed[0], record.get(MASK_COLUMN)), listed[0])
    if record.get(MASK_COLUMN) is not None:
        raise ValueError(f"the column {MASK_COLUMN} needs a column of messages. {_MASK_ADVICE}")
    if not completion_column and record.get("instruction") is not None and record.get("output") is not None:
        return [*asking(_alpaca_question(record), record), *as_messages(text_of(record["output"]), "assistant")]
    names = (column, completion_column) if completion_column else ("prompt", "completion")
    if any(record.get(name) is None for name in names):
        return None
    prompt = turns_in(record, names[0])
    is_text = isinstance(prompt, str) and isinstance(record[names[1]], str)  # Then even JSON is the answer's text.
    completion = text_of(record[names[1]]) if is_text else turns_in(record, names[1])
    return [*_as_context(asking(prompt, record)), *as_messages(completion, "assistant")]


def _with_mask(stored: Any, column: str, mask: Any) -> Any:
    """Copies a record's `message_loss_mask` into its messages."""
    if mask is None:
        return stored
    messages = parsed(stored, f"the column {column}")
    mask = parsed(mask, f"the column {MASK_COLUMN}")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return messages
    if not isinstance(mask, list) or len(mask) != len(messages) or any(value not in (0, 1) for value in mask):
        raise ValueError(f"{MASK_COLUMN} must have a 0 or 1 for each of {len(messages)} messages, not {excerpt(mask)}")
    return [message | {MASK_COLUMN: value} for message, value in zip(messages, mask, strict=True)]


def turns_in(record: Record, column: str) -> Turns:
    """Returns a column's text, or its messages. CSV and ArrayRecord hold the latter as JSON text."""
    value = record[column]
    if value is None:
        raise ValueError(f"the column {column} is null")
    if type(value) in (int, float) or (isinstance(value, str) and not _spells_messages(value)):
        return text_of(value)
    if not isinstance(value, str | list | dict):
        raise ValueError(f"the column {column} holds {excerpt(value)}, which is neither text nor messages")
    return messages_in([value] if isinstance(value, dict) else value, column)


def _spells_messages(text: str) -> bool:
    """Says whether a text is a list of messages as JSON."""
    if "".join(text[:64].split()).startswith('[{"'):
        with contextlib.suppress(ValueError):
            first = parsed(text, "a column")[0]
            return str(first.get("role", first.get("from"))).lower() in ROLES and not first.keys().isdisjoint(
                ("content", "value", "tool_calls")
            )
    return False


def prompt_of(record: Record, column: str, may_be_empty: bool = True) -> tuple[str, Turns | None]:
    """Returns the column that holds the prompt, and the prompt. Alpaca's is made of two columns, and names none."""
    for name in prompt_columns(column):
        if record.get(name) is not None and (may_be_empty or record[name] not in ("", [])):
            return name, turns_in(record, name)
    return "", _alpaca_question(record) or None


def _alpaca_question(record: Record) -> str:
    return "\n\n".join(filter(None, (text_of(record.get("instruction")), text_of(record.get("input")))))


def is_chat(record: Record, *columns: Turns | None) -> bool:
    """Says whether a record needs the chat template. An empty column counts, so that a file's records read alike."""
    has_context = any(record.get(name) is not None for name in ("system", "history"))
    has_variables = any(record.get(name) for name in ("tools", "functions", "chat_template_kwargs"))
    return has_context or has_variables or any(isinstance(turns, list) for turns in columns)


def as_messages(turns: Turns, role: str) -> list[Message]:
    """Returns messages as they are, and plain text as one message of this role."""
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns


def asking(prompt: Turns, record: Record) -> list[Message]:
    """Returns a prompt as messages. Text is the user's message that follows the record's history."""
    if not isinstance(prompt, str):
        return prompt
    history = parsed(record.get("history") or [], "the column history")
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        history = [{"role": x, "content": text} for pair in history for x, text in zip(roles, pair, strict=True)]
    elif not isinstance(history, list) or not all(isinstance(message, dict) for message in history):
        raise ValueError("the column history must hold pairs of a question and an answer, or messages")
    return [*(messages_in(history, "history") if history else []), *as_messages(prompt, "user")]


def in_context(messages: list[Message], record: Record) -> Conversation:
    """Adds the record's system message, its tools and its variables for the template."""
    tools_column = "tools" if record.get("tools") else "functions"
    variables = parsed(record.get("chat_template_kwargs") or {}, "the column chat_template_kwargs")
    if not isinstance(variables, dict):
        raise ValueError(f"the column chat_template_kwargs holds {excerpt(variables)}, not an object")
    variables = {name: value for name, value in variables.items() if value is not None}
    conversation = Conversation(messages, tools_in(record.get(tools_column), tools_column), variables)
    return conversation.with_system(record.get("system"))


def _as_context(messages: list[Message]) -> list[Message]:
    """Gives the assistant's messages a weight of 0, since an answer within a prompt is not trained."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def pair_of(record: Record, column: str, answer_columns: tuple[str, ...]) -> tuple[Turns | None, list[Turns]]:
    """Returns a preference pair's prompt, if it has one, and its chosen and rejected answer."""
    named = (column, *answer_columns)
    refuse_masks({name: x for name, x in record.items() if name not in named}, "the column", _MASK_ADVICE)
    return prompt_of(record, column, may_be_empty=False)[1], [turns_in(record, name) for name in answer_columns]


def sides_of(record: Record, prompt: Turns | None, answers: list[Turns]) -> list[Conversation]:
    """Returns each side of a pair as a whole conversation, in which only what follows the prompt is trained."""
    sides = [as_messages(answer, "assistant") for answer in answers]
    # Sides that start with a question are whole conversations, and a prompt beside them only repeats it.
    if prompt is None or all(side[0]["role"] != "assistant" for side in sides):
        alike = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*sides, strict=False))))
        shared = min(alike, min(map(len, sides)) - 1)
        asked = sides[0][:shared]
        sides = [side[shared:] for side in sides]
    else:
        asked = asking(prompt, record)
    if not asked:
        raise ValueError(NO_PROMPT)
    if not all(any(message["role"] == "assistant" for message in side) for side in sides):
        raise ValueError("a side of the pair has no message of the assistant after the prompt")
    return [in_context(_as_context(asked) + side, record) for side in sides]
