# MiniMax-M2: 230B parameters, 10B of them active.
base_emb_dim: 3072
base_mlp_dim: 1536
base_num_decoder_layers: 62
vocab_size: 200064
normalization_layer_epsilon: 1.0e-6

base_num_query_heads: 48
base_num_kv_heads: 8
head_dim: 128
use_qk_norm: true
qk_norm_across_heads: true
partial_rotary_factor: 0.5
rope_max_timescale: 5_000_000
rope_interleave: false
max_position_embeddings: 196608

num_experts: 256
num_experts_per_tok: 8
routed_score_func: sigmoid
norm_topk_prob: true
routed_bias: true

# The selection bias moves at DeepSeek-V3's rate.
routed_bias_update_rate: 1.0e-3
