"""The loss under small templates that have the quirks of the real ones."""

import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import maxmoe
from maxmoe.data.chat.template import ChatTemplate, end_of_turn_id
from maxmoe.data.records.reader import conversation_of
from maxmoe.data.tokenization.tokenizers import load_tokenizer

LAST_USER = "{% set ns = namespace(user=-1) %}{% for m in messages %}"
LAST_USER += "{% if m.role == 'user' %}{% set ns.user = loop.index0 %}{% endif %}{% endfor %}"
TEMPLATES = {
    # A turn has channels, only the last one keeps its reasoning, and three different tokens end a turn.
    "channels": """<|S|>system<|M|>Be a help.<|E|>{% for m in messages %}<|S|>{{ m.role }}
        {%- if m.role != 'assistant' %}<|M|>{{ m.content }}<|E|>
        {%- else %}{% if loop.last and m.thinking %}<|C|>analysis<|M|>{{ m.thinking }}<|E|><|S|>assistant{% endif %}
        {%- if 'tool_calls' in m %} to={{ m.tool_calls[0].function.name }}<|M|>
        {{- m.tool_calls[0].function.arguments | tojson }}<|call|>
        {%- else %}<|C|>final<|M|>{{ m.content + ('<|R|>' if loop.last and not add_generation_prompt else '<|E|>') }}
        {%- endif %}{% endif %}{% endfor %}{{ '<|S|>assistant' if add_generation_prompt }}""",
    # The prompt opens the reasoning, turns before the last question lose it, and arguments must be an object.
    "thinks": LAST_USER
    + """{{ raise_exception('No question.') if ns.user < 0 }}{% for m in messages %}<|S|>{{ m.role }}:
        {%- if m.role == 'assistant' and loop.index0 > ns.user %}<think>{{ m.thinking }}</think>{% endif %}
        {{- m.content | trim }}{% for c in m.tool_calls %}<tool>{{ c.function.name }}
        {%- for key, value in c.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}</tool>{% endfor %}
        {{- '<|E|>\n' }}{% endfor %}{{ '<|S|>assistant:<think>' if add_generation_prompt }}""",
    # Nothing closes a turn but the next one's header.
    "open": """{% for m in messages %}<|{{ m.role }}|>{{ m.content }}
        {%- for c in m.tool_calls %}<tool>{{ c.function.name }} at {{ c.function.arguments.at }}</tool>{% endfor %}
        {%- endfor %}
        {{- '<|assistant|>' if add_generation_prompt }}""",
    # Arguments must be text, and the answer after a tool's output has no header.
    "joins": """{% for m in messages %}{% if m.role == 'assistant' %}
        {{- '<|assistant|>' if loop.first or loop.previtem.role != 'tool' }}{{ m.content }}
        {%- for c in m.tool_calls %}{{ '<tool>' + c.function.name + c.function.arguments }}</tool>{% endfor %}<|E|>
        {%- else %}<|{{ m.role }}|>{{ m.content }}{% endif %}{% endfor %}
        {{- '<|assistant|><think>' if add_generation_prompt and messages[-1].role != 'tool' }}""",
}
MARKERS = ["<|S|>", "<|M|>", "<|E|>", "<|C|>", "<|R|>", "<|call|>", "<|user|>", "<|assistant|>", "<|tool|>", "<think>"]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, content="", **more):
    return say("assistant", content, tool_calls=[{"function": {"name": "look", "arguments": arguments}}], **more)


