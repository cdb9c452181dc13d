"""One small run, which several test files share so that it compiles once."""

import json
from pathlib import Path

from maxmoe.commands import cli
from tests.support import SMALL, arguments

KEYS = SMALL | {
    "base_num_decoder_layers": 2,
    "first_num_dense_layers": 0,
    "per_device_batch_size": 4,
    "dataset_type": "grain",
    "grain_train_files": "train.jsonl",
    "grain_eval_files": "eval.txt",
    "num_epoch": 1000,
    "learning_rate": 0.01,
    "learning_rate_schedule_steps": 10,
    "steps": 10,
    "eval_interval": 4,
    "checkpoint_period": 4,
    "base_output_directory": "my runs",
    "run_name": "001",
    "metrics_file": "out/metrics.jsonl",
    "enable_report": False,
    "shared_experts": 0,
}
RUN = Path("my runs/001")


def words(**overrides):
    return ["base.yml", *arguments(KEYS | overrides)]


def train(**overrides):
    return cli.run(["train", *words(**overrides)])


def write_data(folder):
    """An epoch is about four steps."""
    (folder / "train.jsonl").write_text(
        "".join(json.dumps({"text": f"{i} squared is {i * i}"}) + "\n" for i in range(17))
    )
    (folder / "eval.txt").write_text("20 squared is 400\n" * 9)


def steps_in_tensorboard(tag, run=RUN):
    """The steps that TensorBoard's own reader shows."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return [
        event.step
        for event in EventAccumulator(str(run / "tensorboard"), size_guidance={"tensors": 0}).Reload().Tensors(tag)
    ]
