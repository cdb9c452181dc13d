"""transformers' continuous batching: peer_batching.py FOLDER DTYPE.

Each line of input is a JSON list of prompts, each with the length of its answer. It prints the tokens a second.
"""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=getattr(torch, sys.argv[2]))
model.set_experts_implementation("grouped_mm")
sampling = GenerationConfig(do_sample=True, top_k=0, eos_token_id=-1)
cache = ContinuousBatchingConfig(page_size=32, num_blocks=256, max_batch_tokens=512)

with model.continuous_batching_context_manager(sampling, continuous_batching_config=cache) as manager:
    for line in sys.stdin:
        requests = json.loads(line)
        start = time.perf_counter()
        for prompt, length in requests:
            manager.add_request(prompt, max_new_tokens=length)
        tokens = sum(len(manager.get_result().generated_tokens) for _ in requests)
        assert tokens == sum(length for _, length in requests)
        print(tokens / (time.perf_counter() - start), flush=True)
