"""Held-out loss of a trained run with its experts in each of the sampler's formats: formats.py RUN/config.yml."""

import itertools
import sys
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np

import maxmoe
from maxmoe.data.dataset import Dataset
from maxmoe.kernels.quant.formats import QUANT_FORMATS

config = maxmoe.load_config(sys.argv[1], moe_runner="cpu", packing=False)
with closing(Dataset(config, 64, is_training=False).batches()) as batches:
    held_out = list(itertools.islice(batches, 8))
del batches  # Grain complains about an iterator that lives until the interpreter ends.
model = maxmoe.load_model(config)
for format in list(QUANT_FORMATS)[1:]:
    sampler = maxmoe.Sampler(config.replace(moe_quant=format), model=model)
    forward, runner, arrays, losses = sampler._forward, sampler._runners["cpu"], sampler._weights.arrays, []
    for batch in held_out:  # Token by token, as when generating.
        logits, cache, _ = forward.prefill(
            runner, batch.inputs.shape[1], arrays, batch.inputs[:, :1], batch.segment_ids[:, 0]
        )
        for place in range(batch.inputs.shape[1]):
            if place:
                logits, cache, _ = forward.step(
                    runner, arrays, cache, *(x[:, place] for x in (batch.inputs, batch.positions, batch.in_loss))
                )
            scores = jnp.take_along_axis(jax.nn.log_softmax(logits), batch.targets[:, place, None], axis=1)
            losses.append(-np.asarray(scores)[batch.in_loss[:, place], 0])
    print(f"{format}: {np.concatenate(losses).mean():.4f} over {sum(map(len, losses)):,} tokens", flush=True)
