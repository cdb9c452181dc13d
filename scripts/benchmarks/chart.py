"""Draws docs/performance.png from the tables of docs/performance.md, so that each figure is written once."""

import re
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[2] / "docs/performance.md"
PANELS = {"Tokens/s": "Training, in tokens/s", "Peak memory": "Peak memory, in GB"}


def training_table() -> list[dict[str, str]]:
    table = re.search(r"^\| Trainer \|.*?\n\n", PAGE.read_text(), re.M | re.S)[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    rows, figure = training_table(), Figure(figsize=(10, 2.4), layout="constrained")
    names = [row["Trainer"] for row in rows]
    colors = ["#2a6fb0" if name == "maxmoe" else "#a9b1ba" for name in names]
    for axes, (column, title) in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS.items(), strict=True):
        labels = [row[column].split()[0] for row in rows]
        bars = axes.barh(names, [float(label.replace(",", "")) for label in labels], color=colors)
        axes.bar_label(bars, labels, padding=3)
        axes.set_title(title, loc="left")
        axes.set(xticks=[], xmargin=0.15, ylim=(len(rows) - 0.5, -0.5))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
