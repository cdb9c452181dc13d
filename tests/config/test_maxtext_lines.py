"""Command lines that were written for MaxText load, and what we lack is refused as just that."""

import re
from pathlib import Path

import pytest

import maxmoe
from maxmoe.commands.loading import maxtext
from maxmoe.commands.loading.arguments import split_config
from maxmoe.commands.loading.loader import config_from_arguments
from maxmoe.config.schema import Config
from maxmoe.io.errors import InputError


def load(line):
    return config_from_arguments(*split_config(line.split()))


def error_of(line):
    with pytest.raises(InputError) as caught:
        load(line)
    return str(caught.value)


@pytest.mark.parametrize(
    "path", ["", "src/maxtext/configs/base.yml", "MaxText/configs/base.yml", "/deps/src/MaxText//configs/base.yml"]
)
def test_config_may_be_left_out_or_be_maxtexts_own(path):
    assert load(f"{path} steps=7 model_name=mixtral-8x7b") == maxmoe.load_config(steps=7, model_name="mixtral-8x7b")


def test_in_maxtexts_checkout_its_base_yml_is_passed_over_with_a_log_line(caplog):
    path = Path("src/maxtext/configs/base.yml")
    path.parent.mkdir(parents=True)
    path.write_text("steps: 150_001\ndecoder_block: llama2\n")
    with caplog.at_level("INFO"):
        assert load(f"{path} run_name=a") == maxmoe.load_config(run_name="a")
    assert "is MaxText's, and is not read" in caplog.text
    assert "only base.yml has a stand-in" in error_of("src/maxtext/configs/post_train/rl.yml")


def test_its_keys_act_or_are_logged_as_idle(caplog):
    idle = "checkpoint_storage_use_ocdbt=False checkpoint_storage_use_zarr3=False dataset_path=gs://bucket/c4"
    idle += " max_prefill_predict_length=8 mla_naive_kvcache=false use_multimodal=false"
    acting = "hardware=gpu reuse_example_batch=1 opt_type=sgd attention=cudnn_flash_te model_name=qwen3-30b-a3b-base"
    with caplog.at_level("INFO"):
        config = load(f"{idle} {acting}")
    assert (config.hardware, config.reuse_example_batch, config.opt_type) == ("gpu", True, "sgd")
    assert (config.attention, config.rope_max_timescale, config.num_experts) == ("flash", 1e6, 128)
    assert f"have no effect: {', '.join(word.split('=')[0] for word in idle.split())}" in caplog.text
    assert "attention=cudnn_flash_te is taken as attention=flash" in caplog.text
    assert load("attention='dot_product'").attention == "dot_product"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dataset_type=tfds", "does not read TFDS"),
        ("use_multimodal=True", "not on images"),
        ("decoder_block=gemma", "decoder_block (command line): this is a key of MaxText's that maxmoe lacks."),
        ("decoder_blok=gemma", "close to MaxText's decoder_block, which maxmoe lacks."),
        ("train_data_columns=[question,answer]", "name the one field of a record"),
    ],
)
def test_what_we_lack_is_named(line, message):
    assert message in error_of(line) and "Did you mean" not in error_of(line)


def test_no_key_of_maxtexts_is_taken_for_a_typo():
    lacking = (
        maxtext.all_keys()
        - {*Config.section_of_key(), *maxtext.WITHOUT_EFFECT, *maxtext.OTHER_SPELLINGS}
        - set(maxtext.NESTED)
    )
    lacking -= {"override_model_config"}
    message = error_of(" ".join(f"{key}=1" for key in lacking))
    assert len(lacking) > 500
    assert set(re.findall(r"(\w+) \(command line\): this is a key of MaxText's that", message)) == lacking


def test_each_idle_key_has_its_reason_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/maxtext.md").read_text()
    assert [key for key in maxtext.WITHOUT_EFFECT if f"`{key}`" not in manual] == []


def test_a_line_that_names_a_bucket_and_a_hub_tokenizer_loads_without_either(monkeypatch):
    monkeypatch.setattr("maxmoe.io.paths.bucket", None)
    monkeypatch.setattr("maxmoe.io.hub.ModelFolder._download", None)
    config = load("base_output_directory=gs://bucket/out run_name=run tokenizer_path=deepseek-ai/DeepSeek-V3")
    assert (config.directory, config.tokenizer_type) == ("gs://bucket/out/run", "huggingface")
