"""The tokens that end a text. The sampler and an exported folder both take them from here."""

from maxmoe.checkpoint.provenance import was_tuned_on_chat
from maxmoe.config.groups.generation import GenerationSettings
from maxmoe.data.chat.template import end_of_call_id, end_of_turn_id
from maxmoe.data.tokenization.tokenizers import Tokenizer, end_ids, has_tokenizer, load_tokenizer


def stop_ids(config: GenerationSettings, tokenizer: Tokenizer | None = None) -> list[int]:
    """Gives the model's EOS ids, and for a chat also the tokens that end an answer and a tool call in its template.

    A base model's EOS is often neither of those, and after tuning the model writes only those. The tokenizer is loaded
    here only if it is needed and not given.
    """
    is_chat = config.sampling.use_chat_template or was_tuned_on_chat(config)
    are_stated = bool(config.sampling.eos_token_ids or config.hub.hf_model_path)
    if (are_stated and not is_chat) or not has_tokenizer(config):
        return end_ids(config, None)
    tokenizer = tokenizer or load_tokenizer(config)
    of_template = [end_of_turn_id(tokenizer), end_of_call_id(tokenizer)] if is_chat else []
    return [token for token in dict.fromkeys([*end_ids(config, tokenizer), *of_template]) if token is not None]
