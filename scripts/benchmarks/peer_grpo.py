"""Runs TRL's GRPO with LoRA: peer_grpo.py MODEL DTYPE PROMPTS_FILE RANK STEPS PROMPTS GROUP TOKENS.

It prints each step's seconds, and the completions' mean length.
"""

import json
import sys
import tempfile
import time

import datasets
import numpy as np
import peft
import torch
import transformers
import trl

name, dtype, prompts_file = sys.argv[1:4]
rank, steps, prompts, group, tokens = map(int, sys.argv[4:])
seconds = []
lengths = []


class Clock(transformers.TrainerCallback):
    def on_step_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__):
        seconds.append(time.perf_counter() - self.start)


def length(completion_ids, **_):
    lengths.extend(map(len, completion_ids))
    return [float(len(ids)) for ids in completion_ids]


model = transformers.AutoModelForCausalLM.from_pretrained(
    name, dtype=getattr(torch, dtype), experts_implementation="grouped_mm"
)
adapters = peft.LoraConfig(
    r=rank,
    lora_alpha=rank,
    target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
    target_parameters=["experts.gate_up_proj", "experts.down_proj"],
)
with tempfile.TemporaryDirectory() as folder:
    settings = trl.GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        shuffle_dataset=False,
        max_steps=steps,
        num_generations=group,
        per_device_train_batch_size=group,
        gradient_accumulation_steps=prompts,
        max_completion_length=tokens,
        beta=0,
    )
    with open(prompts_file) as file:
        records = datasets.Dataset.from_list(list(map(json.loads, file)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    trl.GRPOTrainer(
        model, length, settings, records, processing_class=tokenizer, peft_config=adapters, callbacks=[Clock()]
    ).train()
print(json.dumps([seconds, np.mean(lengths)]))
