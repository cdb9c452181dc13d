"""Watches the experts' load on the host: which experts are dead, and whether routing has collapsed."""

import logging
from collections.abc import Sequence

import numpy as np

from maxmoe.config.sections.architecture import MoeConfig

logger = logging.getLogger(__name__)

STARVED_SHARE = 0.1  # An expert that gets less than this part of an even share is starved.
_FEWEST_EVEN_CHOICES = 50  # With a smaller even share, chance alone could starve an expert.


def starved_experts(counts_LE: np.ndarray) -> np.ndarray:
    """Counts each layer's starved experts, the dead ones included."""
    return np.sum(counts_LE < STARVED_SHARE * counts_LE.mean(axis=1, keepdims=True), axis=1)


class RouterHealth:
    """A monitor that counts dead experts, and warns once if routing collapses. Both look at the last `period` steps.

    `layers` are the numbers of the MoE layers, and `steps` those that this job will take. `idle_experts` is what
    `record` gave for the checkpoint that the run goes on from.
    """

    def __init__(
        self,
        moe: MoeConfig,
        layers: Sequence[int],
        period: int,
        steps: range,
        idle_experts: Sequence[Sequence[int]] = (),
        freezes_weights: bool = False,
    ) -> None:
        self._moe = moe
        self._layers = layers
        self._period = period
        self._end_step = steps.stop
        self._freezes_weights = freezes_weights
        self._idle_steps_LE = np.zeros((len(layers), moe.num_experts), np.int64)
        for layer, expert, idle_steps in idle_experts:
            self._idle_steps_LE[layer, expert] = idle_steps
        self._window_LE = np.zeros_like(self._idle_steps_LE)
        self._window_start = steps.start
        self._has_warned = False

    def record(self) -> list[list[int]]:
        """Returns what a checkpoint must hold for a resumed run to count the same dead experts."""
        return [[*place, int(self._idle_steps_LE[tuple(place)])] for place in np.argwhere(self._idle_steps_LE).tolist()]

    def add_step(self, step: int, counts_LE: np.ndarray) -> int:
        """Returns the number of experts that got no token in the last `period` steps, or in all steps so far."""
        layers = len(counts_LE)  # An objective may leave out the layers of multi-token prediction, which come last.
        self._idle_steps_LE[:layers] = np.where(counts_LE > 0, 0, self._idle_steps_LE[:layers] + 1)
        self._window_LE[:layers] += counts_LE
        is_over = (step + 1) % self._period == 0 or step + 1 == self._end_step
        if is_over and layers and self._window_LE[:layers].mean() >= _FEWEST_EVEN_CHOICES:
            self._warn_of_collapse(step)
            self._window_LE[...] = 0
            self._window_start = step + 1
        return int(np.sum(self._idle_steps_LE >= min(self._period, step + 1)))

    def _warn_of_collapse(self, step: int) -> None:
        """Warns if half of a layer's experts are starved, or all but as many as each token must take."""
        moe = self._moe
        starved = starved_experts(self._window_LE)
        enough = max(1, min(moe.num_experts / 2, moe.num_experts - moe.num_experts_per_tok))
        if self._has_warned or starved.max() < enough:
            return
        self._has_warned = True
        logger.warning(
            "Routing has collapsed in %d of %d MoE layers. In layer %d, %d of %d experts got less than %.0f%% of an "
            "even share in steps %d to %d. Raise load_balance_loss_weight, or routed_bias_update_rate with "
            "routed_bias=true. router_z_loss_weight and a lower learning_rate also help.%s",
            *(np.sum(starved >= enough), len(starved), self._layers[int(starved.argmax())]),
            *(starved.max(), moe.num_experts),
            *(100 * STARVED_SHARE, self._window_start, step),
            " If the router is frozen, also name it in trainable_parameters_mask." * self._freezes_weights,
        )
