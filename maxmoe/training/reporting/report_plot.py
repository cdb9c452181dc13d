"""Draws report.png at the end of a run."""

import dataclasses

from etils import epath

from maxmoe.training.reporting.history import History
from maxmoe.training.reporting.metrics import Tracker


@dataclasses.dataclass
class ReportPlot(Tracker):
    """The tracker that draws a run's history of loss, speed and expert load, once the run is complete."""

    history: History
    path: epath.Path
    device_tokens: float  # A step's tokens for each device.
    moe_layers: list[int]
    loss_unit: str

    def finish(self, is_complete: bool) -> None:
        if is_complete and self.history.points:
            from maxmoe.training.reporting import plot  # It is slow to import.

            plot.draw(self.history, self.path, self.device_tokens, self.moe_layers, self.loss_unit)
