import base64
import io
import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers

import maxmoe
from maxmoe.data.chat.template import ChatTemplate
from maxmoe.data.encoding import encoder
from maxmoe.data.records.conversations import Conversation
from maxmoe.data.tokenization.backends import ByteTokenizer
from maxmoe.data.tokenization.tokenizers import load_tokenizer
from maxmoe.hf.export.byte_level import as_byte_level_bpe
from maxmoe.io.errors import InputError
from tests.data.helpers import BOS, EOS, dataset, predictions, read, write

TEXT = "".join(f"the line {i} is in the text, and then\n\n" for i in range(80))
MERGES = [("t", "h"), ("th", "e"), (" ", "the"), ("i", "n"), (" ", "in"), ("\n", "\n")]
MESSAGES = [
    {"role": role, "content": content}
    for role, content in (
        ("system", "Be."),
        ("user", "Hi"),
        ("assistant", "<think>x</think>Ho"),
        ("user", "Eh"),
        ("assistant", "Ah"),
    )
]


def hugging_face():
    """Its path, and the library's own ids for the text with BOS and EOS."""
    spec, merges = (
        as_byte_level_bpe(ByteTokenizer()),
        [[x.replace(" ", "Ġ").replace("\n", "Ċ") for x in pair] for pair in MERGES],
    )
    spec["model"]["vocab"] |= {"".join(pair): 258 + rank for rank, pair in enumerate(merges)}
    spec["model"]["merges"], spec["pre_tokenizer"] = merges, spec["pre_tokenizer"] | {"use_regex": True}
    ids = tokenizers.Tokenizer.from_str(json.dumps(spec)).compile().encode(TEXT).ids
    spec["truncation"] = {"max_length": 5, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    Path("folder").mkdir()
    write("folder/tokenizer.json", json.dumps(spec))
    return "folder", [*ids, EOS]


def sentence_piece():
    model = io.BytesIO()
    options = {"vocab_size": 40, "model_type": "bpe", "minloglevel": 2, "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXT.split("\n")), model_writer=model, **options)
    ids = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(TEXT, add_bos=True, add_eos=True)
    return write("a.model", model.getvalue()), ids


def tiktoken():
    pieces = [bytes([byte]) for byte in range(256)] + ["".join(pair).encode() for pair in MERGES]
    path = write(
        "a.tiktoken", "".join(f"{base64.b64encode(piece).decode()} {rank}\r\n" for rank, piece in enumerate(pieces))
    )
    return path, [
        262,
        *load_tokenizer(maxmoe.load_config(tokenizer_path=path, vocab_size=600)).encode([TEXT])[0].tolist(),
        263,
    ]


@pytest.mark.parametrize("make", [hugging_face, sentence_piece, tiktoken])
def test_a_text_in_many_pieces_gets_the_ids_of_the_whole(make, monkeypatch):
    monkeypatch.setattr(encoder, "PIECE_CHARACTERS", 20)
    path, ids = make()
    keys = {"tokenizer_path": path, "vocab_size": 600}
    assert len(ids) < len(TEXT)
    assert predictions(read(dataset(write("a.txt", TEXT), **keys))) == Counter(itertools.pairwise(ids))
    tokenizer = load_tokenizer(maxmoe.load_config(**keys))
    assert tokenizer.decode([*map(int, tokenizer.encode(["the line 1"])[0]), 599]) == "the line 1"
    with pytest.raises(InputError, match="more than vocab_size=30"):
        dataset("a.txt", **keys | {"vocab_size": 30})


def test_text_that_spells_a_special_token_stays_text():
    (batch,) = read(dataset(write("a.txt", "a</s>"), 1, tokenizer_path=hugging_face()[0], vocab_size=600))
    assert batch.targets[batch.in_loss].tolist() == [*b"a</s>", EOS]


def test_add_eos_is_refused_where_the_tokenizer_has_none(caplog):
    keys = {"tokenizer_path": hugging_face()[0], "vocab_size": 600}
    dataset(write("a.txt", "ab"), **keys, add_eos=True)
    assert "EOS" not in caplog.text
    write("folder/tokenizer_config.json", '{"eos_token": null}')
    with pytest.raises(InputError, match="add_eos=true, but the tokenizer names no EOS token"):
        dataset("a.txt", **keys, add_eos=True)
    dataset("a.txt", **keys)
    assert "documents end with none" in caplog.text


def test_named_templates_come_from_files_before_the_settings():
    def templates(**keys):
        return load_tokenizer(maxmoe.load_config(tokenizer_path="folder", vocab_size=600, **keys)).chat_templates

    hugging_face()
    assert templates() == {}
    listed = [{"name": "default", "template": "a"}, {"name": "rag", "template": "b"}]
    write("folder/tokenizer_config.json", json.dumps({"chat_template": listed}))
    assert templates() == {"default": "a", "rag": "b"}
    Path("folder/additional_chat_templates").mkdir()
    write("folder/additional_chat_templates/tool_use.jinja", b"c\r\n")
    write("folder/chat_template.jinja", "d")
    assert templates() == {"default": "d", "tool_use": "c\n"}
    assert templates(chat_template="e") == {"default": "e"}


def test_a_wrong_tokenizer_file_is_named():
    with pytest.raises(InputError, match=r"Cannot read .*a\.model with tokenizer_type=sentencepiece"):
        load_tokenizer(maxmoe.load_config(tokenizer_path=write("a.model", "text")))
    with pytest.raises(InputError, match=r"b\.json does not exist"):
        load_tokenizer(maxmoe.load_config(tokenizer_path="b.json"))


def conversations(count=1, length=128, messages=MESSAGES, **keys):
    path = write("a.jsonl", (json.dumps({"messages": messages}) + "\n") * count)
    return read(dataset(path, rows=1, use_sft=True, max_target_length=length, **keys))


def spelt(ids):
    return "".join({BOS: "^", EOS: "$"}.get(x, chr(x)) for x in np.maximum(ids, ~ids))


TURNS = "{% for m in messages %}[{{ m.role }}]@</s>\n{% endfor %}{{ '[assistant]' if add_generation_prompt }}"


@pytest.mark.parametrize(
    ("content", "trained"),
    [
        ("{{ m.content }}", "<think>x</think>Ho$Ah$"),
        ("{{ m.content if loop.last else m.content.split('</think>')[-1] }}", "Ho$Ah$"),
        (
            "{% if m.role == 'assistant' %}{% generation %}{{ m.content.split('</think>')[-1] }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}",
            "HoAh",
        ),
    ],
    ids=["plain", "drops old reasoning", "generation tags"],
)
def test_the_loss_is_on_the_assistants_turns(content, trained):
    (batch,) = conversations(chat_template=TURNS.replace("@", content))
    assert spelt(batch.targets[batch.in_loss]) == trained
    assert spelt(batch.inputs[0]).startswith("[system]")


def test_a_call_of_a_tool_is_trained_where_only_the_last_turn_gets_reasoning():
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "look"}]}
    messages = [MESSAGES[1], call, {"role": "tool", "content": "seen"}, MESSAGES[4]]
    content = "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    content += "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}"
    (batch,) = conversations(messages=messages, chat_template=TURNS.replace("@", content))
    assert spelt(batch.targets[batch.in_loss]) == "look$<think></think>Ah$"


