# DeepSeek-V2-Lite: 15.7B parameters, 2.4B of them active besides the embedding.
base_config: deepseek3-671b.yml

base_emb_dim: 2048
base_mlp_dim: 10944
base_num_decoder_layers: 27
vocab_size: 102400
base_num_query_heads: 16
base_num_kv_heads: 16
q_lora_rank: 0
mscale: 0.707

num_experts: 64
num_experts_per_tok: 6
base_moe_mlp_dim: 1408
shared_experts: 2
first_num_dense_layers: 1
routed_score_func: softmax
norm_topk_prob: false
routed_scaling_factor: 1.0
routed_bias: false
n_routing_groups: -1
topk_routing_group: -1
routing_group_top_k: 1

# The experts are balanced with the weight that its config.json gives.
routed_bias_update_rate: 0
load_balance_loss_weight: 1.0e-3
