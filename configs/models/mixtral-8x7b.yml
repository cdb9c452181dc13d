# Mixtral 8x7B: 46.7B parameters, 12.9B of them active.
base_emb_dim: 4096
base_mlp_dim: 14336
base_num_decoder_layers: 32
vocab_size: 32000
normalization_layer_epsilon: 1.0e-5

base_num_query_heads: 32
base_num_kv_heads: 8
head_dim: 128
rope_max_timescale: 1_000_000
rope_interleave: false
max_position_embeddings: 32768

num_experts: 8
num_experts_per_tok: 2
norm_topk_prob: true

# The experts are balanced over the batch, with the weight that its config.json gives.
load_balance_loss_weight: 2.0e-2
load_balance_scope: global
