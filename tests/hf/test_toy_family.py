"""A family from outside the package: the Llama fixture under other names, with fused tensors and a vision tower."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import maxmoe
from maxmoe.commands import cli
from maxmoe.hf import families
from maxmoe.hf.families.llama import Llama
from maxmoe.hf.families.names import Outputs
from tests.support import FIXTURES, family_config, from_transformers


class Toy(Llama):
    model_type, architecture, prefix = "toy", "ToyForCausalLM", "text."
    settings = {name.replace("intermediate_size", "ffn_size"): key for name, key in Llama.settings.items()}
    carried_tensors, carried_settings = ("vision.",), ("vision_config",)

    def layer_modules(self, config, spec):
        """Up and gate are one module, in which up has the first half. Gate has the second half, backwards."""
        size = config.model.base_mlp_dim
        up, gate = slice(0, size), list(range(2 * size - 1, size - 1, -1))
        return self.modules | {"mlp/up": Outputs("ffn", 2 * size, up), "mlp/gate": Outputs("ffn", 2 * size, gate)}


def write_toy(folder):
    llama = FIXTURES / "families/llama"
    tensors = {name.replace("model.", "text."): x for name, x in load_file(llama / "model.safetensors").items()}
    for up in [name for name in tensors if "mlp.up_proj" in name]:
        halves = [tensors.pop(up), tensors.pop(up.replace("up_proj", "gate_proj"))[::-1]]
        tensors[up.replace("mlp.up_proj", "ffn")] = np.concatenate(halves)
    tensors["vision.patches"] = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    settings = json.loads((llama / "config.json").read_text()) | {"model_type": "toy", "vision_config": {"depth": 3}}
    settings["ffn_size"] = settings.pop("intermediate_size")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "model.safetensors")
    return tensors


def test_a_registered_family_loads_and_exports_again(tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "toy", None)  # So that it is gone again after the test.
    families.register(Toy)
    tensors, expected = write_toy(tmp_path / "toy"), from_transformers("llama")
    model = maxmoe.load_model(family_config(tmp_path / "toy"))
    np.testing.assert_allclose(model.logits(expected["tokens"]), expected["logits"], atol=2e-5)

    assert cli.run(["export", "base.yml", "hf_model_path=toy", "export_path=out", "export_format=float32"]) == 0
    np.testing.assert_equal(load_file("out/model.safetensors"), tensors)
    written = json.loads(Path("out/config.json").read_text())
    assert (written["model_type"], written["ffn_size"], written["vision_config"]) == ("toy", 10, {"depth": 3})
