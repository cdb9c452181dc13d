# DeepSeek-V4-Flash: 284B parameters, 13B of them active.
base_emb_dim: 4096
base_num_decoder_layers: 43
vocab_size: 129280
normalization_layer_epsilon: 1.0e-6
mhc_expansion_rate: 4

attention_type: compressed
base_num_query_heads: 64
base_num_kv_heads: 1
head_dim: 512
q_lora_rank: 1024
qk_rope_head_dim: 64
o_groups: 8
o_lora_rank: 1024
sliding_window_size: 128
compress_ratios: [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
  4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4]

use_indexer: true
indexer_n_heads: 64
indexer_head_dim: 128
indexer_topk: 512

rope_type: yarn
rope_max_timescale: 10000
compressed_rope_max_timescale: 160_000
rope_interleave: true
max_position_embeddings: 1048576
original_max_position_embeddings: 65536
rope_factor: 16

num_experts: 256
num_experts_per_tok: 6
base_moe_mlp_dim: 2048
shared_experts: 1
first_num_hash_layers: 3
mlp_activations_limit: 10
routed_score_func: sqrtsoftplus
norm_topk_prob: true
routed_scaling_factor: 1.5
routed_bias: true

# The experts are balanced as DeepSeek-V3's were.
routed_bias_update_rate: 1.0e-3
load_balance_loss_weight: 1.0e-4
