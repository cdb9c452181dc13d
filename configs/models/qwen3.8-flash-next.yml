# Qwen3.8-Flash-Next, which has Qwen4's architecture: 125B parameters, 6B of them active, and 51B in tables of n-grams.
base_config: qwen3-next-80b-a3b.yml
base_emb_dim: 2560
vocab_size: 248320
base_num_query_heads: 24
gdn_num_value_heads: 48
gdn_output_gate_activation: sigmoid
base_moe_mlp_dim: 640

use_indexer: true
indexer_n_heads: 4
indexer_head_dim: 128
indexer_topk: 2048
index_select_block_size: 4

hc_count: 4
hc_lowrank: 320
use_ple_layer: true
ple_layer_id: [1]
ple_eos_token_id: 248044
