"""Where generation ends: at the model's positions, and at the tokens that end a turn."""

import pytest

import maxmoe
from maxmoe.generation.stop_tokens import stop_ids
from maxmoe.io.errors import InputError
from tests.data.test_conversations import TEMPLATES, marker_tokenizer
from tests.support import family_config


def test_a_prompt_past_the_models_positions_is_refused_and_a_text_ends_with_them(caplog, monkeypatch):
    sampler = maxmoe.Sampler(family_config("qwen3", override_model_config=True, max_position_embeddings=14))
    monkeypatch.setattr(sampler, "stop_ids", [])
    for tokens in (15, 10**9):
        with pytest.raises(InputError, match=f"A prompt has {tokens:,} tokens, and the model has 14 positions"):
            sampler.generate([[1], range(tokens)], 1)
    assert len(sampler.generate([[1] * 10])[0]) == 4
    assert len(sampler.generate([[1] * 10], 5)[0]) == 5 and "past the model's" not in caplog.text
    assert len(sampler.generate([[1] * 10], 6)[0]) == 6 and "past the model's 14 positions" in caplog.text


@pytest.mark.parametrize(
    ("template", "markers"),
    [("channels", ["<|R|>", "<|call|>"]), ("open", ["<|user|>", "<|tool|>"]), ("thinks", ["<|E|>"])],
)
def test_a_chat_stops_after_an_answer_and_after_a_tool_call(template, markers):
    tokenizer = marker_tokenizer(TEMPLATES[template])
    config = maxmoe.load_config(tokenizer_path="tokenizer.json", use_chat_template=True, eos_token_ids=[0])
    assert stop_ids(config, tokenizer) == [0, *(tokenizer.added_tokens[marker] for marker in markers)]


def test_moe_quant_is_refused_for_a_model_without_experts():
    with pytest.raises(InputError, match="moe_quant"):
        maxmoe.Sampler(family_config("qwen3", moe_quant="w4a16"))
