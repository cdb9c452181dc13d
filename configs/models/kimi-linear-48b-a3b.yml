# Kimi Linear: 48B parameters without the embedding and the head, 3B of them active. Most layers have delta attention.
base_emb_dim: 2304
base_mlp_dim: 9216
base_num_decoder_layers: 27
vocab_size: 163840

attention_type: mla
mixer_pattern: [
  kda, kda, kda, mla, kda, kda, kda, mla, kda, kda, kda, mla, kda, kda, kda, mla, kda, kda, kda, mla,
  kda, kda, kda, mla, kda, kda, mla
]
kda_num_heads: 32
kda_head_dim: 128

base_num_query_heads: 32
base_num_kv_heads: 32
rope_type: nope
max_position_embeddings: 1048576

num_experts: 256
num_experts_per_tok: 8
base_moe_mlp_dim: 1024
shared_experts: 1
first_num_dense_layers: 1
routed_score_func: sigmoid
norm_topk_prob: true
routed_scaling_factor: 2.446
routed_bias: true

# The selection bias balances the experts, at the rate of DeepSeek-V3.
routed_bias_update_rate: 1.0e-3
