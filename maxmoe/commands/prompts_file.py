"""`decode` with `prompts_file`: gives each record of a file its completion."""

import json
import logging
from typing import Any, NamedTuple

from maxmoe.config.schema import Config
from maxmoe.data.formats.json_files import JsonFile
from maxmoe.data.records import reader
from maxmoe.data.records.conversations import Message
from maxmoe.data.records.documents import Field
from maxmoe.generation.limits import most_new_tokens
from maxmoe.generation.sampler import Sampler
from maxmoe.generation.text import TextCodec
from maxmoe.io import paths
from maxmoe.io.errors import InputError, check_writable
from maxmoe.parallel.process import hosts

logger = logging.getLogger(__name__)


class Prompt(NamedTuple):
    """A record of the file, and the ids that ask for its completion."""

    record: dict[str, Any]
    ids: list[int]
    most_tokens: int
    is_chat: bool


def complete_file(config: Config, codec: TextCodec) -> None:
    """Every record is checked before a weight is read."""
    sampling = config.sampling
    check_writable("completions_file", sampling.completions_file)
    prompts = hosts.on_every_host(lambda: _read(config, codec))
    if any(prompt.is_chat for prompt in prompts):  # The end of a turn then stops a text too.
        config = config.with_values(use_chat_template=True)
    sampler = Sampler(config, tokenizer=codec.tokenizer)
    requests = sampler.requests([x.ids for x in prompts], [x.most_tokens for x in prompts], sampler.strategy())
    sampler.complete(requests)
    lines = []
    for prompt, request in zip(prompts, requests, strict=True):
        text = codec.completion(request.ids, before=() if prompt.is_chat else prompt.ids)
        scores = {"completion_ids": request.ids, "log_probs": request.log_probs} if sampling.return_log_prob else {}
        lines.append(json.dumps(_with_columns(prompt.record, {"completion": text} | scores), ensure_ascii=False) + "\n")
    hosts.on_first_host(lambda: _write(sampling.completions_file, lines))


def _with_columns(record: reader.Record, columns: reader.Record) -> reader.Record:
    """Nothing of the record is lost: a column whose name is taken gets original_ before that name."""
    moved = {f"original_{name}": record[name] for name in columns if name in record}
    return (_with_columns(record, moved) if moved else record) | columns


def _read(config: Config, codec: TextCodec) -> list[Prompt]:
    name = config.sampling.prompts_file
    prompts = []
    unread: set[str] = set()
    file = JsonFile(str(paths.as_path(name)), Field("prompt", "text", config.model.vocab_size), config)
    for number, stored in file.stored(lambda _: None):
        try:
            prompts.append(_prompt(config, codec, file.parsed(stored), unread))
        except (ValueError, RecursionError) as error:
            raise InputError(f"prompts_file {name}, {file.unit} {number}: {str(error).rstrip('.')}.") from None
    if not prompts:
        raise InputError(f"prompts_file {name} holds no record.")
    if unread:
        logger.warning("%s: the chat template does not take %s of chat_template_kwargs.", name, ", ".join(unread))
    return prompts


def _prompt(config: Config, codec: TextCodec, record: Any, unread: set[str]) -> Prompt:
    """`unread` gets the record's variables that the template does not take."""
    columns = config.data.train_data_columns  # A tuning config may name the prompt's column.
    column = columns[0] if isinstance(record, dict) and columns[0] != "text" and columns[0] in record else "prompt"
    turns = reader.prompt_of(record, column)[1] if isinstance(record, dict) else None
    if turns is None:
        raise ValueError('expected a record such as {"prompt": "..."} or {"messages": [...]}')
    reader.check_depth(record)
    is_alpaca = record.get("instruction") is not None and record.get("output") is not None and "prompt" not in record
    if is_chat := codec.asks_as_chat or is_alpaca or reader.is_chat(record, turns):
        conversation = reader.in_context(_up_to_last_question(reader.asking(turns, record)), record)
        ids = codec.within_context(codec.conversation_ids(conversation))
        unread.update(codec.template.unread(conversation.variables))
    else:
        ids = codec.prompt(str(turns))
    return Prompt(record, ids, most_new_tokens(config, len(ids)), is_chat)


def _up_to_last_question(messages: list[Message]) -> list[Message]:
    """A conversation that has its answer already is asked again at its last user turn."""
    if messages[-1]["role"] != "assistant":
        return messages
    if not (questions := [turn for turn, message in enumerate(messages) if message["role"] == "user"]):
        raise ValueError("the conversation has no message of the user to answer")
    return messages[: questions[-1] + 1]


def _write(name: str, lines: list[str]) -> None:
    # Half of a surrogate pair in another column is written as the escape that it was read from.
    content = "".join(lines).encode(errors="backslashreplace")
    if not name:
        print(content.decode(), end="", flush=True)
        return
    paths.write_bytes(name, content, advice="Name another completions_file.")
    logger.info("Wrote %d completions to %s", len(lines), name)