def test_a_conversation_with_nothing_to_train_is_refused_and_an_icon_is_just_text():
    messages = MESSAGES[:2]
    with pytest.raises(InputError, match="line 1: no message has the role assistant"):
        conversations(messages=messages)
    assert conversations(messages=messages, sft_train_on_completion_only=False)
    (batch,) = conversations(messages=[{"role": "user", "content": "\U000f0001"}, MESSAGES[4]])
    assert spelt(batch.targets[batch.in_loss]) == "Ah$"


def test_a_template_gets_every_named_token():
    path, _ = hugging_face()
    write("folder/tokenizer_config.json", json.dumps({"pad_token": {"content": "P"}, "add_bos_token": True}))
    template = "{{ pad_token }}{{ eos_token }}{{ add_bos_token }}{{ messages[0].content }}"
    config = maxmoe.load_config(tokenizer_path=path, chat_template=template)
    assert ChatTemplate(load_tokenizer(config)).text(Conversation(MESSAGES[1:2])) == "P</s>Hi"


def test_a_conversation_keeps_the_whole_turns_that_fit_one_row(caplog):
    whole = "^system: Be.\nuser: Hi\nassistant: <think>x</think>Ho$user: Eh\nassistant: Ah$"
    batches = conversations(3, length=160, sft_train_on_completion_only=False)
    assert [spelt(batch.targets[batch.in_loss]) for batch in batches] == [whole[1:] * 2, whole[1:]]
    assert "longer than a row" not in caplog.text
    first_turn = whole[: whole.index("$") + 1]
    for length in (len(first_turn) - 1, len(whole) - 2):
        (batch,) = conversations(length=length)
        assert spelt(batch.targets[batch.segment_ids != 0]) == first_turn[1:]
        assert spelt(batch.targets[batch.in_loss]) == "<think>x</think>Ho$"
    assert "Cut to the whole turns that fit: 1. Left out, since no answer fits: 0" in caplog.text
    with pytest.raises(InputError, match=f"no answer fits: 3. max_target_length={len(whole) - 1} would hold them all"):
        conversations(3, length=len(first_turn) - 2)


def test_a_template_can_refuse_and_cannot_reach_python():
    for template, message in (
        ("{{ raise_exception('no system role') }}", "line 1: .*no system role"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ):
        with pytest.raises(InputError, match=message):
            conversations(chat_template=template)
