# DeepSeek-V4-Pro: 1.6T parameters, 49B of them active.
base_config: deepseek4-284b.yml
base_emb_dim: 7168
base_num_decoder_layers: 61
base_num_query_heads: 128
q_lora_rank: 1536
o_groups: 16
compress_ratios: [128, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
  4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
  4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4]
indexer_topk: 1024

num_experts: 384
base_moe_mlp_dim: 3072
routed_scaling_factor: 2.5
