"""`evaluate` on held-out sets, against the logits that transformers gave for the same weights."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

import maxmoe
from maxmoe.commands import cli
from maxmoe.evaluation.packing import Continuation
from maxmoe.evaluation.scoring import Scorer
from tests.support import FIXTURES, SMALL, arguments, from_transformers, read_metrics, run_command
from tests.training import runs

LENGTHS = {"z.jsonl": [14, 9, 12, 2, 13, 7, 14, 5, 11], "a.jsonl": [3, 14, 10]}


def evaluate(file="base.yml", **keys):
    assert cli.run(["evaluate", file, *arguments({"report_file": "report.json", "enable_report": False} | keys)]) == 0
    return json.loads(Path("report.json").read_text())


def fixture_sets(family):
    """Writes starts of the fixture's rows as documents. It gives their keys, and each set's losses by token."""
    expected, losses = from_transformers(family), {}
    tokens = expected["tokens"]
    by_token = -np.take_along_axis(log_softmax(expected["logits"][:, :-1], axis=-1), tokens[:, 1:, None], -1)[..., 0]
    for name, lengths in LENGTHS.items():
        records = [{"input_ids": tokens[number % 2, :length].tolist()} for number, length in enumerate(lengths)]
        Path(name).write_text("\n".join(map(json.dumps, records)))
        losses[name] = np.concatenate([by_token[number % 2, : length - 1] for number, length in enumerate(lengths)])
    keys = {"hf_model_path": FIXTURES / "families" / family, "dtype": "float32", "jax_cache_dir": "", "cpu_devices": 1}
    keys |= {"dataset_type": "grain", "grain_eval_files": ";".join(LENGTHS), "tokenize_eval_data": False}
    return keys | {"max_target_length": 16, "per_device_batch_size": 2}, losses


def assert_equal_to_transformers(report, losses, tolerance=1e-5):
    assert [(own["name"], own["tokens"]) for own in report["sets"]] == [(name, len(x)) for name, x in losses.items()]
    assert [own["loss"] for own in report["sets"]] == pytest.approx([x.mean() for x in losses.values()], abs=tolerance)
    every = np.concatenate(list(losses.values()))
    assert (report["loss"], report["tokens"]) == (pytest.approx(every.mean(), abs=tolerance), len(every))


def expected_loads(keys):
    """Counts each set's choices from `routing`, which takes each row as one document."""
    config = maxmoe.load_config(**{key: keys[key] for key in ("hf_model_path", "dtype", "cpu_devices")})
    experts = np.asarray(maxmoe.load_model(config).routing(from_transformers(keys["hf_model_path"].name)["tokens"])[0])
    is_chosen = experts[..., None] == np.arange(config.num_experts)
    return [
        sum(is_chosen[:, number % 2, : length - 1].sum(axis=(1, 2)) for number, length in enumerate(lengths)).tolist()
        for lengths in LENGTHS.values()
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"enable_report": True}),
        ("deepseek_v3", {"per_device_batch_size": 5, "max_target_length": 13, "capacity_factor": 0.5}),
        ("granitemoe", {"cpu_devices": 4, "ici_expert_parallelism": 2, "per_device_batch_size": 1}),
        ("qwen3_next", {"cpu_devices": 2, "ici_pipeline_parallelism": 2}),
        ("gpt_oss", {"cpu_devices": 4, "ici_tensor_parallelism": 2, "ici_context_parallelism": 2}),
    ],
)
def test_each_sets_loss_is_transformers_own_on_any_mesh_and_batch(family, changes, capsys):
    keys, losses = fixture_sets(family)
    report = evaluate(**keys | changes)
    assert_equal_to_transformers(report, losses)
    assert [own["expert_load"] for own in report["sets"]] == expected_loads(keys)
    assert (report["bits_per_byte"], report["tasks"]) == (None, {})
    assert Path("report.expert_load.png").exists() == ("enable_report" in changes)
    output = capsys.readouterr().out
    assert "Warning" not in output
    assert [line.split()[0] for line in output.splitlines() if "jsonl " in line or "All " in line] == [*LENGTHS, "All"]


@pytest.mark.slow
def test_the_packed_model_has_the_samplers_own_loss():
    sizes = {"base_emb_dim": 32, "base_moe_mlp_dim": 32, "base_num_decoder_layers": 2, "per_device_batch_size": 1}
    keys = SMALL | sizes | {"moe_quant": "w4a16", "moe_runner": "xla"}
    (new,), (scores,) = maxmoe.Sampler(maxmoe.load_config(**keys)).generate([[7]], 15, logprobs=True)
    Path("a.jsonl").write_text(3 * (json.dumps({"input_ids": [7, *new]}) + "\n"))
    keys |= {"dataset_type": "grain", "grain_eval_files": "a.jsonl", "tokenize_eval_data": False}
    packed = evaluate(**keys | {"cpu_devices": 2, "ici_expert_parallelism": 2})
    assert (packed["loss"], packed["tokens"]) == (pytest.approx(-np.mean(scores), abs=1e-4), 3 * len(new))
    assert np.sum(packed["sets"][0]["expert_load"]) == packed["tokens"] * maxmoe.load_config(**keys).num_experts_per_tok
    plain = evaluate(**keys | {"moe_quant": ""})["loss"]
    assert abs(plain - packed["loss"]) > 1e-3
    assert 1e-4 < abs(evaluate(**keys | {"moe_quant": "", "dense_quant": "fp8_block"})["loss"] - plain) < 0.3


