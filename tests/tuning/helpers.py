"""Adapters that matter, and a model's logits with given weights."""

import hashlib
import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from maxmoe.checkpoint.weights import find_weights
from maxmoe.commands.export import write_export
from maxmoe.model.declaring import declare_shapes
from maxmoe.model.layers import weights
from maxmoe.model.sources.adapters import merged, weight_shapes, without_adapters
from maxmoe.model.sources.source import Overlay, read_part, whole
from tests.support import family_config

LORA = {"enable_lora": True, "lora_rank": 2, "lora_alpha": 3}
# The keys of the adapters that PEFT has been given.
EXPORTED = {
    "default": {},
    "narrow": {"lora_module_path": "attention/(key|out)|dense_layers/mlp/up|experts/down", "lora_dropout": 0.1},
    "everything": {"lora_module_path": ".|router/kernel", "trainable_parameters_mask": ["norm$|embedding|head$"]},
}


class RandomAdapters:
    """A source of all that a config trains. Unlike in a new adapter, B is not 0."""

    def __init__(self, config):
        declared = weights.named_weights(declare_shapes(config))
        self.shapes = {name: weight.shape for name, weight in declared.items() if not weight.info.is_frozen}

    def describe(self):
        return "random adapters"

    def read(self, name, index, out):
        out[...] = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.2, self.shapes[name])[index]


def with_random_adapters(config):
    adapters = RandomAdapters(config)
    return Overlay(find_weights(config), adapters, adapters.shapes)


def merged_weights(config, source=None):
    source, shapes = merged(source or find_weights(config), config), weight_shapes(without_adapters(config))
    return {name: read_part(source, name, whole(shape), np.float32) for name, shape in shapes.items()}


def export_random_adapters(family, folder, variant="default"):
    """scripts/fixtures/peft_adapters.py calls this too, and records what PEFT makes of the folder."""
    keys = LORA | EXPORTED[variant]
    model = family_config(family)
    if "lora_module_path" in keys:
        # PEFT refuses these in DeepSeek-V4, and Mamba's last in Nemotron-H. MaxText's paths start with decoder.
        refused = ".*/(out_groups|logits/kernel|place_scores)$" if model.mlp_after_mixer else "mamba2.*/out$"
        keys["lora_module_path"] = f"^(?!{refused}|decoder).*({keys['lora_module_path']})"
    if "trainable_parameters_mask" in keys and model.attention_type == "compressed":
        keys["trainable_parameters_mask"] = ["/.*norm$|embedding|head$"]
    config = family_config(family, **keys, export_format="peft", export_path=str(folder))
    write_export(config, with_random_adapters(config))
    return config


def summary_of(folder):
    """What PEFT reads of an exported folder, but for the place of its base model."""
    settings = json.loads(Path(folder, "adapter_config.json").read_text())
    tensors = sorted(load_file(Path(folder, "adapter_model.safetensors")).items())
    content = b"".join(f"{name}{x.shape}".encode() + x.tobytes() for name, x in tensors)
    return settings | {"base_model_name_or_path": None, "tensors": hashlib.sha256(content).hexdigest()}
