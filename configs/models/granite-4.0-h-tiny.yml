# Granite 4.0 H Tiny: 7B parameters, 1B of them active. Nine layers in ten have Mamba-2.
base_emb_dim: 1536
base_num_decoder_layers: 40
vocab_size: 100352
logits_via_embedding: true
normalize_embedding_logits: false
embedding_multiplier: 12
residual_multiplier: 0.22
logits_scaling: 6

mixer_pattern: [mamba2, mamba2, mamba2, mamba2, mamba2, global, mamba2, mamba2, mamba2, mamba2]
mamba_num_heads: 48
mamba_num_groups: 1
mamba_head_dim: 64
mamba_state_dim: 128

base_num_query_heads: 12
base_num_kv_heads: 4
head_dim: 128
attention_multiplier: 0.0078125
rope_type: nope
max_position_embeddings: 131072

num_experts: 64
num_experts_per_tok: 6
base_moe_mlp_dim: 512
shared_experts: 1
shared_expert_mlp_dim: 1024
norm_topk_prob: true

# The experts are balanced over the batch, with transformers' weight for this family.
load_balance_loss_weight: 1.0e-3
load_balance_scope: global
