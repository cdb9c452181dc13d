"""lm-eval's three kinds of request, on task files of our own, against the logits of each text by itself."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import maxmoe
from maxmoe.commands import cli
from maxmoe.evaluation.packing import Continuation, pack
from maxmoe.evaluation.scoring import Scorer
from tests.evaluation.test_sets import evaluate
from tests.support import SMALL, arguments, family_config, from_transformers

KEYS = SMALL | {"base_num_decoder_layers": 2, "max_target_length": 32, "per_device_batch_size": 2, "moe_runner": "xla"}


@st.composite
def continuations(draw):
    ids = draw(st.lists(st.integers(0, 2), min_size=2, max_size=9))
    return Continuation(ids, draw(st.integers(1, len(ids) - 1)))


@given(st.lists(continuations(), max_size=30), st.integers(1, 3), st.integers(1, 3))
def test_each_target_is_scored_once_after_its_own_text_which_a_shard_routes_once(texts, shards, rows):
    seen = []
    for batch, placed in pack(texts, shards, rows, length=8):

        def text_until(shard, place, batch=batch):
            return batch.inputs[shard, place - batch.positions[shard, place] : place + 1].tolist()

        for number, shard, scores in placed:
            ids, count = texts[number]
            assert batch.targets[shard, scores].tolist() == ids[-count:]
            contexts = [text_until(shard, place) for place in batch.scored_places[shard, scores]]
            assert contexts == [ids[:end] for end in range(len(ids) - count, len(ids))]
            seen.append(number)
        for shard, originals in enumerate(batch.originals):
            tokens = np.flatnonzero(batch.segment_ids[shard])
            assert all(text_until(shard, x) == text_until(shard, originals[x]) for x in tokens)
            assert len({tuple(text_until(shard, x)) for x in tokens}) == np.sum(originals[tokens] == tokens)
    assert sorted(seen) == list(range(len(texts)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_next", {"moe_runner": "xla"}),
        ("gpt_oss", {"cpu_devices": 8, "ici_tensor_parallelism": 2, "ici_expert_parallelism": 2}),
    ],
)
def test_a_shared_context_gives_transformers_scores_under_any_mixer(family, keys):
    expected = from_transformers(family)
    texts, wanted = [], []
    for row, log_probs in zip(expected["tokens"].tolist(), log_softmax(expected["logits"], axis=-1), strict=True):
        for end in range(2, 15, 3):
            # The first of these branches off just before the longer texts that sort after it.
            for last in (0, row[end - 1], log_probs[end - 2].argmax()):
                ids, count = [*row[: end - 1], int(last)], min(end - 1, 1 + end % 4)
                places = np.arange(end - 1 - count, end - 1)
                is_greedy = log_probs[places].argmax(axis=-1).tolist() == ids[-count:]
                texts.append(Continuation(ids, count))
                wanted.append((pytest.approx(log_probs[places, ids[-count:]].sum(), abs=1e-4), is_greedy))
    assert {is_greedy for _, is_greedy in wanted} == {True, False}
    scorer = Scorer(family_config(family, max_target_length=16, per_device_batch_size=1, **keys))
    assert scorer.score_continuations(texts) == wanted


def write_task(name, records, **settings):
    Path("tasks").mkdir(exist_ok=True)
    Path(f"tasks/{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = {
        "data_files": {"test": str(Path(f"tasks/{name}.jsonl").absolute())},
        "cache_dir": str(Path("cache").absolute()),
    }
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    Path(f"tasks/{name}.yaml").write_text(yaml.safe_dump(task | settings))


@pytest.mark.slow
def test_every_kind_of_task_gets_the_scores_of_the_plain_model(capsys):
    config = maxmoe.load_config(**KEYS)
    model = maxmoe.load_model(config)

    def log_probs(ids):
        return log_softmax(np.asarray(model.logits([ids + [0] * (33 - len(ids))]))[0], axis=-1)

    def score(context, own):
        return log_probs(context + own)[np.arange(len(own)) + len(context) - 1, own].sum()

    def greedy(ids, count):
        return greedy([*ids, int(log_probs(ids)[len(ids) - 1].argmax())], count - 1) if count else ids

    choices, questions = ["red", "tan", "sky", "ink"], [f"Colour {number}?" for number in range(7)]
    best = [np.argmax([score([256, *x.encode()], [*f" {c}".encode()]) for c in choices]) for x in questions]
    # Each third answer is wrong. eval_task_limit leaves out the last of them.
    records = [{"q": x, "a": int(best[n] + (n % 3 == 0)) % 4} for n, x in enumerate(questions)]
    fields = {"doc_to_text": "q", "doc_to_target": "a"}
    write_task("choice", records, output_type="multiple_choice", doc_to_choice=choices, **fields)

    text = "A text that takes two windows of thirty-two."
    ids = [256, 256, *text.encode()]  # lm-eval puts a first token before the tokenizer's own BOS.
    rolling = score(ids[:1], ids[1:33]) + score(ids[-33 : 33 - len(ids)], ids[33:])
    write_task("rolling", [{"t": text}], output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="t")

    prompts = ["one", "a longer one", "two"]
    texts = [maxmoe.load_tokenizer(config).decode(greedy([256, *x.encode()], 8)[1 + len(x) :]) for x in prompts]
    stop = next(x for x in texts[0][2:] if x.isascii())
    records = [{"q": prompt, "a": own.partition(stop)[0]} for prompt, own in zip(prompts, texts, strict=True)]
    generation = {"generation_kwargs": {"until": [stop], "max_gen_toks": 8}}
    write_task("writing", records, output_type="generate_until", **generation, **fields)

    tasks = {"eval_tasks": "[choice,rolling,writing]", "eval_task_path": "tasks"}
    report = evaluate(**KEYS, **tasks, eval_task_limit=6, eval_num_fewshot=0)
    assert report["tasks"]["choice"]["acc,none"] == pytest.approx(4 / 6)
    assert report["tasks"]["rolling"]["bits_per_byte,none"] == pytest.approx(-rolling / np.log(2) / len(text), abs=1e-4)
    assert report["tasks"]["writing"]["exact_match,none"] == 1
    assert (report["loss"], report["sets"]) == (None, [])
    assert ["choice", "acc", "0.6667"] in [line.split()[:3] for line in capsys.readouterr().out.splitlines()]


@pytest.mark.slow
def test_a_task_that_cannot_be_loaded_is_refused_before_any_weight_is_read(capsys):
    write_task("mine", [{"q": "?"}], output_type="generate_until", doc_to_text="{{absent}}", doc_to_target="q")
    for folder, message in (("tasks", "Cannot load the task mine"), ("nowhere", "not a local folder")):
        assert cli.run(["evaluate", "base.yml", *arguments(KEYS), "eval_tasks=[mine]", f"eval_task_path={folder}"]) == 2
        output = capsys.readouterr()
        assert (message in output.err, "Weights:" in output.out) == (True, False)
