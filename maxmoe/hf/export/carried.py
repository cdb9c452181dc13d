"""What an export takes over from the Hugging Face folder that the model started from."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

from maxmoe.hf.export.folder import copy_files
from maxmoe.hf.families import Family
from maxmoe.hf.read.tensors import TensorFiles
from maxmoe.io.errors import InputError
from maxmoe.io.hub import ModelFolder

logger = logging.getLogger(__name__)

_PREDICTION = "mtp."
_COUNTS_OF_PREDICTIONS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


class Carried:
    """The parts of `hf_model_path` that an export takes over unchanged, if it is of the same family.

    `shapes` lists the tensors that are no part of the text model, such as a vision tower's. `float32_tensors` names the
    tensors, of any part, that the publisher keeps in float32 beside narrower matrices.
    """

    def __init__(self, folder: ModelFolder, origin: Family | None, exported: Family, experts: int) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.float32_tensors: set[str] = set()
        self._folder = folder
        self._family: Family | None = None
        self._drops_predictions = False
        if origin is not exported:
            if origin and origin.carried_tensors:
                logger.warning(
                    "The changed model exports as %s, which has no place for the tensors %s* of hf_model_path. "
                    "The text model is whole.",
                    exported.model_type,
                    "* and ".join(origin.carried_tensors),
                )
            return
        if origin.carried_tensors:
            self._family = origin
        elif self._folder.is_on_the_hub:
            return  # The family names the usual float32 weights, and no model is downloaded to find any others.
        try:
            self._files = TensorFiles(self._folder)
        except InputError:
            if origin.carried_tensors:
                raise
            return  # A run that holds all of its weights outlives those that it started from.
        shapes = self._files.shapes
        self.shapes = {name: shape for name, shape in shapes.items() if name.startswith(origin.carried_tensors)}
        if origin.read(folder.read_json("config.json")).get("num_experts", 1) != experts:
            self._drops_predictions = any(name.startswith(_PREDICTION) for name in self.shapes)
        if self._drops_predictions:
            logger.info("The prediction layers of hf_model_path are left out, since they have all of its experts.")
            self.shapes = {name: shape for name, shape in self.shapes.items() if not name.startswith(_PREDICTION)}
        # In a model that is float32 throughout, the type says nothing about any one tensor.
        if not self._files.is_float32(max(shapes, key=lambda name: math.prod(shapes[name]))):
            self.float32_tensors = set(filter(self._files.is_float32, shapes))

    def complete(self, settings: dict[str, Any], target: Path) -> dict[str, Any]:
        """Copies the files, and gives the settings with those that are carried."""
        if self._family is None:
            return settings
        copy_files(self._folder, target, self._family.carried_files)
        completed = self._family.with_carried_settings(settings, self._folder.read_json("config.json"))
        for part in (completed, self._family.text_settings(completed)) if self._drops_predictions else ():
            part |= {name: 0 for name in _COUNTS_OF_PREDICTIONS if name in part}
        return completed

    def read(self, name: str, dtype: Any) -> np.ndarray:
        return np.array(self._files.read(name, (slice(None),) * len(self.shapes[name])), dtype)
