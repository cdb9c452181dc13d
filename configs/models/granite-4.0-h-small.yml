# Granite 4.0 H Small: 32B parameters, 9B of them active.
base_config: granite-4.0-h-tiny.yml
base_emb_dim: 4096
logits_scaling: 16
mamba_num_heads: 128
base_num_query_heads: 32
base_num_kv_heads: 8
num_experts: 72
num_experts_per_tok: 10
base_moe_mlp_dim: 768
shared_expert_mlp_dim: 1536
