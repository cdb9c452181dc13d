"""Writes whole episodes: as JSON Lines, and as Markdown for TensorBoard."""

import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from maxmoe.io.paths import is_remote, write_bytes
from maxmoe.training.reporting.hook import EvaluationReport
from maxmoe.training.reporting.metrics import StepReport, Tracker
from maxmoe.training.reporting.metrics_file import MetricsFile, without_nan

_SHOWN_EPISODES = 8


class EpisodeFile(Tracker):
    """The tracker that gives each logged episode a line of episodes.jsonl.

    An object in a bucket cannot grow. There each flush writes episodes.STEP.jsonl, named after its first step.
    """

    def __init__(self, folder: epath.Path, first_step: int) -> None:
        self._folder = folder
        self._file = None if is_remote(folder) else MetricsFile(str(folder / "episodes.jsonl"), first_step)
        self._unwritten: list[dict[str, Any]] = []

    def log_step(self, report: StepReport) -> None:
        self._add(report.step, "train", report.episodes)

    def log_evaluation(self, report: EvaluationReport) -> None:
        self._add(report.step, "eval", report.answers.episodes if report.answers else [])

    def _add(self, step: int, split: str, episodes: Any) -> None:
        for episode in episodes:
            if self._file:
                self._file.log_scalars(step, {"split": split} | episode)
            else:
                self._unwritten.append({"step": step, "split": split} | without_nan(episode))

    def flush(self) -> None:
        if self._unwritten:
            path = self._folder / f"episodes.{self._unwritten[0]['step']}.jsonl"
            write_bytes(path, "".join(json.dumps(line) + "\n" for line in self._unwritten).encode())
            self._unwritten = []

    def close(self) -> None:
        if self._file:
            self._file.close()


def as_markdown(episodes: Any) -> str:
    """Shows the first few episodes. Indented lines keep a model's text from being read as markup."""
    return "\n\n".join(_paragraphs(episodes[:_SHOWN_EPISODES]))


def _paragraphs(episodes: list[dict[str, Any]]) -> Iterator[str]:
    for number, episode in enumerate(episodes):
        if not number or episode["prompt"] != episodes[number - 1]["prompt"]:
            yield from ("**Prompt**", _as_code(episode["prompt"]))
        yield f"Reward {episode['reward']:.4g}" + ", cut" * episode["is_cut"]
        messages = episode["messages"][episode["prompt_messages"] :]
        for message in messages:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
            text = "\n".join(filter(None, [message.get("reasoning_content"), str(message["content"]), *calls]))
            yield _as_code(f"{message['role']}: {text}" if len(messages) > 1 else text)
        yield from (_as_code(f"{name}: {note}") for name, note in episode["notes"].items())


def _as_code(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.encode(errors="replace").decode().splitlines() or [""])
