"""Lets MaxText's users paste their command lines: its other spellings, its idle keys, and the keys that we lack."""

import dataclasses
import difflib
import functools
from collections.abc import Iterable
from pathlib import Path

from maxmoe.config.parsing.values import is_nothing
from maxmoe.config.sources import Layer
from maxmoe.io.errors import did_you_mean

OTHER_SPELLINGS = {"use_gmm_v2_heuristic_tiling": "use_gmm_v2_tiling_fn", "fsdp_shard_on_exp": "shard_exp_on_fsdp"}
OTHER_SPELLINGS |= {"index_n_heads": "indexer_n_heads", "index_head_dim": "indexer_head_dim"}
OTHER_SPELLINGS["index_select_budget"] = "indexer_topk"
NESTED = ("lora", "dpo", "rl")  # MaxText has these keys in blocks.
# Each of these names a library's fused attention. Here the kernel follows from the devices.
OTHER_VALUES = {("attention", "cudnn_flash_te"): "flash", ("attention", "cudnn_flash_jax"): "flash"}

# None of them can change a result beyond rounding. docs/maxtext.md gives each one's reason.
WITHOUT_EFFECT = (
    "checkpoint_storage_use_ocdbt",
    "checkpoint_storage_use_zarr3",
    "dataset_path",
    "enable_single_replica_ckpt_restoring",
    "float32_weight_sum",
    "max_prefill_predict_length",
    "mla_naive_kvcache",
    "mlpwo",
    "moe_mlpwo",
    "sparse_matmul",
    "use_custom_sort_vjp",
    "use_multimodal",
    "use_qwix_quantization",
)
_NO_TFDS = "maxmoe does not read TFDS. Use dataset_type=grain with your files, or hf."
_REFUSED_VALUES = {
    ("dataset_type", "tfds"): _NO_TFDS,
    ("dataset_type", "c4_mlperf"): _NO_TFDS,
    **{("use_multimodal", yes): "maxmoe trains on text, and not on images." for yes in ("true", "1", "yes", "on")},
}


@dataclasses.dataclass
class Translation:
    """What `translate` found: the keys without effect, the respelt values, and the problems."""

    idle: Layer = dataclasses.field(default_factory=dict)
    respelt: list[str] = dataclasses.field(default_factory=list)  # A sentence for each value that was replaced.
    problems: list[str] = dataclasses.field(default_factory=list)


def translate(layers: list[Layer]) -> Translation:
    """Respells keys and values in place, and takes out those that have no effect or are refused."""
    found = Translation(problems=[problem for layer in layers for problem in _unnest(layer)])
    highest = {key: setting for layer in layers for key, setting in layer.items()}
    for layer in layers:
        for other in OTHER_SPELLINGS.keys() & layer.keys():
            if (key := OTHER_SPELLINGS[other]) in layer:
                found.problems.append(
                    f"{layer[other].describe(other)}, {layer[key].describe(key)}: one key under two names."
                )
            layer[key] = layer.pop(other)
        for key, setting in list(layer.items()):
            pair = (key, str(setting.value).strip("'\"").lower())
            if pair in _REFUSED_VALUES and setting is highest.get(key):
                found.problems.append(f"{layer.pop(key).describe(key)}: {_REFUSED_VALUES[pair]}")
            elif pair in OTHER_VALUES:
                found.respelt.append(f"{key}={pair[1]} is taken as {key}={OTHER_VALUES[pair]}.")
                layer[key] = dataclasses.replace(setting, value=OTHER_VALUES[pair])
            elif key in WITHOUT_EFFECT:
                found.idle[key] = layer.pop(key)
    return found


def _unnest(layer: Layer) -> list[str]:
    """Turns `lora.lora_rank`, and `lora_rank` in a `lora:` block, into the flat key. It lists the problems."""
    problems = []
    for name in [name for name in layer if name.partition(".")[0] in NESTED]:
        block, _, inner = name.partition(".")
        setting = layer.pop(name)
        entries = {inner: setting.value} if inner else setting.value
        if not isinstance(entries, dict):
            if not is_nothing(entries):
                problems.append(f"{setting.describe(name)}: expected a block of keys, or {block}.KEY=VALUE.")
            continue
        for key, value in entries.items():
            if key in layer:
                problems.append(f"{block}.{key} ({setting.place}), {layer[key].describe(key)}: one key, set twice.")
            layer[key] = dataclasses.replace(setting, value=value)
    return problems


@functools.cache
def all_keys() -> frozenset[str]:
    """Lists the names of MaxText 0.2.7's keys."""
    return frozenset(Path(__file__).with_name("maxtext_keys.txt").read_text().split())


def explain_unknown(key: str, ours: Iterable[str]) -> str:
    """Says why a key is refused. A key of MaxText's is no typo, so it is offered no look-alike of ours."""
    ours = set(ours)
    name = key.rpartition(".")[2].lower()
    if name in all_keys() - ours:
        return "this is a key of MaxText's that maxmoe lacks."
    nearest = difflib.get_close_matches(name, ours | all_keys(), n=1, cutoff=0.85)
    if nearest and nearest[0] not in ours:
        return f"unknown key. It is close to MaxText's {nearest[0]}, which maxmoe lacks."
    return f"unknown key.{did_you_mean(key, ours)}"
