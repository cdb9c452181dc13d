"""Whatever a record holds is trained as its author meant, or refused by name, under every objective."""

import json
import time

import numpy as np
import pytest
import tokenizers

import maxmoe
from maxmoe.data.chat.template import ChatTemplate, end_of_call_id, end_of_turn_id
from maxmoe.data.prompt_dataset import PromptDataset
from maxmoe.data.records.conversations import MAX_CHARACTERS
from maxmoe.data.records.reader import conversation_of
from maxmoe.io.errors import InputError
from tests.data.helpers import dataset, lines, read, write
from tests.data.published_templates import bytes_under, marked, source

# Like Granite's, it prints each message's role and text and nothing else, and asks for calls as a JSON list.
PRINTS_ROLES = (
    "{{ 'Call with <|tool_call|>: ' ~ tools | tojson if tools }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def tide(port, as_text=False):
    return {"name": "tide", "arguments": json.dumps({"port": port}) if as_text else {"port": port}}


def calling(*functions):
    return say("assistant", "", tool_calls=[{"type": "function", "function": x} for x in functions])


ASK, TIME, ANSWER = say("user", "Tide at Brest?"), say("tool", "06:10"), say("assistant", "At 06:10.")
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "The port"}}, "required": ["port"]}
TOOL = {"name": "tide", "description": "High water at a port", "parameters": PORT}


def keys_for(template, **keys):
    return {"chat_template": template, "max_target_length": 2048, "eval_interval": -1, "grain_eval_files": ""} | keys


def segments(records, template="", **keys):
    """Gives the marked text of each segment that training reads."""
    source = dataset(write("a.jsonl", lines(records)), 1, **keys_for(template, enable_data_shuffling=False, **keys))
    found = []
    for batch in read(source):
        for number in range(1, batch.segment_ids.max() + 1):
            inside = batch.segment_ids == number
            ids = np.append(batch.inputs[inside][0], batch.targets[inside])
            is_trained = np.append(False, batch.in_loss[inside])
            end = -1 if keys.get("use_dpo") and number % 2 else None  # A chosen side's last target starts the other.
            found.append(marked(ids[:end], is_trained[:end]))
    return found


def sft(record, template="", **keys):
    (text,) = segments([record], template, use_sft=True, **keys)
    return text


def prompt(record, template="", **keys):
    keys |= {"use_grpo": True, "reward_functions_path": "a.py", "reward_functions": "f", "dataset_type": "grain"}
    config = maxmoe.load_config(grain_train_files=write("a.jsonl", lines([record])), **keys_for(template, **keys))
    (((found,), _),) = PromptDataset(config, 4, is_training=True).prompts(None, 1)
    return marked(found.ids, np.zeros(len(found.ids), bool))


def test_a_developer_message_is_the_system_message_of_a_template_that_knows_none():
    record = {"messages": [say("developer", "Answer in French."), say("user", "Snow?"), say("assistant", "Blanc.")]}
    assert sft(record, source("qwen3")).startswith("<|im_start|>system\nAnswer in French.<|im_end|>\n<|im_start|>user")
    assert "<|start|>developer<|message|># Instructions\n\nAnswer in French." in sft(record, source("gptoss"))


@pytest.mark.parametrize(
    "middle",
    [
        [say("assistant", None, function_call=tide("Brest", as_text=True)), say("function", "06:10", name="tide")],
        [say("tool_call", json.dumps(tide("Brest"))), say("tool_response", "06:10")],
    ],
)
def test_older_forms_of_a_call_are_trained(middle):
    assert sft({"messages": [ASK, *middle, ANSWER]}, source("qwen3")) == (
        "<|im_start|>user\nTide at Brest?<|im_end|>\n<|im_start|>assistant\n"
        '«<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>»\n'
        "<|im_start|>user\n<tool_response>\n06:10\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n«<think>\n\n</think>\n\nAt 06:10.<|im_end|>»\n"
    )


