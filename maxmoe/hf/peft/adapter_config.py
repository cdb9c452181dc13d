"""PEFT's folders of LoRA adapters: what adapter_config.json says, and which of our keys follow from it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from maxmoe.hf.families import FAMILIES
from maxmoe.hf.families.family import ROUTER_TENSORS
from maxmoe.io.errors import InputError
from maxmoe.io.hub import ModelFolder, read_header

SETTINGS_FILE = "adapter_config.json"
TENSORS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
BASE_FOLDER = "base_model"  # In an export of ours, it holds the frozen weights if they are not hf_model_path's.

# With any of these, an adapter is more than a product of two matrices that is added to the published weights.
_VARIANTS = (
    *("use_dora", "use_qalora", "lora_bias", "layer_replication", "alora_invocation_tokens", "arrow_config"),
    *("use_bdlora", "velora_config", "kasa_config", "monteclora_config", "trainable_token_indices"),
)
_CHANGE_THE_BASE = ("pissa", "corda", "olora", "loftq", "lora_ga", "astra")
_ONE_EXPERTS_GATE = re.compile(r"\.experts\.\d+\.(gate_proj|w1)\.lora_A")
# The matrices that get no adapter by default.
_SMALL_MATRIX = re.compile(
    r"\.(in_proj_(a|b|ba)|b_proj|shared_expert_gate)\.lora_A|\.(indexer|compressor|ple|\w+_hyper_connection)\..*lora_A"
)
_MAMBA_IN, _MAMBA_OUT = (re.compile(rf"\.(mamba|mixer)\.{side}_proj\.lora_A") for side in ("in", "out"))
_ROUTER = re.compile(r"\.(gate|router|router\.layer|router\.proj)\.lora_A")
_OUTSIDE_THE_LAYERS = {"embed_tokens": "embedding", "lm_head": "head", "norm": "final_norm"}
_OUTSIDE_THE_LAYERS |= {"embeddings": "embedding", "norm_f": "final_norm"}


def factor_tensors(stem: str) -> tuple[str, str]:
    """Gives the names under which PEFT saves a module's A and B."""
    if stem.endswith((".embed_tokens", ".embeddings")):
        return f"{stem}.lora_embedding_A", f"{stem}.lora_embedding_B"
    return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"


