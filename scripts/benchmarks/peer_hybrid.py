"""Trains any config.json in transformers: peer_hybrid.py JSON DTYPE STEPS ROWS LENGTH. Prints each step's seconds."""

import json
import sys
import timeit

import torch
from transformers import AutoConfig, AutoModelForCausalLM

settings, dtype, steps, *shape = sys.argv[1:]
config = AutoConfig.for_model(**json.loads(settings), use_cache=False, pad_token_id=None)
model = AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5, betas=(0.9, 0.95), weight_decay=0.1, fused=True)


def step() -> None:
    optimizer.zero_grad()
    tokens = torch.randint(config.vocab_size, [int(size) for size in shape])
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
        output = model(tokens, labels=tokens)
    output.loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


print(json.dumps(timeit.repeat(step, number=1, repeat=int(steps))))
