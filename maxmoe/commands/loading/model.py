"""Finds the defaults that follow from the model: its preset, its config.json, its tokenizer and its hub revision."""

import contextlib
import dataclasses
import os
from typing import Any

from maxmoe.commands.loading.objectives import COLUMN_KEYS, default_columns
from maxmoe.config import sources
from maxmoe.config.defaults import parse_or
from maxmoe.config.groups.model import ARCHITECTURE_KEYS
from maxmoe.config.groups.weights import run_directory
from maxmoe.config.parsing import yaml_text
from maxmoe.config.sections.step import BALANCE_KEYS
from maxmoe.config.sources import SECRET_KEY, Layer, Setting
from maxmoe.hf import from_hf
from maxmoe.io.errors import InputError, did_you_mean
from maxmoe.io.hub import ModelFolder
from maxmoe.io.paths import is_remote, read_if_present

HF_MODEL = "hf_model_path"
# The keys that can name a repository on the hub, and for each the key that holds its commit.
REVISION_KEYS = {HF_MODEL: "hf_revision", "tokenizer_path": "tokenizer_revision"}
_TOKENIZERS = {
    "tokenizer.json": "huggingface",
    "tokenizer.model": "sentencepiece",
    "tiktoken.model": "tiktoken",
    "vocab.json": "huggingface",
}


def _text(key: str, settings: Layer) -> str:
    return parse_or("", key, settings)


def _folder(key: str, settings: Layer) -> ModelFolder:
    return ModelFolder(_text(key, settings), _text(SECRET_KEY, settings), _text(REVISION_KEYS[key], settings))


def directory_of(settings: Layer) -> str:
    """Gives the folder of the run that these settings describe."""
    keys = ("base_output_directory", "run_name", HF_MODEL, "model_name")
    return run_directory(*(_text(key, settings) for key in keys))


def remembered_revisions(settings: Layer, opens_run: bool) -> Layer:
    """Gives the commits that this run started with, so that a restart does not take up what was published since.

    A folder in a bucket is read only for a command that `opens_run` anyway, so that loading a config needs no bucket.
    """
    on_the_hub = [key for key in REVISION_KEYS if _folder(key, settings).is_on_the_hub]
    path = os.path.join(directory_of(settings), "config.yml")
    if not on_the_hub or (is_remote(path) and not opens_run):
        return {}
    try:
        saved = yaml_text.parse_file(read_if_present(path) or b"", path)
    except InputError:  # Planning needs no access to the run's folder, and training reports that it has none.
        return {}
    remembered = {}
    for key in on_the_hub:
        revision = REVISION_KEYS[key]
        is_same = key in saved and revision in saved and saved[key].value == _text(key, settings)
        if is_same and not _text(revision, settings):
            remembered[revision] = Setting(saved[revision].value, path)
    return remembered


def pinned_revision(settings: Layer, known_commit: str) -> Layer:
    """Turns the model's branch or tag into its commit, so that all of its files are read from one.

    The hub is asked only if no commit is known from an earlier loading of the same model.
    """
    folder = _folder(HF_MODEL, settings)
    with contextlib.suppress(InputError):  # Reading the model reports it.
        if folder.is_on_the_hub:
            return {"hf_revision": dataclasses.replace(settings["hf_revision"], value=known_commit or folder.commit())}
    return {}


