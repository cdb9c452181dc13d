"""Finds a family of transformers that computes the same function as a config, and writes its config.json."""

import reprlib
from typing import Any, NamedTuple

import numpy as np

from maxmoe.config.checks.idle_keys import keys_without_effect
from maxmoe.config.defaults import base_config
from maxmoe.config.groups.model import ARCHITECTURE_KEYS, Architecture, ModelSettings
from maxmoe.config.specs.compressed import CompressedSpec
from maxmoe.config.specs.mixers import AttentionSpec
from maxmoe.hf.families import FAMILIES, Family, family_of
from maxmoe.hf.families.names import module_and_kind
from maxmoe.hf.families.settings import dense_layers, has_routing_groups, mixer_names
from maxmoe.io.errors import InputError
from maxmoe.io.hub import ModelFolder

# Export expresses these in the weights, or they are compared through what they amount to.
_NOT_COMPARED = {
    *("rope_interleave", "normalize_embedding_logits", "routed_bias", "base_mlp_dim", "base_moe_mlp_dim"),
    *("max_position_embeddings", "mscale", "rope_attention_scaling", "rope_attention_factor"),
    *("sliding_window_size", "sliding_window_pattern", "n_routing_groups", "topk_routing_group", "routing_group_top_k"),
    *("mixer_pattern", "first_num_dense_layers", "mlp_only_layers"),
    *("attention_multiplier", "partial_rotary_factor", "shared_expert_mlp_dim"),
    *("use_index_share", "index_share_pattern", "compress_ratios", "ple_layer_id", "ple_embed_dim"),
    "first_num_hash_layers",
}


class Translation(NamedTuple):
    """An architecture, expressed as a model of one of transformers' families."""

    family: Family
    settings: dict[str, Any]  # Of config.json.
    loaded: ModelSettings  # What those settings load as. Where it differs, export changes the weights to match.


def translate(config: Architecture, origin: Family | None = None) -> Translation:
    """Finds the first family that can express the architecture, and raises InputError if none can.

    It tries `origin` first. No family is trusted to say that it fits: its config.json is read back, and compared.
    """
    misses = {}
    for family in dict.fromkeys(filter(None, [origin, *FAMILIES.values()])):
        wanted = family.as_exported(config)
        settings = family.write(wanted)
        depths = family.prediction_depths(settings)
        loaded = base_config().with_values(**family.read(settings), mtp_num_layers=depths)
        misses[family.model_type] = [*_differences(wanted, loaded), *family.obstacles(wanted)]
        if not misses[family.model_type]:
            return Translation(family, settings, loaded)
    nearest = min(misses, key=lambda name: len(misses[name]))
    raise InputError(
        f"transformers has no family for this model. The nearest, {nearest}, cannot have {', '.join(misses[nearest])}."
    )


def origin_family(folder: ModelFolder) -> Family | None:
    """Gives the family of `hf_model_path`, or None if there is no such folder."""
    if not folder.name:
        return None
    try:
        return family_of(folder.read_json("config.json").get("model_type"))
    except InputError:  # A run outlives its folder. Whoever needs its weights or its tokenizer reports the loss.
        return None


def differs_from_published(config: Architecture, folder: ModelFolder) -> bool:
    """Says whether keys have changed the function that the folder's config.json describes, or there is no folder.

    A head that has been untied does not count, since it starts as the embedding.
    """
    if (family := origin_family(folder)) is None:
        return True
    keys = family.read(folder.read_json("config.json"))
    published = base_config().with_values(**keys | {"logits_via_embedding": config.model.logits_via_embedding})
    return bool(_differences(config, published)) or config.rope.rope_interleave != published.rope.rope_interleave


