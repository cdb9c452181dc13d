# Kimi K2: DeepSeek-V3's design at 1.03T parameters, 32B of them active.
base_config: deepseek3-671b.yml

vocab_size: 163840
base_num_query_heads: 64
base_num_kv_heads: 64

rope_max_timescale: 50_000
max_position_embeddings: 131072
rope_factor: 32
beta_fast: 1

num_experts: 384
first_num_dense_layers: 1
routed_scaling_factor: 2.827
n_routing_groups: -1
topk_routing_group: -1
