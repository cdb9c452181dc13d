"""Plays one episode: a turn of the model, the replies to it, and so on until something ends it.

An episode is a generator. It yields a `Request` for the engine or a `Call` of the user's code, and the actor resumes
it when that has ended. Every host plays every episode alike.
"""

import functools
import math
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from maxmoe.config.groups.generation import EpisodeSettings
from maxmoe.data.chat.observations import ObservationEncoder
from maxmoe.data.chat.template import ChatTemplate
from maxmoe.data.encoding.prompts import Prompt
from maxmoe.data.records import reader
from maxmoe.data.records.conversations import MAX_CHARACTERS, Conversation, Message
from maxmoe.data.tokenization.backends import Tokenizer
from maxmoe.generation.answers.splitter import CONTENT, REASONING, AnswerSplitter
from maxmoe.generation.answers.tool_calls import require_format, schemas_of
from maxmoe.generation.engine.request import Request, Strategy
from maxmoe.generation.stop_tokens import stop_ids
from maxmoe.generation.text_stream import stop_conditions
from maxmoe.io.errors import InputError, RunError
from maxmoe.rl.calls import Call
from maxmoe.rl.episode import Episode
from maxmoe.rl.world import Visit, World, error_text

Steps = Generator[Request | Call, Any, Any]

_PROMPT_END = 32  # So many tokens hold any mark with which a template opens an answer.
_LONGEST_TOKEN = 128  # In characters. A text that is too long even at this rate is not tokenized at all.
_MALFORMED = "unknown"  # The name of a call that could not be read.


class Rules:
    """All that the episodes of a run have in common. Making it refuses a template that could not play them."""

    def __init__(self, settings: EpisodeSettings, tokenizer: Tokenizer, world: World) -> None:
        self.tokenizer = tokenizer
        self.world = world
        self.sampling = settings.sampling
        self.has_turns = settings.episodes.have_turns
        self.row_length = settings.batch.max_target_length
        self.max_turns = math.inf if settings.episodes.max_turns == -1 else settings.episodes.max_turns
        is_chat = settings.sampling.use_chat_template or self.has_turns
        self.stop_ids = stop_ids(settings.with_values(use_chat_template=is_chat), tokenizer)
        self.padding_id = tokenizer.added_tokens.get(tokenizer.named_tokens.get("pad_token", ""))
        if self.has_turns:
            template = ChatTemplate(tokenizer, settings.tokenizer.chat_template_kwargs)
            self.observations = ObservationEncoder(tokenizer, template)
        self.call_format = require_format(tokenizer.chat_templates.values()) if world.schemas else None

    def open(self, prompt: Prompt, addition: str) -> tuple[Conversation, Prompt]:
        """Gives the conversation that opens an episode, and its prompt with the tools and with `addition`."""
        assert prompt.messages
        opening = reader.in_context(prompt.messages, prompt.columns).with_system(self.sampling.system_prompt)
        offered = {tool["function"]["name"]: tool for tool in (*(opening.tools or ()), *self.world.schemas)}
        opening = opening._replace(tools=list(offered.values()) or None)
        if not (addition or self.world.schemas):
            return opening, prompt
        text, ids = _rendered("prompt", self.observations.encode_opening, opening, addition)
        *earlier, last = prompt.messages
        messages = [*earlier, last | {"content": last["content"] + addition}]
        return opening, prompt._replace(ids=np.array(ids, np.int32), text=text, messages=messages)


class Seat(NamedTuple):
    """What sets one episode apart from the others."""

    strategy: Strategy
    seed: list[int]  # With a place in the row, this seeds the tokens from there on.
    member: int  # Its number within its group.
    host: int  # This host runs its tools and its environment.