def pair_order(config: Architecture, translation: Translation, weight: str, outputs: int) -> np.ndarray | None:
    """Gives a new order for a weight's outputs, where RoPE rotates them and the family pairs them the other way.

    It is None for any other weight. Queries and keys move alike, so no score changes.
    """
    if config.rope.rope_interleave == translation.loaded.rope.rope_interleave or config.rope.rope_type == "nope":
        return None
    # Another mixer's queries and keys have the same names, and are not rotated.
    mixers = {x.stack: x.spec.mixer for x in config.spec.all_layers if isinstance(x.spec.mixer, AttentionSpec)}
    rotated = {
        f"{stack}/{module}": (*in_a_head, mixer.sizes.rotary)
        for stack, mixer in mixers.items()
        for module, in_a_head in translation.family.rotated_outputs(config, mixer).items()
    }
    if (module := module_and_kind(weight)[0]) not in rotated:
        return None
    head_size, first, rotary_size = rotated[module]
    our_pairs = np.arange(rotary_size).reshape((-1, 2) if config.rope.rope_interleave else (2, -1))
    order = np.arange(outputs).reshape(-1, head_size)
    order[:, first : first + rotary_size] = order[:, first + our_pairs.T.ravel()]
    return order.ravel()


def _differences(wanted: Architecture, loaded: Architecture) -> list[str]:
    """Lists, as key=value, what the wanted model has and the loaded one lacks."""
    found = _function(loaded)
    unmet = {key: value for key, value in _function(wanted).items() if found.get(key) != value}
    if "use_indexer" in unmet:  # The other keys of the indexer, and the layers that have one, then add nothing.
        unmet = {key: value for key, value in unmet.items() if not key.startswith("index")}
    differences = [f"{key}={reprlib.repr(value) if isinstance(value, list) else value}" for key, value in unmet.items()]
    # Reordering the pairs of keys would reorder the values that share their projection.
    is_reordered = wanted.rope.rope_interleave != loaded.rope.rope_interleave and wanted.rope.rope_type != "nope"
    if wanted.heads.share_kv_projections and is_reordered:
        differences.append(f"rope_interleave={wanted.rope.rope_interleave}")
    # A selection bias that only the family has is written as zeros.
    if wanted.moe_layer_count and wanted.moe.routed_bias and not loaded.moe.routed_bias:
        differences.append("routed_bias=True")
    return differences


def _function(config: Architecture) -> dict[str, Any]:
    """Gives a summary that is equal for two configs whose weights can compute the same."""
    moe = config.moe
    specs = [layer.spec for layer in config.spec.layers]
    idle = keys_without_effect(config)
    found = {key: getattr(config, key) for key in ARCHITECTURE_KEYS if key not in _NOT_COMPARED | idle}
    found["sliding_window_size"] = [spec.window for spec in specs]
    found["mixer_pattern"] = mixer_names(config)
    found["rope_attention_factor"] = round(config.rope.rotary_gain, 12)
    found["mscale"] = 1.0 if "mscale" in idle else round(config.rope.latent_score_scale, 12)
    mixers = [spec.mixer for spec in specs if spec.mixer]
    found["index_share_pattern"] = "".join("S" if x.index.is_borrowed else "F" for x in mixers if x.index)
    found["compress_ratios"] = [x.rate for x in mixers if isinstance(x, CompressedSpec)]
    found["ple_layer_id"] = [(number, spec.ngrams.width) for number, spec in enumerate(specs) if spec.ngrams]
    found["first_num_hash_layers"] = sum(bool(spec.experts and spec.experts.router.table_ids) for spec in specs)
    if "attention_multiplier" not in idle:
        found["attention_multiplier"] = round(config.heads.score_scale, 12)
        found["partial_rotary_factor"] = config.heads.rotary_size / config.heads.head_dim
    found["dense layers"] = dense_layers(config)
    if found["dense layers"]:
        found["base_mlp_dim"] = config.model.base_mlp_dim
    if config.moe_layer_count:
        found["base_moe_mlp_dim"] = config.expert_size
        found["shared_experts"] = f"{moe.shared_size(config.expert_size)} wide"
        groups = (moe.n_routing_groups, moe.topk_routing_group, moe.routing_group_top_k)
        found["n_routing_groups"] = groups if has_routing_groups(moe) else None
    return found
