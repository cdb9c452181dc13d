# GLM-5 and GLM-5.1: 744B parameters, 40B of them active, with DeepSeek's sparse attention.
base_emb_dim: 6144
base_mlp_dim: 12288
base_num_decoder_layers: 78
vocab_size: 154880
normalization_layer_epsilon: 1.0e-5

attention_type: mla
base_num_query_heads: 64
base_num_kv_heads: 64
q_lora_rank: 2048
kv_lora_rank: 512
qk_nope_head_dim: 192
qk_rope_head_dim: 64
v_head_dim: 256
rope_max_timescale: 1_000_000
rope_interleave: true
max_position_embeddings: 202752

use_indexer: true
indexer_n_heads: 32
indexer_head_dim: 128
indexer_topk: 2048
indexer_rope_interleave: true

num_experts: 256
num_experts_per_tok: 8
base_moe_mlp_dim: 2048
shared_experts: 1
first_num_dense_layers: 3
routed_score_func: sigmoid
norm_topk_prob: true
routed_scaling_factor: 2.5
routed_bias: true

# The experts are balanced as GLM-4.5's were.
routed_bias_update_rate: 1.0e-3
load_balance_loss_weight: 1.0e-4
