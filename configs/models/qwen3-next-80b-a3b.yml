# Qwen3-Next-80B-A3B: 80B parameters, 3B of them active. Three layers in four have linear attention.
base_emb_dim: 2048
base_num_decoder_layers: 48
vocab_size: 151936
normalization_layer_epsilon: 1.0e-6
zero_centered_norms: true

mixer_pattern: [gated_delta_net, gated_delta_net, gated_delta_net, global]
gdn_num_key_heads: 16
gdn_num_value_heads: 32
gdn_key_head_dim: 128
gdn_value_head_dim: 128
gdn_conv_kernel_dim: 4

base_num_query_heads: 16
base_num_kv_heads: 2
head_dim: 256
use_qk_norm: true
gated_attention: true
partial_rotary_factor: 0.25
rope_max_timescale: 10_000_000
rope_interleave: false
max_position_embeddings: 262144

num_experts: 512
num_experts_per_tok: 10
base_moe_mlp_dim: 512
shared_experts: 1
gated_shared_expert: true
norm_topk_prob: true

# The experts are balanced over the batch, with transformers' weight for this family.
load_balance_loss_weight: 1.0e-3
load_balance_scope: global
