"""The contents of one of PEFT's folders, as sources: its adapters, and the weights that it changes as a whole."""

import functools
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxmoe.config.groups.weights import WeightSettings
from maxmoe.hf.families.names import Place
from maxmoe.hf.peft.adapter_config import BASE_FOLDER, PREFIX, TENSORS_FILE, PeftSettings, factor_tensors
from maxmoe.hf.peft.targets import Target, Targets
from maxmoe.hf.read.model import read_places
from maxmoe.hf.read.tensors import TensorFiles
from maxmoe.io.errors import InputError
from maxmoe.io.hub import ModelFolder
from maxmoe.model.layers.tuned import factor_names
from maxmoe.model.lora.tuning import adapter_scale
from maxmoe.model.sources.adapters import (
    adapter_shapes,
    declared_weights,
)
from maxmoe.model.sources.seeded import Seeded
from maxmoe.model.sources.source import Index, Overlay, Shapes, Source, check_shapes, matrices_in, read_part, whole

logger = logging.getLogger(__name__)

_At = tuple[int, ...]  # The leading indices of one matrix in a stack: its layer, and for an expert its number.


def with_peft_folder(base: Source, config: WeightSettings) -> Source:
    """Gives the weights of `base` with those of the PEFT folder that `lora_restore_path` names."""
    adapters = PeftAdapters(config)
    if (changed := _ChangedWeights(base, adapters.folder, config)).names:
        base = Overlay(base, changed, changed.names, mentions_top=False)
    return Overlay(base, adapters, adapter_shapes(config))


class _Stored(NamedTuple):
    """One adapter in the file."""

    target: Target
    stem: str  # What the names of its two tensors start with.
    rank: int
    scale: float


