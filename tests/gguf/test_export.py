"""GGUF files: that they are those which llama.cpp has passed, their number formats, and what is refused."""

import json
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest

from maxmoe.commands import cli
from maxmoe.commands.export import write_export
from maxmoe.gguf.architectures import ARCHITECTURES
from maxmoe.hf.families import FAMILIES
from maxmoe.io.errors import InputError
from tests.gguf import cases
from tests.support import FIXTURES, family_config
from tests.tuning.helpers import LORA, merged_weights, with_random_adapters
from tests.tuning.test_qat import in_mxfp4

PASSED = json.loads(cases.RECORD.read_text())
WIDE = {"base_emb_dim": 64, "base_moe_mlp_dim": 32}


def assert_has_passed(name, config):
    found = cases.summary_of(cases.write(config))
    assert found == pytest.approx(PASSED[name], abs=2e-3), "If it is meant to change, run scripts/check_gguf.py"


@pytest.mark.parametrize("name", cases.MODELS)
def test_a_model_is_written_as_llama_cpp_has_run_it(name):
    assert_has_passed(name, cases.model_config(name))


@pytest.mark.parametrize("name", cases.TOKENIZERS)
def test_a_tokenizer_is_written_as_llama_cpp_has_run_it(name):
    assert_has_passed(f"{name} tokenizer", cases.tokenizer_config(name))
    metadata = cases.contents("model.gguf")[0]
    if name in cases.JSON_TOKENIZERS:
        assert metadata.get("tokenizer.ggml.pre", metadata["tokenizer.ggml.model"]) == name


def test_every_family_has_an_architecture():
    assert ARCHITECTURES.keys() == FAMILIES.keys()


def test_the_file_has_the_template_and_every_token_that_ends_an_answer():
    template = "{% for x in messages %}{{ x.role }}: {{ x.content }}<|end|>{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    metadata = cases.contents(
        cases.write(cases.tokenizer_config("qwen2", chat_template=template, use_chat_template=True))
    )[0]
    stops = [metadata["tokenizer.ggml.tokens"][metadata[f"tokenizer.ggml.{x}_token_id"]] for x in ("eos", "eot")]
    assert metadata["tokenizer.chat_template"] == template and stops == ["</s>", "<|end|>"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "normalizers Lowercase"),
        (cases._bytes(cases._split(cases._LLAMA3.replace("{1,3}", "{1,4}"))), r"pre-tokenizer .*\{1,4\}"),
        (cases._bytes(), "the pre-tokenizer"),
    ],
)
def test_a_tokenizer_that_llama_cpp_has_no_name_for_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        cases.write(cases.tokenizer_config("qwen2", cases.tokenizer_json("qwen2") | change))
    assert not Path("model.gguf").exists()


def test_a_setting_that_llama_cpp_would_ignore_is_refused_by_name():
    with pytest.raises(
        InputError, match=r"qwen3_moe model as qwen3moe, .* norm_topk_prob=False.*sliding_window_size=5"
    ):
        cases.write(family_config("qwen3_moe", export_format="gguf", export_path="model.gguf"))


def types_in(path):
    return {x.name.removeprefix("blk.0."): x.tensor_type.name for x in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    ("gguf_type", "types", "error"),
    [("bf16", "BF16 BF16 BF16", 0.003), ("q8_0", "Q8_0 Q8_0 Q8_0", 0.007), ("q4_0", "Q4_0 Q4_0 Q8_0", 0.1)],
)
def test_each_type_stores_the_matrices_and_leaves_routers_and_norms_alone(gguf_type, types, error):
    exact = cases.contents(cases.write(cases.model_config("minimax_m2", **WIDE, export_path="exact.gguf")))[1]
    found = cases.contents(cases.write(cases.model_config("minimax_m2", **WIDE, gguf_type=gguf_type)))[1]
    stored = types_in("model.gguf")
    assert [stored[f"{x}.weight"] for x in ("attn_q", "ffn_up_exps", "token_embd")] == types.split()
    assert {stored[x] for x in ("ffn_gate_inp.weight", "attn_norm.weight", "exp_probs_b.bias")} == {"F32"}
    assert max(np.linalg.norm(found[name] - x) / np.linalg.norm(x) for name, x in exact.items()) < error


def test_experts_in_mxfp4_stay_so_and_rows_without_whole_blocks_stay_in_bf16():
    keys = WIDE | {"head_dim": 6, "mlp_activations_limit": 7}
    config = family_config("gpt_oss", **keys, export_format="mxfp4", export_path="packed")
    cases.write(config)
    words = ["hf_model_path=packed", "export_format=gguf", "gguf_type=q4_0", "export_path=model.gguf"]
    assert cli.run(["export", "base.yml", *words]) == 0
    stored = types_in("model.gguf")
    assert [stored[f"{x}.weight"] for x in ("ffn_down_exps", "attn_q", "attn_output")] == ["MXFP4", "Q4_0", "BF16"]
    expected = in_mxfp4(cases.Drawn(config).whole("moe_layers/experts/down"))[0].swapaxes(1, 2)
    np.testing.assert_array_equal(cases.contents("model.gguf")[1]["blk.0.ffn_down_exps.weight"], expected)


def test_adapters_are_merged():
    config = cases.model_config("minimax_m2", **LORA)
    source = with_random_adapters(config)
    write_export(config, source)
    expected = merged_weights(config, source)["moe_layers/experts/gate"][1].swapaxes(1, 2)
    np.testing.assert_array_equal(cases.contents("model.gguf")[1]["blk.1.ffn_gate_exps.weight"], expected)


class Ones:
    def describe(self):
        return "ones"

    def read(self, name, index, out):
        out[...] = 1.1


def test_an_export_holds_less_than_one_layers_experts():
    config = cases.model_config(
        "latent and linear", shared_experts=1, base_emb_dim=256, base_moe_mlp_dim=256, num_experts=64, gguf_type="q8_0"
    )
    tracemalloc.start()
    write_export(config, Ones())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * 256 * 256 < Path("model.gguf").stat().st_size / 6


def test_only_an_earlier_export_is_replaced(capsys):
    words = ["export", "base.yml", f"hf_model_path={FIXTURES / 'families/llama'}", "export_path=model.gguf"]
    assert cli.run(words) == 2 and "set export_format=gguf" in capsys.readouterr().err
    assert cli.run([*words, "export_format=gguf"]) == cli.run([*words, "export_format=gguf"]) == 0
    Path("model.gguf").write_bytes(b"GGUF of someone else")
    assert cli.run([*words, "export_format=gguf"]) == 2 and "did not write" in capsys.readouterr().err
    assert [path.read_bytes() for path in Path().iterdir()] == [b"GGUF of someone else"]
