# DeepSeek-V3's design with plain RoPE, at a size that a laptop trains on bytes.
base_emb_dim: 128
base_mlp_dim: 384
base_num_decoder_layers: 4
vocab_size: 320
normalization_layer_epsilon: 1.0e-6

attention_type: mla
base_num_query_heads: 4
base_num_kv_heads: 4
q_lora_rank: 64
kv_lora_rank: 64
qk_nope_head_dim: 32
qk_rope_head_dim: 16
v_head_dim: 32
rope_type: default

num_experts: 16
num_experts_per_tok: 2
base_moe_mlp_dim: 128
shared_experts: 1
first_num_dense_layers: 1
routed_score_func: sigmoid
norm_topk_prob: true
routed_scaling_factor: 2.5
routed_bias: true
routed_bias_update_rate: 1.0e-3
