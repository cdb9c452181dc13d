# GLM-4.5-Air: 106B parameters, 12B of them active. For its prediction layer, add mtp_num_layers=1.
base_emb_dim: 4096
base_mlp_dim: 10944
base_num_decoder_layers: 46
vocab_size: 151552

base_num_query_heads: 96
base_num_kv_heads: 8
head_dim: 128
attention_bias: true
attention_out_bias: false
partial_rotary_factor: 0.5
rope_max_timescale: 1_000_000
rope_interleave: false
max_position_embeddings: 131072

num_experts: 128
num_experts_per_tok: 8
base_moe_mlp_dim: 1408
shared_experts: 1
first_num_dense_layers: 1
routed_score_func: sigmoid
norm_topk_prob: true
routed_bias: true

# The experts are balanced as in the GLM-4.5 report.
routed_bias_update_rate: 1.0e-3
load_balance_loss_weight: 1.0e-4
