"""One conversation, written in every spelling, has the same ids and mask under each published chat template."""

import json
import random
import re
from typing import NamedTuple

import pytest

from maxmoe.data.chat.template import ChatTemplate
from maxmoe.data.records.reader import conversation_of
from tests.data.published_templates import PUBLISHED, bytes_under, marked, source

QUICK = ("gptoss", "qwen3", "qwen3_5_think", "glm4moe", "deepseekv3", "llama3_1")
FOR_PICTURES = ("idefics", "llava", "smolvlm")  # Most of these take no message whose content is plain text.
FEATURES = ((), ("mask",), ("system",), ("reasoning",), ("call",), ("call", "tools", "parallel", "reasoning", "mask"))


class Story(NamedTuple):
    """A conversation in no spelling. Each of its texts is a word that occurs once."""

    system: str
    exchanges: list[tuple[str, str]]  # The last question is answered after the calls.
    calls: list[tuple[str, str]]  # Each is an argument and an output.
    reasoning: str
    has_tools: bool
    masks_first_answer: bool

    @property
    def trained_words(self):
        answers = [answer for _, answer in self.exchanges[self.masks_first_answer :]]
        return {*answers, *(argument for argument, _ in self.calls), self.reasoning} - {""}

    @property
    def words(self):
        return {self.system, self.reasoning, *(word for pair in self.exchanges + self.calls for word in pair)} - {""}


def story_with(features, generator):
    words = (f"w{number}w" for number in generator.sample(range(10**4), 20))
    call_count = ("call" in features) + ("parallel" in features)
    return Story(
        system=next(words) * ("system" in features),
        exchanges=[(next(words), next(words)) for _ in range(generator.randint(2, 3))],
        calls=[(next(words), next(words)) for _ in range(call_count)],
        reasoning=next(words) * ("reasoning" in features),
        has_tools="tools" in features,
        masks_first_answer="mask" in features,
    )


PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "High water", "parameters": PORT}
TOOLS = (
    {"tools": [{"type": "function", "function": TIDE}]},
    {"tools": json.dumps([TIDE])},
    {"functions": [TIDE]},
    {"tools": [{"name": "tide", "description": "High water", "input_schema": PORT}]},
)
CONTENTS = (
    lambda text: text,
    lambda text: [{"type": "text", "text": text[:2]}, {"type": "text", "text": text[2:]}],
    lambda text: [{"type": "text", "value": text}],
)
CALLS = (
    lambda calls: [{"role": "assistant", "content": "", "tool_calls": [wrapped(x) for x in calls]}],
    lambda calls: [{"role": "assistant", "content": None, "tool_calls": [wrapped(as_text(x)) for x in calls]}],
    lambda calls: [{"role": "assistant", "tool_calls": json.dumps(calls)}],
    lambda calls: [{"role": "assistant", "content": None, "function_call": alone(list(map(as_text, calls)))}],
    lambda calls: [{"role": "function_call", "content": json.dumps(alone(calls))}],
    lambda calls: [{"role": "tool_call", "content": json.dumps(x)} for x in calls],
    lambda calls: [{"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(x)} for x in calls]}],
)
REASONINGS = (
    lambda text, answer: {"content": answer, "reasoning_content": text},
    lambda text, answer: {"content": answer, "thinking": text},
    lambda text, answer: {"content": answer, "reasoning": text},
    lambda text, answer: {"content": [{"type": "reasoning", "value": text}, {"type": "text", "value": answer}]},
)
MASKS = ({"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"train": False}, {})
ROLES = {"user": ("user", "human"), "assistant": ("assistant", "gpt", "model", "Assistant")}
ROLES["tool"] = ("tool", "function", "observation", "tool_response", "ipython")
SPELLINGS = max(map(len, (TOOLS, CONTENTS, CALLS, REASONINGS, MASKS, *ROLES.values())))


def wrapped(call):
    return {"type": "function", "function": call}


def as_text(call):
    return call | {"arguments": json.dumps(call["arguments"])}


def alone(calls):
    return calls if len(calls) > 1 else calls[0]


def spelt(story, pick):
    """Writes the story as a record. `pick` chooses among the spellings of each thing."""

    def say(role, text):
        return {"role": pick(ROLES[role]), "content": pick(CONTENTS)(text)}

    messages = [x for question, answer in story.exchanges for x in (say("user", question), say("assistant", answer))]
    record = dict(pick(TOOLS)) if story.has_tools else {}
    if story.reasoning:
        messages[-1] |= pick(REASONINGS)(story.reasoning, story.exchanges[-1][1])
    if story.calls:
        calls = pick(CALLS)([{"name": "tide", "arguments": {"port": argument}} for argument, _ in story.calls])
        messages[-1:-1] = [*calls, *(say("tool", output) for _, output in story.calls)]
    if story.masks_first_answer:
        messages[1] |= (mask := pick(MASKS))
        if not mask:
            roles = (*ROLES["user"], *ROLES["tool"])
            record["message_loss_mask"] = [int(x["role"] not in roles and n > 1) for n, x in enumerate(messages)]
    if story.system and pick((True, False)):
        messages.insert(0, {"role": "system", "content": story.system})
    elif story.system:
        record["system"] = story.system
    names = pick(({}, {"role": "from", "content": "value"}))
    messages = [{names.get(key, key): value for key, value in message.items()} for message in messages]
    return record | {"conversations" if names else "messages": pick((messages, messages, json.dumps(messages)))}


def outcome(chat, record):
    conversation = conversation_of(record, "messages")
    try:
        return marked(*chat.encode(conversation)[:2])
    except ValueError as error:
        assert "chat template" in str(error)
        return None


def outcomes(name):
    """Gives each story with its marked text, or None if it is refused. The first spelling is OpenAI's."""
    chat = ChatTemplate(bytes_under(source(name)))
    generator = random.Random(name)
    for features in FEATURES:
        story = story_with(features, generator)
        picks = [lambda choices, n=n: choices[n % len(choices)] for n in range(SPELLINGS)] + [generator.choice] * 3
        expected, *others = (outcome(chat, spelt(story, pick)) for pick in picks)
        assert others == [expected] * len(others)
        yield story, expected


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in PUBLISHED])
def test_every_spelling_gives_the_same_ids_and_trains_just_what_the_assistant_says(name):
    found = list(outcomes(name))
    assert found[0][1] or name.startswith(FOR_PICTURES), "A plain conversation is refused."
    for story, text in found:
        if text is not None:
            assert set(re.findall(r"w\d+w", text)) == story.words
            trained = set(re.findall(r"w\d+w", "".join(re.findall("«.*?»", text, re.DOTALL))))
            if "endgeneration" in source(name):  # Tags decide, and some leave reasoning out while thinking is off.
                trained |= {story.reasoning} - {""}
            assert trained == story.trained_words


@pytest.mark.parametrize("name", ["gptoss", "qwen3", "qwen3_5_think", "glm4moe"])
def test_the_templates_of_the_moe_families_take_every_story(name):
    assert all(text for _, text in outcomes(name))
