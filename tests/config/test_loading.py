import codecs
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxmoe.commands.loading.loader import config_from_arguments, load_config
from maxmoe.config import sources
from maxmoe.config.schema import Config
from maxmoe.io.errors import InputError
from scripts import key_reference


def write(text, name="mine.yml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return name


def error_of(path="base.yml", *arguments):
    with pytest.raises(InputError) as caught:
        config_from_arguments(path, arguments)
    return str(caught.value)


def test_base_yml_and_the_schema_have_the_same_keys():
    assert sources.read_file(sources.BASE).keys() - Config.section_of_key().keys() == {"override_model_config"}


@pytest.mark.parametrize("name", ["base.yml", "configs/quickstart.yml", "smoke.yml"])
def test_shipped_names_work_from_any_folder(name):
    assert load_config(name).model_name == "deepseek3-tiny"


def test_precedence(monkeypatch):
    write("base_config: base.yml\nsteps: 1\nlog_period: 1\neval_interval: 1\nprofiler_steps: 1", "sub/parent.yml")
    path = write("base_config: parent.yml\nsteps: 2\nlog_period: 2\neval_interval: 2", "sub/child.yml")
    monkeypatch.setenv("M_STEPS", "3")
    monkeypatch.setenv("M_LOG_PERIOD", "3")
    config = config_from_arguments(path, ["steps=4"])
    assert (config.profiler_steps, config.eval_interval, config.log_period, config.steps) == (1, 2, 3, 4)
    assert config.num_experts == 16  # The preset still ranks above base.yml.


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("learning_rate", "1e-4", 1e-4),
        ("steps", "10_000", 10_000),
        ("steps", "1e3", 1000),
        ("steps", "010", 10),
        ("packing", "False", False),
        ("packing", "no", False),
        ("max_num_checkpoints_to_keep", "None", None),
        ("max_num_checkpoints_to_keep", "", None),
        ("metrics_file", "", ""),
        ("metrics_file", "None", ""),
        ("remat_policy", "none", "none"),
        ("run_name", "001", "001"),
        ("run_name", "1e3", "1e3"),
        ("run_name", "true", "true"),
        ("per_device_batch_size", "8.0", 8),
        ("adamw_mask", "[norm, 'a{1,2}']", ("norm", "a{1,2}")),
        ("adamw_mask", "norm,head", ("norm", "head")),
        ("adamw_mask", "norm, a{1,2}", ("norm", "a{1,2}")),
        ("adamw_mask", "[]", ()),
    ],
)
def test_values_parse_alike_from_everywhere(key, text, value, monkeypatch):
    assert getattr(load_config(write(f"{key}: {text}")), key) == value
    assert getattr(config_from_arguments("base.yml", [f"{key}={text}"]), key) == value
    monkeypatch.setenv(f"M_{key.upper()}", text)
    assert getattr(load_config(), key) == value


@pytest.mark.parametrize(
    "text", ["steps=1.5", "steps=", "steps=1e999", "steps=true", "learning_rate=nan", "packing=maybe"]
)
def test_a_value_of_the_wrong_type_is_named(text):
    assert f"{text} (command line)" in error_of("base.yml", text)


def test_all_errors_come_together_with_their_origins(monkeypatch):
    monkeypatch.setenv("M_DTYPE", "float8")
    message = error_of(write("steps: 5\nlerning_rate: 1"), "num_experts_per_tok=99", "oops")
    assert "lerning_rate (mine.yml, line 2): unknown key. Did you mean learning_rate?" in message
    assert "dtype=float8 (environment variable M_DTYPE)" in message
    assert "num_experts_per_tok=99 (command line), num_experts=16" in message
    assert "'oops' (command line): expected key=value" in message


