"""The training workload in transformers: peer_transformers.py DTYPE STEPS [compiled]. Prints each step's seconds."""

import json
import sys
import time

import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from workloads import TRAINING

NAMES = {
    "hidden_size": "base_emb_dim",
    "num_attention_heads": "base_num_query_heads",
    "num_key_value_heads": "base_num_kv_heads",
    "intermediate_size": "base_mlp_dim",
    "moe_intermediate_size": "base_moe_mlp_dim",
    "num_hidden_layers": "base_num_decoder_layers",
    "first_k_dense_replace": "first_num_dense_layers",
    "n_routed_experts": "num_experts",
    "n_shared_experts": "shared_experts",
}
SAME = (
    "vocab_size",
    "num_experts_per_tok",
    "q_lora_rank",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
)


def main(dtype: str, steps: int, is_compiled: bool) -> None:
    sizes = {theirs: TRAINING[ours] for theirs, ours in NAMES.items()} | {key: TRAINING[key] for key in SAME}
    config = DeepseekV3Config(**sizes, n_group=1, topk_group=1, use_cache=False, experts_implementation="grouped_mm")
    model = DeepseekV3ForCausalLM(config).train()
    for layer in model.model.layers if is_compiled else ():
        layer.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        tokens = torch.randint(config.vocab_size, (TRAINING["per_device_batch_size"], TRAINING["max_target_length"]))
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), "compiled" in sys.argv[3:])
