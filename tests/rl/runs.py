"""One small run with an environment, which several test files share so that it compiles once."""

import json
import socket
import time
from pathlib import Path

from maxmoe.commands import cli
from tests.objectives import helpers
from tests.support import SMALL, arguments, read_metrics, start_command

TEMPLATE = "{% for x in messages %}{{ x.content }}{{ eos_token if x.role == 'assistant' else '>' }}{% endfor %}"
KEYS = SMALL | helpers.ONE_LAYER | {"use_grpo": True, "num_generations": 4, "max_new_tokens": 2}
KEYS |= {"environment_path": "game.py", "environment": "Game", "logged_episodes": -1, "learning_rate": 0.01}
KEYS |= {"learning_rate_schedule_steps": 8, "warmup_steps_fraction": 0, "enable_report": False}
KEYS |= {"dataset_type": "grain", "grain_train_files": "prompts.jsonl", "grain_eval_files": "held_out.jsonl"}
GAME = """
import os, signal, time

class Game:
    def reset(self, number):
        self.number = number
        self.turns_left = 1 + number % 3

    def step(self, text):
        if os.path.exists(f"break at {self.number}"):
            raise ValueError("no board")
        if os.path.exists(f"kill at {self.number}"):
            time.sleep(2)  # The last checkpoint is being written.
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.002 * (hash(text) % 5))
        self.turns_left -= 1
        is_flat = self.number % 4 == 1  # These groups' rewards are all equal.
        return str(self.turns_left), 0.5 if is_flat else sum(text.encode()) % 7 / 7, not self.turns_left
"""


def write_files(prompts=16):
    Path("game.py").write_text(GAME)
    records = [json.dumps({"prompt": chr(97 + number), "number": number}) + "\n" for number in range(prompts + 3)]
    Path("prompts.jsonl").write_text("".join(records[:prompts]))
    Path("held_out.jsonl").write_text("".join(records[prompts:]))


def words(name, **keys):
    outputs = {"run_name": name, "metrics_file": f"{name}.jsonl", "chat_template": TEMPLATE}
    return ["base.yml", *arguments(KEYS | outputs | keys)]


def train(name, **keys):
    return cli.run(["train", *words(name, **keys)])


def train_on_hosts(count, name, **keys):
    """Gives each host's exit code and output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free.getsockname()[1]}", "JAX_NUM_PROCESSES": str(count)}
    hosts = [
        start_command("train", *words(name, **keys), environment=cluster | {"JAX_PROCESS_ID": str(x)})
        for x in range(count)
    ]
    try:
        # As a launcher would, this ends the others once a host has been killed.
        while None in (codes := [host.poll() for host in hosts]) and -9 not in codes:
            time.sleep(0.1)
    finally:
        for host in hosts:
            host.kill()
    return codes, ["".join(host.communicate()) for host in hosts]


def episodes(name, split="train"):
    return [x for x in read_metrics(f"runs/{name}/episodes.jsonl") if x["split"] == split]


def numbers(name):
    """Gives the number of each group that was trained, in order."""
    return [x["columns"]["number"] for x in episodes(name)[::4]]


def metric(name, key):
    return [line[key] for line in read_metrics(f"{name}.jsonl") if key in line]
