"""The ids between two turns, under published templates, and the schemas of tools."""

import json
from typing import Any, Literal

import pytest

from maxmoe.data.chat.observations import ObservationEncoder
from maxmoe.data.chat.template import ChatTemplate
from maxmoe.data.records.conversations import Conversation
from maxmoe.rl.tool_schemas import tool_schema
from tests.data.published_templates import bytes_under, source

TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"properties": {}}}}
CALL = {"type": "function", "id": "call00000", "function": {"name": "add", "arguments": {"a": 1}}}
OUTPUT = {"role": "tool", "name": "add", "tool_call_id": "call00000", "content": "It is 2"}
AFTER_A_CALL = {
    "qwen3": "<|im_end|>\n<|im_start|>user\n<tool_response>\nIt is 2\n</tool_response><|im_end|>\n"
    "<|im_start|>assistant\n",
    "gptoss": '<|call|><|start|>functions.add to=assistant<|channel|>commentary<|message|>"It is 2"<|end|>'
    "<|start|>assistant",
    "glm4moe": "<|observation|>\n<tool_response>\nIt is 2\n</tool_response><|assistant|>",
}


def between(name, calls, replies):
    tokenizer = bytes_under(source(name))
    encoder = ObservationEncoder(tokenizer, ChatTemplate(tokenizer))
    closer, ids = encoder.encode(Conversation([], [TOOL] if calls else None), calls, replies)
    return tokenizer.decode(closer, keep_special=True), tokenizer.decode(ids, keep_special=True)


@pytest.mark.parametrize("name", AFTER_A_CALL)
def test_a_tools_output_has_the_templates_own_frame(name):
    closer, text = between(name, [CALL], [OUTPUT])
    assert closer + text == AFTER_A_CALL[name] and closer == AFTER_A_CALL[name].partition(">")[0] + ">"


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "glm4_7", "gptoss", "llama3_1", "nemotron_3_nano"]
)
@pytest.mark.parametrize("has_call", [True, False])
def test_the_ids_end_the_whole_conversations_text_also_where_the_template_drops_reasoning(name, has_call):
    answer = {"role": "assistant", "content": "Three."} if not has_call else {"role": "assistant", "content": ""}
    answer |= {"reasoning_content": "Hm."} | ({"tool_calls": [CALL]} if has_call else {})
    reply = OUTPUT if has_call else {"role": "user", "content": "It is 2"}
    conversation = Conversation([{"role": "user", "content": "Q"}, answer, reply], [TOOL] if has_call else None)
    whole = ChatTemplate(bytes_under(source(name))).text(conversation, asks=True)
    closer, text = between(name, [CALL] * has_call, [reply])
    assert closer and "It is 2" in text and whole.endswith(closer + text)
    assert has_call or whole.removesuffix(closer + text).rstrip().endswith("Three.")


def test_a_schema_is_the_one_that_transformers_gives():
    def f(
        a: int,
        b: float,
        c: list[str],
        d: str | None,
        e: Literal["x", "y"],
        g: dict[str, int],
        h: "int | str",
        i: tuple[int, int],
        j: bool = True,
        k: Any = 1,
        m: str = "x",
        o: int | list[int] = 1,
    ) -> int:
        """Does a thing.

        More words.

        Args:
            a: first one
                goes on.
            b (float): second
            m: the drink (choices: ["tea", "coffee"])

        Returns:
            The sum.
        """

    # transformers 5.27's get_json_schema gave this, where each argument had a description.
    expected = """{"type": "function", "function": {"name": "f", "description": "Does a thing.\\n\\nMore words.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "first one goes on."},
    "b": {"type": "number", "description": "second"}, "c": {"type": "array", "items": {"type": "string"}},
    "d": {"type": "string", "nullable": true}, "e": {"type": "string", "enum": ["x", "y"]},
    "g": {"type": "object", "additionalProperties": {"type": "integer"}}, "h": {"type": ["integer", "string"]},
    "i": {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "integer"}]}, "j": {"type": "boolean"},
    "k": {}, "m": {"type": "string", "enum": ["tea", "coffee"], "description": "the drink"},
    "o": {"anyOf": [{"type": "integer"}, {"type": "array", "items": {"type": "integer"}}]}},
    "required": ["a", "b", "c", "d", "e", "g", "h", "i"]}, "return": {"type": "integer", "description": "The sum."}}}"""
    assert json.dumps(tool_schema("f", f)) == json.dumps(json.loads(expected))