def test_a_file_may_contradict_its_preset_only_on_purpose(caplog):
    assert "num_experts=4 (mine.yml, line 1) against 16" in error_of(write("num_experts: 4"))
    assert load_config(write("num_experts: 4\noverride_model_config: true")).num_experts == 4
    assert load_config(write("num_experts: 16\nrouted_bias_update_rate: 0.5")).routed_bias_update_rate == 0.5
    caplog.clear()
    with caplog.at_level("INFO"):
        assert load_config(num_experts=4, shared_experts=0).num_experts == 4
    assert caplog.messages == ["Changed from the preset deepseek3-tiny: num_experts=4, shared_experts=0"]


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: f"---\n{text}---\n".encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(encode):
    text = "run_name: café  # naïve\nadamw_mask:\n  - norm\n"
    assert load_config(write(encode(text))) == load_config(run_name="café", adamw_mask=["norm"])


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 10)}]\n" for i in range(20))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps: 1\nrun_name: a\nsteps: 2", "steps is set twice, on lines 1 and 3"),
        ("base_config: mine.yml", "cycle: mine.yml -> mine.yml"),
        ("base_config: gone.yml", "gone.yml, the base_config of mine.yml"),
        ("#" * (1 << 20) + "\n", "larger than 1 MiB"),
        ("a: " + "[" * 500_000, "more than 32 levels"),
        ("a0: &a0 []\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(40)), "more than 32 levels"),
        (BOMB, "more than 100,000 values"),
        ("a: &a [*a]", "more than 32 levels"),
        ("run_name:\xa0a\nsteps: 1", "no-break spaces"),
        ("steps=5", "`key: value`"),
        ("steps: 1\n\trun_name: x", "line 2: not valid YAML"),
        ("steps: 1\n---\nsteps: 2", "a second YAML document"),
        ("steps: 1\nrun_name: café".encode("latin-1"), "line 2: not UTF-8"),
        ("run_name: {a: b}", "run_name={'a': 'b'} (mine.yml, line 1)"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_at_once(content, message):
    path, start = write(content), time.process_time()
    assert message in error_of(path)
    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model_name=deepseek3-tinny", "Did you mean deepseek3-tiny?"),
        ("n_routing_groups=3 topk_routing_group=1", "divide evenly into groups"),
        ("n_routing_groups=4", "topk_routing_group must be from 1 to 4"),
        ("n_routing_groups=16 topk_routing_group=1", "too few experts"),
        ("first_num_dense_layers=9", "more dense layers than layers"),
        ("routed_bias=false routed_bias_update_rate=0.1", "no bias to update"),
        ("attention_type=global base_num_kv_heads=3", "multiple of KV heads"),
        ("qk_rope_head_dim=5", "must be even"),
        ("ici_data_parallelism=-1", "only one ici size can be -1"),
        ("mesh_axes=[fsdp] ici_data_parallelism=2", "the mesh has no data axis"),
        ("logical_axis_rules=[[embd,fsdp]]", "no array has an axis named embd. Did you mean embed?"),
        ("logical_axis_rules=[[embed,fdsp]]", "fdsp is not a mesh axis. Did you mean fsdp?"),
        ("logical_axis_rules=[[embed]]", "expected 2 items"),
        ("remat_policy=ful", "'full'"),
        ("remat_policy=custom query_prj=device", "Did you mean query_proj?"),
        ("dataset_type=grain eval_interval=5", "evaluation needs files"),
        ("grain_train_files=a.txt", "set dataset_type=grain"),
        ("adamw_mask=norm,", "the list has an empty item"),
        ("mesh_axes=[fsdp] ici_fsdp_parallelism=1 ici_tensor_parallelism=-1", "the mesh has no tensor axis"),
        ("adamw_mask=(", "not a regular expression"),
        ("run_name=../elsewhere", "inside base_output_directory"),
    ],
)
def test_impossible_combinations_are_named(arguments, message):
    assert message in error_of("base.yml", *arguments.split())


def test_a_key_without_effect_is_named(caplog):
    load_config(rope_factor=4, query_proj="device")
    assert "rope_factor (with rope_type=default); query_proj (with remat_policy=full)" in caplog.text


def test_a_saved_config_does_not_warn_of_keys_that_it_only_spells_out(caplog):
    path = write(load_config(enable_rampup_batch_size=True, global_rampup_samples=9).to_yaml())
    load_config(path, enable_rampup_batch_size=False, query_proj="device")
    assert caplog.messages == ["These keys have no effect here: query_proj (with remat_policy=full)"]


def test_rules_replace_their_namesakes_or_all():
    rule = [["embed", "data"]]
    merged = load_config(logical_axis_rules=rule).logical_axis_rules
    assert [axes for name, axes in merged if name == "embed"] == [("data",)]
    assert dict(merged)["exp"] == ("expert",)
    replaced = load_config(logical_axis_rules=rule, override_logical_axis_rules=True).logical_axis_rules
    assert [rule for rule in replaced if rule[1]] == [("embed", ("data",))]


