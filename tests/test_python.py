"""The Python interface: the manual's examples, and what `fit` leaves behind."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.io.errors import InputError
from tests.support import FEWEST_WEIGHTS, SMALL, arguments, family_config, learning_figures, read_metrics, small_config
from tests.training import runs

PAGE = Path(__file__).parents[1] / "docs/python.md"


def test_the_page_lists_every_public_name():
    assert [name for name in maxmoe.__all__ if f"`{name}" not in PAGE.read_text() or not getattr(maxmoe, name)] == []


@pytest.mark.slow
def test_the_examples_run_and_do_what_they_say():
    seen = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(example, seen)
    last = seen["history"][5]
    terms = [last[f"learning/{name}"] for name in ("lm_loss", "mtp_loss", "moe_lb_loss", "activation_loss")]
    assert terms[-1] > 1e-3
    assert last["learning/loss"] == pytest.approx(sum(terms))
    alone = seen["model"].token_logprobs([seen["texts"][1]]).sum()
    np.testing.assert_allclose(seen["scores"][1], alone, atol=1e-4)

    pruned = maxmoe.load_model(family_config(Path("pruned").absolute()))
    np.testing.assert_allclose(pruned.logits(seen["sample"]), seen["model"].logits(seen["sample"]), atol=1e-4)
    other_text = np.random.default_rng(0).integers(256, size=(4, 33))
    before, after = (np.asarray(x.routing(other_text)[0]) for x in (maxmoe.load_model(seen["config"]), pruned))
    assert np.isin(before[0], seen["least_used"][0]).any()
    assert not np.isin(after[0], seen["least_used"][0]).any()


@pytest.mark.slow
def test_naming_a_function_sets_up_no_logging():
    program = "import logging, maxmoe; maxmoe.fit; print(logging.root.handlers)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def process_state():
    logger = logging.getLogger("maxmoe")
    return {
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "threads": set(threading.enumerate()),
        "logging": (logger.level, list(logger.handlers), logging.getLogger("asyncio").level),
    }


def assert_left_as(before):
    for thread in set(threading.enumerate()) - before["threads"]:
        if thread.name.startswith("asyncio"):  # Orbax closes its event loops without waiting for their threads to end.
            thread.join(5)
    after = process_state()
    assert after.pop("threads") - before["threads"] == set()
    assert after == {name: before[name] for name in after}


@pytest.mark.slow
def test_fit_saves_on_ctrl_c_resumes_to_the_commands_result_and_leaves_nothing_behind(tmp_path):
    runs.write_data(tmp_path)
    assert runs.train(run_name="command", metrics_file="command.jsonl") == 0
    config, seen = maxmoe.load_config(**runs.KEYS), {}

    def on_step(step, metrics):
        seen[step] = metrics
        if step == 4:
            os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A test's worker may ignore it.
    before = process_state()
    with pytest.raises(KeyboardInterrupt):
        maxmoe.fit(config, on_step=on_step)
    assert_left_as(before)
    assert (runs.RUN / f"checkpoints/{len(seen)}").exists() and len(seen) < 10
    model = maxmoe.fit(config, on_step=on_step)
    assert_left_as(before)
    with pytest.raises(ZeroDivisionError):
        maxmoe.fit(config.replace(run_name="failing", metrics_file=""), on_step=lambda step, _: 1 / (5 - step))
    assert_left_as(before)
    signal.signal(signal.SIGINT, handler)

    assert learning_figures("out/metrics.jsonl") == learning_figures("command.jsonl")
    lines = [line for line in read_metrics("out/metrics.jsonl") if "learning/loss" in line]
    assert [{"step": step} | metrics for step, metrics in seen.items()] == lines
    for same in (maxmoe.load_model(config), maxmoe.fit(config)):
        np.testing.assert_array_equal(model.logits([[1, 2, 3]]), same.logits([[1, 2, 3]]))


@pytest.mark.slow
def test_an_extra_loss_is_the_same_on_a_mesh_under_accumulation_and_moves_the_weights(tmp_path):
    class Likelihood(maxmoe.NextToken):
        def extra_losses(self, model, batch, hidden):
            return {"again": -model.target_log_probs(hidden, batch.targets)}

    runs.write_data(tmp_path)
    keys = runs.KEYS | {"steps": 1, "eval_interval": -1, "enable_checkpointing": False, "metrics_file": ""}
    keys |= {"load_balance_loss_weight": 0}
    spread = {"cpu_devices": 2, "per_device_batch_size": 1, "gradient_accumulation_steps": 2}
    plain, doubled = {}, {}
    maxmoe.fit(maxmoe.load_config(**keys), on_step=plain.__setitem__)
    maxmoe.fit(config := maxmoe.load_config(**keys | spread), Likelihood(config), doubled.__setitem__)
    assert doubled[0]["learning/again"] == pytest.approx(plain[0]["learning/loss"], rel=1e-5)
    assert doubled[0]["learning/raw_grad_norm"] == pytest.approx(2 * plain[0]["learning/raw_grad_norm"], rel=1e-4)


def test_fit_refuses_an_objective_that_would_ignore_the_config():
    config = small_config(steps=1, **FEWEST_WEIGHTS)
    with pytest.raises(InputError, match="would take the place of use_dpo"):
        maxmoe.fit(config.replace(use_dpo=True), maxmoe.NextToken)
    with pytest.raises(InputError, match="another config, which differs in z_loss_multiplier"):
        maxmoe.fit(config.replace(z_loss_multiplier=0.1), maxmoe.NextToken(config))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "axes", "message"),
    [("size", (0, 2), r"size has the shape \(16,\)"), ("z_loss", 2, "z_loss is the name of one of the run's own")],
)
def test_an_extra_loss_needs_a_value_for_each_token_and_a_name_of_its_own(name, axes, message):
    class Mistaken(maxmoe.NextToken):
        def extra_losses(self, model, batch, hidden):
            return {name: (hidden**2).mean(axis=axes)}

    with pytest.raises(InputError, match=message):
        maxmoe.fit(small_config(steps=1, dataset_type="synthetic", **FEWEST_WEIGHTS), Mistaken)


@pytest.mark.slow
def test_save_model_writes_the_files_that_export_does():
    config = family_config("granitemoe", cpu_devices=2)
    maxmoe.save_model(maxmoe.load_model(config), config, "saved")
    keys = {key: getattr(config, key) for key in ("hf_model_path", "dtype")}
    assert cli.run(["export", "base.yml", *arguments(keys), "export_path=exported"]) == 0
    saved, exported = ({path.name: path.read_bytes() for path in Path(x).iterdir()} for x in ("saved", "exported"))
    assert saved == exported and json.loads(saved["config.json"])["dtype"] == "bfloat16"
    with pytest.raises(InputError, match="does not fit the model"):
        maxmoe.save_model(maxmoe.load_model(config), small_config(), "other")


def test_the_tokenizer_takes_one_text_or_one_conversation():
    tokenizer = maxmoe.load_tokenizer(maxmoe.load_config(**SMALL))
    assert (tokenizer.encode("é"), tokenizer.encode("a", add_bos=False)) == ([256, 195, 169], [97])
    assert tokenizer.decode(np.array([256, 195, 169, 257])) == "é"
    question, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
    assert tokenizer.chat([question]) == [256, *b"user: Hi\nassistant: "]
    assert tokenizer.chat([question, answer]) == [256, *b"user: Hi\nassistant: Yo", 257]
    with pytest.raises(InputError, match="has no role"):
        tokenizer.chat([{"content": "Hi"}])