class PeftSettings:
    """The adapter_config.json of a PEFT folder, and the names of its tensors. Anything but plain LoRA is refused."""

    def __init__(self, folder: ModelFolder) -> None:
        self._theirs = theirs = folder.read_json(SETTINGS_FILE)
        self._where = f"{SETTINGS_FILE} in {folder.name}"
        if not theirs:
            raise InputError(f"{folder.name} has neither PEFT's {SETTINGS_FILE} nor a checkpoint's run/metadata.")
        refused = [name for name in _VARIANTS if theirs.get(name)]
        refused += ["peft_type"] * (theirs.get("peft_type", "LORA") != "LORA")
        refused += ["init_lora_weights"] * str(theirs.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE)
        if refused:
            raise InputError(f"{self._where} has {refused[0]}={theirs[refused[0]]}. Only plain LoRA is supported.")
        if (path := folder.find(TENSORS_FILE)) is None:
            raise InputError(
                f"{folder.name} has no {TENSORS_FILE}. An adapter_model.bin is not read, since unpickling it can run "
                "code: save the adapter as safetensors."
            )
        self._tensor_names = list(read_header(path)[0])
        self.keeps_head_tied = bool(theirs.get("ensure_weight_tying"))

    def rank(self, module: str = "") -> int:
        """Gives the rank of one module's adapter, or with no module the folder's default."""
        return self._setting("r", "rank_pattern", module, int)

    def scale(self, module: str = "") -> float:
        """Gives the factor on that adapter's product."""
        divisor = math.sqrt(self.rank(module)) if self._theirs.get("use_rslora") else self.rank(module)
        return self._setting("lora_alpha", "alpha_pattern", module, int | float) / divisor

    def _setting(self, name: str, exceptions: str, module: str, kind: Any) -> Any:
        try:
            patterns = (self._theirs.get(exceptions) or {}).items()
            matched = [value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        except (AttributeError, re.error):
            raise InputError(f"{exceptions} of {self._where} must map regular expressions to numbers.") from None
        value = matched[0] if matched else self._theirs.get(name, 8)  # PEFT has this default for both.
        if not isinstance(value, kind) or not 0 < value < math.inf:
            raise InputError(f"{name} of {self._where} must be a positive number, not {value!r}.")
        return value

    def as_keys(self) -> dict[str, Any]:
        """Gives the keys under which our model has a place for everything in the folder, at the same scale."""

        def has(pattern: re.Pattern[str]) -> bool:
            return any(map(pattern.search, self._tensor_names))

        ranks = [self.rank(), *(x for x in (self._theirs.get("rank_pattern") or {}).values() if isinstance(x, int))]
        # Where each expert has separate modules, gate and up have an A each, and here they share one.
        rank = max(ranks) * (2 if has(_ONE_EXPERTS_GATE) else 1)
        keys: dict[str, Any] = {"lora_rank": rank, "lora_alpha": self.scale() * rank}
        keys["lora_dropout"] = self._theirs.get("lora_dropout") or 0.0
        if any(map(has, (_ROUTER, _SMALL_MATRIX, _MAMBA_IN, _MAMBA_OUT))):
            matrices = "^(?!mamba2.*/out$)" if has(_MAMBA_IN) and not has(_MAMBA_OUT) else "."
            keys["lora_module_path"] = matrices + "|router/kernel" * has(_ROUTER)
        if patterns := _whole_weights(self._tensor_names):
            keys["trainable_parameters_mask"] = [f"^({'|'.join(sorted(patterns))})$"]
        if patterns & {"embedding", "head"} and not self.keeps_head_tied:  # PEFT then changes each by itself.
            keys["logits_via_embedding"] = False
        return keys

    def lists(self, key: str, name: str) -> bool:
        """Says whether the setting `key` is a list that holds this module or parameter, or an end of its name."""
        listed = self._theirs.get(key)
        return isinstance(listed, list) and any(f".{name}".endswith(f".{entry}") for entry in listed)

    def promises(self, module: str) -> bool:
        """Says whether the folder must have an adapter for this linear module, as far as the settings are plain."""
        is_narrowed = self._theirs.get("layers_to_transform") is not None
        is_narrowed |= any(map(self._theirs.get, ("exclude_modules", "modules_to_save")))
        return not is_narrowed and self.lists("target_modules", module)

    @property
    def has_swapped_experts(self) -> bool:
        """Whether PEFT 0.18 or older saved it, which took most families' fused experts' outputs for their inputs."""
        version = re.match(r"(\d+)\.(\d+)", str(self._theirs.get("peft_version")))
        return bool(version and (int(version[1]), int(version[2])) < (0, 19))


def _whole_weights(tensors: Iterable[str]) -> set[str]:
    """Gives regular expressions for the weights that a folder replaces, or changes where we have no adapters.

    The family is not known yet, so a tensor stands for the weights that any family keeps under its name.
    """
    ours: dict[str, set[str]] = defaultdict(set)
    outer = dict(_OUTSIDE_THE_LAYERS)
    for family in FAMILIES.values():
        outer |= {tensor.removesuffix(".weight"): name for name, tensor in family.outer_tensors.items()}
        for name, module in (*family.modules.items(), *family.shared_expert_modules.items()):
            ours[f"{module}.weight"].add(name)
            ours[f"{module}.bias"].add(f"{name}_bias")
        for name, tensor in family.parameters.items():
            ours[tensor].add(name)
        for part, tensor in ROUTER_TENSORS.items():
            ours[f"{family.experts.router}.{tensor}"].add(f"router/{part}")
    patterns = set()
    for tensor in tensors:
        if within := re.search(r"\.layers\.\d+\.(.*)", tensor.replace(".base_layer", "")):
            patterns |= {rf"\w+/{name}" for name in ours[within[1]]}
        elif outside := re.search(rf"model\.({'|'.join(map(re.escape, outer))})\.", tensor):
            patterns.add(outer[outside[1]])
    return patterns
