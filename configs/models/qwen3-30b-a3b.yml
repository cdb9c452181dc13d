# Qwen3-30B-A3B, as released in July 2025: 30.5B parameters, 3.3B of them active.
base_emb_dim: 2048
base_num_decoder_layers: 48
vocab_size: 151936
normalization_layer_epsilon: 1.0e-6

base_num_query_heads: 32
base_num_kv_heads: 4
head_dim: 128
use_qk_norm: true
rope_max_timescale: 10_000_000
rope_interleave: false
max_position_embeddings: 262144

num_experts: 128
num_experts_per_tok: 8
base_moe_mlp_dim: 768
norm_topk_prob: true

# The experts are balanced over the batch, with transformers' weight for this family.
load_balance_loss_weight: 1.0e-3
load_balance_scope: global
