"""Held-out loss after 2,000 small steps on a text file: the first 90% to train on, and the rest held out."""

import argparse
import statistics
import tempfile
from pathlib import Path

import workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare, from karpathy/char-rnn")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()

    text, losses = options.text.read_bytes(), []
    with tempfile.TemporaryDirectory() as folder:
        files = {"grain_train_files": Path(folder, "train.txt"), "grain_eval_files": Path(folder, "eval.txt")}
        files["grain_train_files"].write_bytes(text[: len(text) * 9 // 10])
        files["grain_eval_files"].write_bytes(text[len(text) * 9 // 10 :])
        for seed in range(options.seeds):
            seeds = {"init_weights_seed": seed, "data_shuffle_seed": seed}
            lines, _ = workloads.train(workloads.SHAKESPEARE | files | seeds, options.overrides)
            losses.append(lines[-1]["eval/avg_loss"])
            seconds = sum(line.get("perf/step_time_seconds", 0) for line in lines)
            print(f"seed {seed}: held-out loss {losses[-1]:.4f} after {lines[-1]['step'] + 1} steps in {seconds:.0f} s")
    print(f"mean {statistics.mean(losses):.4f}, from {min(losses):.4f} to {max(losses):.4f}")


if __name__ == "__main__":
    main()
