# Ai2's OLMoE-1B-7B: 6.9B parameters, 1.3B of them active.
base_emb_dim: 2048
base_mlp_dim: 1024
base_num_decoder_layers: 16
vocab_size: 50304

base_num_query_heads: 16
base_num_kv_heads: 16
head_dim: 128
use_qk_norm: true
qk_norm_across_heads: true
rope_interleave: false
max_position_embeddings: 4096

num_experts: 64
num_experts_per_tok: 8

# The router is trained as in the OLMoE paper.
load_balance_loss_weight: 1.0e-2
load_balance_scope: global
router_z_loss_weight: 1.0e-3
