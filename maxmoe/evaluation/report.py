"""Presents an evaluation as tables, as JSON and as a picture of the experts' load."""

import logging
import os
from typing import Any

import numpy as np

from maxmoe.evaluation.sets import SetResult, joined
from maxmoe.io.paths import as_path
from maxmoe.planning.report import write_report
from maxmoe.rl.held_out import Answers
from maxmoe.training.reporting.metrics import max_load_ratios
from maxmoe.training.reporting.metrics_file import without_nan

logger = logging.getLogger(__name__)

TaskResults = dict[str, dict[str, Any]]


def show_sets(sets: list[SetResult]) -> None:
    def line(result: SetResult) -> list[str]:
        bits = "-" if result.bits_per_byte is None else f"{result.bits_per_byte:.4f}"
        load = [f"{np.sum(result.counts_LE == 0)}", f"{max_load_ratios(result.counts_LE).max(initial=0):.2f}"]
        return [result.name, f"{result.tokens:,}", f"{result.loss:.4f}", bits, *load]

    lines = [["Set", "Tokens", "Loss", "Bits/byte", "Dead experts", "Max load"]]
    lines += map(line, [*sets, joined("All", sets)] if len(sets) > 1 else sets)
    _show_table(lines if sets[0].counts_LE.size else [cells[:4] for cells in lines], names=1)


def show_answers(answers: Answers) -> None:
    results = {x.name: x.figures for x in answers.sets} | ({"All": answers.figures} if len(answers.sets) > 1 else {})
    lines = [
        ["Answers", *results],
        *([name, *(f"{x[name]:.4f}" for x in results.values())] for name in answers.figures),
    ]
    _show_table(lines, names=1)


def show_tasks(tasks: TaskResults) -> None:
    """lm-eval calls a result METRIC,FILTER, and its standard error METRIC_stderr,FILTER."""
    lines = [["Task", "Metric", "Value", "Stderr"]]
    for task, results in tasks.items():
        for name in (name for name in results if "," in name and "_stderr," not in name):
            values = results[name], results.get(name.replace(",", "_stderr,", 1))
            shown = [f"{value:.4f}" if isinstance(value, int | float) else "-" for value in values]
            lines.append([task, name.removesuffix(",none"), *shown])
    _show_table(lines, names=2)


def _show_table(lines: list[list[str]], names: int) -> None:
    """The first `names` columns hold text, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for cells in lines:
        padded = (x.ljust(widths[at]) if at < names else x.rjust(widths[at]) for at, x in enumerate(cells))
        logger.info("%s", "  ".join(padded))


def write_report_file(
    name: str, layers: list[int], sets: list[SetResult], tasks: TaskResults, answers: Answers | None
) -> None:
    """Writes `report_file`, if it has a name. `layers` holds the numbers of the MoE layers."""

    def figures(result: SetResult) -> dict[str, Any]:
        return {"loss": result.loss, "tokens": result.tokens, "bits_per_byte": result.bits_per_byte}

    by_set = [{"name": x.name, **figures(x), "bytes": x.text_bytes, "expert_load": x.counts_LE.tolist()} for x in sets]
    report = figures(joined("", sets)) | {"moe_layers": layers, "sets": by_set, "tasks": tasks}
    if answers:
        of_sets = [{"name": x.name, "scored": x.scored, **x.figures} for x in answers.sets]
        report["answers"] = answers.figures | {"sets": of_sets, "episodes": answers.episodes}
    write_report(name, without_nan(report))
    if name:
        logger.info("Wrote %s", name)


def draw_loads(report_file: str, directory: str, layers: list[int], sets: list[SetResult]) -> None:
    """Draws the experts' load beside `report_file`, or without one in the run's folder."""
    from maxmoe.training.reporting import plot  # It is slow to import.

    beside = f"{os.path.splitext(report_file)[0]}.expert_load.png"
    path = as_path(beside if report_file else os.path.join(directory, "expert_load.png"))
    plot.draw_loads({result.name: result.counts_LE for result in sets}, path, layers)
    logger.info("Drew %s", path)
