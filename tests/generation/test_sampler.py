import functools
import json

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.generation import weights as sampler_weights
from maxmoe.io.errors import InputError, RunError
from maxmoe.model.layers import weights
from tests.support import (
    FEWEST_WEIGHTS,
    SMALL,
    arguments,
    family_config,
    from_transformers,
    random_weights,
    small_config,
    small_steps,
)

PROMPTS = [[5, 9, 2], [7]]
SYNCED = {"model_name": "gpt-oss-20b", "base_num_decoder_layers": 1, "base_num_kv_heads": 2, "head_dim": 4}


@functools.cache
def sampler_of(name):
    return maxmoe.Sampler(family_config(name, moe_runner="cpu", max_num_batched_tokens=2))


def assert_follows(sampler, model, prompts=PROMPTS):
    """Greedy ids and log-probabilities from the cache are those of the whole forward pass."""
    ids, scores = sampler.generate(prompts, 8, logprobs=True)
    texts = [prompt + new for prompt, new in zip(prompts, ids, strict=True)]
    logits = np.asarray(jax.nn.log_softmax(model.logits([text + [0] * (14 - len(text)) for text in texts])))
    for row, (prompt, text) in enumerate(zip(prompts, texts, strict=True)):
        predictions = logits[row, len(prompt) - 1 : len(text) - 1]
        assert ids[row] == predictions.argmax(axis=-1).tolist()
        np.testing.assert_allclose(scores[row], predictions.max(axis=-1), atol=2e-5)


@pytest.mark.parametrize(
    "name",
    [
        *["gpt_oss", "deepseek_v3"],
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("llama", "mixtral", "qwen3_moe", "deepseek_v2")),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("kimi_k2", "granitemoe", "minimax_m2", "qwen3_next")),
    ],
)
def test_greedy_output_is_transformers(name):
    expected = from_transformers(name)
    prompts = [expected["tokens"][0, :3].tolist(), expected["tokens"][1, :9].tolist()]
    assert sampler_of(name).generate(prompts, max_new_tokens=12) == [
        expected["greedy_3"].tolist(),
        expected["greedy_9"].tolist(),
    ]


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_the_cache_changes_no_logit(name):
    assert_follows(sampler_of(name), maxmoe.load_model(family_config(name)))


def test_a_row_ends_with_its_eos_and_the_others_go_on(monkeypatch):
    sampler, streamed = sampler_of("gpt_oss"), [[], []]
    monkeypatch.setattr(sampler, "stop_ids", [])
    whole = sampler.generate(PROMPTS, 12)
    end = next(token for token in whole[0] if token not in whole[1])
    monkeypatch.setattr(sampler, "stop_ids", [end])
    found = sampler.generate(PROMPTS, 12, on_token=lambda row, token: streamed[row].append(token))
    assert found == streamed == [whole[0][: whole[0].index(end) + 1], whole[1]]


def test_a_text_ends_at_a_stop_string_which_decode_leaves_out(capsys):
    keys = (
        SMALL
        | FEWEST_WEIGHTS
        | {"prompt": "a", "max_new_tokens": 30, "max_num_batched_tokens": 1, "eos_token_ids": "[263]"}
    )
    (whole,) = maxmoe.Sampler(maxmoe.load_config(**keys)).generate([[256, 97]])
    end = next(place for place in range(3, 30) if 48 <= whole[place] < 123 and whole[place] not in whole[:place])
    keys["stop_strings"] = json.dumps(["never", chr(whole[end])])
    assert maxmoe.Sampler(maxmoe.load_config(**keys)).generate([[256, 97]]) == [whole[: end + 1]]
    assert cli.run(["decode", "base.yml", *arguments(keys)]) == 0
    assert capsys.readouterr().out.endswith(
        "\na" + bytes(x for x in whole[:end] if x < 256).decode(errors="replace") + "\n"
    )


def test_a_seed_repeats_a_draw_and_no_seed_draws_anew():
    draw = functools.partial(sampler_of("gpt_oss").generate, [[7], [7]], np.int64(12), temperature=2)
    assert draw(seed=1) == draw(seed=np.int32(1)) != draw(seed=2)
    assert draw() != draw()
    assert draw(seed=1)[0] != draw(seed=1)[1]


@pytest.mark.parametrize(
    "call", [([[37]], 1, {}), ([[]], 1, {}), ([1, 2], 1, {}), ([[1]], -1, {}), ([[1]], 1, {"top_p": 0})]
)
def test_a_bad_request_is_refused(call):
    with pytest.raises(InputError):
        sampler_of("gpt_oss").generate(*call[:2], **call[2])


def test_bad_geometry_is_refused_before_any_weight_is_read():
    with pytest.raises(InputError, match="multiples of 32, and they are 12 and 10"):
        maxmoe.Sampler(family_config("mixtral", moe_quant="w4a16"))


def changed(model, factor):
    return weights.with_values(
        model, {name: array * np.float32(factor) for name, array in weights.values(model).items()}
    )


@pytest.fixture(scope="module")
def trainer():
    """On devices 0 to 3, under FSDP."""
    model = maxmoe.load_model(small_config(**SYNCED, cpu_devices=4))
    random = random_weights(small_steps(**SYNCED))
    return weights.map_weights(
        lambda name, x: x.replace(jax.device_put(random[name], x.get_raw_value().sharding)), model
    )


