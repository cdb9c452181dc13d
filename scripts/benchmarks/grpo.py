"""GRPO on a CPU: completions a second in turn with TRL, and what running ahead gains where tools are slow."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import workloads

PROMPTS, GROUP, MOST_TOKENS, RANK = 2, 8, 64, 8
TOPICS = ["the tides", "a sorting algorithm", "bread", "prime numbers", "the Roman roads", "bees", "jazz", "inflation"]
REWARDS = "def length(completions, **kwargs):\n    return [len(str(text)) for text in completions]\n"
SLOW_TOOL = """
import time

class Slow:
    def reset(self):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        if self.turns == 1:
            time.sleep({seconds})
        return "Go on, please. " * 6, len(text), self.turns == 2
"""


def seconds_a_step(lines: list[dict[str, float]]) -> float:
    """A step is reported once the next batch is made. So the first line counts two of those, and the last none."""
    return statistics.mean(line["perf/step_time_seconds"] for line in lines[1:-1])


def race(folder: Path, options: argparse.Namespace) -> None:
    """Granite's template brings each prompt to about 70 tokens. TRL compiles nothing, so all its steps are timed."""
    questions = [[{"role": "user", "content": f"Explain {topic} in one sentence."}] for topic in TOPICS]
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": x}) + "\n" for x in questions))
    (folder / "rewards.py").write_text(REWARDS)
    keys = {"hf_model_path": options.model, "enable_lora": True, "lora_rank": RANK, "use_grpo": True, "grpo_beta": 0}
    keys |= {"reward_functions_path": folder / "rewards.py", "reward_functions": "length", "steps": options.steps}
    keys |= {"dataset_type": "grain", "grain_train_files": folder / "prompts.jsonl", "enable_data_shuffling": False}
    keys |= {"num_generations": GROUP, "per_device_batch_size": GROUP, "gradient_accumulation_steps": PROMPTS}
    keys |= {"max_new_tokens": MOST_TOKENS, "max_target_length": 136, "remat_policy": "none", "enable_report": False}
    sizes = map(str, [RANK, options.steps - 2, PROMPTS, GROUP, MOST_TOKENS])
    peer = [options.trl, str(Path(__file__).with_name("peer_grpo.py")), options.model, options.torch_dtype]
    peer += [str(folder / "prompts.jsonl"), *sizes]
    for _ in range(options.rounds):
        lines = workloads.train(keys, [])[0]
        ours = PROMPTS * GROUP / seconds_a_step(lines)
        length = statistics.mean(line["learning/completion_length"] for line in lines)
        print(f"maxmoe: {ours:.3f} completions a second, of {length:.0f} tokens", flush=True)
        if options.trl:
            seconds, length = json.loads(workloads.run(peer).output.splitlines()[-1])
            theirs = PROMPTS * GROUP / statistics.mean(seconds)
            print(f"TRL: {theirs:.3f} completions a second, of {length:.0f} tokens. A ratio of {ours / theirs:.2f}")


def ahead(folder: Path, options: argparse.Namespace) -> None:
    """Each episode has two turns, between which a tool sleeps for as long as an update takes."""
    keys = workloads.TRAINING | {"use_grpo": True, "num_generations": 4, "max_new_tokens": 4, "max_target_length": 256}
    keys |= {"dataset_type": "environment", "environment_path": folder / "slow.py", "environment": "Slow"}
    keys |= {"per_device_batch_size": 8, "enable_report": False}

    def step_seconds(sleep: float, **more: object) -> float:
        (folder / "slow.py").write_text(SLOW_TOOL.format(seconds=sleep))
        return seconds_a_step(workloads.train(keys | {"steps": 10} | more, [])[0])

    for _ in range(options.rounds):
        update = step_seconds(0, num_iterations=10)
        in_turns, running_ahead = (step_seconds(update, off_policy_steps=steps) for steps in (0, 1))
        print(
            f"An update takes {update:.2f} s. A step takes {in_turns:.2f} s in turns and {running_ahead:.2f} s running "
            f"ahead, a ratio of {in_turns / running_ahead:.2f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["race", "ahead"])
    parser.add_argument("--trl", metavar="PYTHON", help="A Python that has torch, transformers, peft and trl.")
    parser.add_argument("--torch-dtype", default="bfloat16")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"race": race, "ahead": ahead}[options.case](Path(folder), options)


if __name__ == "__main__":
    main()
