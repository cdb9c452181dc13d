"""`decode`: continues `prompt` or each prompt of a file, or holds a chat."""

import logging
import sys
from collections.abc import Sequence

import jax

from maxmoe.checkpoint.choice import require_checkpoint
from maxmoe.checkpoint.provenance import as_trained
from maxmoe.commands.prompts_file import complete_file
from maxmoe.config.schema import Config
from maxmoe.generation.limits import context_length
from maxmoe.generation.sampler import Sampler
from maxmoe.generation.text import TextCodec
from maxmoe.io.errors import InputError
from maxmoe.model.decoder import Decoder
from maxmoe.parallel.process import runtime

logger = logging.getLogger(__name__)


def decode(config: Config) -> int:
    """Runs the command, and returns its exit code."""
    if config.sampling.interactive and config.sampling.prompts_file:
        raise InputError("Set either interactive or prompts_file.")
    runtime.start(config)
    require_checkpoint(config)
    config = as_trained(config)
    if config.sampling.prompts_file:
        complete_file(config, TextCodec(config))
    elif config.sampling.interactive:
        _chat(config.with_values(use_chat_template=True))
    else:
        print_sample(config)
    return 0


def print_sample(config: Config, model: Decoder | None = None, devices: Sequence[jax.Device] | None = None) -> None:
    codec = TextCodec(config)
    prompt = codec.prompt(config.sampling.prompt)
    is_chat = codec.asks_as_chat
    sampler = Sampler(
        config.with_values(use_chat_template=is_chat), model=model, devices=devices, tokenizer=codec.tokenizer
    )
    _print_continuation(config, sampler, codec, prompt, echoes=not is_chat, streams=sys.stdout.isatty())


def _chat(config: Config) -> None:
    if jax.process_count() > 1:
        raise InputError("interactive needs a single process, which reads the terminal. Use prompts_file.")
    codec = TextCodec(config)
    messages: list[dict[str, str]] = []
    codec.prompt("Hello")  # A template that is missing is reported before the weights are read.
    sampler = Sampler(config, tokenizer=codec.tokenizer)
    logger.info("Each line is a message. /new forgets the conversation, and /exit or Ctrl-D ends it.")
    while (line := _next_line()) not in (None, "/exit"):
        if line == "/new":
            messages = []
        elif line and (kept := _fitting(config, codec, [*messages, {"role": "user", "content": line}])):
            answer = _print_continuation(config, sampler, codec, codec.chat(kept), echoes=False, streams=True)
            messages = [*kept, {"role": "assistant", "content": answer}]


def _next_line() -> str | None:
    if sys.stdin.isatty():
        _print("> ", end="")
    try:
        line = sys.stdin.readline()
        line.encode()
    except UnicodeError:
        raise InputError("A message is not UTF-8 text.") from None
    return line.strip() if line else None


def _fitting(config: Config, codec: TextCodec, messages: list[dict[str, str]]) -> list[dict[str, str]]:
    """The conversation and its next answer share a row, or with `max_new_tokens` the model's positions. The oldest
    exchanges go until a quarter of that is left. It gives nothing if the last message alone fills it."""
    length = config.batch.max_target_length if config.sampling.max_new_tokens == -1 else context_length(config)
    kept = messages
    while len(kept) > 1 and len(codec.chat(kept)) > length * 3 // 4:
        kept = kept[2:]
    if len(codec.chat(kept)) >= length:
        logger.warning("That message fills the context of %d tokens, and is left out. Raise max_target_length.", length)
        return []
    if len(kept) < len(messages):
        logger.warning("The oldest messages are forgotten, to fit the context of %d tokens.", length)
    return kept


def _print_continuation(
    config: Config, sampler: Sampler, codec: TextCodec, prompt: list[int], echoes: bool, streams: bool
) -> str:
    """Prints a completion and gives its text. With `echoes`, that starts with the prompt's."""
    stream = codec.stream(prompt if echoes else ())
    pieces = [codec.decode(prompt) if echoes else ""]
    shown = 0

    def show(_: int, token: int) -> None:
        nonlocal shown
        pieces.append(stream.add(token))
        if streams:
            _print("".join(pieces[shown:]), end="")
            shown = len(pieces)

    (new,), (scores,) = sampler.generate([prompt], logprobs=True, on_token=show)
    pieces.append(stream.finish())
    _print("".join(pieces[shown:]))
    for token, score in zip(new, scores, strict=True) if config.sampling.return_log_prob else ():
        _print(f"{token}\t{score:.4f}\t{codec.decode([token])!r}")
    return "".join(pieces)


def _print(text: str, end: str = "\n") -> None:
    if sys.stdout.isatty():  # A model's control characters must not steer the terminal.
        text = "".join(x if x.isprintable() or x in "\n\t" or ord(x) > 0xA0 else "\ufffd" for x in text)
    if jax.process_index() == 0:
        print(text, end=end, flush=True)
