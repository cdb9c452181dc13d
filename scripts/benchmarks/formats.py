"""Held-out loss of a trained run with its experts in each of the sampler's formats: formats.py RUN/config.yml."""

import itertools
import sys
from contextlib import closing

import numpy as np

import maxmoe
from maxmoe.data.dataset import Dataset
from maxmoe.generation.engine.request import Request, Strategy
from maxmoe.kernels.quant.formats import QUANT_FORMATS

config = maxmoe.load_config(sys.argv[1], moe_runner="cpu", packing=False)
with closing(Dataset(config, 64, is_training=False).batches()) as batches:
    held_out = list(itertools.islice(batches, 8))
del batches  # Grain complains about an iterator that lives until the interpreter ends.
rows = (row for batch in held_out for row in zip(batch.inputs, batch.targets, batch.in_loss, strict=True))
texts = [[int(inputs[0]), *targets[in_loss].tolist()] for inputs, targets, in_loss in rows if in_loss.any()]
model = maxmoe.load_model(config)
for format in list(QUANT_FORMATS)[1:]:
    engine = maxmoe.Sampler(config.replace(moe_quant=format), model=model).engine()
    requests = [Request(text, 0, Strategy(0, 0, 1), scores_prompt=True) for text in texts]
    list(engine.run(requests))
    losses = [-score.log_prob for request in requests for score in request.prompt_scores]
    print(f"{format}: {np.mean(losses):.4f} over {len(losses):,} tokens", flush=True)
