"""transformers' generate: peer_generate.py FOLDER. For each line of BATCH PROMPT NEW, it prints the seconds."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
model.generate(torch.randint(4096, (1, 4)), max_new_tokens=16, do_sample=True)
for line in sys.stdin:
    batch, prompt, new = map(int, line.split())
    ids, start = torch.randint(4096, (batch, prompt)), time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=True, top_k=0)
    print(time.perf_counter() - start, flush=True)
