"""Distillation: its loss against PyTorch's, its teacher, and whole runs."""

import json
import math
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.checkpoint.storage.store import Checkpoint
from maxmoe.commands import cli
from maxmoe.commands.loading.loader import config_from_arguments
from maxmoe.data.batch import Batch
from maxmoe.io.errors import InputError
from maxmoe.model.layers import weights
from maxmoe.objectives.teacher import Teacher
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.process import runtime
from maxmoe.training.step import Steps
from tests.gguf.cases import tokenizer_json
from tests.support import (
    FEWEST_WEIGHTS,
    FIXTURES,
    assert_trees_close,
    family_config,
    read_metrics,
    saved_arrays,
    small_config,
    small_steps,
    sweep,
)
from tests.training.runs import train, write_data

TORCH = np.load(FIXTURES / "distillation.npz")
GEMMA = {"hf_model_path": str(FIXTURES / "families/gemma4_text")}
SHARED = {"max_target_length": 12, "distill_temperature": 1.7, "num_vocab_tiling": 5, "per_device_batch_size": 4}


def steps_and_state(teacher=GEMMA, **keys):
    config = family_config("qwen3_moe", **SHARED | keys, teacher_overrides=teacher)
    steps = Steps(config, build_mesh(config.mesh, runtime.devices(config.run)))
    state = steps.state._replace(weights=weights.values(maxmoe.load_model(config)))
    return steps, steps.with_frozen_models(state)


def gradients(steps, state):
    tokens = TORCH["tokens"]
    rows = Batch(tokens[:, :-1], tokens[:, 1:], np.tile(np.arange(12), (4, 1)), np.ones((4, 12)), TORCH["is_trained"])
    batch = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), steps.batch)
    rows = Batch(*(np.int32(x).reshape(*jax.tree.leaves(batch)[0].shape) for x in rows))
    batch = rows if isinstance(batch, Batch) else batch._replace(rows=rows, lengths=rows.in_loss.sum(-1, np.int32))
    return jax.device_get(jax.jit(steps.gradients)(state.weights, batch, state.frozen_models))


def assert_is_pytorchs(kind, **keys):
    terms, found = gradients(*steps_and_state(**keys))
    assert terms.loss == pytest.approx(TORCH[f"{kind}/loss"], rel=1e-5)
    assert terms.metrics["distill_kl"] == pytest.approx(TORCH[f"{kind}/kl"], rel=1e-5)
    names = ["head", "embedding", "moe_layers/experts/down"]
    assert_trees_close([found[name] for name in names], [TORCH[f"{kind}/{name}"] for name in names])


def test_the_loss_and_its_gradient_are_pytorchs():
    assert_is_pytorchs("forward", distill_alpha=0.3)


@pytest.mark.slow
def test_the_reverse_divergence_and_its_gradient_are_pytorchs():
    assert_is_pytorchs("reverse", distill_on_policy=True, routing_replay=False)


