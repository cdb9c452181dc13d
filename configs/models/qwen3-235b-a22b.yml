# Qwen3-235B-A22B, as released in July 2025: 235B parameters, 22B of them active.
base_config: qwen3-30b-a3b.yml

base_emb_dim: 4096
base_num_decoder_layers: 94
base_num_query_heads: 64
rope_max_timescale: 5_000_000
base_moe_mlp_dim: 1536
