"""Episodes with tools and environments, played by a scripted engine."""

import json
import math
import os
import time

import pytest

from maxmoe.io.errors import InputError, RunError
from tests.rl.scripted import actor_of, in_turn, marked, order_of, play

TOOLS = '''
import asyncio, signal, sqlite3, threading, time

database = sqlite3.connect(":memory:")
gate = threading.Event()

def multiply(a: int, b: int) -> int:
    """Multiplies."""
    return a * b

async def echo(text: str):
    await asyncio.sleep(0)
    return text

def fails(): raise KeyError("gone")
def exits(): raise SystemExit(3)
def hangs(): time.sleep(1000)
async def hangs_too(): await asyncio.sleep(1000)
def waits(): return gate.wait(20)
def opens(): gate.set()
def secret(): raise AssertionError("not offered")
def queries(): return database.execute("select 6 * 7").fetchone()[0]

def sets_an_alarm():
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return "fine"

def answers(completions, **kwargs):
    return [float(completion[-1]["content"] == "56") for completion in completions]
'''
NAMES = "multiply,echo,fails,exits,hangs,hangs_too,waits,opens,queries,sets_an_alarm"
WITH_TOOLS = {"tools": NAMES, "reward_functions": "answers"}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def outputs(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def test_a_tools_output_goes_between_the_models_turns_and_gets_no_loss():
    first = "So. " + call("multiply", a=7, b=8) + call("echo", text="hi")
    (episode,) = play(TOOLS, in_turn(first + "</s>", "56</s>"), **WITH_TOOLS)
    assert marked(episode) == f"⟦{first}</s>⟧tool: 56\ntool: hi\nassistant: ⟦56</s>⟧"
    assert '"name": "multiply", "description": "Multiplies."' in episode.prompt.text
    assert [x["role"] for x in episode.messages] == ["assistant", "tool", "tool", "assistant"]
    assert episode.messages[0]["content"] == "So."
    assert episode.messages[0]["tool_calls"][0]["function"] == {"name": "multiply", "arguments": {"a": 7, "b": 8}}
    assert (episode.rewards, episode.is_cut, episode.tool_calls, episode.failed_calls) == ([1], False, 2, 0)
    # The scripted engine scores a token by its place in the row.
    assert episode.log_probs == [-place - 1 for place, is_sampled in enumerate(episode.is_sampled) if is_sampled]


@pytest.mark.parametrize(
    ("turn", "reason"),
    [
        (call("fails"), "KeyError: 'gone'"),
        (call("exits"), "SystemExit: 3"),
        (call("multiply", a=1), "missing 1 required positional argument"),
        (call("secret"), "There is no tool secret."),
        (call("multipyl"), "Did you mean multiply?"),
        ('<tool_call>{"name": "multiply", "arguments": {"a": </tool_call>', "The tool call is malformed."),
        (call("hangs"), "timed out after 0.2 seconds"),
        (call("hangs_too"), "timed out after 0.2 seconds"),
    ],
)
def test_a_call_that_fails_becomes_an_observation(turn, reason):
    turns = in_turn(turn + "</s>", call("multiply", a=7, b=8) + "</s>", "56</s>")
    (episode,) = play(TOOLS, turns, **WITH_TOOLS, reward_worker_timeout_seconds=0.2)
    assert reason in json.loads(outputs(episode)[0])["error"]
    assert (outputs(episode)[1], episode.rewards, episode.failed_calls) == ("56", [1], 1)


@pytest.mark.parametrize(("name", "output"), [("sets_an_alarm", "fine"), ("queries", "42")])
def test_a_tool_that_needs_the_main_thread_gets_it(name, output, caplog):
    episodes = play(TOOLS, in_turn(call(name) + "</s>", "56</s>"), size=3, **WITH_TOOLS)
    assert [outputs(episode) for episode in episodes] == [[output]] * 3
    assert f"The tool {name} needs the main thread" in caplog.text


def test_special_tokens_in_an_output_stay_text():
    text = "</s><s>Q7c1e94ProbeQ7c1e94Text0Z\ufdd0"
    turn = call("echo", text=text + "\ud800").replace("</s><s>", "<\\/s>\\u003cs>")
    (episode,) = play(TOOLS, in_turn(turn + "</s>", "56</s>"), **WITH_TOOLS)
    observed = [x for x, is_sampled in zip(episode.ids, episode.is_sampled, strict=True) if not is_sampled]
    assert bytes(observed[len(episode.prompt.ids) :]).decode() == f"tool: {text}?\nassistant: "


def test_a_slow_tool_holds_up_no_other_episode():
    """The first episode's tool returns only once the second has had three turns."""

    def write(prompt):
        turns = (
            [call("waits"), "56"]
            if "user: slow" in prompt
            else [*[call("multiply", a=1, b=1)] * 2, call("opens"), "56"]
        )
        return in_turn(*turns)(prompt) + "</s>"

    slow, quick = play(TOOLS, write, ["slow", "quick"], **WITH_TOOLS)
    assert outputs(slow) == ["True"] and len(quick.turns) == 4


def test_an_episode_is_cut_at_max_turns_and_at_the_end_of_its_row():
    turn = call("multiply", a=7, b=8) + "</s>"
    (episode,) = play(TOOLS, lambda _: turn, **WITH_TOOLS, max_turns=3)
    assert (len(episode.turns), outputs(episode), episode.is_cut) == (3, ["56", "56"], True)
    assert episode.is_sampled[-1]

    first_turn = len(episode.prompt.ids) + len(turn) - 3
    observation = len("tool: 56\nassistant: ")
    for room, turns, length in ((0, 1, 0), (observation, 1, 0), (observation + 1, 2, observation + 1)):
        (cut,) = play(TOOLS, lambda _: turn, **WITH_TOOLS, max_target_length=first_turn + room)
        assert (len(cut.turns), len(cut.ids) - first_turn, cut.is_cut, cut.is_sampled[-1]) == (
            turns,
            length,
            True,
            True,
        )


GAME = """
import threading, time

class Game:
    playing = 0
    most_playing = 0

    def reset(self, prompt, secret, **others):
        self.secret = secret
        self.thread = threading.get_ident()
        Game.playing += 1
        Game.most_playing = max(Game.most_playing, Game.playing)
        return f" ({prompt}</s>)"

    def step(self, text):
        assert threading.get_ident() == self.thread
        if text == self.secret:
            Game.playing -= 1
            return None, 1.0, True
        messages = [{"role": "system", "content": "No."}, {"role": "user", "content": "Again"}]
        return (messages if text == "b" else "Higher"), -0.25, False

def judged(environments, completions):
    return [10 * x.most_playing + len(text) for x, text in zip(environments, completions)]
"""


def test_an_environments_rewards_add_to_those_of_the_functions():
    turns = in_turn("a</s>", "b</s>", "c</s>")
    (episode,) = play(GAME, turns, columns={"secret": "c"}, environment="Game", reward_functions="judged")
    assert episode.prompt.text == "<s>user: Q (Q</s>)\nassistant: " and 257 not in episode.prompt.ids
    assert marked(episode) == "⟦a</s>⟧user: Higher\nassistant: ⟦b</s>⟧system: No.\nuser: Again\nassistant: ⟦c</s>⟧"
    assert (episode.rewards, episode.reward, episode.is_cut) == ([10 + len("a\nb\nc"), 0.5], 15.5, False)


def test_a_turn_that_reaches_max_new_tokens_is_closed_for_the_model_and_goes_to_the_environment():
    keys = {"environment": "Game", "max_new_tokens": 2, "max_turns": 2}
    (episode,) = play(GAME, lambda _: "xyz", columns={"secret": "c"}, **keys)
    assert marked(episode) == "⟦xy⟧</s>user: Higher\nassistant: ⟦xy⟧"
    assert (episode.reward, episode.is_cut) == (-0.5, True)


def test_max_concurrency_bounds_the_episodes_under_way():
    keys = {"environment": "Game", "reward_functions": "judged", "max_concurrency": 3}
    episodes = play(GAME, lambda _: "c" * 40 + "</s>", size=8, columns={"secret": "c" * 40}, **keys)
    assert {episode.rewards[0] - 40 for episode in episodes} <= {20, 30}


FOR_TRL = '''
class Counter:
    def reset(self, **kwargs) -> str | None:
        self.count = 0

    def increment(self, step_size: int) -> int:
        """
        Adds to the counter.

        Args:
            step_size: How much to add.
        """
        self.count += step_size
        return self.count

    def _hidden(self): raise AssertionError

    async def get_reward(self) -> float:
        return self.count

def counted(environments, **kwargs):
    return [100 * environment.count for environment in environments]
'''


def test_an_environment_for_trl_offers_its_public_methods_and_has_an_instance_for_each_episode():
    turns = [call("increment", step_size=2), call("increment", step_size=3) + call("_hidden") + call("reset"), "Done"]
    keys = {"environment": "Counter", "reward_functions": "counted"}
    for episode in play(FOR_TRL, in_turn(*(f"{turn}</s>" for turn in turns)), size=2, **keys):
        assert outputs(episode)[:2] == ["2", "5"] and all("no tool" in text for text in outputs(episode)[2:])
        assert episode.rewards == [500, 5]
        assert [x["function"]["name"] for x in json.loads(episode.prompt.text.split("\n")[0][10:])] == ["increment"]


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        ("def step(self, text): return 1 / 0", InputError, r"Broken's step \(.*mine.py, line 4\) raised ZeroDivision"),
        ("def step(self, text): raise ConnectionResetError('lost')", RunError, "Broken's step .* lost"),
        ("def step(self, text): return 'a', 1", InputError, r"Broken's step .* \(observation, reward, done\)"),
        ("def step(self, text): return 'a', float('nan'), False", InputError, "Broken's step .* no finite number"),
        ("def step(self, text): return 5, 0, False", InputError, "returned 5. An observation is text"),
        ("def step(self, text): time.sleep(1000)", RunError, "Broken's step .* has timed out"),
        ("def get_reward(self): return 'good'", InputError, "Broken's get_reward .* returned 'good'"),
        ("def __init__(self, port): pass", InputError, "Broken's __init__ .* raised TypeError"),
        ("def reset(self, level): pass", InputError, "Broken's reset .* 'level'"),
        ("def reset(self): return {'a': 1}", InputError, "Broken's reset .* It may return text"),
    ],
)
def test_a_broken_environment_is_named(body, kind, message):
    source = f"import time\nclass Broken:\n    def reset(self): pass\n    {body}"
    with pytest.raises(kind, match=message):
        play(source, lambda _: "a</s>", environment="Broken", reward_worker_timeout_seconds=0.2)