MESHES = {
    "experts and context": {"cpu_devices": 4, "ici_expert_parallelism": 2, "ici_context_parallelism": 2},
    "fsdp and micro-batches": {"cpu_devices": 2, "gradient_accumulation_steps": 2},
    "pipeline": {"cpu_devices": 2, "ici_pipeline_parallelism": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("mesh", sweep(list(MESHES), "experts and context"))
def test_they_are_the_same_on_a_mesh(mesh):
    keys = MESHES[mesh]
    rows = 4 / keys["cpu_devices"] / keys.get("gradient_accumulation_steps", 1)
    assert_is_pytorchs("forward", distill_alpha=0.3, per_device_batch_size=rows, **keys)


def test_neither_models_logits_are_ever_held_for_the_batch():
    teacher = {"init_weights_seed": 1, "vocab_size": 1009, "base_emb_dim": 8}
    steps = small_steps(**FEWEST_WEIGHTS, vocab_size=1013, num_vocab_tiling=8, teacher_overrides=teacher)
    state = steps.state
    program = str(jax.make_jaxpr(steps.gradients)(state.weights, steps.batch, state.frozen_models))
    assert "[16,1009]" in program and "[16,1013]" in program
    assert not any(f"{rows},{size}]" in program for rows in ("[128", "[8,16") for size in (1009, 1013))


def teacher_of(*words, file="base.yml"):
    return config_from_arguments(file, words).teacher_overrides


def test_the_command_line_adds_to_a_files_teacher_and_a_saved_config_keeps_it():
    Path("run.yml").write_text("teacher_overrides:\n  run_name: '007'\n  moe_quant: w4a16\n")
    assert teacher_of("teacher_overrides.checkpoint_step=5", file="run.yml") == {
        "run_name": "007",
        "moe_quant": "w4a16",
        "checkpoint_step": "5",
    }
    assert teacher_of("teacher_overrides.hf_model_path=a", file="run.yml") == {
        "moe_quant": "w4a16",
        "hf_model_path": "a",
    }
    assert teacher_of("teacher_overrides=", file="run.yml") == {}
    Path("saved.yml").write_text(maxmoe.load_config("run.yml").to_yaml())
    assert maxmoe.load_config("saved.yml") == maxmoe.load_config("run.yml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("teacher_overrides.hf_modelpath=a", "Did you mean hf_model_path"),
        ("teacher_overrides.learning_rate=1", "no learning_rate of its own"),
        ("teacher_overrides.hf_access_token=open-sesame", r"(?s)^(?!.*sesame).*no hf_access_token of its own"),
        ("teacher_overrides.run_name=a use_dpo=true", "one objective"),
    ],
)
def test_impossible_teachers_are_refused(words, message):
    with pytest.raises(InputError, match=message):
        teacher_of(*words.split())


def test_a_key_of_distillation_without_a_teacher_is_refused(capsys):
    write_data(Path())
    assert train(distill_alpha=0.9) == 2 and "Set teacher_overrides" in capsys.readouterr().err


def test_a_teacher_without_weights_is_refused():
    with pytest.raises(InputError, match="names no weights"):
        Teacher(small_config(teacher_overrides={"base_emb_dim": 8})).open({}, {})


def test_only_a_teacher_with_the_students_tokenizer_is_taken():
    content = tokenizer_json("qwen2")
    Path("a.json").write_text(json.dumps(content))
    Path("respelt.json").write_text(json.dumps(content, indent=1))
    Path("cut.json").write_text(json.dumps(content | {"pre_tokenizer": tokenizer_json("gpt-2")["pre_tokenizer"]}))
    vocab = content["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    Path("swapped.json").write_text(json.dumps(content))

    def check(**keys):
        Teacher(small_config(tokenizer_path="a.json", vocab_size=512, teacher_overrides=keys)).check_tokenizer()

    check(tokenizer_path="respelt.json", vocab_size=520)
    for keys, reason in [
        ({"tokenizer_path": "swapped.json"}, "the id 97 is 'a' in one and 'b'"),
        ({"tokenizer_path": "cut.json"}, "cut the same text"),
        ({"model_name": "deepseek3-tiny"}, "and 258 tokens"),
        (GEMMA, "no tokenizer shows"),
    ]:
        with pytest.raises(InputError, match=reason):
            check(**keys)


def test_a_teacher_is_frozen_narrow_and_packed_as_asked():
    teacher = {"init_weights_seed": 1, "base_emb_dim": 32, "base_moe_mlp_dim": 32, "moe_quant": "w4a16"}
    held = small_steps(dtype="bfloat16", teacher_overrides=teacher).state.frozen_models["teacher"]
    assert held["moe_layers/experts/up_packed_values"].shape == (2, 8, 16, 32)
    assert held["moe_layers/attention/out"].dtype == "bfloat16" and not any("lora" in name for name in held)


def test_plan_counts_the_teachers_weights():
    words = ["plan", "base.yml", "compile_topology=h100-80gb-8", "ici_fsdp_parallelism=8", "report_file=plan.json"]
    totals = []
    for teacher in ([], ["teacher_overrides.model_name=granite-3.1-1b-a400m"]):
        assert cli.run([*words, *teacher]) == 0
        totals.append(json.loads(Path("plan.json").read_text())["hbm_bytes"])
    assert totals[1] - totals[0] == pytest.approx(2 * 1.335e9 / 8 + 2 * 49155 * 1024, rel=0.02)


def figures(name, file="out/metrics.jsonl"):
    return [line[name] for line in read_metrics(file) if name in line]


@pytest.mark.slow
def test_a_student_learns_from_a_run_which_its_checkpoints_record_and_do_not_copy(capsys):
    write_data(Path())
    dense = FEWEST_WEIGHTS | {"eval_interval": -1, "base_emb_dim": 24, "run_name": "teacher", "metrics_file": ""}
    assert train(**dense, steps=8) == 0
    student = {"base_num_decoder_layers": 1, "teacher_overrides.run_name": "teacher", "distill_alpha": 1}
    assert train(**student, run_name="whole", metrics_file="whole.jsonl") == 0
    divergences = figures("learning/distill_kl", "whole.jsonl")
    assert divergences[-1] < 0.8 * divergences[0]

    assert train(**student, steps=4) == 0
    assert train(**dense, steps=10) == 0  # The teacher's run goes on, and the student keeps the step that it had.
    assert train(**student) == 0
    assert figures("learning/distill_kl") == divergences
    checkpoint = Path("my runs/001/checkpoints/10")
    assert set(saved_arrays(checkpoint)) == {"weights", "optimizer"}
    assert Checkpoint(checkpoint).facts["teacher"]["found"]["load_parameters_path"].endswith("teacher/checkpoints/8")

    capsys.readouterr()
    assert train(**student | {"teacher_overrides.checkpoint_step": 10, "steps": 12}) == 2
    assert "differs: the run began with the teacher from" in capsys.readouterr().err
    shutil.rmtree("my runs/teacher")
    assert cli.run(["decode", "my runs/001/config.yml", "max_new_tokens=2"]) == 0


@pytest.mark.slow
def test_a_student_with_adapters_nears_its_teacher_on_its_own_answers():
    turns = [[{"role": "user", "content": str(x)}, {"role": "assistant", "content": "ok"}] for x in range(9)]
    for name, part in {"train.jsonl": turns[:6], "held.jsonl": turns[6:]}.items():
        Path(name).write_text("".join(json.dumps({"messages": x}) + "\n" for x in part))
    keys = {"base_num_decoder_layers": 1, "max_target_length": 32, "grain_eval_files": "held.jsonl", "use_sft": True}
    keys |= {"teacher_overrides.init_weights_seed": 5, "distill_on_policy": True, "max_new_tokens": 6}
    keys |= {"enable_lora": True, "lora_rank": 4, "learning_rate": 0.03, "steps": 10, "eval_interval": 2}
    assert train(**keys, logged_episodes=1) == 0
    assert figures("learning/total_weights")[0] == 4 * figures("learning/completion_length")[0] <= 24
    held_out = figures("eval/avg_loss")
    assert held_out[-1] < held_out[0] and all(map(math.isfinite, figures("learning/distill_kl")))
    episode = read_metrics("my runs/001/episodes.jsonl")[0]
    assert episode["prompt"].endswith("assistant: ") and "ok" not in episode["prompt"]
