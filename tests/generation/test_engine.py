"""The engine on real models: a text is the same, to the last bit, whatever else the engine is doing."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import maxmoe
from maxmoe.generation.engine.request import Request, Strategy
from maxmoe.generation.engine.text import Text
from maxmoe.io.errors import InputError
from maxmoe.model.layers import weights
from tests.support import family_config, from_transformers, small_config

GENERATOR = np.random.default_rng(0)
STEM = GENERATOR.integers(37, size=40).tolist()
PROMPTS = [
    STEM[:shared] + GENERATOR.integers(37, size=rest).tolist() for shared, rest in [(0, 1), (40, 9), (33, 1), (0, 70)]
]
CROWD = [GENERATOR.integers(37, size=size).tolist() for size in GENERATOR.integers(1, 30, 20)]
WIDE = {
    "base_emb_dim": 128,
    "base_mlp_dim": 128,
    "base_moe_mlp_dim": 128,
    "base_num_decoder_layers": 2,
    "num_experts": 32,
}
WIDE |= {"dtype": "bfloat16", "max_target_length": 128, "vocab_size": 4100}
GROUPED = WIDE | {"attention_type": "global", "head_dim": 32, "base_num_kv_heads": 2}


def sampler_of(config, **given):
    sampler = maxmoe.Sampler(config, **given)
    sampler.stop_ids = []
    return sampler


def with_random_adapters(config):
    def drawn(name, weight):
        return (
            weight.replace(jax.device_put(np.float32(GENERATOR.normal(0, 0.1, weight.shape))))
            if "lora_b" in name
            else weight
        )

    return weights.map_weights(drawn, maxmoe.load_model(config))


def slow(*values, id):
    return pytest.param(*values, marks=pytest.mark.slow, id=id)


def exhaustive(*values, id):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.exhaustive], id=id)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        slow("gpt_oss", {}, id="windows and sinks"),
        slow("qwen3_next", {}, id="a recurrent mixer"),
        exhaustive("qwen3_next", {"dtype": "bfloat16"}, id="a recurrent mixer in bfloat16"),
        exhaustive("deepseek_v4", {}, id="compressed attention and hyper-connections"),
        exhaustive("qwen4_moe_text", {"dtype": "bfloat16"}, id="an indexer of blocks, and n-grams"),
        slow("minimax_m2", {"cpu_devices": 8, "ici_tensor_parallelism": 2, "ici_expert_parallelism": 2}, id="a mesh"),
        exhaustive("", WIDE | {"enable_lora": True, "lora_rank": 4}, id="MLA with adapters"),
        exhaustive("", GROUPED | {"moe_quant": "nvfp4", "dense_quant": "w4a16"}, id="packed"),
    ],
)
def test_a_text_has_the_same_bits_alone_and_in_a_crowd(family, keys):
    keys = keys | {"max_num_batched_tokens": 32, "max_cache_tokens": 128 * keys.get("cpu_devices", 1)}
    config = family_config(family, **keys) if family else small_config(**keys)
    sampler = sampler_of(config, model=with_random_adapters(config))
    for options in ({}, {"temperature": 1.0, "top_p": 0.9, "seed": 3}):
        texts = []
        for prompt in PROMPTS:
            sampler.engine().free_memory()
            (ids,), (scores,) = sampler.generate([prompt], 20, logprobs=True, **options)
            texts.append((ids, scores))
        ids, scores = sampler.generate(CROWD + PROMPTS, 20, logprobs=True, **options)
        assert list(zip(ids, scores, strict=True))[len(CROWD) :] == texts

        # A token that was generated and one that is read as part of a prompt leave the same cache.
        sampler.engine().free_memory()
        if not options:
            rest = sampler.generate([PROMPTS[1] + texts[1][0][:15]], 5, logprobs=True)
            assert rest == ([texts[1][0][15:]], [texts[1][1][15:]])
    assert sampler.engine().scheduler.preemptions or "cpu_devices" in keys


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_next", {}),
        ("qwen3_next", {"as_an_accelerator": True, "cpu_devices": 2, "ici_tensor_parallelism": 2}),
        ("gpt_oss", {}),
        ("deepseek_v3", {"as_an_accelerator": True}),
    ],
)
def test_a_prompt_in_chunks_gets_transformers_scores(family, keys, monkeypatch):
    keys = keys.copy()
    if keys.pop("as_an_accelerator", None):  # These take the paths of an accelerator, which need no batch invariance.
        monkeypatch.setattr("maxmoe.generation.inference_model._has_invariant_products", lambda _: False)
    expected = from_transformers(family)
    engine = maxmoe.Sampler(family_config(family, max_num_batched_tokens=6, **keys)).engine()
    requests = [
        Request(row, 0, Strategy(0, 0, 1), scores_prompt=True, top_count=2) for row in expected["tokens"].tolist()
    ]
    list(engine.run(requests))
    for request, log_probs in zip(requests, log_softmax(expected["logits"], axis=-1), strict=True):
        wanted = log_probs[np.arange(len(request.prompt) - 1), request.prompt[1:]]
        np.testing.assert_allclose([score.log_prob for score in request.prompt_scores], wanted, atol=1e-4)
        assert [[token for token, _ in x.top] for x in request.prompt_scores] == np.argsort(-log_probs[:-1])[
            :, :2
        ].tolist()


@pytest.mark.slow
def test_after_a_warm_up_nothing_compiles_and_a_sync_drops_the_cached_prefix(caplog):
    config = family_config("gpt_oss", max_num_batched_tokens=4)
    model = maxmoe.load_model(config)
    later = weights.with_values(model, {name: x * np.float32(1.1) for name, x in weights.values(model).items()})
    sampler = sampler_of(config, model=later)
    sampler.warm_up()
    with jax.log_compiles():
        expected = sampler.generate(PROMPTS, 3, logprobs=True)
        sampler.sync_weights(model)
        assert sampler.generate(PROMPTS, 3, logprobs=True) != expected
        sampler.sync_weights(later)
        assert sampler.generate(PROMPTS, 3, logprobs=True) == expected
        sampler.generate(CROWD, 7, top_k=3, repetition_penalty=1.2)
    assert "Compiling" not in caplog.text


def test_a_text_that_outgrows_the_cache_gets_a_larger_one_unless_no_memory_could_hold_it(monkeypatch):
    sampler = sampler_of(family_config("llama", max_cache_tokens=16, max_num_batched_tokens=1))
    short = sampler.generate([[1, 2]], 10)[0]
    assert sampler.generate([[1, 2]], 40)[0][:10] == short
    monkeypatch.setattr("maxmoe.parallel.process.runtime.host_memory_bytes", lambda: 1 << 20)
    with pytest.raises(InputError, match="Out of memory: a cache for 100,016 tokens"):
        sampler.generate([[1, 2]], 100_000)


def test_max_num_seqs_bounds_the_texts_of_a_step():
    engine = maxmoe.Sampler(family_config("llama", max_num_seqs=2, max_num_batched_tokens=2)).engine()
    for prompt in CROWD[:5]:
        engine.add(Request(prompt[:1], 3, Strategy(0, 0, 1)))
    assert [len(engine.step()) for _ in range(9)] == [2] * 6 + [1] * 3 and not engine.has_work


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{}, {"mixer_pattern": "gated_delta_net,mla", "cpu_devices": 2, "ici_tensor_parallelism": 2}]
)
def test_a_prediction_layer_drafts_tokens_and_changes_no_text(keys, monkeypatch):
    """At a high temperature a draft is often right, since it is drawn with the noise of the real token."""
    keys = keys | {
        "mtp_num_layers": 1,
        "base_num_decoder_layers": 2,
        "max_target_length": 128,
        "max_num_batched_tokens": 8,
    }
    keys |= (
        {"gdn_num_key_heads": 2, "gdn_num_value_heads": 2, "gdn_key_head_dim": 4, "gdn_value_head_dim": 4}
        if "mixer_pattern" in keys
        else {}
    )
    drafting, plain = (sampler_of(small_config(**keys, use_mtp_drafts=x)) for x in (True, False))
    texts = []
    monkeypatch.setattr("maxmoe.generation.engine.engine.Text", lambda *given: texts.append(Text(*given)) or texts[-1])
    for options in ({}, {"temperature": 2.0, "seed": 0}):
        found, expected = (x.generate(PROMPTS[:3], 40, logprobs=True, **options) for x in (drafting, plain))
        assert found == expected
    assert 20 < sum(text.drafts_accepted for text in texts) < sum(text.drafts_tried for text in texts)


@pytest.mark.slow
def test_a_draft_is_the_prediction_layers_likeliest_token():
    from tests import reference

    config = small_config(mtp_num_layers=1, base_num_decoder_layers=2, max_num_batched_tokens=4)
    model = maxmoe.load_model(config)
    arrays = {name: np.float64(x) for name, x in weights.values(model).items()}
    engine = maxmoe.Sampler(config, model=model).engine()
    request = Request(PROMPTS[2][:7], 8, Strategy(0, 0, 1))
    checked = 0
    for _ in engine.run([request]):
        for text in engine.scheduler.shards[0].running:
            if text.draft is not None:
                _, logits = reference.logits_by_depth(config, arrays, np.array(text.tokens), {})
                assert text.draft == logits[-1].argmax()
                checked += 1
    assert checked > 3
