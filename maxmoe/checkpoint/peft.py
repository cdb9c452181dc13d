"""The adapters in one of PEFT's folders, as a source."""

import functools
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxmoe.checkpoint.adapters import adapter_shapes, factor_names, weight_shapes, without_adapters
from maxmoe.checkpoint.hf_tensors import TensorFiles
from maxmoe.checkpoint.seeded import Seeded
from maxmoe.checkpoint.source import Index, Overlay, Shapes, Source, check_shapes, matrices_in, read_part, whole
from maxmoe.config import Config
from maxmoe.errors import InputError
from maxmoe.families.names import SeparateExperts
from maxmoe.families.peft import PREFIX, TENSORS_FILE, PeftSettings, Target, Targets, wrapper_name
from maxmoe.hub import ModelFolder
from maxmoe.model.tuning import adapter_scale

logger = logging.getLogger(__name__)

_At = tuple[int, ...]


class _Stored(NamedTuple):
    target: Target
    tensor: str  # Before .lora_A.weight and .lora_B.weight.
    rank: int
    scale: float


class PeftAdapters:
    """Ranks that the folder does not fill, and matrices that it does not adapt, start as a new adapter's do."""

    def __init__(self, config: Config) -> None:
        folder = ModelFolder(config.lora.lora_restore_path, config.hub.hf_access_token)
        self._name, self._settings, self._scale = folder.name, PeftSettings(folder), adapter_scale(config)
        self._files, self._new, self._shapes = TensorFiles(folder, TENSORS_FILE), Seeded(config), adapter_shapes(config)
        self._factors = factor_names(self._shapes)
        self._stored: dict[tuple[str, _At], list[_Stored]] = defaultdict(list)  # By our A, and its leading indices.
        self._read_pair = functools.lru_cache(4)(self._pair)
        self._find(Targets(config, weight_shapes(without_adapters(config))))

    def describe(self) -> str:
        return f"the adapters of {self._name}"

    def _find(self, targets: Targets) -> None:
        family, settings = targets.family, self._settings
        known = targets.with_experts(family.experts_in_memory)
        promised = [name for name in known if settings.targets(name)]
        if isinstance(family.experts, SeparateExperts):  # As transformers held them before version 5.
            known |= targets.with_experts(family.experts)
        # A model with a vision tower has a longer prefix than its text model has when that is loaded alone.
        prefixes = [PREFIX + x for x in (family.prefix, *family.other_prefixes, "model.")]
        prefix = next((x for x in prefixes if any(n.startswith(f"{x}layers.") for n in self._files.shapes)), PREFIX)

        def tensor_of(name: str) -> str:
            return prefix + (wrapper_name(name, promised) if known[name].experts else name).removeprefix(family.prefix)

        found = [x for x in known if x in promised or (not known[x].experts and self._has(tensor_of(x)))]
        self._is_swapped = settings.is_before_the_swap
        expected: Shapes = {}
        for name in found:
            stored = _Stored(known[name], tensor_of(name), settings.rank(name), settings.scale(name))
            expected |= self._tensor_shapes(stored)
            self._assign(name, stored)
        check_shapes(f"lora_restore_path={self._name}", self._files.shapes, expected)
        if not found:
            raise InputError(f"lora_restore_path={self._name} holds no adapter.")
        if new := sorted({a.removesuffix("_lora_a") for a, _ in self._factors.values()} - self._restored()):
            logger.info("%s has no adapter for %s, so those start anew.", self._name, ", ".join(new))

    def _has(self, tensor: str) -> bool:
        return any(f"{tensor}.lora_{factor}.weight" in self._files.shapes for factor in "AB")

    def _restored(self) -> set[str]:
        return {a.removesuffix("_lora_a") for a, _ in self._stored}

    def _swaps(self, target: Target) -> bool:
        return self._is_swapped and bool(target.experts) and target.is_transposed

    def _tensor_shapes(self, stored: _Stored) -> dict[str, tuple[int, int]]:
        target, ranks = stored.target, stored.rank * max(stored.target.experts, 1)
        inputs, outputs = (target.outputs, target.inputs) if self._swaps(target) else (target.inputs, target.outputs)
        return {f"{stored.tensor}.lora_A.weight": (ranks, inputs), f"{stored.tensor}.lora_B.weight": (outputs, ranks)}

    def _assign(self, name: str, stored: _Stored) -> None:
        for (weight, at), columns in stored.target.parts.items():
            if weight in self._factors:
                if not any(stored is other for other in self._stored[self._factors[weight][0], at]):
                    self._stored[self._factors[weight][0], at].append(stored)
            elif self._has(stored.tensor) and self._of_matrix(stored, at, columns)[1].any():
                raise InputError(
                    f"{self._name} adapts {name}, and {weight} has no adapter here. "
                    "Name it in lora_module_path, where a dot alone takes every matrix that can have one."
                )

    def _pair(self, tensor: str) -> tuple[np.ndarray, ...]:
        names = (f"{tensor}.lora_{factor}.weight" for factor in "AB")
        return tuple(np.array(self._files.read(name, (slice(None), slice(None))), np.float32) for name in names)

    def _of_matrix(self, stored: _Stored, at: _At, columns: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Gives A as [inputs, rank] and B as [rank, outputs], with B at our scale."""
        a, b = self._read_pair(stored.tensor)
        if experts := stored.target.experts:  # A's rows go expert by expert, and B's columns rank by rank.
            a, b = a[at[1] * stored.rank :][: stored.rank], b[:, at[1] :: experts]
        a, b = (b, a) if self._swaps(stored.target) else (a.T, b.T)
        return a, b[:, columns] * np.float32(stored.scale / self._scale)

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        a_name = name if name.endswith("_lora_a") else self._factors[name.removesuffix("_lora_b")][0]
        for at, matrix in matrices_in(index, out):
            matrix[...] = self._adapter(a_name, at)[name][index[-2:]]

    def _adapter(self, a_name: str, at: _At) -> dict[str, np.ndarray]:
        """Gives one A of ours, and each B that goes with it."""
        b_names = {weight: b for weight, (a, b) in self._factors.items() if a == a_name}
        ours = {
            name: read_part(self._new, name, whole(self._shapes[name], at), np.float32)[(0,) * len(at)]
            for name in (a_name, *b_names.values())
        }
        rank, ranks = ours[a_name].shape[1], []  # Each is a column of A, and its row in each B that uses it.
        for stored in self._stored.get((a_name, at), ()):
            parts = stored.target.parts
            pairs = {b: self._of_matrix(stored, at, parts[x, at]) for x, b in b_names.items() if (x, at) in parts}
            a = next(iter(pairs.values()))[0]
            ranks += [(a[:, i], {name: b[i] for name, (_, b) in pairs.items()}) for i in range(stored.rank)]
        if len(ranks) > rank:  # Where one module fuses several matrices of ours, each may use only some of its ranks.
            ranks = [(column, rows) for column, rows in ranks if any(row.any() for row in rows.values())]
        if len(ranks) > rank:
            raise InputError(f"{self._name} needs lora_rank={len(ranks)} for {', '.join(b_names)}, not {rank}.")
        for i, (column, rows) in enumerate(ranks):
            ours[a_name][:, i] = column
            for name, row in rows.items():
                ours[name][i] = row
        return ours


def with_peft_folder(base: Source, config: Config) -> Source:
    """Gives the weights of `base` with those of the PEFT folder that `lora_restore_path` names."""
    return Overlay(base, PeftAdapters(config), adapter_shapes(config))
