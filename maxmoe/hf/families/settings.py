"""The settings of config.json that many families share, and the ways of reading one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from maxmoe.config.groups.model import Architecture
from maxmoe.config.sections.architecture import MoeConfig
from maxmoe.io.errors import InputError

Settings = dict[str, Any]  # Either a config.json, called `theirs`, or our flat keys, called `ours`.

REQUIRED: Any = object()


class Key(NamedTuple):
    """The key of ours that one of their settings gives."""

    name: str
    default: Any = REQUIRED  # What transformers takes where config.json lacks the setting.
    if_null: Any = None  # Our value where the setting is null.


COMMON = {
    "vocab_size": Key("vocab_size"),
    "hidden_size": Key("base_emb_dim"),
    "intermediate_size": Key("base_mlp_dim"),
    "num_hidden_layers": Key("base_num_decoder_layers"),
    "num_attention_heads": Key("base_num_query_heads"),
    "rms_norm_eps": Key("normalization_layer_epsilon", 1e-6),
    "tie_word_embeddings": Key("logits_via_embedding", False, if_null=False),
    "max_position_embeddings": Key("max_position_embeddings", 4096),
}
ATTENTION_BIAS = {"attention_bias": Key("attention_bias", False, if_null=False)}

# Each group is one setting, which transformers has spelt in several ways.
_SPELLINGS = (
    ("num_local_experts", "num_experts", "n_routed_experts"),
    ("num_experts_per_tok", "experts_per_token", "num_experts_per_token"),
    ("max_position_embeddings", "model_max_length"),
    ("norm_topk_prob", "moe_renormalize"),
    ("n_group", "num_expert_group"),
    ("n_shared_experts", "num_shared_experts"),
    ("num_nextn_predict_layers", "num_mtp_layers"),
)


def grouped_query(kv_heads: int | None = None, head_dim: int | None = None) -> dict[str, Key]:
    """Gives the common settings with those of grouped-query attention. A default of None follows the query heads."""
    return COMMON | {"num_key_value_heads": Key("base_num_kv_heads", kv_heads), "head_dim": Key("head_dim", head_dim)}


def look_up(theirs: Settings, setting: str, default: Any) -> Any:
    """Finds a setting under any of its spellings."""
    spellings = next((group for group in _SPELLINGS if setting in group), ())
    return next((theirs[name] for name in (setting, *spellings) if name in theirs), default)


def allow_only(theirs: Settings, setting: str, *supported: Any) -> None:
    """Refuses, by name, a setting that would change the maths in a way that is not implemented."""
    if theirs.get(setting) is not None and theirs[setting] not in supported:
        raise InputError(f"{setting}={theirs[setting]} is not supported, only {' or '.join(map(str, supported))}.")


def has_routing_groups(moe: MoeConfig) -> bool:
    """Says whether routing groups rule out any expert. They do not if there is one, or if a token may use them all."""
    return moe.n_routing_groups > max(moe.topk_routing_group, 1)


def dense_layers(config: Architecture) -> list[int]:
    """Lists the numbers of the layers that have an MLP and no experts."""
    return [layer.number for layer in config.spec.layers if layer.spec.mlp and not layer.spec.is_moe]


def as_dense_layers(numbers: list[int]) -> Settings:
    """Gives our keys for a rising list of dense layers."""
    leading = sum(place == number for place, number in enumerate(numbers))
    return {"first_num_dense_layers": leading, "mlp_only_layers": numbers[leading:]}


def mixer_pattern(kinds: list[str], mixers: Mapping[str, str], layers: int, setting: str = "layer_types") -> Settings:
    """Gives our key for the kind of each layer. `mixers` has our mixer for each of their kinds."""
    if len(kinds) != layers or set(kinds) - mixers.keys():
        raise InputError(f"{setting} must name {' or '.join(mixers)} for each of {layers} layers.")
    return {"mixer_pattern": shortest_period([mixers[kind] for kind in kinds])}


def mixer_names(config: Architecture) -> list[str]:
    """Gives our name for each layer's mixer."""
    return [layer.spec.mixer.name if layer.spec.mixer else "no_mixer" for layer in config.spec.layers]


def shortest_period(kinds: list[Any]) -> list[Any]:
    """Gives the shortest start of a list from which the rest follows by repeating it."""
    return next(kinds[:size] for size in range(1, len(kinds) + 1) if kinds[size:] == kinds[: len(kinds) - size])
