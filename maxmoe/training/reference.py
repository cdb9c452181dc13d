"""The reference of DPO and GRPO: the starting values of the weights that train. The model's frozen ones serve it too.

Each checkpoint holds it, so a resumed run has the same one even if the files that the run started from are gone.
"""

import logging

import jax
import jax.numpy as jnp

from maxmoe.checkpoint.store import Checkpoint
from maxmoe.errors import InputError
from maxmoe.training.state import TrainState, shardings
from maxmoe.training.step import Steps

logger = logging.getLogger(__name__)

_OBJECTIVE_KEYS = ("use_dpo", "use_grpo")


def with_reference(
    state: TrainState, steps: Steps, checkpoint: Checkpoint | None = None, is_own: bool = False
) -> TrainState:
    """A later stage keeps the reference of a `checkpoint` with the same objective, as a rewind must."""
    if not (declared := steps.state.reference):
        return state
    is_same_objective = checkpoint and all(
        checkpoint.config[key] == getattr(steps.config, key) for key in _OBJECTIVE_KEYS
    )
    if checkpoint and is_same_objective and "reference" in checkpoint.groups:
        arrays = checkpoint.restore_together("reference", declared, steps.layout.slots_of)
        logger.info("Reference: the one that %s holds", checkpoint.path)
        return state._replace(reference=arrays)
    if is_own:
        raise InputError(
            "The run was saved without a reference, as under grpo_beta=0, so its starting weights are not known. "
            "To take its present weights as the reference, start a new run_name with load_full_state_path."
        )
    logger.info("Reference: the weights at the start of this run")
    copy = jax.jit(lambda arrays: jax.tree.map(jnp.copy, arrays), out_shardings=shardings(declared))
    return state._replace(reference=copy({name: state.weights[name] for name in declared}))
