"""Draws a run's history as report.png, and the experts' load on evaluation sets."""

from typing import Any

import numpy as np
from etils import epath
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from maxmoe.io.paths import write_with
from maxmoe.training.reporting.history import History

_BLUE = "#2a6fb0"
_ORANGE = "#d9730d"


def draw(history: History, path: epath.Path, tokens_a_step: float, moe_layers: list[int], unit: str) -> None:
    has_experts = history.load.size > 0
    figure = Figure(figsize=(13 if has_experts else 9, 3.6), layout="constrained")
    figure.suptitle(path.parent.name, parse_math=False)
    panels = figure.subplots(1, 3 if has_experts else 2)
    _draw_curves(panels[0], panels[1], history, tokens_a_step)
    panels[0].set_ylabel(unit)
    if has_experts:
        _draw_load(panels[2], history.load, moe_layers)
    for axes in panels:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    write_with(path, lambda file: figure.savefig(file, format="png", dpi=100))


def _draw_curves(loss: Any, speed: Any, history: History, tokens_a_step: float) -> None:
    steps, _, losses, seconds = np.array(history.points).T
    style = {"color": _BLUE, "linewidth": 1, "marker": "." if len(steps) < 30 else ""}
    loss.plot(steps, losses, label="training", **style)
    if history.evaluations:
        loss.plot(*np.array(history.evaluations).T, "o-", color=_ORANGE, markersize=4, label="held out")
        loss.legend(frameon=False)
    loss.set(title="Loss", xlabel="step")
    rates = tokens_a_step / seconds
    speed.plot(steps, rates, **style)
    speed.set(title="Throughput", xlabel="step", ylabel="tokens/s on a device", ylim=(0, 1.1 * max(rates)))
    for axes in (loss, speed):
        axes.spines[["top", "right"]].set_visible(False)


def _draw_load(axes: Any, load_LE: np.ndarray, layers: list[int]) -> None:
    ratios = load_LE / np.maximum(load_LE.mean(axis=1, keepdims=True), 1e-9)
    image = axes.imshow(ratios, cmap="RdBu_r", vmin=0, vmax=2, aspect="auto")
    axes.set(title="Expert load in the last steps", xlabel="expert", ylabel="layer")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(lambda row, _: layers[int(row)] if 0 <= row < len(layers) else "")
    axes.figure.colorbar(image, extend="max", label="times an even share")


def draw_loads(loads: dict[str, np.ndarray], path: epath.Path, moe_layers: list[int]) -> None:
    """Draws each set's load as [layers, experts]. A stripe that only one set has is a specialized expert."""
    layers, experts = next(iter(loads.values())).shape
    columns = min(len(loads), 3 if experts <= 64 else 1)
    rows = -(-len(loads) // columns)
    size = (min(4.5 + experts / 24, 16), min(2.6 + layers / 12, 8))
    figure = Figure(figsize=(columns * size[0], rows * size[1]), layout="constrained")
    for number, (name, load_LE) in enumerate(loads.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        _draw_load(axes, load_LE, moe_layers)
        axes.set_title(name if len(name) <= 48 else f"...{name[-45:]}", parse_math=False, fontsize=10)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        if (dead := np.argwhere(load_LE == 0)).size:
            axes.scatter(dead[:, 1], dead[:, 0], marker="x", s=12, color="white", linewidths=0.8)
            axes.set_xlabel("expert (x marks one that got no token)")
    write_with(path, lambda file: figure.savefig(file, format="png", dpi=100))
