# Nemotron 3 Super: 120.7B parameters, without its prediction layer. Its experts work at a quarter of the width.
base_config: nemotron3-nano-30b-a3b.yml
base_emb_dim: 4096
base_num_decoder_layers: 88

mixer_pattern: [
  mamba2, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, global, no_mixer, mamba2, no_mixer, mamba2, no_mixer,
  mamba2, no_mixer, mamba2, global, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, global,
  no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, global, no_mixer, mamba2,
  no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, global, no_mixer, mamba2, no_mixer, mamba2,
  no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, global, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2,
  no_mixer, mamba2, no_mixer, mamba2, global, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2,
  global, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, no_mixer, mamba2, no_mixer
]
mamba_num_heads: 128

num_experts: 512
num_experts_per_tok: 22
moe_expert_input_dim: 1024
base_moe_mlp_dim: 2688
shared_expert_mlp_dim: 5376
routed_scaling_factor: 5.0
