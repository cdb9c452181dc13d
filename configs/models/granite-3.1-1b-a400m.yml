# IBM's Granite 3.1 1B-A400M: 1.3B parameters, 0.4B of them active.
base_emb_dim: 1024
base_mlp_dim: 512
base_num_decoder_layers: 24
vocab_size: 49155
normalization_layer_epsilon: 1.0e-6
logits_via_embedding: true
normalize_embedding_logits: false
embedding_multiplier: 12.0
residual_multiplier: 0.22
logits_scaling: 6.0

base_num_query_heads: 16
base_num_kv_heads: 8
head_dim: 64
attention_multiplier: 0.015625
rope_max_timescale: 1_500_000
rope_interleave: false
max_position_embeddings: 131072

num_experts: 32
num_experts_per_tok: 8
norm_topk_prob: true

# The experts are balanced over the batch, with transformers' weight for this family.
load_balance_loss_weight: 1.0e-3
load_balance_scope: global
