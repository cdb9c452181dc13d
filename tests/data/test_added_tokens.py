"""Tokens that only a tokenizer's settings list. scripts/fixtures/added_tokens.py has recorded transformers' ids."""

import json
from pathlib import Path

import pytest

import maxmoe
from maxmoe.data.tokenization.tokenizers import load_tokenizer
from tests.data.helpers import write
from tests.data.test_tokenizers import sentence_piece
from tests.support import FIXTURES

FIXTURE = json.loads((FIXTURES / "added_tokens.json").read_text())


def loaded(case, vocab_size=400):
    Path("folder").mkdir(exist_ok=True)
    for name, content in (FIXTURE["cases"][case]["files"] | {"tokenizer.json": FIXTURE["tokenizer.json"]}).items():
        write(f"folder/{name}", json.dumps(content))
    return load_tokenizer(maxmoe.load_config(tokenizer_path="folder", vocab_size=vocab_size))


@pytest.mark.parametrize("case", FIXTURE["cases"])
def test_the_ids_are_those_of_transformers(case):
    tokenizer, expected = loaded(case), FIXTURE["cases"][case]
    assert [tokenizer.encode_with_specials(text) for text in expected["texts"]] == expected["ids"]
    assert [list(ids) for ids in tokenizer.encode_plain(expected["texts"])] == expected["plain_ids"]
    assert [tokenizer.decode(ids) for ids in expected["ids"]] == expected["decoded"]


def test_a_token_that_the_model_has_no_id_for_stays_text_and_the_checksum_tells():
    whole, short = loaded("a gap in the ids"), loaded("a gap in the ids", vocab_size=262)
    assert whole.encode_with_specials("<think></think>") == [261, 262]
    assert short.encode_with_specials("<think></think>") == [261, *short.encode(["</think>"])[0]]
    assert (short.vocab_size, short.checksum == whole.checksum) == (262, False)


def test_a_sentencepiece_model_gets_its_listed_tokens():
    Path("folder").mkdir()
    Path(sentence_piece()[0]).rename("folder/tokenizer.model")
    listed = {40: {"content": "<|end|>", "special": True}, 41: {"content": "<think>"}}
    write("folder/tokenizer_config.json", json.dumps({"added_tokens_decoder": listed}))
    tokenizer = load_tokenizer(maxmoe.load_config(tokenizer_path="folder/tokenizer.model"))
    (word,) = tokenizer.encode(["the"])
    ids = tokenizer.encode_with_specials("<think>the<|end|>")
    assert ids == [41, *word, 40]
    assert {40, 41} & set(tokenizer.encode_plain(["<think>the<|end|>"])[0]) == {41}
    assert (tokenizer.decode(ids), tokenizer.decode(ids, keep_special=True)) == ("<think>the", "<think>the<|end|>")
