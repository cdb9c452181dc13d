"""How a task's text is generated, ended and trimmed. It follows lm-eval's `hf` model at a batch size of 1."""

from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from maxmoe.data.tokenization.tokenizers import Tokenizer
from maxmoe.io.errors import InputError

_IMPLEMENTED = ("until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
_TRANSFORMERS_DEFAULTS = {"top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
# These are transformers' other settings that change the text, each with the value that turns it off.
_OFF = {
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "bad_words_ids": [],
    "sequence_bias": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "stop_strings": [],
    "watermarking_config": None,
}
_OFF_IN_SAMPLING = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_ENDS_OF_REASONING = ("</think>", "[/THINK]", "<|channel|>final<|message|>")


class TaskGeneration:
    """A task's `generation_kwargs`, laid over the model's generation_config.json and transformers' defaults.

    `options` are arguments of `Sampler.strategy`. Any other setting that would change the text is refused.
    """

    def __init__(self, of_task: dict[str, Any], of_model: dict[str, Any]) -> None:
        asked = normalize_gen_kwargs(of_task)
        settings = _TRANSFORMERS_DEFAULTS | {key: x for key, x in of_model.items() if x is not None} | asked
        off = _OFF | _OFF_IN_SAMPLING if settings["do_sample"] else _OFF
        if unknown := sorted(asked.keys() - {*_IMPLEMENTED, *_OFF, *_OFF_IN_SAMPLING}):
            raise InputError(f"A task's generation_kwargs has {unknown[0]}, which `evaluate` does not take.")
        if key := next((key for key, value in off.items() if settings.get(key) not in (None, value)), None):
            where = "A task's generation_kwargs" if key in asked else "The model's generation_config.json"
            raise InputError(
                f"{where} has {key}={settings[key]}, which `evaluate` does not take. "
                f"Set `{key}: null` in the task's generation_kwargs, or use lm-eval itself on an export."
            )
        self.max_new_tokens: int = settings["max_gen_toks"]
        self.stop_strings: list[str] = [stop for stop in settings["until"] if stop]
        self.options: dict[str, Any] = {"temperature": 0.0, "repetition_penalty": settings["repetition_penalty"] or 1.0}
        if settings["do_sample"]:
            self.options["temperature"] = settings.get("temperature") or 1.0
            self.options["top_k"] = settings["top_k"] or 0
            self.options["top_p"] = settings["top_p"] or 1.0


class AnswerReader:
    """Tells when generated ids have reached a stop string, and gives the part of their text that a task scores.

    `think_end_token` is a text, or the id of a token. If it is empty, a usual marker that the tokenizer has serves.
    """

    def __init__(self, tokenizer: Tokenizer, stop_strings: list[str], think_end_token: str) -> None:
        self._tokenizer = tokenizer
        self._stops = [stop for stop in (*stop_strings, tokenizer.eos) if stop]
        # A model may spell a stop string in more tokens than the tokenizer does. lm-eval allows for two more.
        self._lookbacks = [len(tokenizer.encode_with_specials(stop)) + 2 for stop in self._stops]
        self._is_named = bool(think_end_token)
        self._think_end = think_end_token or _usual_end_of_reasoning(tokenizer)

    def has_stopped(self, ids: list[int]) -> bool:
        return any(
            stop in self._tokenizer.decode(ids[-lookback:], keep_special=True)
            for stop, lookback in zip(self._stops, self._lookbacks, strict=True)
        )

    def answer(self, ids: list[int]) -> str:
        text = self._after_reasoning(ids)
        return postprocess_generated_text(text, self._stops, None)

    def _after_reasoning(self, ids: list[int]) -> str:
        tokenizer = self._tokenizer
        marker = self._think_end
        marker_ids = [int(marker)] if marker.isdecimal() else tokenizer.encode_with_specials(marker)
        text = tokenizer.decode(ids)
        if marker and not marker.isdecimal() and marker in text:
            return text.rpartition(marker)[2].lstrip()
        # The text has no special tokens, so a marker that holds one is found among the ids.
        size = len(marker_ids)
        if size and (ends := [end for end in range(size, len(ids) + 1) if ids[end - size : end] == marker_ids]):
            return tokenizer.decode(ids[ends[-1] :]).lstrip()
        return text.lstrip() if self._is_named else text


def _usual_end_of_reasoning(tokenizer: Tokenizer) -> str:
    """Gives a marker that starts with one of the tokenizer's added tokens, or that its chat template writes."""
    added = tuple(token for token in tokenizer.added_tokens if len(token) > 2)
    return next((x for x in _ENDS_OF_REASONING if x.startswith(added) or x in tokenizer.chat_template), "")
