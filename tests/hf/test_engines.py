"""An export means the same to transformers and to vLLM, or says which of them differs.

The formulas here state how transformers 5.27 and vLLM 0.35 read a config.json.
"""

import json
import math
import shutil
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import maxmoe
from maxmoe.commands import cli
from maxmoe.config.sources import presets
from maxmoe.data.tokenization import tokenizers as our_tokenizers
from maxmoe.hf.export.engines import check_engines
from maxmoe.hf.to_hf import translate
from maxmoe.io.errors import InputError
from tests.hf.helpers import export, saved_run, tensors, written
from tests.support import FEWEST_WEIGHTS, FIXTURES, SMALL, arguments

TINY = SMALL | FEWEST_WEIGHTS
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant ' if add_generation_prompt }}"
)


def deepseek_gains(scaling):
    """For each engine, what it multiplies sines and cosines by, and scores."""

    def temperature(mscale):
        return 0.1 * mscale * math.log(scaling["factor"]) + 1

    rotary, whole, stated = (scaling.get(name) for name in ("mscale", "mscale_all_dim", "attention_factor"))
    implied = temperature(rotary) / temperature(whole) if rotary and whole else temperature(1)
    scores = temperature(whole or 0) ** 2
    return {
        "transformers": (implied if stated is None else stated, scores),
        "vLLM": (temperature(1 if rotary is None else rotary) / temperature(whole or 0), 1 if stated == 1 else scores),
    }


@given(
    mscale=st.sampled_from([0, 0.707, 1]),
    rope_factor=st.sampled_from([1.5, 40]),
    max_position_embeddings=st.sampled_from([4096, 6000]),
    rope_attention_scaling=st.booleans(),
    rope_attention_factor=st.sampled_from([-1, 0.8, 1, 1.3]),
)
def test_both_engines_find_the_gains_of_deepseeks_yarn(**keys):
    config = maxmoe.load_config().replace(rope_type="yarn", **keys)
    for engine, gains in deepseek_gains(translate(config).settings["rope_scaling"]).items():
        assert gains == pytest.approx((config.rope.rotary_gain, config.rope.latent_score_scale)), engine


def test_deepseek_and_gpt_oss_are_written_in_the_one_form_that_vllm_reads():
    deepseek = translate(maxmoe.load_config(rope_interleave=False, logits_via_embedding=True)).settings
    assert (deepseek["rope_interleave"], deepseek["tie_word_embeddings"]) == (True, False)
    keys = {"rope_type": "default", "attention_bias": False, "logits_via_embedding": True}
    gpt_oss = translate(maxmoe.load_config(model_name="gpt-oss-20b", **keys)).settings
    assert (gpt_oss["attention_bias"], gpt_oss["tie_word_embeddings"]) == (True, False)
    read_by_vllm = {"factor": 1, "original_max_position_embeddings": 131072, "beta_fast": 32, "beta_slow": 1}
    assert read_by_vllm.items() <= gpt_oss["rope_scaling"].items()


def warnings_for(caplog, **keys):
    config = maxmoe.load_config(**keys)
    caplog.clear()
    check_engines(translate(config), config.export_format, is_published=False)
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("preset", presets())
def test_a_preset_needs_no_warning(preset, caplog):
    engines_differ_on_the_published_model = preset in ("glm4.7-flash-30b", "glm5-744b")
    expected = ["inner norms"] if engines_differ_on_the_published_model else []
    warnings = warnings_for(caplog, model_name=preset)
    assert len(warnings) == len(expected) and all(map(str.__contains__, warnings, expected))


GPT_OSS, QWEN = {"model_name": "gpt-oss-20b"}, {"model_name": "qwen3-30b-a3b"}


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"rope_linear_scaling_factor": 2}, "for YaRN"),
        ({"rope_type": "llama3.1"}, "for YaRN"),
        ({"rope_type": "yarn", "rope_truncate": False}, "rope_truncate=false"),
        ({"rope_type": "yarn", "rope_factor": 2}, "only 8192 positions"),
        (
            {"rope_type": "yarn", "rope_factor": 1, "rope_attention_factor": 2, "max_position_embeddings": 64},
            "rope_attention_factor",
        ),
        ({"attention_bias": True}, "attention_bias=true"),
        ({"normalization_layer_epsilon": 1e-5}, "inner norms"),
        ({"shared_experts": 0}, "width 0"),
        ({"export_format": "fp8_block"}, "128 divides q_lora_rank"),
        (GPT_OSS | {"rope_type": "default", "rope_linear_scaling_factor": 2}, "but YaRN"),
        (GPT_OSS | {"rope_attention_scaling": False}, "sines and cosines"),
        (GPT_OSS | {"sliding_window_pattern": [False, True]}, "even layers"),
        (GPT_OSS | {"mlp_activations_limit": 5}, "mlp_activations_limit=7"),
        (QWEN | {"attention_bias": True}, "attention's output"),
        (
            QWEN | {"num_experts": 1, "sliding_window_size": 9, "sliding_window_pattern": [False, True]},
            "unless all have one",
        ),
    ],
)
def test_what_vllm_would_misread_is_named(keys, reason, caplog):
    (warning,) = warnings_for(caplog, **keys)
    assert warning.startswith("vLLM") and reason in warning


