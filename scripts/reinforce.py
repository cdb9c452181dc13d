"""Reinforcement learning in a page: sample, score, update, and sync. The reward is the share of digits in the text."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import maxmoe

config = maxmoe.load_config("base.yml", base_num_decoder_layers=2, num_experts=4, remat_policy="none")
model = maxmoe.load_model(config)
sampler = maxmoe.Sampler(config.replace(eos_token_ids=[config.vocab_size]), model=model)  # No id ends a text.
graph, params, rest = nnx.split(model, nnx.Param, ...)
optimizer = optax.adam(3e-3)
moments = optimizer.init(params)


@jax.jit
def update(params, moments, texts, advantages):
    def loss(params):
        scores = jax.nn.log_softmax(nnx.merge(graph, params, rest).logits(texts[:, :-1]))
        return -jnp.mean(advantages * jnp.take_along_axis(scores, texts[:, 1:, None], axis=-1)[..., 0])

    updates, moments = optimizer.update(jax.grad(loss)(params), moments)
    return optax.apply_updates(params, updates), moments


for step in range(20):
    prompts = np.full((64, 1), 256)  # BOS.
    new = np.array(sampler.generate(prompts, max_new_tokens=8, temperature=1.0))
    rewards = ((new >= ord("0")) & (new <= ord("9"))).mean(axis=1, keepdims=True)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    params, moments = update(params, moments, np.concatenate([prompts, new], axis=1), advantages)
    sampler.sync_weights(nnx.merge(graph, params, rest))
    print(f"step {step}: reward {rewards.mean():.2f}")