@pytest.mark.parametrize(("asking", "opener"), [("Call", "<|tool_call|>"), ("respond", "<tool_call>")])
def test_calls_are_written_as_text_for_a_template_that_asks_for_them_so(asking, opener):
    """The second wording is that of Granite 3.1, whose models write another mark than their template asks for."""
    record = {"messages": [ASK, calling(tide("Brest"), tide("Cork", as_text=True)), TIME, TIME, ANSWER]}
    assert sft(record | {"tools": [TOOL]}, PRINTS_ROLES.replace("Call", asking)) == (
        f"{asking} with <|tool_call|>: {json.dumps([{'type': 'function', 'function': TOOL}])}[user]Tide at Brest?</s>"
        f"[assistant]«{opener}{json.dumps([tide('Brest'), tide('Cork')])}</s>»"
        "[tool]06:10</s>[tool]06:10</s>[assistant]«At 06:10.</s>»"
    )


@pytest.mark.parametrize(
    ("fields", "columns"),
    [({"loss": False}, {}), ({"loss_weight": 0}, {}), ({}, {"message_loss_mask": [0, 0, 0, 1]})],
)
def test_a_masked_answer_is_not_trained(fields, columns):
    messages = [
        say("user", "7 x 6?"),
        say("assistant", "Forty.", **fields),
        say("user", "No."),
        say("assistant", "42."),
    ]
    assert sft({"messages": messages} | columns) == (
        "<s>user: 7 x 6?\nassistant: Forty.</s>user: No.\nassistant: «42.</s>»"
    )


@pytest.mark.parametrize("field", ["thinking", "reasoning_content"])
def test_reasoning_is_trained_under_either_name(field):
    record = {"messages": [say("user", "Is 91 prime?"), say("assistant", "No.", **{field: "7 x 13."})]}
    assert sft(record, source("qwen3")).endswith("assistant\n«<think>\n7 x 13.\n</think>\n\nNo.<|im_end|>»\n")
    assert sft(record, source("gptoss")).endswith(
        "«<|channel|>analysis<|message|>7 x 13.<|end|><|start|>assistant<|channel|>final<|message|>No.<|return|>»"
    )


def test_reasoning_that_a_template_drops_from_earlier_turns_is_reported(caplog):
    text = sft({"messages": [ASK, ANSWER | {"thinking": "Hm."}, ASK, ANSWER]}, source("qwen3"))
    assert "Hm." not in text
    assert "in 1 record, the chat template drops the reasoning of earlier turns" in caplog.text


def test_each_call_gets_a_turn_and_its_own_output_where_a_template_renders_one():
    both = calling(tide("Brest"), tide("Cork"))
    both["tool_calls"] = [call | {"id": name} for call, name in zip(both["tool_calls"], "bc", strict=True)]
    outputs = [say("tool", "07:25", tool_call_id="c"), say("tool", "06:10", tool_call_id="b")]
    turn = (
        '« to=functions.tide<|channel|>commentary json<|message|>{"port": "%s"}<|call|>»'
        '<|start|>functions.tide to=assistant<|channel|>commentary<|message|>"%s"<|end|><|start|>assistant'
    )
    text = sft({"messages": [ASK, both, *outputs, ANSWER]}, source("gptoss"))
    assert turn % ("Brest", "06:10") + turn % ("Cork", "07:25") in text


def test_sharegpts_bare_tools_render_as_openais_do():
    turns = [("human", ASK["content"]), ("function_call", json.dumps(tide("Brest"))), ("observation", "06:10")]
    stored = [{"from": role, "value": text} for role, text in [*turns, ("gpt", ANSWER["content"])]]
    usual = {"messages": [ASK, calling(tide("Brest")), TIME, ANSWER], "tools": [{"type": "function", "function": TOOL}]}
    text = sft({"conversations": stored, "tools": json.dumps([TOOL])}, source("gptoss"))
    assert text == sft(usual, source("gptoss"))
    assert "// High water at a port\ntype tide" in text


def test_a_conversation_with_tools_takes_the_template_named_tool_use():
    tokenizer = bytes_under("")
    tokenizer.chat_templates = {"default": "A" + PRINTS_ROLES, "tool_use": "B" + PRINTS_ROLES}
    asked = (conversation_of({"messages": [ASK], "tools": tools}, "messages") for tools in (None, [TOOL]))
    assert [ChatTemplate(tokenizer).text(conversation)[0] for conversation in asked] == ["A", "B"]


def test_the_token_that_ends_a_call_can_differ_from_that_of_an_answer():
    tokenizer = bytes_under(source("gptoss").replace("<|call|>", "<s>").replace("<|return|>", "</s>"))
    assert (end_of_call_id(tokenizer), end_of_turn_id(tokenizer)) == (256, 257)


