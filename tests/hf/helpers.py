import json
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file

import maxmoe
from maxmoe.checkpoint.storage.writer import CheckpointWriter
from maxmoe.commands import cli
from maxmoe.model.sources.adapters import weight_shapes
from tests.support import arguments


def export(**keys):
    return cli.run(["export", "base.yml", *arguments({"export_path": "out", "export_format": "float32"} | keys)])


def tensors(folder):
    return {name: x for path in Path(folder).glob("*.safetensors") for name, x in load_file(path).items()}


def written(name="config.json"):
    return json.loads(Path("out", name).read_text())


def saved_run(edit=None, **keys):
    """A checkpoint of random weights, in which norms and biases matter. `edit` changes their dictionary in place."""
    config, generator = maxmoe.load_config(**keys), np.random.default_rng(0)
    arrays = {
        name: np.float32(generator.normal("norm" in name, 0.2, shape)) for name, shape in weight_shapes(config).items()
    }
    if edit:
        edit(arrays)
    writer = CheckpointWriter(config, global_batch=8)
    writer.save(1, {"weights": {name: jax.device_put(x) for name, x in arrays.items()}}, data_position={})
    writer.close()
    return config, arrays
