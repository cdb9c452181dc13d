# Nemotron 3 Nano: 31.6B parameters, 3.6B of them active. Each layer is only Mamba-2, only attention or only experts.
base_emb_dim: 2688
base_num_decoder_layers: 52
vocab_size: 131072

mixer_pattern: [
  mamba2, no_mixer, mamba2, no_mixer, mamba2, global, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, global,
  no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, global, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2,
  global, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, global, no_mixer, mamba2, no_mixer, mamba2, no_mixer,
  mamba2, no_mixer, mamba2, global, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, no_mixer
]
mlp_after_mixer: false
mamba_num_heads: 64
mamba_num_groups: 8
mamba_head_dim: 64
mamba_state_dim: 128

base_num_query_heads: 32
base_num_kv_heads: 2
head_dim: 128
rope_type: nope
max_position_embeddings: 262144

mlp_activations: [relu2]
num_experts: 128
num_experts_per_tok: 6
base_moe_mlp_dim: 1856
shared_experts: 1
shared_expert_mlp_dim: 3712
routed_score_func: sigmoid
norm_topk_prob: true
routed_scaling_factor: 2.5
routed_bias: true

# The selection bias balances the experts, with a slight loss beside it.
routed_bias_update_rate: 1.0e-3
load_balance_loss_weight: 1.0e-4