@pytest.mark.parametrize(("tensor", "expert"), [(1, 1), (2, 2), (4, 1)])
@pytest.mark.slow
def test_syncing_to_other_devices_gives_the_trainers_logits_and_then_compiles_nothing(trainer, tensor, expert, caplog):
    keys = {"ici_tensor_parallelism": tensor, "ici_expert_parallelism": expert, "max_num_batched_tokens": 4}
    sampler = maxmoe.Sampler(
        small_config(**SYNCED, **keys), model=trainer, devices=jax.devices()[4 : 4 + tensor * expert]
    )
    assert_follows(sampler, trainer)

    later = changed(trainer, 1.2)
    sampler.warm_up()
    with jax.log_compiles():
        sampler.sync_weights(later)
        sampler.generate([[1, 2, 3, 4], [9, 9]], 5)
    assert "Compiling" not in caplog.text
    assert_follows(sampler, later)


def test_a_sync_holds_one_chunk_more_and_shares_no_buffer(monkeypatch):
    config = family_config("gpt_oss", reshard_chunk_size=2, moe_runner="cpu", delete_dst_buffers=False)
    model, sampler, peaks = maxmoe.load_model(config), maxmoe.Sampler(config), []
    before, make = sampler.generate(PROMPTS, 4), sampler_weights.SamplerWeights._make

    def held():
        return sum(array.nbytes for array in jax.live_arrays())

    monkeypatch.setattr(sampler.model.weights, "_make", lambda *given: (make(*given), peaks.append(held()))[0])
    start = held()
    sampler.sync_weights(model)
    sizes = sorted(sum(x.nbytes for x in jax.tree.leaves(entry)) for entry in sampler.model.weights.arrays.values())
    assert 0 < max(peaks) - start <= sum(sizes[-2:]) < sum(sizes) * 0.6

    for array in weights.values(model).values():
        array.delete()
    assert sampler.generate(PROMPTS, 4) == before
    with pytest.raises(InputError, match="has been donated"):
        sampler.sync_weights(model)


def test_a_wrong_model_changes_nothing_and_half_a_sync_stops_generation(monkeypatch):
    sampler, model = sampler_of("gpt_oss"), maxmoe.load_model(family_config("gpt_oss"))
    before = sampler.generate(PROMPTS, 4)
    with pytest.raises(InputError, match="sinks is missing there"):
        sampler.sync_weights(maxmoe.load_model(family_config("mixtral")))
    assert sampler.generate(PROMPTS, 4) == before

    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(sampler_weights.InMemory, "copy", None)
        sampler.sync_weights(model)
    with pytest.raises(RunError, match="failed half way"):
        sampler.generate(PROMPTS, 4)
    sampler.sync_weights(model)
    assert sampler.generate(PROMPTS, 4) == before


@pytest.mark.slow
def test_a_quantized_sampler_takes_a_sync_and_stays_near_the_trainer():
    keys = SMALL | {
        "base_emb_dim": 32,
        "base_moe_mlp_dim": 64,
        "base_num_decoder_layers": 1,
        "first_num_dense_layers": 0,
    }
    model = maxmoe.load_model(maxmoe.load_config(**keys, logits_via_embedding=True))
    own = keys | {"moe_quant": "nvfp4", "moe_runner": "cpu", "cpu_devices": 2, "ici_tensor_parallelism": 2}
    sampler = maxmoe.Sampler(maxmoe.load_config(**own, logits_via_embedding=True), model=model)
    ((token,),), ((score,),) = sampler.generate([[5, 9, 2]], 1, logprobs=True)
    assert 1e-5 < abs(score - jax.nn.log_softmax(model.logits([[5, 9, 2]]))[0, -1, token]) < 0.4


def test_decode_prints_the_text_and_refuses_a_run_that_is_not_there(capsys):
    keys = SMALL | {"base_num_decoder_layers": 1, "first_num_dense_layers": 0, "prompt": "é: $x", "max_new_tokens": 3}
    assert cli.run(["decode", "base.yml", *arguments(keys), "return_log_prob=true"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("é: $x") for line in lines)
    assert all(float(line.split("\t")[1]) < 0 for line in lines[-3:])
    assert cli.run(["decode", "base.yml", "run_name=mistyped"]) == 2


def test_decode_sends_a_chat_and_its_seed_decides_the_answer(capsys, monkeypatch):
    keys = SMALL | FEWEST_WEIGHTS | {"prompt": "Hi", "max_new_tokens": 9}
    keys |= {"use_chat_template": True, "chat_template": "<{{ messages[0].content }}>", "return_log_prob": True}
    sampler, prompts = maxmoe.Sampler, []

    def generate(self, rows, generate=sampler.generate, **options):
        prompts.extend(rows)
        return generate(self, rows, **options)

    def answer(seed):
        words = arguments(keys | {"decode_sampling_strategy": "weighted", "decode_seed": seed})
        assert cli.run(["decode", "base.yml", *words]) == 0
        return capsys.readouterr().out.splitlines()[-9:]

    monkeypatch.setattr(sampler, "generate", generate)
    assert answer(1) == answer(1) != answer(2)
    assert prompts[0] == list(b"<Hi>")