@pytest.mark.slow
def test_training_reports_each_set_as_evaluate_does_for_that_step(tmp_path):
    runs.write_data(tmp_path)
    texts = ["Ünïcödé is longer than a row of sixteen tokens", "short"]
    Path("other.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    assert runs.train(grain_eval_files="eval.txt;other.jsonl") == 0
    at_4, _, at_10 = (line for line in read_metrics("out/metrics.jsonl") if "eval/avg_loss" in line)
    for line, step in ((at_4, 4), (at_10, -1)):
        report = evaluate(str(runs.RUN / "config.yml"), checkpoint_step=step)
        assert line["eval/loss_by_set"] == pytest.approx([own["loss"] for own in report["sets"]], abs=1e-5)
        assert line["eval/tokens_by_set"] == [own["tokens"] for own in report["sets"]]
        assert (line["eval/avg_loss"], line["eval/total_weights"]) == pytest.approx((report["loss"], report["tokens"]))
    sizes = [len(Path("eval.txt").read_bytes()), len("".join(texts).encode())]
    assert [own["tokens"] for own in report["sets"]] == [sizes[0] + 1, sizes[1] + 2]  # Each document has its EOS.
    for own, size in zip([*report["sets"], report], [*sizes, sum(sizes)], strict=True):
        assert own["bits_per_byte"] == pytest.approx(own["loss"] * own["tokens"] / math.log(2) / size)
    assert runs.steps_in_tensorboard("eval/loss_by_set/1") == [3, 7, 9]


@pytest.mark.slow
def test_an_adapter_counts_as_it_does_in_its_merged_export():
    keys, losses = fixture_sets("granitemoe")
    tuning = {
        "enable_lora": True,
        "lora_rank": 2,
        "learning_rate": 0.03,
        "steps": 4,
        "num_epoch": 9,
        "run_name": "tuned",
    }
    tuning |= {
        "grain_train_files": "z.jsonl",
        "grain_eval_files": "",
        "tokenize_train_data": False,
        "enable_report": False,
    }
    assert cli.run(["train", "base.yml", *arguments(keys | tuning)]) == 0
    for format in ("float32", "peft"):
        assert cli.run(["export", "runs/tuned/config.yml", f"export_path={format}", f"export_format={format}"]) == 0
    merged = evaluate(**keys | {"hf_model_path": "float32"})["loss"]
    assert merged < np.concatenate(list(losses.values())).mean() - 0.01
    of_run = evaluate("runs/tuned/config.yml", grain_eval_files=keys["grain_eval_files"], grain_train_files="")
    assert [of_run["loss"], evaluate(**keys, lora_restore_path="peft")["loss"]] == pytest.approx([merged] * 2, abs=1e-5)

    rows = from_transformers("granitemoe")["tokens"].tolist()  # Tasks take the sampler's copy of the weights.
    texts = [Continuation(rows[at % 2][:size], size - 1) for own in LENGTHS.values() for at, size in enumerate(own)]
    scores = Scorer(maxmoe.load_config("runs/tuned/config.yml")).score_continuations(texts)
    assert -sum(score for score, _ in scores) / of_run["tokens"] == pytest.approx(merged, abs=1e-5)


@pytest.mark.slow
def test_submit_sends_it_to_two_processes():
    keys, losses = fixture_sets("granitemoe")
    job = {"launcher": "local", "num_processes": 2, "submit_command": "evaluate", "report_file": "report.json"}
    done = run_command("submit", "base.yml", *arguments(keys | job | {"enable_report": False}))
    assert (done.returncode, "Warning" in done.stdout) == (0, False), done.stdout + done.stderr
    assert_equal_to_transformers(json.loads(Path("report.json").read_text()), losses)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dataset_type": "grain"}, "nothing to evaluate on. Set grain_eval_files"),
        ({"grain_eval_files": "a.txt"}, "Set dataset_type=grain"),
        ({"dataset_type": "grain", "grain_eval_files": "a.txt"}, "a.txt matches no file"),
        ({"run_name": "absent"}, "has no checkpoint"),
        ({"report_file": "."}, "is a folder"),
    ],
)
def test_a_mistake_is_named_before_any_weight_is_read(keys, message, capsys):
    assert cli.run(["evaluate", "base.yml", *arguments(SMALL | keys)]) == 2
    output = capsys.readouterr()
    assert (message in output.err, "Weights:" in output.out) == (True, False)
