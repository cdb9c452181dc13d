"""A thinned record of the whole run, across restarts, and the picture of it in report.png."""

import contextlib
import json
from typing import Any

import numpy as np
from etils import epath

from maxmoe.paths import written_whole

_MOST_POINTS = 1024
_LOAD_MEMORY = 0.95  # The heat map shows about the last twenty steps.
_BLUE, _ORANGE = "#2a6fb0", "#d9730d"


class History:
    def __init__(self, folder: epath.Path, first_step: int) -> None:
        self._folder = folder
        # Points are [last step, steps, mean loss, mean seconds], and evaluations [step, loss].
        self._kept: dict[str, Any] = {"points": [], "evaluations": [], "span": 1, "load": []}
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads((folder / "history.json").read_bytes()) if first_step else self._kept
            self._kept = saved | {
                name: [x for x in saved[name] if x[0] < first_step] for name in ("points", "evaluations")
            }
        self._load = np.array(self._kept["load"])

    @property
    def evaluations(self) -> list[Any]:
        return self._kept["evaluations"]

    def add_step(self, step: int, loss: float, seconds: float, counts_LE: np.ndarray) -> None:
        if not np.isfinite(loss):
            return
        points, point = self._kept["points"], [step, 1, loss, seconds]
        points.append(_merged(points.pop(), point) if points and points[-1][1] < self._kept["span"] else point)
        if len(points) == _MOST_POINTS:
            points[:] = map(_merged, points[::2], points[1::2])
            self._kept["span"] *= 2
        self._load = _LOAD_MEMORY * self._load + counts_LE if self._load.shape == counts_LE.shape else counts_LE

    def add_evaluation(self, step: int, loss: float) -> None:
        self.evaluations.append([step, loss])

    def save(self) -> None:
        with written_whole(self._folder / "history.json") as file:
            file.write(json.dumps(self._kept | {"load": self._load.round(1).tolist()}).encode())

    def draw(self, title: str, tokens_a_step: float, first_moe_layer: int) -> epath.Path | None:
        if not self._kept["points"]:
            return None
        from matplotlib.figure import Figure  # Slow to import.
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(13 if self._load.size else 9, 3.6), layout="constrained")
        loss, speed, *load = figure.subplots(1, 3 if self._load.size else 2)
        figure.suptitle(title, parse_math=False)
        steps, _, losses, seconds = np.array(self._kept["points"]).T
        style = {"color": _BLUE, "linewidth": 1, "marker": "." if len(steps) < 30 else ""}
        loss.plot(steps, losses, label="training", **style)
        if self.evaluations:
            loss.plot(*np.array(self.evaluations).T, "o-", color=_ORANGE, markersize=4, label="held out")
            loss.legend(frameon=False)
        speed.plot(steps, tokens_a_step / seconds, **style)
        loss.set(title="Loss", xlabel="step", ylabel="nats a token")
        speed.set(
            title="Throughput",
            xlabel="step",
            ylabel="tokens/s on a device",
            ylim=(0, 1.1 * max(tokens_a_step / seconds)),
        )
        for axes in (loss, speed):
            axes.spines[["top", "right"]].set_visible(False)
        for axes in load:
            ratios = self._load / np.maximum(self._load.mean(axis=1, keepdims=True), 1e-9)
            extent = (-0.5, ratios.shape[1] - 0.5, first_moe_layer + len(ratios) - 0.5, first_moe_layer - 0.5)
            image = axes.imshow(ratios, cmap="RdBu_r", vmin=0, vmax=2, aspect="auto", extent=extent)
            axes.set(title="Expert load in the last steps", xlabel="expert", ylabel="layer")
            axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            figure.colorbar(image, extend="max", label="times an even share")
        for axes in (loss, speed, *load):
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        with written_whole(self._folder / "report.png") as file:
            figure.savefig(file, format="png", dpi=100)
        return self._folder / "report.png"


def last_evaluated(folder: epath.Path, first_step: int) -> int:
    """The number of finished steps at a resumed run's last evaluation."""
    return max((step + 1 for step, _ in History(folder, first_step).evaluations), default=0)


def _merged(first: list[float], second: list[float]) -> list[float]:
    count = first[1] + second[1]
    return [
        second[0],
        count,
        *((a * first[1] + b * second[1]) / count for a, b in zip(first[2:], second[2:], strict=True)),
    ]
