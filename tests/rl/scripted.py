"""An actor whose engine writes given texts, so that episodes can be tested without a model."""

import contextlib
import types
from pathlib import Path

import numpy as np

import maxmoe
from maxmoe.data.chat.template import ChatTemplate
from maxmoe.data.encoding.prompts import Prompt
from maxmoe.data.records.conversations import Conversation
from maxmoe.data.tokenization.backends import ByteTokenizer
from maxmoe.generation.engine.request import Scored, Strategy
from maxmoe.rl.actor import LocalActor
from maxmoe.rl.play import Rules
from maxmoe.rl.reward_arguments import TrainerState
from maxmoe.rl.rounds import Order
from maxmoe.rl.scoring import Scorer
from maxmoe.rl.user_code import UserFiles
from maxmoe.rl.world import World

TOKENIZER = ByteTokenizer()


class ScriptedEngine:
    """Gives each request one token a step, of what `write` makes of its prompt's text."""

    def __init__(self, write):
        self.write = write
        self.texts = {}
        self.prompts = []

    @property
    def has_work(self):
        return bool(self.texts)

    def add(self, request):
        self.prompts.append(TOKENIZER.decode(request.prompt, keep_special=True))
        self.texts[request] = iter(TOKENIZER.encode_with_specials(self.write(self.prompts[-1])))

    def step(self):
        advanced = list(self.texts)
        for request in advanced:
            request.ids.append(next(self.texts[request]))
            request.scores.append(Scored(-len(request.prompt) - len(request.ids), []))
            if request.ids[-1] in request.stop_ids or any(stops(request.ids) for stops in request.stop_conditions):
                request.finish_reason = "stop"
            elif len(request.ids) == request.max_new_tokens:
                request.finish_reason = "length"
            if request.finish_reason:
                del self.texts[request]
        return advanced


def in_turn(*turns):
    """Writes these turns in order."""
    return lambda prompt: turns[prompt.count("assistant: ") - 1]


@contextlib.contextmanager
def actor_of(source, write, **keys):
    """`source` is the one file that holds the tools, the environment and the reward functions."""
    Path("mine.py").write_text(source)
    keys |= {f"{key}_path": "mine.py" for key in ("tools", "environment", "reward_functions") if key in keys}
    config = maxmoe.load_config(**{"use_grpo": True, "max_target_length": 2000} | keys)
    files = UserFiles()
    scorer = Scorer(config.episodes, files)
    rules = Rules(config, TOKENIZER, World(config.episodes, files))
    actor = LocalActor(config, rules, scorer, types.SimpleNamespace(), rows=0, shares_devices=True)
    actor._engine = ScriptedEngine(write)
    try:
        yield actor
    finally:
        actor.close(0)


def order_of(questions, size=1, **columns):
    prompts = []
    for question in questions:
        messages = [{"role": "user", "content": question}]
        text = ChatTemplate(TOKENIZER).text(Conversation(messages), asks=True)
        prompts.append(
            Prompt(np.array(TOKENIZER.encode_with_specials(text)), text, columns, messages, {"prompt": question})
        )
    return Order(prompts, size, Strategy(1, 0, 1), [0], 0, [], TrainerState(0, 1, 0, 1))


def play(source, write, questions=("Q",), columns=None, size=1, **keys):
    """Gives the episodes of one round."""
    with actor_of(source, write, **keys) as actor:
        actor.start(0, order_of(questions, size, **columns or {}))
        return [episode for group in actor.finish(0).groups for episode in group]


def marked(episode):
    """Gives the text after the prompt, with the sampled tokens between brackets."""
    start = len(episode.prompt.ids)
    runs = np.split(episode.ids[start:], np.flatnonzero(np.diff(episode.is_sampled[start:])) + 1)
    texts = [TOKENIZER.decode(run.tolist(), keep_special=True) for run in runs]
    return "".join(text if number % 2 else f"⟦{text}⟧" for number, text in enumerate(texts))
