"""Draws each expert's score, and marks those that were removed."""

import numpy as np
from etils import epath
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from maxmoe.io.paths import write_with
from maxmoe.pruning.scores import Scores


def draw(scores: Scores, kept_LK: np.ndarray, moe_layers: list[int], title: str, path: epath.Path) -> None:
    """Scores grow with depth, so each is shown as a multiple of its layer's median."""
    layers, experts = scores.saliency_LE.shape
    figure = Figure(figsize=(min(6 + experts / 20, 18), min(3 + layers / 10, 10)), layout="constrained")
    axes = figure.subplots()
    ratios = scores.saliency_LE / np.maximum(np.median(scores.saliency_LE, axis=1, keepdims=True), 1e-30)
    image = axes.imshow(ratios, cmap="Blues", vmin=0, vmax=2, aspect="auto")
    is_removed = np.ones((layers, experts), bool)
    np.put_along_axis(is_removed, kept_LK, False, axis=1)
    rows, columns = np.nonzero(is_removed)
    axes.scatter(columns, rows, marker="x", s=min(30, 1200 / experts), color="#c2410c", linewidths=1)
    axes.set(title=title, xlabel="expert (x marks one that was removed)", ylabel="layer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(lambda row, _: str(moe_layers[int(row)]) if 0 <= row < layers else "")
    figure.colorbar(image, extend="max", label="times the layer's median score")
    write_with(path, lambda file: figure.savefig(file, format="png", dpi=100))