def read_model(base: Layer, given: Layer, problems: list[str]) -> list[Layer]:
    """Gives the preset, and above it the architecture of `hf_model_path`."""
    settings = base | given
    if not (name := _text(HF_MODEL, settings)):
        return _read_preset(settings["model_name"], problems)
    presets = _read_preset(given["model_name"], problems) if "model_name" in given else []
    # A preset balances a router that is trained from nothing. A published one is left as it is.
    presets = [{key: setting for key, setting in layer.items() if key not in BALANCE_KEYS} for layer in presets]
    try:
        ours = from_hf.read_model(_folder(HF_MODEL, settings))
    except InputError:
        if sources.saved_keys(given):  # A saved config holds the architecture, and outlives the folder.
            return presets
        raise
    ours = (
        {key: base[key].value for key in ARCHITECTURE_KEYS} | ours | {"model_name": sources.NO_PRESET, HF_MODEL: name}
    )
    if parse_or(False, "upcycle", settings):
        if ours["num_experts"] != base["num_experts"].value:
            problems.append(f"{settings['upcycle'].describe('upcycle')}: {name} has experts already.")
        ours |= {"num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
    return [*presets, {key: Setting(value, f"config.json of {name}") for key, value in ours.items()}]


def _read_preset(model_name: Setting, problems: list[str]) -> list[Layer]:
    name = str(model_name.value)
    presets = sources.presets()
    if name in presets:
        return sources.read_chain(presets[name])
    if name != sources.NO_PRESET:
        problems.append(
            f"{model_name.describe('model_name')}: unknown preset.{did_you_mean(name, presets)} "
            f"There are {', '.join(presets)}, and {sources.NO_PRESET} for none."
        )
    return []


def implied(defaults: Layer, given: Layer) -> Layer:
    """Gives the defaults that follow from other keys. `defaults` are those of base.yml and the model."""
    settings = defaults | given
    found = _balancing(settings, given) | _indexer_training(defaults, given) | _sampling_strategy(settings, given)
    if path := _text("tokenizer_path", settings):
        kinds = {".model": "sentencepiece", ".tiktoken": "tiktoken"}
        found["tokenizer_type"] = kinds.get(os.path.splitext(path)[1].lower(), "huggingface")
    elif _text(HF_MODEL, settings) and "tokenizer_type" not in given:
        # If the folder is gone, the first use of this type says so, where bytes would be used in silence.
        found["tokenizer_type"] = "huggingface"
        with contextlib.suppress(InputError):
            folder = _folder(HF_MODEL, settings)
            found["tokenizer_type"] = next((kind for file, kind in _TOKENIZERS.items() if folder.find(file)), "")
    if _text("environment", settings):
        found["dataset_type"] = "environment"
    found |= dict.fromkeys(COLUMN_KEYS, default_columns(settings))
    return {key: Setting(value, "implied") for key, value in found.items()}


def _balancing(settings: Layer, given: Layer) -> dict[str, Any]:
    """Balances a new router that neither the user nor a preset has balanced, at the usual rate of each method."""
    is_new = not _text(HF_MODEL, settings) or parse_or(False, "upcycle", settings)
    has_bias = parse_or(False, "routed_bias", settings)
    methods = ["load_balance_loss_weight", *["routed_bias_update_rate"] * has_bias]
    is_decided = any(key in given or parse_or(0, key, settings) for key in methods)
    if is_decided or not is_new or parse_or(1, "num_experts", settings) == 1:
        return {}
    return {"routed_bias_update_rate": 1e-3} if has_bias else {"load_balance_loss_weight": 1e-2}


def _indexer_training(defaults: Layer, given: Layer) -> dict[str, Any]:
    """Lets indexers learn, unless they come with the model that is tuned. A user who sets the factor has decided."""
    settings = defaults | given
    if not parse_or(False, "use_indexer", settings) or "indexer_loss_scaling_factor" in given:
        return {}
    has_weights = any(_text(key, settings) for key in (HF_MODEL, "load_parameters_path", "load_full_state_path"))
    if has_weights and parse_or(False, "use_indexer", defaults) and "indexer_sparse_training" not in given:
        return {}
    return {"indexer_loss_scaling_factor": 1.0, "indexer_sparse_training": True}


def _sampling_strategy(settings: Layer, given: Layer) -> dict[str, Any]:
    """A temperature, a top-k or a nucleus asks for the strategy that uses it."""
    keys = ("decode_sampling_temperature", "decode_sampling_top_k", "decode_sampling_nucleus_p")
    temperature, top_k, nucleus = (key in given and parse_or(0, key, settings) > 0 for key in keys)
    if top_k or nucleus:
        return {"decode_sampling_strategy": "composite" if top_k and nucleus else "topk" if top_k else "nucleus"}
    return {"decode_sampling_strategy": "weighted"} if temperature and given[keys[0]].origin.is_chosen else {}
