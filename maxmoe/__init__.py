"""A JAX trainer for Mixture-of-Experts language models."""

import importlib
import logging
from typing import Any

# Imported on first use, so that `--help` and config errors do not wait for JAX.
_HOMES = {
    "NextToken": "maxmoe.objectives.next_token",
    "Sampler": "maxmoe.generation.sampler",
    "fit": "maxmoe.commands.fit",
    "grouped_matmul": "maxmoe.kernels.gmm.api",
    "load_config": "maxmoe.commands.loading.loader",
    "load_model": "maxmoe.checkpoint.weights",
    "load_tokenizer": "maxmoe.generation.text",
    "save_model": "maxmoe.commands.save_model",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'maxmoe' has no attribute {name!r}")
    handlers = list(logging.root.handlers)
    module = importlib.import_module(_HOMES[name])
    # Importing Orbax makes absl set up logging. That would pass for the caller's own set-up, and keep it from working.
    logging.root.handlers[:] = handlers
    return getattr(module, name)