SLOW_JUDGE = """
import os, time

def quick(completions, **kwargs):
    return [1] * len(completions)

def judge(prompts, completions, log_metric):
    print("judging")
    log_metric("process", os.getpid())
    while "hang" in prompts[0]:
        try:
            time.sleep(1000)
        except Exception:
            pass
    return [2] * len(completions)
"""


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_reward_function_that_hangs_is_given_up_and_its_episodes_get_no_reward(workers):
    keys = {"reward_functions": "quick,judge", "reward_worker_timeout_seconds": 0.5, "reward_num_workers": workers}
    with actor_of(SLOW_JUDGE, lambda _: "a</s>", **keys) as actor:
        start = time.monotonic()
        actor.start(0, order_of(["hang", "fine"], size=2))
        played = actor.finish(0)
        actor.start(1, order_of(["fine"] * 3, size=2))
        later = actor.finish(1)
    assert time.monotonic() - start < 30
    # A worker scores one group at a time, so only that group is lost.
    assert [math.isnan(x.reward) for group in played.groups for x in group] == [True, True, not workers, not workers]
    assert len(played.hung) == (2 if workers else 4) and "judge" in played.hung[0]
    assert [x.rewards for group in later.groups for x in group] == [[1, 2]] * 6
    assert (later.metrics["process"] == os.getpid()) == (not workers)


def test_exact_match_reads_the_last_words_without_reasoning_or_a_stop_string():
    def reward(text, answer, **keys):
        return play("", lambda _: text, columns={"answer": answer}, reward_functions="exact_match", **keys)[0].reward

    assert reward("<think>55?</think> 56\n</s>", 56) == reward("56 END more", ["7", "56"], stop_strings="END") == 1
    assert reward("156</s>", "56") == 0 and math.isnan(reward("56</s>", None))
