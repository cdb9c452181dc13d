"""Declares and loads the models that an objective consults and does not train, such as DPO's reference."""

import abc
import logging
from collections.abc import Collection

import jax
import jax.numpy as jnp

from maxmoe.checkpoint.storage.store import Checkpoint
from maxmoe.io.errors import InputError
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights

logger = logging.getLogger(__name__)

REFERENCE = "reference"


class FrozenModel(abc.ABC):
    """A model that runs inside the step and gets no gradient.

    `declared` has its shapes and shardings. It must lie on the trained model's mesh, and split rows as that does.
    `held` names the weights that it holds itself, by default all. It shares the others with the trained model.
    """

    is_saved = False  # Each checkpoint then stores its `held_weights`, as the group with this model's name.

    def __init__(self, declared: Decoder, held: Collection[str] | None = None) -> None:
        self.declared = declared
        arrays = weights.values(declared)
        self.held_weights = arrays if held is None else {name: arrays[name] for name in held}

    @abc.abstractmethod
    def load(
        self, trained: dict[str, jax.Array], checkpoint: Checkpoint | None, is_resumed: bool
    ) -> dict[str, jax.Array]:
        """Returns new arrays for `held_weights`. All hosts call it together, once, before the first step of a job.

        `trained` holds the trained model's weights. They come from `checkpoint`, if there is one, which is the run's
        own if `is_resumed`, and otherwise that of an earlier stage.
        """


class Reference(FrozenModel):
    """The trained model as it was at the start of the run. Only the weights that train are copied.

    Checkpoints hold it, so a resumed run has the same one even if the files that the run started from are gone.
    A later stage keeps it, as a rewind must, unless the earlier one had the objective's `switch` off.
    """

    is_saved = True

    def __init__(self, declared: Decoder, trainable: Collection[str], switch: str = "") -> None:
        super().__init__(declared, trainable)
        self._switch = switch

    def load(
        self, trained: dict[str, jax.Array], checkpoint: Checkpoint | None, is_resumed: bool
    ) -> dict[str, jax.Array]:
        if checkpoint and REFERENCE in checkpoint.groups and checkpoint.config.get(self._switch, True):
            arrays = checkpoint.restore(REFERENCE, self.held_weights, self.declared.context.layout.pipeline)
            logger.info("Reference: the one that %s holds", checkpoint.path)
            return arrays
        if is_resumed:
            raise InputError(
                "The run was saved without a reference, as under grpo_beta=0, so its starting weights are not known. "
                "To take its present weights as the reference, start a new run_name with load_full_state_path."
            )
        logger.info("Reference: the weights at the start of this run")
        shardings = {name: weight.sharding for name, weight in self.held_weights.items()}
        copy = jax.jit(lambda arrays: jax.tree.map(jnp.copy, arrays), out_shardings=shardings)
        return copy({name: trained[name] for name in self.held_weights})