@given(
    preset=st.sampled_from([*sources.presets(), "default"]),
    text=st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])),
    rate=st.floats(0, 1),
    override_rules=st.booleans(),
)
def test_a_saved_config_reloads_equal(tmp_path_factory, preset, text, rate, override_rules):
    config = load_config(
        model_name=preset,
        metrics_file=text,
        learning_rate=rate,
        base_emb_dim=64,
        logical_axis_rules=[["mlp", []]],
        override_logical_axis_rules=override_rules,
    )
    assert load_config(write(config.to_yaml(), tmp_path_factory.getbasetemp() / "saved.yml")) == config


def test_help_config_and_data_need_no_jax_back_end():
    script = """
import sys, maxmoe, maxmoe.commands.cli
config = maxmoe.load_config()
assert "jax" not in sys.modules
from maxmoe.data.dataset import Dataset
next(Dataset(config, 2, True).batches())
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("use_gmm_v2=true", "use_gmm_v2 needs use_tokamax_gmm=true"),
        ("use_tokamax_gmm=true use_gmm_v2_heuristic_tiling=true", "the heuristic needs use_gmm_v2=true"),
        ("use_tokamax_gmm=true quantization=fp8_block", "tokamax cannot do fp8_block. These can: cpu, xla, megablox"),
        ("gmm_backend=tokamax_v2 quantization=int8", "tokamax_v2 cannot do int8"),
        ("act_quantization_calibration_method=fixed,1", "expected absmax, or fixed,LOW,HIGH"),
        ("fsdp_shard_on_exp=true shard_exp_on_fsdp=false", "one key under two names"),
        ("use_batch_split_schedule=true", "needs 2 or more micro-batches"),
    ],
)
def test_kernel_and_schedule_conflicts_are_named(arguments, message):
    assert message in error_of("base.yml", *arguments.split())


def test_maxtexts_other_spellings_work_and_its_idle_keys_are_named_in_one_line(caplog):
    with caplog.at_level("INFO"):
        assert load_config(fsdp_shard_on_exp=True, sparse_matmul=True, mlpwo="offload").shard_exp_on_fsdp
    assert caplog.messages == ["These keys of MaxText are accepted and have no effect: mlpwo, sparse_matmul"]


def test_compiler_flags_add_to_a_recipes_and_replace_their_namesakes():
    recipe = "recipes/deepseek3-671b-fp8-tpu7x-512.yml"
    first, *rest = load_config(recipe).libtpu_flags
    changed = first.partition("=")[0] + "=other"
    assert load_config(recipe, libtpu_flags=["--new=1", changed]).libtpu_flags == (changed, *rest, "--new=1")


def test_the_highest_override_flag_decides():
    rules = load_config(model_name="deepseek3-671b-2dfsdp", override_logical_axis_rules=False).logical_axis_rules
    assert (dict(rules)["exp"], dict(rules)["embed"]) == (("expert",), ("fsdp",))


def test_a_preset_file_as_the_config_points_to_model_name():
    assert "model_name=deepseek3-671b" in error_of("configs/models/deepseek3-671b.yml")


def test_the_key_reference_is_up_to_date_and_whole():
    page = key_reference.page()
    assert key_reference.PAGE.read_text() == page, "Run scripts/key_reference.py"
    assert all(f"| `{key}` |" in page for key in Config.section_of_key())


def test_template_variables_keep_their_types_from_every_place_and_through_a_saved_config():
    wanted = {"enable_thinking": False, "effort": "none", "quoted": "false", "nested": {"sizes": [1, 2.5, None]}}
    text = "{enable_thinking: False, effort: none, quoted: 'false', nested: {sizes: [1, 2.5, null]}}"
    config = load_config(use_chat_template=True, chat_template_kwargs=wanted)
    Path("saved.yml").write_text(config.to_yaml())
    typed = config_from_arguments("base.yml", ["use_chat_template=true", f"chat_template_kwargs={text}"])
    for loaded in (config, typed, load_config("saved.yml")):
        assert loaded.chat_template_kwargs == wanted
        assert (loaded, hash(loaded)) == (config, hash(config))
