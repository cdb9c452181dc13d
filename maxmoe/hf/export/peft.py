"""Writes a model's adapters, and any norms, embedding or head that it has trained, as a folder that PEFT loads."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from maxmoe.config.groups.weights import WeightSettings
from maxmoe.hf.export.folder import save_tensors, write_json
from maxmoe.hf.export.model import TrainingFacts, write_model
from maxmoe.hf.export.model_card import write_adapter_card
from maxmoe.hf.export.tensors import TensorMaker
from maxmoe.hf.export.tokenizer_files import write_tokenizer
from maxmoe.hf.peft.adapter_config import BASE_FOLDER, PREFIX, SETTINGS_FILE, TENSORS_FILE, factor_tensors
from maxmoe.hf.peft.targets import Target, Targets
from maxmoe.hf.to_hf import differs_from_published
from maxmoe.io.errors import InputError
from maxmoe.io.paths import make_folder
from maxmoe.model.layers.tuned import factor_names
from maxmoe.model.lora.tuning import adapter_scale
from maxmoe.model.sources.adapters import adapter_shapes, beside_adapters, without_adapters
from maxmoe.model.sources.source import Source, read_part, whole

logger = logging.getLogger(__name__)

_LAYOUT_VERSION = "0.22.0"  # PEFT's, whose layout of the experts' adapters this is.
_TEXT_PREFIX = "model."
_SAVED_WHOLE = ("embedding", "head", "norm")  # Weights whose names end so have a module to themselves.


class PeftWriter:
    """Writes the folder of `export_format=peft`. It refuses a model that has learnt something the folder would lose.

    `trained` names the weights that have trained beside the adapters. `has_other_weights` says that the frozen ones
    are not hf_model_path's. Then, or if keys have changed the architecture, the folder also gets the frozen model.
    """

    def __init__(self, config: WeightSettings, source: Source, trained: list[str], has_other_weights: bool) -> None:
        self._config = config
        self._source = source
        self._shapes = adapter_shapes(config)
        self._factors = factor_names(self._shapes)
        self._trained = trained
        if lost := [name for name in self._trained if not name.endswith(_SAVED_WHOLE) and not name.startswith("mtp/")]:
            raise InputError(
                "Beside adapters, export_format=peft holds only norms, the embedding and the head, and "
                f"trainable_parameters_mask has trained {lost[0]} too. Every other format holds all weights."
            )
        self._targets = Targets(config, has_other_weights or differs_from_published(config, config.model_folder))
        self._family = self._targets.family.in_memory()
        if any(name.startswith("mtp/") for name in (*self._factors, *self._trained)):
            logger.info("transformers builds no prediction layers, so what they have learnt is left out.")

    def write(self, folder: Path, destination: Path, facts: TrainingFacts) -> None:
        """Fills a folder that will be moved to `destination`."""
        config = self._config
        settings = self._base(destination) | self._write_tensors(folder)
        write_json(folder / SETTINGS_FILE, settings)
        write_adapter_card(folder, settings)
        write_tokenizer(config, folder, facts.stop_ids)
        if self._targets.is_of_hf_model:
            return
        logger.info("The adapters go on a model that is not hf_model_path's, so that is written to %s.", BASE_FOLDER)
        format = "float32" if config.numerics.dtype == "float32" else "bf16"
        base = config.with_values(export_format=format, mtp_num_layers=0)
        make_folder(folder / BASE_FOLDER)
        write_model(base, beside_adapters(self._source, config), folder / BASE_FOLDER, facts)

    def _write_tensors(self, folder: Path) -> dict[str, Any]:
        """Writes the file of tensors, and gives the settings of adapter_config.json that describe them."""
        family = self._family
        known = self._targets.by_tensor(family.prefix, family.experts_in_memory)  # All that PEFT could adapt.
        modules = {x.module for x in known.values() if any(weight in self._factors for weight, _ in x.parts)}
        # The experts' two parameters share a module. vLLM skips one that comes without the other, so both are written.
        adapted = {name: target for name, target in known.items() if target.module in modules}
        if refused := [target for target in adapted.values() if target.module.endswith(family.refused_by_peft)]:
            raise InputError(
                f"PEFT refuses an adapter on {refused[0].module} of a {family.model_type} model. Leave "
                f"{next(iter(refused[0].parts))[0]} out of lora_module_path, or export with the adapters merged."
            )
        tensors: dict[str, np.ndarray] = {}
        ranks = {}
        for name, target in adapted.items():
            # PEFT wraps the experts' module once for each parameter, with gate and up inside.
            stem = target.module + ".base_layer" * name.endswith(family.experts_in_memory.gate_up)
            a, b = self._pair(target)
            tensors |= zip(factor_tensors(stem), (a, b), strict=True)
            ranks[name] = len(a) // max(target.experts, 1)
        if not any(tensor.any() for name, tensor in tensors.items() if ".lora_B." in name):
            raise InputError(
                "The adapters change nothing in the model that PEFT builds. Train them first, and export the run."
            )
        whole_tensors, modules_to_save = self._whole_modules()
        # PEFT passes over a tensor whose name does not fit, and transformers loads a model that has a vision tower with
        # or without it, by the class that is asked for. So each tensor is written under the names of both.
        named = {
            PREFIX + _with_prefix(name, family.prefix, prefix): tensor
            for name, tensor in (tensors | whole_tensors).items()
            for prefix in (family.prefix, _TEXT_PREFIX)
        }
        save_tensors(named, folder / TENSORS_FILE)
        return self._settings(known, ranks, modules_to_save)

    def _pair(self, target: Target) -> tuple[np.ndarray, np.ndarray]:
        """Gives a target's A and B in PEFT's layout.

        Where one module fuses several of our matrices that have an A each, each gets a run of the module's ranks.
        """
        parts = {weight: (at[0], columns) for (weight, at), columns in target.parts.items() if weight in self._factors}
        rank = self._config.lora.lora_rank
        experts = max(target.experts, 1)
        a_names = list(dict.fromkeys(self._factors[weight][0] for weight in parts))

        def of_layer(name: str, layer: int) -> np.ndarray:
            array = read_part(self._source, name, whole(self._shapes[name], (layer,)), np.float32)
            return array.reshape(experts, *array.shape[-2:])

        a_ERI = np.zeros((experts, rank * max(len(a_names), 1), target.inputs), np.float32)
        b_ORE = np.zeros((target.outputs, a_ERI.shape[1], experts), np.float32)
        for weight, (layer, columns) in parts.items():
            a_name, b_name = self._factors[weight]
            first = a_names.index(a_name) * rank
            a_ERI[:, first : first + rank] = of_layer(a_name, layer).swapaxes(1, 2)
            b_ORE[list(columns), first : first + rank] = of_layer(b_name, layer).T
        return a_ERI.reshape(-1, target.inputs), b_ORE.reshape(target.outputs, -1)

    def _whole_modules(self) -> tuple[dict[str, np.ndarray], list[str]]:
        """Gives the tensors of the weights that have trained beside the adapters, and their `modules_to_save`."""
        if not self._trained:
            return {}, []
        config = without_adapters(self._config)
        maker = TensorMaker(config, self._targets.translation._replace(family=self._family), self._source)
        # PEFT replaces a whole module, and so needs a norm's bias with its weight.
        is_trained = {name: x[0].weight.removesuffix("_bias") in self._trained for name, x in maker.places.items()}
        for name in filter(is_trained.get, is_trained):
            if name.rpartition(".")[0].endswith(self._family.refused_by_peft):
                raise InputError(
                    f"transformers would not load {name} from an adapter of a {self._family.model_type} model. Leave "
                    f"{maker.places[name][0].weight} out of trainable_parameters_mask, or export the whole model."
                )
        tensors = {name: maker.make(name, np.float32) for name in is_trained if is_trained[name]}
        names = {name: name for name in tensors} if self._family.has_look_alike_towers else _shortest_names(is_trained)
        prefix = self._family.prefix
        modules = {
            _with_prefix(names[name], prefix, x).rpartition(".")[0] for name in tensors for x in (prefix, _TEXT_PREFIX)
        }
        if config.model.logits_via_embedding and "embedding" in self._trained:
            tensors["lm_head.weight"] = tensors[maker.tensor_of["embedding", ()]]
            modules.add("lm_head")
        return tensors, sorted(modules)

    def _base(self, destination: Path) -> dict[str, Any]:
        """Names the model that the adapters go on. A folder is named by a path that holds from anywhere."""
        folder = self._config.model_folder
        is_published = self._targets.is_of_hf_model
        if is_published and folder.is_on_the_hub:
            return {"base_model_name_or_path": folder.name, "revision": folder.revision or None}
        path = os.path.expanduser(folder.name) if is_published else destination / BASE_FOLDER
        return {"base_model_name_or_path": os.path.abspath(path), "revision": None}

    def _settings(self, known: dict[str, Target], ranks: dict[str, int], modules_to_save: list[str]) -> dict[str, Any]:
        """Gives the settings under which PEFT adapts just the targets in `ranks`, each at its rank and our scale."""
        lora = self._config.lora
        scale = adapter_scale(lora)
        shortest = _shortest_names({name: ranks.get(name) for name in known})
        names = {x: shortest[x] if known[x].is_parameter else shortest[x].removesuffix(".weight") for x in ranks}
        wider = {names[name].replace(".", r"\."): rank for name, rank in ranks.items() if rank != lora.lora_rank}
        parameters = sorted({names[name] for name in ranks if known[name].is_parameter})
        towers = f"({'|'.join(map(re.escape, self._family.carried_tensors))}).*"
        return {
            **({"exclude_modules": towers} if self._family.has_look_alike_towers else {}),
            "peft_type": "LORA",
            "peft_version": _LAYOUT_VERSION,
            "task_type": "CAUSAL_LM",
            "r": lora.lora_rank,
            "lora_alpha": _int_if_whole(scale * lora.lora_rank),
            "rank_pattern": wider,
            "alpha_pattern": {name: _int_if_whole(scale * rank) for name, rank in wider.items()},
            "target_modules": sorted({names[name] for name in ranks if not known[name].is_parameter}),
            "target_parameters": parameters or None,
            "modules_to_save": modules_to_save or None,
            "ensure_weight_tying": self._config.model.logits_via_embedding and "embedding" in self._trained,
            "lora_dropout": 0.0 if parameters else lora.lora_dropout,  # PEFT refuses it beside target_parameters.
            "bias": "none",
            "inference_mode": True,
        }


def _with_prefix(name: str, present: str, wanted: str) -> str:
    """Replaces the prefix `present` of a name, if it has it, by `wanted`."""
    return wanted + name.removeprefix(present) if name.startswith(present) else name


def _shortest_names(treatment: Mapping[str, object]) -> dict[str, str]:
    """Gives each tensor's name within its layer, if every layer that has it is treated alike, and else with its layer.

    PEFT matches the ends of names, so these hold under any prefix.
    """
    with_layer = {name: name[max(name.find("layers."), 0) :] for name in treatment}
    inner = {name: x.split(".", 2)[2] if x.startswith("layers.") else x for name, x in with_layer.items()}
    treatments = defaultdict(set)
    for name, how in treatment.items():
        treatments[inner[name]].add(how)
    return {name: inner[name] if len(treatments[inner[name]]) == 1 else with_layer[name] for name in treatment}


def _int_if_whole(number: float) -> int | float:
    return int(number) if number.is_integer() else number
