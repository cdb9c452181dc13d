"""`maxmoe.save_model`: an export of weights that are in memory."""

import os

import jax

from maxmoe.checkpoint.provenance import as_trained
from maxmoe.commands.export import write_export
from maxmoe.config.checks.conflicts import refuse_conflicts
from maxmoe.config.schema import Config
from maxmoe.io import faults
from maxmoe.io.errors import InputError
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.sources.adapters import shapes_of, weight_shapes
from maxmoe.model.sources.in_memory import InMemory
from maxmoe.model.sources.source import check_shapes


def save_model(model: Decoder, config: Config, folder: str | os.PathLike[str], export_format: str = "bf16") -> None:
    """Writes the Hugging Face folder that `export` would, from the model's weights as they are now."""
    config = config.replace(export_path=os.fspath(folder), export_format=export_format)
    refuse_conflicts(config)
    check_shapes("The model to save", shapes_of(model), weight_shapes(config))
    source = InMemory(model, config.lora)
    if any(isinstance(array, jax.Array) and not array.is_fully_addressable for array in weights.values(model).values()):
        raise InputError("save_model needs a model that lies on one host. On several, export the run's checkpoint.")
    faults.reset()
    # Experts that are packed have been rounded already.
    write_export(as_trained(config).with_values(lora_weight_qtype=""), source)
