"""Calling the user's reward functions, and the advantages."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxmoe.config.defaults import base_config
from maxmoe.data.encoding.prompts import Prompt
from maxmoe.io.errors import InputError, RunError
from maxmoe.rl.reward_arguments import Sample, TrainerState
from maxmoe.rl.rewards import RewardFunctions, advantages
from maxmoe.rl.user_code import UserFiles

QUESTION = [{"role": "user", "content": "Q?"}]
PLAIN = [
    Sample(Prompt(None, "P", {"answer": "a", "level": 1}), "a", [97, 257], True),
    Sample(Prompt(None, "Q", {"answer": "c"}), "b", [98], False),
]
CHAT = [
    Sample(Prompt(None, "user: Q?", {"answer": "a"}, QUESTION), text, [1] * len(text), True) for text in ("", "ab", "b")
]


def functions(source, names="f", **keys):
    Path("my rewards.py").write_text(source, "utf-8-sig", newline="\r\n")
    config = base_config().replace(reward_functions_path="my rewards.py", reward_functions=names, **keys)
    return RewardFunctions(config.episodes, UserFiles())


def scores(source, names="f", samples=PLAIN, **keys):
    return functions(source, names, **keys)(samples, [], TrainerState(7, 9, 0.5, 1, True))[0].T.tolist()


def test_a_function_gets_the_columns_that_it_takes():
    source = """
import numpy
def exact(prompts, completions, answer): return [x == y for x, y in zip(completions, answer)]
def spoils(prompts, completions, answer): completions.clear(), answer.clear(); return numpy.float32([-1, 2])
def every(prompts, completions, **columns): return [len(columns), columns["level"][1] is None]
def finished(prompts, completions, ended): return ended
"""
    assert scores(source, "spoils,exact,every,finished") == [[-1, 2], [1, 0], [2, 1], [1, 0]]


@pytest.mark.parametrize(
    "parameters", ["completions, answer, **others", "completions, prompts, answer", "*, prompts, completions, answer"]
)
def test_a_function_that_is_written_for_keywords_gets_each_list_by_its_name(parameters):
    assert scores(f"def f({parameters}): return [x == y for x, y in zip(completions, answer)]") == [[1, 0]]
    assert scores(f"def f({parameters}): return [ord(x) for x in completions]") == [[97, 98]]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(completion_ids, **kwargs): return [len(x) for x in completion_ids]", [2, 1]),
        ("def f(prompts, completion_ids, **kwargs): return [x[0] for x in completion_ids]", [97, 98]),
        ("def f(prompts, answer, **kwargs): return [ord(x) for x in answer]", [97, 99]),
        ("def f(asked, answer): return [ord(x) for x in answer]", [97, 98]),
        ("def f(*lists): return [ord(x) for x in lists[1]]", [97, 98]),
        ("def f(**kwargs): return [kwargs['trainer_state'].global_step, len(kwargs['completion_ids'])]", [7, 2]),
        ("def f(*args, **kwargs): return (lambda completions, **_: map(ord, completions))(*args, **kwargs)", [97, 98]),
        ("def f(completions, level, weight=3, **_): return [x and x * weight for x in level]", [3, np.nan]),
        ("async def f(completions, **kwargs): return [len(x) for x in completions]", [1, 1]),
        ("class F:\n  async def __call__(self, completion_ids, **_): return [1, None]\nf = F()", [1, np.nan]),
        ("import functools\nf = functools.partial(lambda k, completions, **_: [k, k], 4)", [4, 4]),
        (
            "import functools\n@functools.wraps(lambda prompts, completions, **_: 0)\n"
            "def f(**kwargs): return [ord(x) for x in kwargs['completions']]",
            [97, 98],
        ),
    ],
)
def test_a_function_in_any_of_trls_styles_gets_what_it_names(source, expected):
    np.testing.assert_array_equal(scores(source), [expected])


def test_async_functions_run_together_and_on_one_loop():
    source = """
import asyncio
asked, answered = asyncio.Queue(), asyncio.Queue()
async def f(completions, **_): await asked.put(2); return [await asyncio.wait_for(answered.get(), 5)] * 2
async def g(completions, **_): await answered.put(await asked.get() + 1); return [0, 0]
"""
    score = functions(source, "f,g")
    assert [score(PLAIN, [], None)[0][0, 0] for _ in range(2)] == [3, 3]
    with pytest.raises(InputError, match=r"line 1\) raised SystemExit"):
        scores("async def f(**_): raise SystemExit")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("len(completion[0]['content'])", [0, 2, 1]),
        ("len(completion[-1].get('content'))", [0, 2, 1]),
        ("sum(message['role'] == 'user' for message in prompt + completion)", [1, 1, 1]),
        ("len(prompt[-1:][0]['content'])", [2, 2, 2]),
        ("len(completion[0]['content']) if 'content' in completion[0] else -1", [0, 2, 1]),
        # These read text, as the rest do.
        ("'a' in completion", [0, 1, 0]),
        ("sum(character in 'a?' for character in prompt + completion)", [1, 2, 1]),
        ("ord(completion[0])", [-5, 97, 98]),
        ("len(completion if isinstance(completion, str) else completion[0]['content'])", [0, 2, 1]),
        ("len(pickle.loads(pickle.dumps(prompt))) + len(json.dumps(completion[:1]))", [10, 11, 11]),
    ],
)
def test_a_function_gets_messages_if_it_reads_them_even_when_it_hides_its_errors(expression, expected):
    source = f"""
