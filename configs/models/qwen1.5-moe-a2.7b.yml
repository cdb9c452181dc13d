# Qwen1.5-MoE-A2.7B: 14.3B parameters, 2.7B of them active.
base_emb_dim: 2048
base_num_decoder_layers: 24
vocab_size: 151936
normalization_layer_epsilon: 1.0e-6

base_num_query_heads: 16
base_num_kv_heads: 16
head_dim: 128
attention_bias: true
attention_out_bias: false
rope_max_timescale: 1_000_000
rope_interleave: false
max_position_embeddings: 8192

num_experts: 60
num_experts_per_tok: 4
base_moe_mlp_dim: 1408
shared_experts: 1
shared_expert_mlp_dim: 5632
gated_shared_expert: true

# The experts are balanced over the batch, with transformers' weight for this family.
load_balance_loss_weight: 1.0e-3
load_balance_scope: global