def test_a_format_that_only_vllm_reads_is_refused_where_vllm_would_misread_the_model(caplog):
    assert not warnings_for(caplog, export_format="nvfp4")
    with pytest.raises(InputError, match=r"nvfp4 is for vLLM.*attention_bias=true"):
        warnings_for(caplog, export_format="nvfp4", attention_bias=True)


@pytest.mark.parametrize("is_normed", [False, True])
def test_prediction_layers_are_exported_only_if_engines_give_them_the_input_that_they_learnt(is_normed):
    keys = SMALL | {"mtp_num_layers": 1}
    saved_run(**keys, mtp_norm_main_hidden_state=is_normed)
    assert export(**keys) == 0  # The checkpoint knows.
    assert written()["num_nextn_predict_layers"] == is_normed
    assert ("model.layers.3.eh_proj.weight" in tensors("out")) == is_normed


@pytest.mark.parametrize(
    ("keys", "context"),
    [
        ({}, 128),
        ({"max_position_embeddings": 512}, 512),
        ({"rope_type": "yarn", "original_max_position_embeddings": 64, "rope_factor": 4}, 256),
    ],
)
def test_the_announced_context_is_the_trained_length_unless_it_was_set(keys, context):
    saved_run(**TINY | keys | {"max_target_length": 128})
    assert export(**TINY | keys) == 0  # This config has another length, and the checkpoint's counts.
    assert written()["max_position_embeddings"] == context


def test_a_shorter_stage_keeps_the_earlier_ones_context_and_an_imported_model_its_own():
    saved_run(**TINY | {"max_target_length": 128}, run_name="first")
    saved_run(**TINY, run_name="second", load_parameters_path="runs/first/checkpoints/1")
    assert (export(**TINY, run_name="second"), written()["max_position_embeddings"]) == (0, 128)
    imported = {"hf_model_path": FIXTURES / "families/llama", "max_target_length": 16, "run_name": "imported"}
    saved_run(**imported)
    assert (export(**imported), written()["max_position_embeddings"]) == (0, 512)


def base_model():
    """The Llama fixture with a tokenizer. Its EOS is 3, and its template's turns end with 5."""
    folder = Path(shutil.copytree(FIXTURES / "families/llama", "base"))
    words = ["<unk>", "<s>", "user", "</s>", "<|im_start|>", "<|im_end|>", "assistant"]
    model = tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    content = json.loads(tokenizers.Tokenizer(model).to_str()) | {"pre_tokenizer": {"type": "WhitespaceSplit"}}
    content["added_tokens"] = [{"id": n, "content": x, **flags} for n, x in enumerate(words) if x.startswith("<")]
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return {"hf_model_path": folder, "cpu_devices": 1, "jax_cache_dir": "", "dtype": "float32"}


def always_end_the_turn(arrays):
    """Every hidden state points one way, and in the tied head the end of a turn points furthest that way."""
    for array in arrays.values():
        array[...] = 0
    arrays["final_norm"][...], arrays["embedding"][...], arrays["embedding"][5] = 1, 1, 2


def test_a_model_that_was_tuned_on_a_template_stops_at_the_end_of_its_turn(capsys, monkeypatch):
    keys = base_model()
    assert (export(**keys), written()["eos_token_id"]) == (0, 3)
    tuning = {"use_sft": True, "chat_template": CHATML, "dataset_type": "grain", "grain_train_files": "chats.jsonl"}
    keys |= {"run_name": "tuned"}
    saved_run(always_end_the_turn, **keys, **tuning)

    # Neither command is told of the tuning. The checkpoint knows.
    assert export(**keys) == 0
    assert written()["eos_token_id"] == written("generation_config.json")["eos_token_id"] == [3, 5]
    assert Path("out/chat_template.jinja").read_text() == CHATML
    loads, load = [], our_tokenizers._from_file
    monkeypatch.setattr(our_tokenizers, "_from_file", lambda *given: loads.append(given) or load(*given))
    asked = keys | {"use_chat_template": True, "max_new_tokens": 8, "return_log_prob": True}
    assert cli.run(["decode", "base.yml", *arguments(asked)]) == 0
    assert [line.split("\t")[0] for line in capsys.readouterr().out.splitlines() if "\t" in line] == ["5"]
    assert len(loads) == 1