class _Folder:
    """A PEFT folder whose tensors have each been matched to the model. A tensor that fits nowhere is refused.

    The tensors say what is adapted, so no rule by which PEFT chooses modules is repeated here.
    """

    def __init__(self, config: WeightSettings) -> None:
        folder = ModelFolder(config.lora.lora_restore_path, config.hub.hf_access_token)
        self.name = folder.name
        self.settings = PeftSettings(folder)
        self.files = TensorFiles(folder, TENSORS_FILE)
        self.files.require_floats(self.files.shapes)
        self._read_pair = functools.lru_cache(4)(self._pair)
        targets = Targets(config, has_other_weights=bool(folder.find(f"{BASE_FOLDER}/config.json")))
        prefix, tensors = self._of_text_model(targets)
        if config.model.logits_via_embedding and self.settings.keeps_head_tied:  # They repeat the embedding's.
            tensors = {name: shape for name, shape in tensors.items() if not name.startswith(f"{PREFIX}lm_head.")}
        # The experts are fused since transformers 5. Before, they were as the family is published.
        forms = dict.fromkeys([targets.family.experts_in_memory, targets.family.experts])
        by_form = [targets.by_tensor(prefix, form) for form in forms]
        known = {tensor: target for of_form in by_form for tensor, target in of_form.items()}
        found = (self._find(x, target, has_one_name=all(x in y for y in by_form)) for x, target in known.items())
        self.adapters = list(filter(None, found))

        self.replaced: dict[str, list[Place]] = defaultdict(list)  # By our weight's name.
        expected: Shapes = {}
        for place in (place for form in forms for place in targets.places(prefix, form)):
            module, _, kind = (PREFIX + place.tensor).rpartition(".")
            for name in {f"{module}.{kind}", f"{module}.base_layer.{kind}"} & tensors.keys():
                self.replaced[place.weight].append(place._replace(tensor=name))
                expected[name] = place.tensor_shape
        for stored in self.adapters:
            expected |= self._factor_shapes(stored)
        check_shapes(f"lora_restore_path={self.name}", tensors, expected)
        if not self.adapters:
            raise InputError(f"lora_restore_path={self.name} holds no adapter.")

    def _of_text_model(self, targets: Targets) -> tuple[str, Shapes]:
        """Gives the prefix of the folder's names, and its tensors without a vision tower's and without repeats.

        Beside a vision tower the text model has a longer prefix than alone, and a folder may have both names.
        """
        family = targets.family
        tensors = self.files.shapes
        prefixes = list(dict.fromkeys([family.prefix, *family.other_prefixes, "model."]))
        found = [x for x in prefixes if any(name.startswith(f"{PREFIX}{x}layers.") for name in tensors)] or prefixes[:1]
        first = PREFIX + found[0]
        left_out = {
            PREFIX + x + name.removeprefix(first) for x in found[1:] for name in tensors if name.startswith(first)
        }
        for part in family.carried_tensors:
            if of_part := {name for name in tensors if name.startswith(PREFIX + part)}:
                logger.info(
                    "Only the text model is loaded, so the adapters of %s* in %s are left out.", part, self.name
                )
                left_out |= of_part
        return found[0], {name: shape for name, shape in tensors.items() if name not in left_out}

    def _find(self, tensor: str, target: Target, has_one_name: bool) -> _Stored | None:
        """Gives a target's adapter, if the file has one or the settings promise one."""
        settings = self.settings
        stem = PREFIX + target.module
        name = tensor if target.experts or settings.lists("target_parameters", tensor) else target.module

        def stored_as(stem: str) -> _Stored:
            return _Stored(target, stem, settings.rank(name), settings.scale(name))

        if target.experts:  # PEFT wraps the experts once for each parameter, and the shapes tell which is which.
            return next(filter(self._has_sizes_of, map(stored_as, self._stems_of_experts(tensor, target))), None)
        is_promised = has_one_name and not target.is_parameter and settings.promises(target.module)
        is_present = any(factor in self.files.shapes for factor in factor_tensors(stem))
        return stored_as(stem) if is_present or is_promised else None

    def _stems_of_experts(self, tensor: str, target: Target) -> list[str]:
        """Gives the places where one parameter's adapter may be, the likelier first.

        Square experts without a gate have two parameters of one shape. Then the first is inside, if both are adapted.
        """
        outer = PREFIX + target.module
        is_down = tensor.endswith("down_proj")
        other = f"{target.module}.{'up_proj' if is_down else 'down_proj'}"
        is_left_out = self.settings.lists("target_parameters", other) and not self.settings.lists(
            "target_parameters", tensor
        )
        return [] if is_left_out else [outer, f"{outer}.base_layer"][:: 1 if is_down else -1]

    def _has_sizes_of(self, stored: _Stored) -> bool:
        """Says whether the tensors under `stored.stem` have the inputs and outputs of its target."""
        (a, (_, inputs)), (b, (outputs, _)) = self._factor_shapes(stored).items()
        return self.files.shapes.get(a, ())[1:] == (inputs,) and self.files.shapes.get(b, ())[:1] == (outputs,)

    def _swaps(self, target: Target) -> bool:
        """Says whether A and B have changed roles in this target's tensors."""
        return self.settings.has_swapped_experts and bool(target.experts) and target.is_transposed

    def _factor_shapes(self, stored: _Stored) -> dict[str, tuple[int, int]]:
        target = stored.target
        ranks = stored.rank * max(target.experts, 1)
        inputs, outputs = (target.outputs, target.inputs) if self._swaps(target) else (target.inputs, target.outputs)
        return dict(zip(factor_tensors(stored.stem), [(ranks, inputs), (outputs, ranks)], strict=True))

    def _pair(self, stem: str) -> list[np.ndarray]:
        return [np.array(self.files.read(x, (slice(None), slice(None))), np.float32) for x in factor_tensors(stem)]

    def factors(
        self, stored: _Stored, at: _At, columns: Sequence[int], scale: float = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gives A as [inputs, rank] and B as [rank, outputs], where the adapter adds `scale` x A B to our matrix."""
        a, b = self._read_pair(stored.stem)
        if experts := stored.target.experts:  # A's rows go expert by expert, and B's columns rank by rank.
            a = a[at[1] * stored.rank :][: stored.rank]
            b = b[:, at[1] :: experts]
        a, b = (b, a) if self._swaps(stored.target) else (a.T, b.T)
        return a, b[:, columns] * np.float32(stored.scale / scale)


class _ChangedWeights:
    """A source of the weights in `names`, which a PEFT folder changes as a whole.

    Those are its `modules_to_save`, and matrices outside the layers, such as the head. Those have no adapters here, so
    PEFT's are merged into them. They must all be trainable, since a checkpoint holds no others.
    """

    def __init__(self, base: Source, folder: _Folder, config: WeightSettings) -> None:
        self._original = base
        self._folder = folder
        self._merged = {
            weight: folder.factors(stored, at, columns)
            for stored in folder.adapters
            for (weight, at), columns in stored.target.parts.items()
            if not at
        }
        self.names = sorted({*folder.replaced, *self._merged})
        model = config.model
        where = f"lora_restore_path={folder.name}"
        if model.logits_via_embedding and "embedding" in self.names and not folder.settings.keeps_head_tied:
            raise InputError(f"{where} changes the embedding without the head. Set logits_via_embedding=false.")
        if model.logits_via_embedding and model.normalize_embedding_logits and "final_norm" in self.names:
            raise InputError(
                f"{where} replaces final_norm, which under normalize_embedding_logits has another scale here than in "
                "transformers. Name the exported model as hf_model_path."
            )
        declared = declared_weights(config) if self.names else {}
        if frozen := [name for name in self.names if declared[name].info.is_frozen]:
            raise InputError(
                f"{where} has trained more than adapters. Add {', '.join(frozen)} to trainable_parameters_mask."
            )

    def describe(self) -> str:
        return f"the whole weights of {self._folder.name}"

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        self._original.read(name, index, out)
        read_places(self._folder.files, self._folder.replaced.get(name, ()), index, out)
        if name in self._merged:
            a, b = self._merged[name]
            out[...] = out + a[index[0]] @ b[:, index[1]]


class PeftAdapters:
    """A source of the adapters of `lora_restore_path`, a PEFT folder.

    Ranks that the folder does not fill, and matrices that it does not adapt, start as a new adapter's do.
    """

    def __init__(self, config: WeightSettings) -> None:
        self.folder = _Folder(config)
        self._scale = adapter_scale(config.lora)
        self._new = Seeded(config)
        self._shapes = adapter_shapes(config)
        self._factors = factor_names(self._shapes)
        self._stored: dict[tuple[str, _At], list[_Stored]] = defaultdict(list)  # By our A, and its leading indices.
        for stored in self.folder.adapters:
            self._assign(stored)
        if new := sorted({a for a, _ in self._factors.values()} - {a for a, _ in self._stored}):
            names = ", ".join(a.removesuffix("_lora_a") for a in new)
            logger.info("%s has no adapter for %s, so those start anew.", self.folder.name, names)

    def describe(self) -> str:
        return f"the adapters of {self.folder.name}"

    def _assign(self, stored: _Stored) -> None:
        """Notes which of our adapters take this one, and refuses it if a part that matters has no place."""
        for (weight, at), columns in stored.target.parts.items():
            if weight in self._factors:
                if not any(stored is other for other in self._stored[self._factors[weight][0], at]):
                    self._stored[self._factors[weight][0], at].append(stored)
            elif at and self.folder.factors(stored, at, columns)[1].any():
                raise InputError(
                    f"{self.folder.name} adapts {stored.target.module}, and {weight} has no adapter here. "
                    "Name it in lora_module_path, where '.|router/kernel' takes every matrix that can have one."
                )

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        a_name = name if name.endswith("_lora_a") else self._factors[name.removesuffix("_lora_b")][0]
        for at, matrix in matrices_in(index, out):
            matrix[...] = self._adapter(a_name, at)[name][index[-2:]]

    def _adapter(self, a_name: str, at: _At) -> dict[str, np.ndarray]:
        """Gives one A of ours, and each B that goes with it, by name.

        Several of PEFT's adapters may share our A, as an expert's gate and up do. Their ranks are put side by side.
        """
        b_names = {weight: b for weight, (a, b) in self._factors.items() if a == a_name}
        ours = {
            name: read_part(self._new, name, whole(self._shapes[name], at), np.float32)[(0,) * len(at)]
            for name in (a_name, *b_names.values())
        }
        rank = ours[a_name].shape[1]
        ranks = []  # Each is a column of A, and its row in each B that uses it.
        for stored in self._stored.get((a_name, at), ()):
            parts = stored.target.parts
            pairs = {
                b: self.folder.factors(stored, at, parts[x, at], self._scale)
                for x, b in b_names.items()
                if (x, at) in parts
            }
            a = next(iter(pairs.values()))[0]
            # A column of zeros adds nothing, and could never learn.
            ranks += [(a[:, i], {name: b[i] for name, (_, b) in pairs.items()}) for i in np.flatnonzero(a.any(axis=0))]
        if len(ranks) > rank:  # Where one module fuses several matrices of ours, each may use only some of its ranks.
            ranks = [(column, rows) for column, rows in ranks if any(row.any() for row in rows.values())]
        if len(ranks) > rank:
            raise InputError(f"{self.folder.name} needs lora_rank={len(ranks)} for {', '.join(b_names)}, not {rank}.")
        for i, (column, rows) in enumerate(ranks):
            ours[a_name][:, i] = column
            for name, row in rows.items():
                ours[name][i] = row
        return ours
