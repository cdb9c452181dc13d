"""The server's routes with the `openai` package, over a worker that writes given answers."""

import json
import socket
import threading
from types import SimpleNamespace

import openai
import pytest
import uvicorn

import maxmoe
from maxmoe.generation.engine.request import Scored
from maxmoe.generation.sampler import Sampler
from maxmoe.generation.server.app import create_app
from maxmoe.generation.server.orders import OrderReader
from maxmoe.generation.server.worker import Progress
from maxmoe.generation.text import TextCodec
from tests.data.published_templates import source

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
CALLING = '<think>\nA sum.\n</think>\n\nOne moment.\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


@pytest.fixture(scope="module")
def served():
    config = maxmoe.load_config(chat_template=source("qwen3"))
    state = SimpleNamespace(answer=CALLING, ending="stop", prompts=[], cancel=lambda _: None)

    def submit(requests, notify):
        for request in requests:
            state.prompts.append(bytes(request.prompt).decode())
            for token in state.answer.encode():
                notify(Progress(request, [token], [Scored(-1.0, [])], ""))
            notify(Progress(request, [257], [Scored(-1.0, [])], state.ending))

    state.submit = submit
    sampler = object.__new__(Sampler)
    sampler.config = config
    codec = TextCodec(config)
    app = create_app(state, OrderReader(sampler, codec, 4096, [257]), codec.tokenizer, "model", api_key="")
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as bound:
        thread = threading.Thread(target=server.run, args=[[bound]])
        thread.start()
        state.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{bound.getsockname()[1]}/v1", api_key="-", max_retries=0
        )
        yield state
        state.client.close()
        server.should_exit = True
        thread.join()


def test_a_tool_call_and_reasoning_come_apart_and_can_be_sent_back(served):
    asked = {"model": "model", "messages": [{"role": "user", "content": "1?"}], "tools": TOOLS}
    (choice,) = served.client.chat.completions.create(**asked).choices
    with served.client.chat.completions.stream(**asked) as stream:
        (streamed,) = stream.get_final_completion().choices
    for found in (choice, streamed):
        (call,) = found.message.tool_calls
        assert (found.message.reasoning_content, found.message.content) == ("A sum.", "One moment.")
        assert (call.function.name, json.loads(call.function.arguments), found.finish_reason) == (
            "add",
            {"a": 1},
            "tool_calls",
        )

    asked["messages"] += [
        choice.message,
        {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "1"},
    ]
    served.client.chat.completions.create(**asked, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert served.prompts[-1].startswith(served.prompts[0] + CALLING + "<|im_end|>")
    assert served.prompts[-1].endswith("</think>\n\n")


def test_with_tool_choice_none_the_model_sees_no_tools_and_its_text_is_kept(served):
    asked = {"model": "model", "messages": [{"role": "user", "content": "1?"}], "tools": TOOLS, "tool_choice": "none"}
    (choice,) = served.client.chat.completions.create(**asked).choices
    assert "add" not in served.prompts[-1] and not choice.message.tool_calls
    assert choice.message.content == CALLING.partition("\n\n")[2]


@pytest.mark.parametrize("stream", [False, True])
def test_logits_that_are_not_finite_are_the_servers_error(served, stream, monkeypatch):
    monkeypatch.setattr(served, "ending", "error")
    with pytest.raises(openai.APIError, match="not finite"):
        list(
            served.client.chat.completions.create(model="", messages=[{"role": "user", "content": "1?"}], stream=stream)
        )