def test_a_records_chat_template_kwargs_override_the_configs():
    def thinks(record, **keys):
        return prompt({"prompt": [ASK]} | record, source("qwen3"), **keys).endswith("<|im_start|>assistant\n")

    on, off = ({"chat_template_kwargs": {"enable_thinking": value}} for value in (True, False))
    assert [thinks({}), thinks(off), thinks({}, **off), thinks(on, **off)] == [True, False, False, True]
    assert sft({"messages": [ASK, ANSWER]}, source("qwen3"), **off).endswith("</think>\n\n«At 06:10.<|im_end|>»\n")
    with pytest.raises(InputError, match="does not take enable_thinkng"):
        thinks({}, chat_template_kwargs={"enable_thinkng": False})


def test_a_records_variable_that_the_template_would_drop_is_refused_unless_it_is_a_switch(caplog):
    record = {"messages": [ASK, ANSWER]}
    assert sft(record | {"chat_template_kwargs": {"enable_thinking": False, "notes": ""}}) == sft(record)
    assert "does not take enable_thinking" in caplog.text
    with pytest.raises(InputError, match="line 1: the chat template does not take notes of chat_template_kwargs"):
        sft(record | {"chat_template_kwargs": {"notes": "Be brief."}})


def test_columns_can_be_named_as_prompt_and_completion():
    record = {"question": "4 x 9?", "answer": "#### 36"}
    assert sft(record, train_data_columns="question,answer") == "<s>user: 4 x 9?\nassistant: «#### 36</s>»"
    for keys in ({}, {"train_data_columns": "question"}):
        with pytest.raises(InputError, match="train_data_columns=question,answer"):
            sft(record, **keys)


def test_a_prompts_arguments_may_be_json_text():
    asked = prompt({"prompt": [ASK, calling(tide("Brest", as_text=True)), TIME]}, source("qwen3_5_think"))
    assert "<function=tide>\n<parameter=port>\nBrest\n</parameter>" in asked


def test_a_pair_keeps_its_history():
    record = {"instruction": "Twice that?", "input": "", "history": [["3 + 4?", "7."]], "chosen": "14", "rejected": "9"}
    asked = "<s>user: 3 + 4?\nassistant: 7.</s>user: Twice that?\nassistant: "
    assert segments([record], use_dpo=True) == [f"{asked}«14</s>»", f"{asked}«9</s>»"]


def test_text_that_has_its_bos_or_eos_gets_no_second():
    pair = {"prompt": "<s>Hello", "chosen": " Good day.</s>", "rejected": " What?"}
    assert segments([pair], use_dpo=True) == ["<s>Hello« Good day.</s>»", "<s>Hello« What?</s>»"]
    assert prompt({"prompt": "<s>Hello"}) == "<s>Hello"
    assert sft({"prompt": "<s>Hi", "completion": "Ho</s>"}) == "<s>user: Hi\nassistant: «Ho</s>»"


def test_a_pairs_text_is_tokenized_joined_to_its_prompt():
    vocab = {token: number for number, token in enumerate(["a", "b", "c", "bc", "</s>"])}
    merging = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("b", "c")]))
    merging.add_special_tokens(["</s>"])
    merging.save("tokenizer.json")
    name = write("a.jsonl", lines([{"prompt": "ab", "chosen": "c", "rejected": "a"}]))
    (batch,) = read(dataset(name, 1, **keys_for("", use_dpo=True, tokenizer_path="tokenizer.json")))
    trained = [batch.targets[batch.in_loss & (batch.segment_ids == number)].tolist() for number in (1, 2)]
    assert trained == [[vocab[x] for x in side] for side in (["bc", "</s>"], ["b", "a", "</s>"])]


def test_a_long_conversation_keeps_the_turns_that_fit_and_the_rest_is_reported(caplog):
    turns = [x for number in range(9) for x in (say("user", f"Q{number}"), say("assistant", f"A{number}"))]
    records = [{"messages": turns}, {"messages": [say("user", "Q" * 60), ANSWER]}]
    assert segments(records, use_sft=True, max_target_length=50) == [
        "<s>user: Q0\nassistant: «A0</s>»user: Q1\nassistant: «A1</s>»"
    ]
    assert "Cut to the whole turns that fit: 1. Left out, since no answer fits: 1. max_target_length=207" in caplog.text


