"""Tasks that generate, against the texts of lm-eval's `hf` model. scripts/fixtures/lm_eval_generation.py made those."""

import json
import shutil
from pathlib import Path

import pytest

import maxmoe
from maxmoe.evaluation.scoring import Scorer
from maxmoe.io.errors import InputError
from tests.evaluation.test_tasks import write_task
from tests.support import FIXTURES, family_config

pytestmark = pytest.mark.slow

EXPECTED = json.loads((FIXTURES / "lm_eval_generation.json").read_text())
CASES = EXPECTED["cases"]
KEYS = {"eval_tasks": ["writing"], "eval_task_path": "tasks", "per_device_batch_size": 8}


@pytest.fixture(scope="module")
def scorer():
    return Scorer(family_config("qwen3_moe", moe_runner="xla"))


def tasks_for(task, generation_config, texts=EXPECTED["prompts"], marker="<|answer|>", **keys):
    """Gives one task, whose right answers are `texts`. `marker` spells the token that ends the reasoning."""
    from maxmoe.evaluation.tasks import Tasks

    shutil.copytree(FIXTURES / "families/qwen3_moe", "model")
    for name, content in (EXPECTED["files"] | {"generation_config.json": generation_config}).items():
        Path("model", name).write_text(json.dumps(content).replace("<|answer|>", marker))
    records = [{"q": prompt, "a": text} for prompt, text in zip(EXPECTED["prompts"], texts, strict=True)]
    fields = {"doc_to_text": "q", "doc_to_target": "a", "target_delimiter": ""}
    write_task("writing", records, output_type="generate_until", generation_kwargs=task, **fields)
    config = family_config("", hf_model_path="model", **KEYS | keys)
    return Tasks(config, config.evaluation)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {"think_end_token": case["think_end_token"]}) for name, case in CASES.items()),
        ("an id ends the reasoning", {"think_end_token": "<|answer|>"}),
        ("an id ends the reasoning", {"marker": "</think>"}),
    ],
)
def test_a_task_gets_lm_evals_texts(scorer, name, keys):
    case = CASES[name]
    tasks = tasks_for(case["task"], case["generation_config"], case["texts"], **keys)
    assert tasks.evaluate(scorer)["writing"]["exact_match,none"] == 1


def test_each_setting_changes_the_reference():
    texts = [tuple(case["texts"]) for name, case in CASES.items() if name != "the model's top_k"]
    assert len(set(texts)) == len(texts)


@pytest.mark.parametrize(
    ("task", "generation_config", "message"),
    [
        ({"num_beams": 4}, {}, "generation_kwargs has num_beams=4"),
        ({"stop": "."}, {}, "generation_kwargs has stop,"),
        ({}, {"no_repeat_ngram_size": 2}, "generation_config.json has no_repeat_ngram_size=2"),
        ({"max_gen_toks": 512}, {}, "no room in a context of 512"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_as_the_task_loads(task, generation_config, message):
    with pytest.raises(InputError, match=message):
        tasks_for(task | {"until": []}, generation_config)


def test_a_run_on_short_rows_is_scored_in_the_context_of_its_published_model():
    from maxmoe.generation.limits import usable_context

    config = family_config("qwen3_moe", max_target_length=16)
    Path("config.yml").write_text(config.to_yaml())
    assert (usable_context(config), usable_context(maxmoe.load_config("config.yml"))) == (16, 512)
