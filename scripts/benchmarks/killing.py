"""Kills a run at random moments, saves included, and checks that it ends bit for bit where an undisturbed one does."""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

KEYS = "smoke.yml base_num_decoder_layers=2 num_experts=4 remat_policy=none eval_interval=10"
KEYS += " checkpoint_period=3 max_num_checkpoints_to_keep=2"


def kill_until_done(words: list[str], kills: int, longest_wait: float, seed: int) -> int:
    """Sends SIGKILL a random time after the step starts compiling or, more often, after its first run.

    The last start is left alone. Returns how many were killed.
    """
    generator, command = random.Random(seed), [sys.executable, "-m", "maxmoe.train", *words]
    for done in range(kills):
        awaited = "Compiling" if generator.random() < 0.15 else "completed step"
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            if any(line.startswith(awaited) for line in process.stdout):
                time.sleep(generator.uniform(0, longest_wait))
                process.kill()
        if process.returncode != -9:
            assert process.returncode == 0
            return done
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return kills


def outcome(name: str, steps: int) -> object:
    import jax
    import orbax.checkpoint as ocp

    reader, folder = ocp.PyTreeCheckpointer(), Path(f"runs/{name}/checkpoints/{steps}/arrays").absolute()
    plain = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), reader.metadata(folder).item_metadata.tree)
    lines = map(json.loads, Path(f"{name}.jsonl").read_text().splitlines())
    return reader.restore(folder, restore_args=plain), [{key: x[key] for key in x if "perf/" not in key} for x in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    steps = 6 * options.kills
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, kills in (("calm", 0), ("killed", options.kills)):
            words = [*KEYS.split(), f"steps={steps}", f"run_name={name}", f"metrics_file={name}.jsonl"]
            killed = kill_until_done(words, kills, longest_wait=1.5, seed=options.seed)
        np.testing.assert_equal(outcome("killed", steps), outcome("calm", steps))
        set_aside = len(list(Path("runs/killed").glob("damaged/*")))
    print(f"After {killed} kills, all arrays and metrics of {steps} steps are equal. Damaged checkpoints: {set_aside}.")


if __name__ == "__main__":
    main()