def test_stored_ids_with_labels_keep_the_answers_that_fit():
    record = {"input_ids": list(b"qqAAqqBBqqCC"), "labels": [x if x < 97 else -100 for x in b"qqAAqqBBqqCC"]}
    assert segments([record], tokenize_train_data=False, max_target_length=10) == ["qq«AA»qq«BB»"]


def test_generation_tags_that_enclose_a_turn_in_parts_honour_its_weight():
    parts = "{% generation %}{{ m.content }}{% endgeneration %}{% generation %}</s>{% endgeneration %}"
    template = PRINTS_ROLES.replace(
        "{{ m.content }}</s>", "{% if m.role == 'user' %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    )
    text = sft({"messages": [ASK, say("assistant", "No", weight=0), ASK, ANSWER]}, template)
    assert text == "[user]Tide at Brest?[assistant]No</s>[user]Tide at Brest?[assistant]«At 06:10.</s>»"


SKIPS_TOOLS = PRINTS_ROLES.replace("in messages", "in messages if m.role in ('user', 'assistant')")
NAMES_ONLY = (
    "{% for m in messages %}{{ m.content }}{{ m.tool_calls | map(attribute='function.name') | join }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("record", "template", "reason"),
    [
        ({"messages": [say("narrator", "Night."), ASK, ANSWER]}, "", 'the role "narrator" is unknown'),
        ({"messages": [ASK, ANSWER | {"mask": True}]}, "", "field mask looks like a loss mask"),
        ({"messages": [ASK, ANSWER | {"isTrainable": False}]}, "", "field isTrainable looks like a loss mask"),
        ({"messages": [ASK, ANSWER], "loss_mask": [0, 1]}, "", "column loss_mask looks like a loss mask"),
        ({"messages": [ASK, ANSWER], "weight": "0"}, "", "column weight looks like a loss mask"),
        ({"messages": [ASK, ANSWER], "message_loss_mask": [1]}, "", "a 0 or 1 for each of 2 messages"),
        ({"messages": [ASK | {"loss": True}, ANSWER]}, "", "asks to be trained"),
        ({"messages": [ASK, TIME, ANSWER]}, SKIPS_TOOLS, 'leaves out the tool message "06:10"'),
        ({"messages": [ASK, calling(tide("Cork"))]}, NAMES_ONLY, "leaves out arguments of the call of tide"),
        ({"messages": [ASK, ANSWER], "tools": [TOOL]}, NAMES_ONLY, "leaves out the definition of the tool tide"),
        (
            {"messages": [ASK, ANSWER | {"thinking": "Hm."}]},
            PRINTS_ROLES.replace("m.content", "m.content.split('</think>')[-1]"),
            "leaves out the last message's reasoning",
        ),
    ],
)
def test_what_would_be_passed_over_is_refused_by_name(record, template, reason):
    with pytest.raises(InputError, match=f"a.jsonl, line 1: .*{reason}"):
        sft(record, template)


def test_a_text_past_the_limit_is_refused_by_every_objective():
    record = {"prompt": "a" * (MAX_CHARACTERS + 1), "completion": "b", "chosen": "b", "rejected": "c"}
    for reader in (sft, prompt, lambda record: segments([record], use_dpo=True)):
        with pytest.raises(InputError, match="line 1: a text has 8,388,609 characters, and the limit is 8,388,608"):
            reader(record)


def test_a_column_that_is_nested_too_deep_is_named():
    with pytest.raises(InputError, match="line 1: the column tests is nested more than 100 levels deep"):
        prompt({"prompt": "Hi", "tests": json.loads("[" * 600 + "]" * 600)})


@pytest.mark.parametrize("end", ["</s>", "<|spelt out|>"])
def test_the_work_is_linear_in_the_turns(end):
    chat = ChatTemplate(bytes_under(PRINTS_ROLES.replace("</s>", end)))

    def seconds(rounds):
        conversation = conversation_of({"messages": [ASK, calling(tide("Cork")), TIME, ANSWER] * rounds}, "messages")
        start = time.thread_time()
        chat.encode(conversation)
        return time.thread_time() - start

    short, long = (min(seconds(rounds) for _ in range(3)) for rounds in (50, 800))
    assert long < 64 * short  # Linear work takes 16 times as long, and quadratic work 256 times.
