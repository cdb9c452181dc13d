# OpenAI's gpt-oss-20b: 20.9B parameters.
base_emb_dim: 2880
base_mlp_dim: 2880
base_num_decoder_layers: 24
vocab_size: 201088
normalization_layer_epsilon: 1.0e-5

base_num_query_heads: 64
base_num_kv_heads: 8
head_dim: 64
attention_bias: true
attention_sink: true
sliding_window_size: 128
sliding_window_pattern: [true, false]

rope_type: yarn
rope_max_timescale: 150_000
rope_interleave: false
max_position_embeddings: 131072
original_max_position_embeddings: 4096
rope_factor: 32
rope_truncate: false
rope_attention_scaling: true

mlp_bias: true
mlp_activations_limit: 7.0
swiglu_alpha: 1.702
swiglu_up_offset: 1.0

num_experts: 32
num_experts_per_tok: 4
norm_topk_prob: true
router_logit_bias: true

# The experts are balanced over the batch, with transformers' weight for this family.
load_balance_loss_weight: 1.0e-3
load_balance_scope: global
