"""How many tokens a prompt and its completion may have."""

from maxmoe.config.groups.generation import GenerationSettings
from maxmoe.config.origins import Origin
from maxmoe.io.errors import InputError


def context_length(config: GenerationSettings) -> int:
    """Gives the number of positions that the model has. Rows that a user or a run has made longer than that count."""
    positions = config.rope.max_position_embeddings
    is_default = config.origin("max_target_length") is Origin.DEFAULT
    return positions if is_default else max(positions, config.batch.max_target_length)


def usable_context(config: GenerationSettings) -> int:
    """Gives the context of tasks and of the server: a published model's positions, or else `max_target_length`.

    A published model keeps its positions after it was tuned on shorter rows, unless the user has chosen that key.
    """
    if config.hub.hf_model_path and not config.origin("max_target_length").is_chosen:
        return context_length(config)
    return config.batch.max_target_length


def check_prompt_length(config: GenerationSettings, tokens: int) -> None:
    if tokens > (limit := context_length(config)):
        raise InputError(
            f"A prompt has {tokens:,} tokens, and the model has {limit:,} positions. Shorten the prompt. To go past "
            "max_position_embeddings all the same, set a larger max_target_length."
        )


def most_new_tokens(config: GenerationSettings, prompt_tokens: int) -> int:
    """Gives `max_new_tokens`, or else the room that a prompt leaves in a row and in the model's positions."""
    if (asked := config.sampling.max_new_tokens) != -1:
        return asked
    length = min(config.batch.max_target_length, context_length(config))
    if prompt_tokens >= length:
        key = "max_target_length" if length == config.batch.max_target_length else "max_position_embeddings"
        raise InputError(f"A prompt of {prompt_tokens} tokens fills {key}={length}. Set max_new_tokens.")
    return length - prompt_tokens
