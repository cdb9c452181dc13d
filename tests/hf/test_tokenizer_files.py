"""An export's tokenizer gives the ids that the model was trained on, and has every chat template."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import maxmoe
from maxmoe.commands.export import write_export
from maxmoe.data.tokenization.tokenizers import load_tokenizer
from tests.hf.helpers import export, saved_run, written
from tests.support import FEWEST_WEIGHTS, FIXTURES, SMALL, family_config
from tests.tuning.helpers import LORA, with_random_adapters

TEMPLATES = {"default": "{{ messages }}", "tool_use": "{{ tools }}", "rag": "{{ documents }}"}


def test_a_tiktoken_file_becomes_a_tokenizer_json_with_tiktokens_ids():
    """The tokens come in no order that training would give, and "é" is cut between its two bytes."""
    generator = np.random.default_rng(0)

    def text(length):
        return "".join(generator.choice(list("aab 1'sé\n"), length))

    pieces = [bytes([byte]) for byte in range(256)]
    pieces += [text(4).encode()[:size] for size in generator.integers(2, 5, 300)]
    lines = [f"{base64.b64encode(piece).decode()} {rank}" for rank, piece in enumerate(dict.fromkeys(pieces))]
    Path("a.tiktoken").write_text("\n".join(lines))
    keys = SMALL | FEWEST_WEIGHTS | {"tokenizer_path": "a.tiktoken", "vocab_size": len(lines) + 256}
    config, _ = saved_run(**keys)
    assert export(**keys) == 0

    trained, exported = load_tokenizer(config), load_tokenizer(maxmoe.load_config(hf_model_path="out"))
    assert (exported.bos, exported.eos, exported.vocab_size) == (trained.bos, trained.eos, trained.vocab_size)
    assert written("tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    for sample in (f"{text(40)}<|eot_id|>{text(40)}" for _ in range(100)):
        ids = trained.encode_with_specials(sample)
        assert list(exported.encode_with_specials(sample)) == ids
        assert exported.decode(ids, keep_special=True) == sample


def model_with_templates(has_files):
    """transformers saves templates as files, and used to list them in tokenizer_config.json."""
    folder = Path(shutil.copytree(FIXTURES / "families/llama", "base")).absolute()
    (folder / "tokenizer.json").write_text(tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).to_str())
    settings = {"pad_token": "a"}
    if has_files:
        (folder / "additional_chat_templates").mkdir()
        for name, template in TEMPLATES.items():
            (folder / file_of(name)).write_text(template)
    else:
        settings["chat_template"] = [{"name": name, "template": x} for name, x in TEMPLATES.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def file_of(name):
    return "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"


def exported_templates():
    return {str(file.relative_to("out")): file.read_text() for file in Path("out").rglob("*.jinja")}


@pytest.mark.parametrize("export_format", ["bf16", "peft"])
@pytest.mark.parametrize("has_files", [False, True])
def test_a_model_and_an_adapter_get_the_tokenizer_and_every_template(export_format, has_files):
    base = model_with_templates(has_files)
    config = family_config(base, **LORA, export_format=export_format, export_path="out")
    write_export(config, with_random_adapters(config))
    assert exported_templates() == {file_of(name): template for name, template in TEMPLATES.items()}
    assert Path("out/tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    assert written("tokenizer_config.json") == {"pad_token": "a"}


def test_an_adapter_keeps_the_one_template_that_it_was_trained_under():
    base = model_with_templates(has_files=True)
    config = family_config(base, **LORA, chat_template="{{ messages[0] }}", export_format="peft", export_path="out")
    write_export(config, with_random_adapters(config))
    assert exported_templates() == {"chat_template.jinja": "{{ messages[0] }}"}
    assert family_config(base, lora_restore_path="out").chat_template == "{{ messages[0] }}"
