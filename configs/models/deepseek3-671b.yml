# DeepSeek-V3 as published: 671B parameters, 37B of them active.
# Its paper also trains with mtp_num_layers=1.
base_emb_dim: 7168
base_mlp_dim: 18432
base_num_decoder_layers: 61
vocab_size: 129280
normalization_layer_epsilon: 1.0e-6

attention_type: mla
base_num_query_heads: 128
base_num_kv_heads: 128
q_lora_rank: 1536
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128

rope_type: yarn
rope_max_timescale: 10000
rope_interleave: true
max_position_embeddings: 163840
original_max_position_embeddings: 4096
rope_factor: 40
beta_fast: 32
beta_slow: 1
mscale: 1.0

num_experts: 256
num_experts_per_tok: 8
base_moe_mlp_dim: 2048
shared_experts: 1
first_num_dense_layers: 3
routed_score_func: sigmoid
norm_topk_prob: true
routed_scaling_factor: 2.5
routed_bias: true
n_routing_groups: 8
topk_routing_group: 4

# The experts are balanced as in the DeepSeek-V3 report.
routed_bias_update_rate: 1.0e-3
load_balance_loss_weight: 1.0e-4