ASK, SEEN = say("user", "Where?"), say("tool", "seen")
CASES = {
    "an answer that is also in the header": [ASK, say("assistant", "a"), ASK, say("assistant", "s")],
    "reasoning before a call": [ASK, call({"at": "x"}, thinking="Hm"), SEEN, say("assistant", "Here", thinking="So")],
    "a call in an earlier round": [ASK, call({"at": "x"}), SEEN, say("assistant", "Here"), ASK, say("assistant", "Ok")],
    "null content and arguments as text, last": [ASK, call('{"at": "x"}', None)],
    "content in parts": [ASK, say("assistant", [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}])],
    "the assistant first, and twice": [say("assistant", "Hi"), say("assistant", "Ho"), ASK, say("assistant", "Ok")],
    "a weight of 0": [ASK, say("assistant", "No", weight=0), ASK, say("assistant", "Ok", weight=1)],
    "a capitalized role": [ASK, say("Assistant", "One"), ASK, say("assistant", "Two"), ASK],
}
CALLED, JOINED = ' to=look<|M|>{"at": "x"}<|call|>', '<tool>look{"at": "x"}</tool><|E|>'
OPEN = "<tool>look at x</tool>"
TRAINED = {
    "channels": [
        "<|C|>final<|M|>a<|E|> + <|C|>final<|M|>s<|R|>",
        f"{CALLED} + <|C|>analysis<|M|>So<|E|><|S|>assistant<|C|>final<|M|>Here<|R|>",
        f"{CALLED} + <|C|>final<|M|>Here<|E|> + <|C|>final<|M|>Ok<|R|>",
        CALLED,
        "<|C|>final<|M|>AB<|R|>",
        "<|C|>final<|M|>Hi<|E|> + <|C|>final<|M|>Ho<|E|> + <|C|>final<|M|>Ok<|R|>",
        "<|C|>final<|M|>Ok<|R|>",
        "<|C|>final<|M|>One<|E|> + <|C|>final<|M|>Two<|E|>",
    ],
    "thinks": [
        "a<|E|> + </think>s<|E|>",
        "Hm</think><tool>look at=x</tool><|E|> + So</think>Here<|E|>",
        "<tool>look at=x</tool><|E|> + Here<|E|> + </think>Ok<|E|>",
        "</think><tool>look at=x</tool><|E|>",
        "</think>AB<|E|>",
        "Hi<|E|> + Ho<|E|> + </think>Ok<|E|>",
        "</think>Ok<|E|>",
        "One<|E|> + Two<|E|>",
    ],
    "open": [
        "a<|user|> + s<|user|>",
        f"<think>\nHm\n</think>\n\n{OPEN}<|tool|> + <think>\nSo\n</think>\n\nHere<|user|>",
        f"{OPEN}<|tool|> + Here<|user|> + Ok<|user|>",
        f"{OPEN}<|tool|>",
        "AB<|user|>",
        "Hi<|assistant|>Ho<|user|> + Ok<|user|>",
        "Ok<|user|>",
        "One<|user|> + Two<|user|>",
    ],
    "joins": [
        "a<|E|> + s<|E|>",
        f"\nHm\n</think>\n\n{JOINED} + <think>\nSo\n</think>\n\nHere<|E|>",
        f"{JOINED} + Here<|E|> + Ok<|E|>",
        JOINED,
        "AB<|E|>",
        "Hi<|E|> + Ho<|E|> + Ok<|E|>",
        "Ok<|E|>",
        "One<|E|> + Two<|E|>",
    ],
}


def byte_tokenizer(template=""):
    return load_tokenizer(maxmoe.load_config(chat_template=template))


def marker_tokenizer(template):
    """Each marker is one token, and so are two line ends at the end of a text."""
    plain = [chr(number) for number in range(33, 127)] + ["Ġ", "Ċ", "ĊĊ"]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    vocab = {token: number for number, token in enumerate(plain + MARKERS)}
    spec = {"version": "1.0", "pre_tokenizer": level, "decoder": level}
    spec["added_tokens"] = [{"id": vocab[token], "content": token, **flags} for token in MARKERS]
    spec["model"] = {"type": "BPE", "vocab": vocab, "merges": [["Ċ", "Ċ"]]}
    tokenizers.Tokenizer.from_str(json.dumps(spec)).save("tokenizer.json")
    return load_tokenizer(maxmoe.load_config(tokenizer_path="tokenizer.json", chat_template=template))


def trained(tokenizer, messages, answers_only=True, **record):
    conversation = conversation_of({"messages": messages, **record}, "messages")
    ids, is_trained, *_ = ChatTemplate(tokenizer).encode(conversation, answers_only)
    markers = {number: token for token, number in tokenizer.added_tokens.items()}
    runs = np.split(ids, np.flatnonzero(np.diff(is_trained, prepend=False)))[1::2]
    return " + ".join("".join(markers.get(x) or tokenizer.decode([x]) for x in run.tolist()) for run in runs)


