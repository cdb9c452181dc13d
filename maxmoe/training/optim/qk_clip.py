"""Implements QK-Clip, from section 2.1 of the Kimi K2 report (arXiv:2507.20534).

After the optimizer's update, a head whose largest logit S in this step's batch was above the threshold has its logits
scaled by threshold / S, through the weights that its mixer names.
"""

import logging
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.io.errors import InputError
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers.weights import named_weights
from maxmoe.model.pipeline.stacks import staged_values
from maxmoe.training.optim.optimizer import Arrays

logger = logging.getLogger(__name__)


class QkClip:
    """The adjustment that scales down the weights of the attention heads whose logits have passed `threshold`.

    It raises InputError if the model has no logits to clip, or if a weight that it must scale is not `trained`.
    """

    def __init__(self, threshold: float, model: Decoder, trained: Collection[str]) -> None:
        self._threshold = threshold
        self._layout = model.context.layout
        self._declared = named_weights(model)
        self._shares = {
            (stack, f"{stack}/attention/{weight}"): powers
            for stack, mixer in model.mixers.items()
            for weight, powers in mixer.logit_shares().items()
        }
        if not self._shares:
            raise InputError("use_qk_clip bounds the logits of softmax attention, and this model has none.")
        if frozen := [name for _, name in self._shares if name not in trained]:
            raise InputError(
                f"use_qk_clip scales {', '.join(frozen)}, which trainable_parameters_mask freezes. "
                "Train them, or turn it off."
            )
        if any(len(powers) == 1 for powers in self._shares.values()):
            logger.info("QK-Clip scales all heads of a layer together, since they share the weights that it scales.")

    def __call__(self, weights: Arrays, max_logits: Arrays | None) -> tuple[Arrays, Arrays]:
        """Returns all weights, and the metrics. `max_logits` has [layers, heads] for each stack that was run."""
        if not max_logits:
            raise InputError("use_qk_clip needs the objective to pass the layers' statistics to with_layer_terms.")
        clipped = dict(weights)
        for (stack, name), powers in self._shares.items():
            if stack in max_logits:
                by_head = staged_values(self._layout.pipeline, stack, max_logits[stack])
                clipped[name] = self._scaled(weights[name], self._declared[name].info.offset, by_head, powers)
        every = jnp.concatenate([logits.ravel() for logits in max_logits.values()])
        return clipped, {"max_logits": every.max(), "qk_clipped_heads": jnp.sum(every > self._threshold)}

    def _scaled(self, weight: jax.Array, offset: float, max_logits_NH: jax.Array, powers: np.ndarray) -> jax.Array:
        """Scales the columns of the clipped heads. A norm that is centred on zero multiplies by `weight + offset`."""
        if len(powers) == 1:
            max_logits_NH = max_logits_NH.max(axis=1, keepdims=True)
        factors_NH1 = self._threshold / max_logits_NH[..., None]
        is_clipped = (max_logits_NH[..., None] > self._threshold) & (powers > 0)
        by_column = (len(weight), *[1] * (weight.ndim - 2), -1)
        scaled = (weight.astype(jnp.float32) + offset) * (factors_NH1**powers).reshape(by_column) - offset
        return jnp.where(is_clipped.reshape(by_column), scaled.astype(weight.dtype), weight)
