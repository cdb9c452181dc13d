"""`serve`, as a process that the `openai` package and lm-eval talk to."""

import contextlib
import http.client
import json
import random
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.generation.server.app import MOST_BODY_BYTES
from tests.support import FEWEST_WEIGHTS, SMALL, arguments, start_command

# The openai package calls its own method for /v1/completions deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

TEMPLATE = (
    "{% if tools %}Call with <tool_call>: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {{ '<think>' if thinks }}{% endif %}"
)
KEYS = SMALL | FEWEST_WEIGHTS | {"max_target_length": 256, "max_num_batched_tokens": 16, "max_cache_tokens": 512}
KEYS |= {"chat_template": TEMPLATE, "vocab_size": 258}
KEY = "a-secret"
HELLO = [{"role": "user", "content": "Hello"}]


@contextlib.contextmanager
def serving(environment=None, **keys):
    process = start_command("serve", "base.yml", *arguments(KEYS | {"serve_port": 0} | keys), environment=environment)
    try:
        line = next((line for line in process.stdout if line.startswith("Serving")), None)
        assert line, process.stderr.read()
        process.port = int(re.search(r"127\.0\.0\.1:(\d+)", line)[1])
        process.client = openai.OpenAI(base_url=f"http://127.0.0.1:{process.port}/v1", api_key=KEY, max_retries=0)
        yield process
    finally:
        process.kill()
        errors = process.communicate()[1]
    assert "Traceback" not in errors


@pytest.fixture(scope="module")
def server():
    with serving(serve_api_key=KEY) as process:
        yield process


@pytest.fixture(scope="module")
def sampler():
    return maxmoe.Sampler(maxmoe.load_config(**KEYS))


def send(server, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    content = body if body is None or isinstance(body, bytes) else json.dumps(body)
    connection.request("GET" if body is None else "POST", path, content, {"Authorization": f"Bearer {KEY}"} | headers)
    return connection


def ask(*given, **headers):
    with contextlib.closing(send(*given, **headers)) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def text_of(ids):
    return bytes(x for x in ids if x < 256).decode(errors="replace")


def wait_until_idle(server):
    for _ in range(200):
        if (status := ask(server, "/health")[1]) == {"status": "ok", "running": 0, "waiting": 0, "pages_in_use": 0}:
            return
        time.sleep(0.05)
    raise AssertionError(status)


def test_a_chat_gets_the_samplers_text_whole_and_as_a_stream(server, sampler):
    prompt = [*b"user: Hello", 257, *b"assistant: "]
    (ids,), (scores,) = sampler.generate([prompt], 30, logprobs=True)
    asked = {"model": server.client.models.list().data[0].id, "messages": HELLO, "max_completion_tokens": 30}
    answer = server.client.chat.completions.create(**asked, logprobs=True, top_logprobs=3)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (text_of(ids), "length")
    assert (
        [x.logprob for x in choice.logprobs.content]
        == [x.top_logprobs[0].logprob for x in choice.logprobs.content]
        == scores
    )

    *chunks, last = server.client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text_of(ids)
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), 30)
    assert last.usage.prompt_tokens_details.cached_tokens == 16


def test_choices_differ_and_a_seed_repeats_them(server, sampler):
    answer = server.client.completions.create(model="any", prompt=["ab", "c"], n=2, seed=5, temperature=1.5, top_p=0.9)
    expected = sampler.generate([[256, 97, 98]] * 2 + [[256, 99]] * 2, 16, temperature=1.5, top_p=0.9, seed=5)
    assert [choice.text for choice in answer.choices] == [text_of(ids) for ids in expected]
    assert len({choice.text for choice in answer.choices}) == 4 and answer.usage.prompt_tokens == 5


