"""Changes the weights after the optimizer's update, within the compiled step: selection biases, and QK-Clip."""

import functools
from collections.abc import Callable, Collection

from maxmoe.config.sections.step import ObjectiveConfig, OptimizerConfig
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers.moe.router import updated_bias
from maxmoe.model.pipeline.stacks import staged_values
from maxmoe.objectives.objective import LossTerms
from maxmoe.parallel.layout import Layout
from maxmoe.training.optim.optimizer import Arrays
from maxmoe.training.optim.qk_clip import QkClip
from maxmoe.training.trainable import TrainableSet

# It takes all weights and the whole batch's loss terms. It gives all weights, and metrics to report as learning/NAME.
Adjustment = Callable[[Arrays, LossTerms], tuple[Arrays, Arrays]]


def choose_adjustments(
    objective: ObjectiveConfig, optimizer: OptimizerConfig, model: Decoder, trainable: TrainableSet
) -> list[Adjustment]:
    """Returns the adjustments that the keys turn on, in the order in which the step applies them."""
    chosen: list[Adjustment] = []
    if rate := objective.routed_bias_update_rate:
        chosen.append(functools.partial(_move_biases, model.context.layout, trainable.selection_biases, rate))
    if optimizer.use_qk_clip:
        clip = QkClip(optimizer.qk_clip_threshold, model, trainable.parameters)
        chosen.append(lambda weights, terms: clip(weights, terms.max_logits))
    return chosen


def _move_biases(
    layout: Layout, biases: Collection[str], rate: float, weights: Arrays, terms: LossTerms
) -> tuple[Arrays, Arrays]:
    """Moves each selection bias towards an even load."""
    stacks = {name: name.removesuffix("/router/bias") for name in biases}
    moved = {
        name: updated_bias(weights[name], staged_values(layout.pipeline, stack, terms.counts[stack]), rate)
        for name, stack in stacks.items()
        if stack in terms.counts
    }
    return weights | moved, {}
