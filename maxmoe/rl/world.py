"""The user's tools and environment, as one episode meets them. All results are JSON, so that hosts can share them."""

import copy
import inspect
import json
import logging
import math
import re
import threading
from collections.abc import Callable
from typing import Any

from maxmoe.config.sections.episodes import EpisodeConfig
from maxmoe.data.encoding.prompts import Prompt
from maxmoe.data.records.conversations import Message, messages_in, text_of
from maxmoe.io.errors import InputError, did_you_mean
from maxmoe.rl.calls import NeedsMainThread
from maxmoe.rl.rewards import fault_of_reward, shown
from maxmoe.rl.tool_schemas import tool_schema
from maxmoe.rl.user_code import USER_ERRORS, UserFiles, awaited

logger = logging.getLogger(__name__)

_NOT_TOOLS = ("reset", "get_reward")
# Python says the first of a tool that sets a signal's handler, and sqlite3 the second of a connection from its import.
_WRONG_THREAD = re.compile("only works in main thread|only be used in that same thread")


def error_text(reason: str) -> str:
    """Gives the observation of a call that has failed."""
    return json.dumps({"error": reason}, ensure_ascii=False)


class World:
    """The tools and the kind of environment that a config names. Making one runs their files."""

    def __init__(self, config: EpisodeConfig, files: UserFiles) -> None:
        self.name = config.environment
        self.seconds = config.reward_worker_timeout_seconds
        self.main_thread = threading.current_thread()
        self.main_thread_tools: set[str] = set()
        self.functions = {
            name: files.open(config.tools_path, "tools_path").find(name, "tools") for name in config.tools
        }
        self.schemas = [tool_schema(name, function) for name, function in self.functions.items()]
        self.methods: list[str] = []
        self.has_step = False
        self.has_reward = False
        if self.name:
            self.file = files.open(config.environment_path, "environment_path")
            self.factory = self.file.find(self.name, "environment", "class")
            self._read_class(self.factory if inspect.isclass(self.factory) else type(self.new_environment()))

    def _read_class(self, kind: type) -> None:
        """As in TRL, an environment with no `step` offers its public methods as tools."""
        methods = dict(inspect.getmembers(kind, inspect.isfunction))
        if "reset" not in methods:
            raise InputError(f"The environment {self.name} ({self.file.path}) has no method reset.")
        parameters = inspect.signature(methods["reset"]).parameters
        takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        self.reset_columns = None if takes_all else set(parameters)
        self.has_step = "step" in methods
        self.has_reward = "get_reward" in methods
        self.methods = [] if self.has_step else [x for x in methods if not x.startswith("_") and x not in _NOT_TOOLS]
        for name in self.methods:
            if name in self.functions:
                raise InputError(f"The environment {self.name} and tools both have a tool {name}.")
            is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
            self.schemas.append(tool_schema(name, methods[name], is_method=not is_static))

    def new_environment(self) -> Any:
        return self.guarded("__init__", self.factory)

    def guarded(self, method: str, action: Callable[[], Any]) -> Any:
        """Runs a method of the environment, and names it if it raises."""
        try:
            return awaited(action(), self.seconds)
        except USER_ERRORS as error:
            raise self.file.failure(f"The environment {self.name}'s {method}", error) from None


class Visit:
    """One episode's use of a `World`, with its own instance of the environment.

    A method of the environment that fails, or returns what it must not, raises InputError or RunError.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self.environment: Any = None

    def reset(self, prompt: Prompt) -> str:
        """Makes the environment, and gives the text that it adds to the prompt."""
        self.environment = self._world.new_environment()
        record = prompt.columns | (prompt.stored or {})
        taken = self._world.reset_columns
        columns = copy.deepcopy({name: x for name, x in record.items() if taken is None or name in taken})
        addition = self._world.guarded("reset", lambda: self.environment.reset(**columns))
        try:
            return text_of(addition)
        except ValueError:
            raise self._wrong("reset", addition, "It may return text to add to the prompt, or None.") from None

    def step(self, text: str) -> tuple[list[Message], float, bool]:
        """Gives the environment a turn of the model. It returns the replies, the reward and whether it is done."""
        result = self._world.guarded("step", lambda: self.environment.step(text))
        if not isinstance(result, tuple | list) or len(result) != 3 or result[2] not in (True, False):
            raise self._wrong("step", result, "It must return (observation, reward, done).")
        observation, reward, is_done = result
        replies = [] if is_done and not observation else self._replies(observation)
        return replies, self._reward("step", reward), bool(is_done)

    def _replies(self, observation: Any) -> list[Message]:
        if isinstance(observation, str):
            return [{"role": "user", "content": observation}]
        try:
            replies = messages_in([observation] if isinstance(observation, dict) else observation, "observation")
            if replies[-1]["role"] != "assistant":
                return json.loads(json.dumps(replies, default=str))
        except ValueError:
            pass
        raise self._wrong("step", observation, "An observation is text, or messages for the assistant to answer.")

    def final_reward(self) -> float:
        return self._reward("get_reward", self._world.guarded("get_reward", self.environment.get_reward))

    def _reward(self, method: str, reward: Any) -> float:
        if reward is not None and (fault := fault_of_reward(reward)):
            raise self._wrong(method, reward, fault)
        return math.nan if reward is None else float(reward)

    def _wrong(self, method: str, value: Any, rule: str) -> InputError:
        world = self._world
        return InputError(
            f"The environment {world.name}'s {method} ({world.file.path}) returned {shown(value)}. {rule}"
        )

    def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        """Gives a tool's output as text, or what has gone wrong. Only the tools that were offered can be called."""
        world = self._world
        is_in_main_thread = threading.current_thread() is world.main_thread
        if name not in world.functions and name not in world.methods:
            return error_text(f"There is no tool {name}.{did_you_mean(name, [*world.functions, *world.methods])}")
        if name in world.main_thread_tools and not is_in_main_thread:
            raise NeedsMainThread
        try:
            function = world.functions.get(name) or getattr(self.environment, name)
            output = awaited(function(**copy.deepcopy(arguments)), world.seconds)
            text = _text_of_output(output)
        except USER_ERRORS as error:
            text = error_text(f"{type(error).__name__}: {error}")
        # A tool may also have caught that error, and returned it.
        if not is_in_main_thread and _WRONG_THREAD.search(text):
            if name not in world.main_thread_tools:
                logger.warning("The tool %s needs the main thread, so generation waits for each of its calls.", name)
            world.main_thread_tools.add(name)
            raise NeedsMainThread
        return text


def _text_of_output(output: Any) -> str:
    """Spells an output as TRL does, which also takes a list of parts of text."""
    is_in_parts = isinstance(output, list) and output and all(isinstance(x, dict) and "text" in x for x in output)
    return "".join(str(part["text"]) for part in output) if is_in_parts else str(output)
