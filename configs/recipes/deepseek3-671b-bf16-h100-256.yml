# DeepSeek-V3 in bfloat16 on 32 nodes of 8 H100s. It trains on synthetic tokens until you name your data.
# For more, raise compile_topology_num_slices by 32 at a time. The network between nodes bounds its speed: see plan.
model_name: deepseek3-671b
compile_topology: h100-80gb-8
compile_topology_num_slices: 32
launcher: jobset
dataset_type: synthetic

per_device_batch_size: 4
max_target_length: 4096
routed_bias_update_rate: 1.0e-3
load_balance_loss_weight: 1.0e-4

# Tokens travel only within a node, over NVLink. Across nodes each card gathers the weights of its own 32 experts.
ici_expert_parallelism: 8
dcn_fsdp_parallelism: 32
dcn_data_parallelism: -1
# A GPU gathers along an array's first axis. Split by width, whole stacks of experts would be transposed for it.
shard_exp_on_fsdp: true
# A card has room for twice its even share of tokens. learning/moe_dropped_tokens counts any beyond that.
ragged_buffer_factor: 2

remat_policy: custom
decoder_layer_input: offload
mu_dtype: bfloat16
grad_dtype: bfloat16

# The next layer's weights are gathered, and the last one's gradients scattered, while a layer computes.
xla_flags:
  - --xla_gpu_enable_latency_hiding_scheduler=true
  - --xla_gpu_enable_pipelined_all_gather=true
  - --xla_gpu_enable_pipelined_reduce_scatter=true