def test_no_part_of_a_stop_string_is_sent(server):
    asked = {"model": "any", "prompt": "a", "max_tokens": 60, "temperature": 1, "seed": 0}
    asked["logit_bias"] = dict.fromkeys(map(str, "abé".encode()), 100)
    whole = server.client.completions.create(**asked).choices[0].text
    stop = whole[12:16]
    chunks = [chunk.choices[0] for chunk in server.client.completions.create(**asked, stop=stop, stream=True)]
    assert ("".join(x.text for x in chunks), chunks[-1].finish_reason) == (whole.partition(stop)[0], "stop")
    wait_until_idle(server)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"best_of": 2}, "best_of"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"reasoning_effort": "low"}, "chat_template_kwargs"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 250}, "messages"),
        ({"logit_bias": {"258": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 129}, "n"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "a" * 300}]}, "messages"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, None),
        ({"messages": [{"role": "robot", "content": "a"}]}, None),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]}, None),
        ({"tools": [{"type": "web_search"}]}, None),
        (b"[" * 100_000, None),
        (b"\xff", None),
        (b" " * (MOST_BODY_BYTES + 1), None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_openais_error(server, fields, param):
    status, body = ask(
        server, "/v1/chat/completions", fields if isinstance(fields, bytes) else {"messages": HELLO} | fields
    )
    assert (status, body["error"]["type"], body["error"]["param"]) == (400, "invalid_request_error", param)


def test_only_health_is_open_without_the_key(server):
    paths = [("/health", None), ("/v1/models", None), ("/v1/completions", {"prompt": "a"}), ("/v2", None)]
    assert [ask(server, *path, Authorization="Bearer é")[0] for path in paths] == [200, 401, 401, 404]


def test_a_full_queue_turns_a_request_away_and_a_hang_up_empties_it(server):
    filling = {"prompt": [[number] for number in range(32)], "n": 128, "max_tokens": 250, "logit_bias": {"257": -100}}
    with contextlib.closing(send(server, "/v1/completions", filling)):
        while ask(server, "/health")[1]["waiting"] < 4000:
            time.sleep(0.01)
        assert ask(server, "/v1/completions", filling)[0] == 429
    wait_until_idle(server)


def test_among_2000_requests_of_which_a_fifth_are_bad_or_cut_off_each_good_one_is_as_it_is_alone(server, sampler):
    generator = random.Random(0)
    cases = [
        ([256, *generator.choices(b"ab", k=generator.randrange(60))], generator.randrange(1, 12), x) for x in range(100)
    ]
    expected = [
        sampler.generate([prompt], count, temperature=seed % 2, seed=seed, logprobs=True)
        for prompt, count, seed in cases
    ]

    def one_request(number):
        prompt, count, seed = cases[number * 7 % 100]
        body = {"prompt": prompt, "max_tokens": count, "seed": seed, "temperature": seed % 2, "logprobs": 0}
        if number // 100 % 10 == number % 10:
            assert ask(server, "/v1/completions", body | {"prompt": [*prompt, 258]})[0] == 400
        elif number // 100 % 10 == (number + 1) % 10:
            with contextlib.closing(
                send(server, "/v1/completions", body | {"max_tokens": 190, "stream": number % 3 > 0})
            ) as x:
                number % 3 == 1 and x.getresponse().close()
        else:
            (choice,) = ask(server, "/v1/completions", body)[1]["choices"]
            (ids,), (scores,) = expected[seed]
            assert (choice["text"], choice["logprobs"]["token_logprobs"]) == (text_of(ids), scores)

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(one_request, range(2000)))
    wait_until_idle(server)


def test_lm_evals_client_scores_the_server_as_evaluate_does(server, monkeypatch):
    import lm_eval
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    from tests.evaluation.test_tasks import write_task

    class OverBytes(LocalCompletionsAPI):
        """The client's own tokenizers need transformers."""

        eos_string = "</s>"

        def tok_encode(self, text, **_):
            return [256, *text.encode()]

    records = [{"q": "The cat sat on the mat" * count, "a": "abc"[:count]} for count in (1, 2, 3)]
    metrics = [{"metric": "perplexity"}, {"metric": "acc"}]
    write_task("next", records, output_type="loglikelihood", doc_to_text="q", doc_to_target="a", metric_list=metrics)
    keys = KEYS | {"eval_tasks": "next", "eval_task_path": "tasks", "report_file": "report.json"}
    assert cli.run(["evaluate", "base.yml", *arguments(keys)]) == 0
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    client = OverBytes(f"http://127.0.0.1:{server.port}/v1/completions", None, model="any", batch_size=2)
    client.tokenizer, client.tokenizer_backend, client.tokenized_requests = object(), "huggingface", True
    found = lm_eval.simple_evaluate(
        client,
        tasks=["next"],
        task_manager=TaskManager(include_path="tasks", include_defaults=False),
        bootstrap_iters=0,
    )
    expected = json.loads(Path("report.json").read_text())["tasks"]["next"]
    for metric in ("perplexity,none", "acc,none"):
        assert found["results"]["next"][metric] == pytest.approx(expected[metric], rel=1e-4)


def test_on_two_hosts_it_answers_alike_and_sigterm_lets_a_running_request_end(sampler):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{probe.getsockname()[1]}", "JAX_NUM_PROCESSES": "2"}
    keys = {"cpu_devices": 1, "max_num_batched_tokens": 4}
    second = start_command("serve", "base.yml", *arguments(KEYS | keys), environment=cluster | {"JAX_PROCESS_ID": "1"})
    try:
        with serving(cluster | {"JAX_PROCESS_ID": "0"}, **keys) as first:
            assert ask(first, "/v1/models", Host="example.com")[0] == 403
            chunks = first.client.completions.create(model="any", prompt=["a", "b"], max_tokens=200, stream=True)
            texts = [next(chunks).choices[0].text, ""]
            first.send_signal(signal.SIGTERM)
            for chunk in chunks:
                texts[chunk.choices[0].index] += chunk.choices[0].text
            assert texts == [text_of(ids) for ids in sampler.generate([[256, 97], [256, 98]], 200)]
            assert (first.wait(60), second.wait(60)) == (143, 0)
    finally:
        second.kill()
        second.communicate()


def test_another_host_needs_a_key_and_a_taken_port_is_named_and_the_key_is_in_no_message(server, capsys):
    assert cli.run(["serve", "base.yml", *arguments(KEYS), "serve_host=0.0.0.0"]) == 2
    assert "Set serve_api_key" in capsys.readouterr().err
    assert cli.run(["serve", "base.yml", *arguments(KEYS), f"serve_port={server.port}", f"serve_api_key={KEY}"]) == 2
    assert cli.run(["serve", "base.yml", "serve_api_key", KEY]) == 2
    assert cli.run(["serve", "base.yml", f"serve_api_key={KEY} é"]) == 2
    output = capsys.readouterr()
    assert "Cannot listen" in output.err and KEY not in output.out + output.err
    assert KEY not in maxmoe.load_config(serve_api_key=KEY).to_yaml() + repr(maxmoe.load_config(serve_api_key=KEY))