@pytest.mark.parametrize("make", [byte_tokenizer, marker_tokenizer])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_loss_is_on_what_the_assistant_says_and_on_what_ends_its_turn(name, make):
    tokenizer = make(TEMPLATES[name])
    found = {case: trained(tokenizer, messages) for case, messages in CASES.items()}
    assert found == dict(zip(CASES, TRAINED[name], strict=True))


@given(st.lists(st.text("aS|<> E\n", max_size=8).map(str.strip), min_size=2, max_size=6))
def test_no_words_mislead_the_search_for_turns(words):
    messages = [say(("user", "assistant")[number % 2], f"{text}<|E|>.") for number, text in enumerate(words)]
    closers = ["<|R|>" if number == len(words) - 1 else "<|E|>" for number in range(len(words))]
    expected = [f"<|C|>final<|M|>{x['content']}{closer}" for x, closer in zip(messages, closers, strict=True)][1::2]
    assert trained(byte_tokenizer(TEMPLATES["channels"]), messages) == " + ".join(expected)


def test_the_token_that_ends_a_turn():
    ends = {name: end_of_turn_id(marker_tokenizer(template)) for name, template in TEMPLATES.items()}
    ids = marker_tokenizer("").added_tokens
    assert ends == {"channels": ids["<|R|>"], "thinks": ids["<|E|>"], "open": ids["<|user|>"], "joins": ids["<|E|>"]}
    assert end_of_turn_id(byte_tokenizer()) == 257
    assert end_of_turn_id(byte_tokenizer(TEMPLATES["thinks"])) is None
    assert end_of_turn_id(marker_tokenizer("")) is None


def test_line_ends_of_the_prompt_get_no_loss_where_they_are_other_tokens_in_the_whole_text():
    template = "{% for m in messages %}{{ m.role }}\n\n{{ m.content }}<|E|>{% endfor %}"
    tokenizer = marker_tokenizer(template + "{{ 'assistant\n\n' if add_generation_prompt }}")
    assert trained(tokenizer, [ASK, say("assistant", "Here")]) == "Here<|E|>"


def test_the_byte_tokenizers_template_shows_tools_and_their_calls():
    messages = [ASK, call('{"at": "x"}', None), say("tool", {"seen": True}), say("assistant", "Here")]
    said = '<tool_call>{"name": "look", "arguments": {"at": "x"}}</tool_call></s>'
    assert trained(byte_tokenizer(), messages) == f"{said} + Here</s>"
    assert trained(byte_tokenizer(), messages, False, tools=[{"name": "look"}]) == (
        '<s>tools: [{"type": "function", "function": {"name": "look"}}]\n'
        f'user: Where?\nassistant: {said}tool: {{"seen": true}}\nassistant: Here</s>'
    )


def test_a_turn_of_weight_0_is_not_trained_even_where_all_else_is():
    text = trained(byte_tokenizer(), CASES["a weight of 0"], answers_only=False)
    assert text == "<s>user: Where?\nassistant:  + user: Where?\nassistant: Ok</s>"


@pytest.mark.parametrize(
    ("template", "messages", "reason"),
    [
        ("{% for m in messages %}{{ m.content }}</s>{% endfor %}", [ASK, call({})], "leaves out the call of look"),
        ("{{ messages[-1].content }}</s>", CASES["a weight of 0"], 'leaves out the user message "Where'),
        (
            "{% for m in messages %}{{ m.content }}({{ m.content | length }}){% endfor %}",
            [ASK, say("assistant", "a")],
            "does not show for sure where the assistant's message",
        ),
        ("", [ASK, call("{at")], "arguments of a call of look are not JSON"),
        ("", [say("user", [{"type": "image"}])], "neither text nor parts of text"),
        ("", [ASK, say("assistant", "a", weight=0.5)], "weight must be 0 or 1"),
    ],
)
def test_what_cannot_be_trained_for_sure_is_refused(template, messages, reason):
    with pytest.raises(ValueError, match=reason):
        trained(byte_tokenizer(template), messages)