import json, pickle
def one(prompt, completion):
    try:
        return {expression}
    except:
        return -5
def f(prompts, completions, **kwargs): return [one(*pair) for pair in zip(prompts, completions)]
"""
    assert scores(source, samples=CHAT) == [expected]


def test_each_function_gets_its_own_form_and_the_key_gives_messages_to_all():
    source = """
def text(prompts, completions): return [len(x) for x in completions]
def declared(completions: list[list[dict]], **_): return [isinstance(x, list) for x in completions]
def passes_on(prompts, completions): return [len([{"role": "system"}] + x) for x in prompts]
"""
    assert scores(source, "text,declared", CHAT) == [[0, 2, 1], [1, 1, 1]]
    with pytest.raises(InputError, match=r"passes_on .* set reward_functions_take_messages=true"):
        scores(source, "passes_on", CHAT)
    assert scores(source, "passes_on", CHAT, reward_functions_take_messages=True) == [[2, 2, 2]]


def test_a_column_is_looked_for_until_it_is_found():
    score = functions("def f(prompts, completions, solution, hint=None): return [x is None for x in solution]")
    rounds = iter([["level"], ["solution"], ["never read"]])
    columns = score.find_columns(rounds, "a.jsonl")
    assert columns == ["level", "solution"] and next(rounds) == ["never read"]
    assert score(PLAIN, columns, None)[0].tolist() == [[1], [1]]
    with pytest.raises(InputError, match=r"f takes solution, and no record of a\.jsonl .* Did you mean solutions"):
        score.find_columns([["level"], ["solutions"]], "a.jsonl")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [1 / 0]", r"f \(.*my rewards.py, line 2\) raised ZeroDivisionError"),
        ("return columns['anwser']", "raised KeyError: 'anwser'. The records' other columns are: answer, level"),
        ("raise SystemExit(0)", "raised SystemExit"),
        ("return [0, float('nan')]", "f returned nan for the completion 'b'. That is no finite number"),
        ("return [1e38, 0]", r"f returned 1e\+38 .* must lie between -1e\+30 and 1e\+30"),
        ("return [-(10**400), 0]", "f returned -1000.* must lie between"),
        ("return [10**5000, 0]", "f returned a huge int .* must lie between"),
        ("return (1 / x for x in [1, 0])", "raised ZeroDivisionError"),
        ("return None", "f returned None, and not a list"),
        ("return ['1', '2']", "f returned '1'"),
        ("return [1]", "f returned 1 rewards for 2 texts"),
        ("return 1.0", "not a list of numbers"),
    ],
)
def test_a_function_that_fails_is_named(body, message):
    with pytest.raises(InputError, match=message):
        scores(f"def f(prompts, completions, **columns):\n    {body}")


def test_a_fault_that_may_pass_asks_for_a_restart():
    with pytest.raises(RunError, match="The reward function f"):
        scores("def f(prompts, completions): raise ConnectionResetError(104, 'reset')")


@pytest.mark.parametrize(
    ("source", "message"),
    [("def ff(): pass", "has no function f"), ("def f(:", "SyntaxError"), ("\nimport nothing_such", "line 2")],
)
def test_a_bad_file_is_named(source, message):
    with pytest.raises(InputError, match=message):
        scores(source)


@given(st.floats(-1e30, 1e30), st.integers(2, 9))
def test_a_group_of_equal_rewards_has_no_advantage(reward, size):
    found = advantages(np.array([[reward] * size, np.arange(size)]))
    assert found[0].tolist() == [0] * size
    spread = np.sqrt(size * (size + 1) / 12)
    np.testing.assert_allclose(found[1], (np.arange(size) - (size - 1) / 2) / (spread + 1e-4))


def test_advantages_that_are_not_scaled_are_the_distances_from_the_groups_mean():
    assert advantages(np.array([[1, 4, np.nan], [2, 2, 2]]), "none").tolist() == [[-1.5, 1.5, 0], [0, 0, 0]]
