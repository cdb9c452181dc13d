"""What the loader says to a user who has made a mistake, and what it never says."""

import pickle
from pathlib import Path

import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.commands.loading.arguments import hide_secrets
from maxmoe.io.errors import InputError

TOKEN = "Zq81secret"  # Not of the hub's usual form, so that no pattern for that form can hide it.


@pytest.mark.parametrize(
    "words",
    [
        *(["base.yml", *line.split()] for line in (
            "hf_access_token T", "hf_access_token= T", "hf_access_token:T", "hf_access_token = T", "hf_access_token =T",
            "hf_access_token: T", "--hf_access_token T", "--hf_access_token=T", "--hf-token:T", "hf_acess_token=T",
            "hf_token T", "hf_access_token T=", "hf_access_token:T=", "hf_access_token=T\x01",
        )),
        ["hf_access_token:T"],
        ["hf_access_token", "T"],
        ["base.yml", "hf_access_token T"],
        ["base.yml", "steps=3 hf_access_token=T"],
    ],
    ids=" ".join,
)  # fmt: skip
def test_a_mistyped_token_is_never_echoed(words, capsys):
    try:
        code = cli.run(["plan", *(word.replace("T", TOKEN) for word in words)])
    except SystemExit as stop:
        code = stop.code
    output = "".join(capsys.readouterr())
    assert code == 2 and "compile_topology" not in output
    assert TOKEN.lower() not in output.lower()


@pytest.mark.parametrize(
    "line", ["hf_access_token:T", "hf_access_token T: 1", "hf_access_token: [T]", "{hf_access_token=T}"]
)
def test_nor_is_one_that_is_mistyped_in_a_file(line):
    Path("mine.yml").write_text(line.replace("T", TOKEN))
    with pytest.raises(InputError) as caught:
        maxmoe.load_config("mine.yml")
    assert TOKEN not in str(caught.value)


def test_an_empty_token_hides_no_key_after_it(capsys):
    assert cli.run(["plan", "hf_access_token=", "steps=many"]) == 2
    assert "steps=many (command line): expected a number" in capsys.readouterr().err
    for word in (
        "override_model_config=true",
        "max_prefill_predict_length=4",
        "fsdp_shard_on_exp=true",
        "token-mix.yml",
    ):
        assert hide_secrets(["hf_access_token=", "steps=1", word])[2] == word
        assert "=" not in word or hide_secrets(["hf_access_token=", word])[1] == word


def test_a_token_before_the_commands_name_is_not_echoed(capsys):
    with pytest.raises(SystemExit):
        cli.run([f"hf_access_token={TOKEN}", "train"])
    errors = capsys.readouterr().err
    assert "invalid choice" in errors and TOKEN not in errors


def test_sizes_of_ones_own_are_told_to_leave_the_preset():
    Path("mine.yml").write_text("base_emb_dim: 96\nnum_experts: 4\n")
    with pytest.raises(InputError, match="add `model_name: default`"):
        maxmoe.load_config("mine.yml")
    config = maxmoe.load_config("mine.yml", model_name="default")
    assert (config.attention_type, config.shared_experts, config.num_experts) == ("global", 0, 4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stps": 3}, "stps (keyword argument): unknown key. Did you mean steps?"),
        ({"steps": "many"}, "(keyword argument): expected a number"),
        ({"dtype": "float8"}, "(keyword argument): expected 'bfloat16' or 'float32'"),
        ({"decoder_block": "gemma"}, "a key of MaxText's that maxmoe lacks"),
        ({"model_name": "mixtral"}, "unknown preset. Did you mean mixtral-8x7b?"),
    ],
)
def test_replace_refuses_as_load_config_does(keys, message):
    for make in (maxmoe.load_config, maxmoe.load_config().replace):
        with pytest.raises(InputError) as caught:
            make(**keys)
        assert message in str(caught.value)


@pytest.mark.parametrize(
    "keys",
    [
        {"model_name": "mixtral-8x7b"},
        {"tokenizer_path": "./a.model"},
        {"fsdp_shard_on_exp": True},
        {"steps": "1e3"},
        {"logical_axis_rules": [["embed", ["data"]]]},
    ],
)
def test_replace_gives_what_load_config_would_have(keys):
    replaced = maxmoe.load_config("smoke.yml", vocab_size=512).replace(learning_rate=0.5).replace(**keys)
    assert replaced == maxmoe.load_config("smoke.yml", vocab_size=512, learning_rate=0.5, **keys)
    assert pickle.loads(pickle.dumps(replaced)) == replaced != maxmoe.load_config("smoke.yml")


def test_replace_may_pass_through_an_impossible_config_which_is_refused_when_used():
    impossible = maxmoe.load_config().replace(num_experts_per_tok=99)
    assert impossible.replace(num_experts=128).num_experts_per_tok == 99
    for use in (maxmoe.load_model, maxmoe.Sampler, maxmoe.fit, lambda config: maxmoe.save_model(None, config, "out")):
        with pytest.raises(InputError, match="num_experts_per_tok=99, num_experts=16: a token cannot use more"):
            use(impossible)
    with pytest.raises(InputError, match="the mesh has no data axis"):
        maxmoe.load_model(maxmoe.load_config().replace(mesh_axes=["fsdp"], ici_data_parallelism=2))
