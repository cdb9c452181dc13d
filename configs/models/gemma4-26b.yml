# Gemma 4 26B-A4B's text model: 25.2B parameters, 3.8B of them active. Five layers in six have a window.
base_emb_dim: 2816
base_num_decoder_layers: 30
vocab_size: 262144
normalization_layer_epsilon: 1.0e-6
logits_via_embedding: true
normalize_embedding_logits: false
embedding_multiplier: 53.0659966456864  # This is the root of the width.
final_logits_soft_cap: 30
use_post_attn_norm: true
use_post_ffw_norm: true
use_layer_scale: true

base_num_query_heads: 16
base_num_kv_heads: 8
head_dim: 256
global_num_kv_heads: 2
global_head_dim: 512
share_kv_projections: true
use_qk_norm: true
use_value_norm: true
attention_multiplier: 1
sliding_window_size: 1024
sliding_window_pattern: [true, true, true, true, true, false]
rope_interleave: false
global_rope_max_timescale: 1_000_000
global_rope_proportion: 0.25
max_position_embeddings: 262144

mlp_activations: [gelu, linear]
num_experts: 128
num_experts_per_tok: 8
base_moe_mlp_dim: 704
shared_experts: 1
shared_expert_mlp_dim: 2112
separate_expert_norms: true
norm_topk_prob: true
routed_expert_scale: true

# Its makers have not said how they balance the experts, so this is the usual weight.
load_balance_loss_weight: 1.0e-3
load_balance_scope: global
