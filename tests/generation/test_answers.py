"""A model's text as it streams: its characters, its stop strings, its reasoning and its tool calls."""

# ruff: noqa: RUF001

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxmoe.data.chat.template import ChatTemplate
from maxmoe.data.records.conversations import Conversation
from maxmoe.data.tokenization.backends import ByteTokenizer
from maxmoe.generation.answers.splitter import AnswerSplitter
from maxmoe.generation.answers.tool_calls import FORMATS, format_of
from maxmoe.generation.text_stream import TextStream
from tests.data.published_templates import bytes_under, source

PARAMETERS = {"city": {"type": "string", "description": "A city."}, "days": {"type": "integer", "description": "Days."}}
PARAMETERS |= {"zip": {"type": "string", "description": "A code."}, "more": {"type": "object", "description": "More."}}
FUNCTION = {
    "name": "get_weather",
    "description": "Gives it.",
    "parameters": {"type": "object", "properties": PARAMETERS},
}
ARGUMENTS = [{"city": 'Zürich "Süd"\n{2}', "days": 2}, {"zip": "75001", "more": {"wind": [True, None, 1.5]}}]


@given(st.text("aé€😀b", max_size=12), st.lists(st.text("aé€😀b", min_size=1, max_size=3), max_size=3))
def test_a_stream_gives_whole_characters_up_to_the_first_stop_string_to_end(text, stops):
    stream = TextStream(ByteTokenizer(), stops, before=list("é".encode()))
    pieces = [*map(stream.add, text.encode()), stream.finish()]
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    expected = text if end is None else text[: end - max(len(x) for x in stops if text[:end].endswith(x))]
    assert ("".join(pieces), stream.has_stopped) == (expected, end is not None)


@given(st.lists(st.sampled_from([97, 0xC3, 0xA9, 0xE2, 0x82, 0xFF, 256]), max_size=12))
def test_a_stream_of_any_tokens_is_their_decoded_text(ids):
    stream = TextStream(ByteTokenizer())
    assert "".join([*map(stream.add, ids), stream.finish()]) == ByteTokenizer().decode(ids)


def split(text, prompt_end="", format=None):
    """Gives the reasoning, the words and the calls, which must not depend on how the text is cut."""
    results = []
    for size in (1, 7, len(text) or 1):
        splitter = AnswerSplitter(prompt_end, format, {"get_weather": PARAMETERS})
        deltas = [x for start in range(0, len(text), size) for x in splitter.add(text[start : start + size])]
        deltas += splitter.finish()
        texts = ("".join(x for name, x in deltas if name == field) for field in ("reasoning_content", "content"))
        results.append((*texts, [(call.name, call.arguments) for call in splitter.calls]))
    assert results[0] == results[1] == results[2]
    return results[0]


def written_by(name, **answer):
    """Gives what a model writes for this answer under a published template, its prompt's end, and its format."""
    template = ChatTemplate(bytes_under(source(name)))
    tools = None if name == "deepseekv3" else [{"type": "function", "function": FUNCTION}]  # That one lists none.
    question = Conversation([{"role": "user", "content": "Weather?"}], tools)
    prompt = template.text(question, asks=True)
    whole = template.text(
        question._replace(messages=[*question.messages, {"role": "assistant", "content": ""} | answer])
    )
    if name == "deepseekv3":  # Its prompt opens the reasoning, which it leaves out of a turn with calls.
        prompt = prompt.removesuffix("<think>\n")
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt).rstrip()
    ends = (
        "<|im_end|>",
        "<|call|>",
        "<|return|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<｜end▁of▁sentence｜>",
        "<eos>",
        "</s>",
    )
    for end in (*ends, ByteTokenizer().eos):
        text = text.removesuffix(end)
    return text.rstrip(), prompt[-40:], format_of(source(name))


@pytest.mark.parametrize(
    ("name", "reasons", "count"),
    [
        *(
            (name, True, 2)
            for name in ("qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "mistral_medium_3_5", "nemotron_3_nano")
        ),
        *((name, False, 2) for name in ("qwen2_5", "qwen3_coder", "deepseekv3")),
        ("gemma4", True, 2),
        ("gptoss", True, 1),
        ("llama3_1", False, 1),
    ],
)
def test_calls_come_back_as_the_published_template_wrote_them(name, reasons, count):
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
        for number, arguments in enumerate(ARGUMENTS[:count])
    ]
    reasoning = {"reasoning_content": "I must\nlook."} if reasons else {}
    expected = (reasoning.get("reasoning_content", ""), "", [("get_weather", x) for x in ARGUMENTS[:count]])
    assert split(*written_by(name, tool_calls=calls, **reasoning)) == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "gptoss", "mistral_medium_3_5"])
def test_reasoning_comes_apart_from_the_answer(name):
    assert split(*written_by(name, reasoning_content="2 < 3.", content="Yes,\n<b>.")) == ("2 < 3.", "Yes,\n<b>.", [])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("Granite", 'Wait. <|tool_call|>[{"name": "get_weather", "arguments": {"days": 2}}]'),
        ("Granite", 'Wait. <tool_call>[{"arguments": {"days": 2}, "name": "get_weather"}]'),
        ("Mistral 7B", 'Wait.[TOOL_CALLS] [{"name": "get_weather", "arguments": "{\\"days\\": 2}"}]'),
        (
            "MiniMax",
            'Wait.\n<minimax:tool_call>\n<invoke name="get_weather">\n'
            '<parameter name="days">2</parameter>\n</invoke>\n</minimax:tool_call>',
        ),
        (
            "Kimi",
            "Wait.<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0"
            '<|tool_call_argument_begin|>{"days": 2}<|tool_call_end|><|tool_calls_section_end|>',
        ),
        (
            "DeepSeek",
            "Wait.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather"
            '<｜tool▁sep｜>{"days": 2}<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
        ),
        ("Hermes", '<tool_call>{"name": "get_weather", "arguments": {"days": 2}}</tool_call> Wait.'),
    ],
)
def test_the_formats_of_other_templates(format, text):
    assert split(text, format=FORMATS[format]) == ("", "Wait.", [("get_weather", {"days": 2})])


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@given(st.lists(st.sampled_from(['{"name": ', "[", "]", "}", '"a"', "NaN", " ", "<", "<think>", None]), max_size=6))
def test_text_that_holds_no_call_is_kept(format, parts):
    text = "So" + "".join(part or format.opener for part in parts)
    _, words, calls = split(text, format=format)
    assert calls or "".join(words.split()) == "".join(text.split())
