# DeepSeek-V3.2: DeepSeek-V3 with sparse attention.
base_config: deepseek3-671b.yml
use_indexer: true
indexer_n_heads: 64
indexer_head_dim: 128
indexer_topk: 2048
