"""Checks conversations under real chat templates, with transformers as the reference for their ids.

    python scripts/check_chat_templates.py CONVERSATIONS.jsonl TEMPLATE.jinja... [--show]

It needs transformers, but not PyTorch. Each template gets a small tokenizer in which its markers are single tokens.
The loss is checked by rules that do not depend on how turns are found: it covers what the assistant says, ends each
turn on a marker, and covers nothing of the other messages or of the generation prompt's first marker.
"""

import argparse
import datetime
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import maxmoe
from maxmoe.data.chat.template import ChatTemplate, end_of_turn_id
from maxmoe.data.records.conversations import Conversation, functions_called
from maxmoe.data.records.reader import conversation_of
from maxmoe.data.tokenization.tokenizers import load_tokenizer

TODAY = datetime.datetime(2025, 1, 1)
MARKER = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|</?s>|</?think>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]")


def reference_tokenizer(base: str, template: str, folder: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(set(MARKER.findall(template))), special_tokens=True)
    # maxmoe gives every template one fixed day.
    tokenizer.chat_template = re.sub(r"strftime_now\([\"'](.*?)[\"']\)", lambda x: repr(TODAY.strftime(x[1])), template)
    tokenizer.save_pretrained(folder)
    return tokenizer


def reference_ids(tokenizer: Any, conversation: Conversation) -> list[int] | None:
    """Gives None where transformers refuses the conversation with its arguments both as objects and as text."""
    messages = json.loads(json.dumps(conversation.messages))
    functions = [function for message in messages for function in functions_called(message)]
    for spell in (lambda x: json.loads(x) if isinstance(x, str) else x, json.dumps):
        for function in functions:
            function["arguments"] = spell(function["arguments"])
        try:
            return tokenizer.apply_chat_template(messages, conversation.tools)["input_ids"]
        except Exception:  # A template can raise anything.
            continue
    return None


def problems(tokenizer: Any, conversation: Conversation, turns: list[list[int]]) -> list[str]:
    answers = [x for x in conversation.messages if x["role"] == "assistant" and x.get("weight", 1)]
    if len(turns) != len(answers):
        return [f"{len(turns)} turns are trained, of {len(answers)}"]
    found, others = [], [x["content"] for x in conversation.messages if x not in answers and len(x["content"]) > 3]
    for answer, ids in zip(answers, turns, strict=True):
        text, said = tokenizer.decode(ids), [x["name"] for x in functions_called(answer)] or [answer["content"]]
        found += [f"{words!r} is not trained" for words in said if words not in text]
        found += [f"{words!r} is trained" for words in others if words in text and words not in answer["content"]]
        if ids[-1] not in tokenizer.added_tokens_decoder:
            found.append(f"{text!r} does not end on a marker")
        if "assistant" in text[:32].lower():
            found.append(f"{text!r} starts within the header")
    return found


def check(template: Path, conversations: list[Conversation], base: str, shows: bool) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        theirs = reference_tokenizer(base, template.read_text(), folder)
        ours = load_tokenizer(maxmoe.load_config(tokenizer_path=folder, vocab_size=2**18))
    chat, end, verdicts = ChatTemplate(ours), end_of_turn_id(ours), []
    for number, conversation in enumerate(conversations, 1):
        expected = reference_ids(theirs, conversation)
        try:
            ids, is_trained, *_ = chat.encode(conversation)
        except ValueError as error:
            verdicts.append("both refuse" if expected is None else f"refused: {error}")
            continue
        runs = np.split(ids, np.flatnonzero(np.diff(is_trained)) + 1)
        is_tagged = "endgeneration" in ours.chat_template  # Then the template's author has said what is trained.
        found = [] if is_tagged else problems(theirs, conversation, [run.tolist() for run in runs[1::2]])
        if expected not in (ids.tolist(), ids[:-1].tolist() if ids[-1] == end else None):
            found.append("the ids differ")
        verdicts.append(f"WRONG: {'; '.join(found)}" if found else "right")
        if shows:
            print(f"  {number}:", [theirs.decode(run.tolist()) for run in runs[1::2]])
    stop = "no one token" if end is None else theirs.decode([end])
    print(f"{template.name}: {verdicts.count('right')} of {len(verdicts)} right. A turn ends with {stop}")
    for number, verdict in enumerate(verdicts, 1):
        if verdict != "right":
            print(f"  {number}: {verdict}")
    return not any(verdict.startswith("WRONG") for verdict in verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("conversations", type=Path)
    parser.add_argument("templates", type=Path, nargs="+")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="gives the plain tokens")
    parser.add_argument("--show", action="store_true", help="print what is trained")
    options = parser.parse_args()
    records = map(json.loads, options.conversations.read_text().splitlines())
    conversations = [conversation for record in records if (conversation := conversation_of(record, "messages"))]
    passed = [check(template, conversations, options.tokenizer, options.show) for template in options.templates]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