class Player:
    """The player of one episode. `weights_step` tells how many updates the sampler's weights have had."""

    def __init__(self, rules: Rules, episode: Episode, seat: Seat, weights_step: Callable[[], int]) -> None:
        self.episode = episode
        self.visit = Visit(rules.world)
        self._rules = rules
        self._seat = seat
        self._weights_step = weights_step
        self._opening = Conversation([])

    def play(self) -> Steps:
        rules = self._rules
        episode = self.episode
        if rules.has_turns:
            reset = functools.partial(self.visit.reset, episode.prompt)
            addition = (yield from self._of_environment("reset", reset)) if rules.world.name else ""
            self._opening, episode.prompt = rules.open(episode.prompt, addition)
        episode.ids = episode.prompt.ids.tolist()
        episode.is_sampled = [False] * len(episode.ids)
        episode.first_step = self._weights_step()
        episode.is_cut = len(episode.ids) >= rules.row_length
        while not episode.is_cut:
            start = len(episode.ids)
            has_stopped = yield from self._sample_turn()
            if not (yield from self._answer_turn(start, has_stopped)):
                break
        if rules.world.has_reward and episode.turns:
            self._add_reward((yield from self._of_environment("get_reward", self.visit.final_reward)))

    # ---- The model's side

    def _sample_turn(self) -> Steps:
        """Appends one turn of the model, and says whether it stopped before a limit.

        The actor cancels a request when it takes new weights, and the turn then goes on with another.
        """
        rules = self._rules
        episode = self.episode
        seat = self._seat
        asked = rules.sampling.max_new_tokens
        end = rules.row_length if asked == -1 else min(len(episode.ids) + asked, rules.row_length)
        conditions = stop_conditions(rules.tokenizer, rules.sampling.stop_strings)
        while True:
            seed = int(np.random.SeedSequence([*seat.seed, len(episode.ids)]).generate_state(1)[0])
            count = end - len(episode.ids)
            request = Request(episode.ids.copy(), count, seat.strategy, seed, seat.member, rules.stop_ids, conditions)
            request.score_temperature = seat.strategy.temperature or 1.0
            if not episode.log_probs:
                episode.first_step = self._weights_step()
            yield request
            if request.finish_reason == "error":
                raise RunError("The model's logits are not finite.")
            self._append(request.ids, is_sampled=True)
            episode.log_probs += request.log_probs
            if request.experts is not None and episode.experts is not None:
                episode.experts = np.concatenate([episode.experts, request.experts[len(episode.experts) :]])
            elif request.experts is not None:
                episode.experts = request.experts
            if request.finish_reason != "cancelled":
                return request.finish_reason == "stop"

    def _append(self, ids: list[int], is_sampled: bool) -> None:
        self.episode.ids += ids
        self.episode.is_sampled += [is_sampled] * len(ids)

    def _read_turn(self, start: int) -> tuple[Message, bool]:
        """Notes the text of the turn from `start` on. It gives it as a message, and whether it has a malformed call."""
        rules = self._rules
        episode = self.episode
        ids = episode.ids[start : len(episode.ids) - (episode.ids[-1] in rules.stop_ids)]
        text = rules.tokenizer.decode([x for x in ids if x != rules.padding_id], keep_special=True)
        episode.turns.append(text)

        prompt_end = rules.tokenizer.decode(episode.ids[max(start - _PROMPT_END, 0) : start], keep_special=True)
        splitter = AnswerSplitter(prompt_end, rules.call_format, schemas_of(self._opening.tools or ()))
        before_stop = min((text.partition(stop)[0] for stop in rules.sampling.stop_strings), key=len, default=text)
        parts = {CONTENT: "", REASONING: ""}
        for name, words in (*splitter.add(text if rules.call_format else before_stop), *splitter.finish()):
            parts[name] += words
        episode.last_words = parts[CONTENT]
        if not rules.call_format:
            return {"role": "assistant", "content": text}, False
        message: Message = {"role": "assistant"} | {name: x for name, x in parts.items() if x or name == CONTENT}
        if splitter.calls:
            numbered = enumerate(splitter.calls, episode.tool_calls)
            message["tool_calls"] = [_call(x.name, x.arguments, number, x.id) for number, x in numbered]
        return message, splitter.has_malformed_call

    # ---- The other side

    def _answer_turn(self, start: int, has_stopped: bool) -> Steps:
        """Has the tools or the environment answer a turn, appends their replies, and says whether another follows."""
        rules = self._rules
        episode = self.episode
        message, is_malformed = self._read_turn(start)
        episode.messages.append(message)
        is_last = len(episode.turns) >= rules.max_turns or len(episode.ids) >= rules.row_length
        calls = list(message.get("tool_calls", ()))
        if is_malformed:
            calls.append(_call(_MALFORMED, None, episode.tool_calls + len(calls)))
        if calls and has_stopped:
            replies = [] if is_last else (yield from self._call_tools(calls))
        elif rules.world.has_step:
            calls = []
            step = functools.partial(self.visit.step, episode.turns[-1])
            replies, reward, is_done = yield from self._of_environment("step", step)
            self._add_reward(reward)
            if is_done:
                episode.messages += replies
                return False
        else:
            episode.is_cut = not has_stopped
            return False
        episode.is_cut = is_last or not self._append_replies(calls, replies)
        return True

    def _append_replies(self, calls: list[dict[str, Any]], replies: list[Message]) -> bool:
        """Appends the ids up to the model's next turn, and says whether they leave room for one."""
        rules = self._rules
        episode = self.episode
        room = rules.row_length - len(episode.ids)
        if sum(len(str(reply["content"])) for reply in replies) > min(room * _LONGEST_TOKEN, MAX_CHARACTERS // 16):
            return False
        closer, ids = _rendered("observation", rules.observations.encode, self._opening, calls, replies)
        ids = ids if episode.ids[-1] in rules.stop_ids else closer + ids
        if len(ids) >= room:
            return False
        self._append(ids, is_sampled=False)
        episode.messages += replies
        return True

    def _call_tools(self, calls: list[dict[str, Any]]) -> Steps:
        """Runs a turn's calls in order, since one may depend on what another has done."""
        replies = []
        for call in calls:
            name = call["function"]["name"]
            if (arguments := call["function"]["arguments"]) is None:
                output = error_text("The tool call is malformed.")
            else:
                try:
                    output = yield self._call(functools.partial(self.visit.call_tool, name, arguments))
                except TimeoutError:
                    output = error_text(f"The tool has timed out after {self._rules.world.seconds:g} seconds.")
            self.episode.tool_calls += 1
            self.episode.failed_calls += output.startswith(error_text("")[:-2])
            replies.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": output})
        return replies

    def _of_environment(self, method: str, function: Callable[[], Any]) -> Steps:
        world = self._rules.world
        try:
            return (yield self._call(function))
        except TimeoutError:
            raise RunError(
                f"The environment {world.name}'s {method} ({world.file.path}) has timed out, after "
                f"reward_worker_timeout_seconds={world.seconds:g}."
            ) from None

    def _call(self, function: Callable[[], Any]) -> Call:
        return Call(function, self._seat.host, thread=self, seconds=self._rules.world.seconds)

    def _add_reward(self, reward: float) -> None:
        so_far = self.episode.environment_reward
        if not math.isnan(reward):
            self.episode.environment_reward = reward if math.isnan(so_far) else so_far + reward


def _call(name: str, arguments: dict[str, Any] | None, number: int, given_id: str = "") -> dict[str, Any]:
    """Gives a call in OpenAI's form. Some templates insist on an id of nine letters or digits."""
    return {
        "type": "function",
        "id": given_id or f"call{number:05d}",
        "function": {"name": name, "arguments": arguments},
    }


def _rendered(what: str, encode: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return encode(*arguments)
    except ValueError as error:
        raise InputError(f"Cannot render an episode's {what}: {str(error).rstrip('.')}.") from None
