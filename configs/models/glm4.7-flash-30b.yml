# GLM-4.7-Flash: 30B parameters, 3B of them active. For its prediction layer, add mtp_num_layers=1.
base_emb_dim: 2048
base_mlp_dim: 10240
base_num_decoder_layers: 47
vocab_size: 154880

attention_type: mla
base_num_query_heads: 20
base_num_kv_heads: 20
q_lora_rank: 768
kv_lora_rank: 512
qk_nope_head_dim: 192
qk_rope_head_dim: 64
v_head_dim: 256
rope_max_timescale: 1_000_000
max_position_embeddings: 202752

num_experts: 64
num_experts_per_tok: 4
base_moe_mlp_dim: 1536
shared_experts: 1
first_num_dense_layers: 1
routed_score_func: sigmoid
norm_topk_prob: true
routed_scaling_factor: 1.8
routed_bias: true

# The experts are balanced as in the GLM-4.5 report.
routed_bias_update_rate: 1.0e-3
load_balance_loss_weight: 1.0e-4
