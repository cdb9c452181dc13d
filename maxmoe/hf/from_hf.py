"""Reads a Hugging Face model's folder as our keys."""

import logging

from maxmoe.hf.families import family_of
from maxmoe.hf.families.settings import Settings
from maxmoe.io.errors import InputError
from maxmoe.io.hub import ModelFolder

logger = logging.getLogger(__name__)


def read_model(folder: ModelFolder) -> Settings:
    """Gives the keys that a model's folder sets."""
    theirs = folder.read_json("config.json")
    if not theirs:
        raise InputError(f"hf_model_path={folder.name} has no config.json.")
    try:
        family = family_of(theirs.get("model_type"))
        ours = family.read(theirs)
        ends = theirs.get("eos_token_id") or family.text_settings(theirs).get("eos_token_id")
        ends = folder.read_json("generation_config.json").get("eos_token_id", ends)
        ours["eos_token_ids"] = [] if ends is None else ends if isinstance(ends, list) else [ends]
        if family.prediction_modules:
            first_prefix = family.prediction_prefix(ours["base_num_decoder_layers"], 0)
            ours["mtp_num_layers"] = _stored_depths(folder, family.prediction_depths(theirs), first_prefix)
            ours["mtp_norm_main_hidden_state"] = True  # As transformers, vLLM and Megatron run those layers.
    except InputError as error:
        raise InputError(f"hf_model_path={folder.name}: {error}") from None
    except (TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"hf_model_path={folder.name}: config.json holds a value of the wrong kind ({error})."
        ) from None
    for remark in family.remarks(family.text_settings(theirs)):
        logger.warning("%s", remark)
    return ours


def _stored_depths(folder: ModelFolder, announced: int, first_prefix: str) -> int:
    """Counts the prediction layers that a folder holds. Many announce one, and leave its tensors out."""
    try:
        is_stored = not announced or any(name.startswith(first_prefix) for name in folder.tensor_files())
    except InputError:  # A config alone is enough to plan and compile. Loading the weights reports this.
        return announced
    if not is_stored:
        logger.info("config.json announces a multi-token prediction (MTP) layer that the files lack, so it is dropped.")
    return announced if is_stored else 0
