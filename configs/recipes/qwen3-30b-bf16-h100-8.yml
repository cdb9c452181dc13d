# Qwen3-30B-A3B in bfloat16 on one node of 8 H100s. It trains on synthetic tokens until you name your data.
model_name: qwen3-30b-a3b
compile_topology: h100-80gb-8
launcher: jobset
dataset_type: synthetic

per_device_batch_size: 4
max_target_length: 4096
load_balance_loss_weight: 1.0e-3

# FSDP alone: no token travels or is dropped, and no card waits for another's busy expert.
ici_fsdp_parallelism: -1
# A GPU gathers along an array's first axis. Split by width, whole stacks of experts would be transposed for it.
shard_exp_on_fsdp: true

mu_dtype: bfloat16
grad_dtype: bfloat16

# The next layer's weights are gathered, and the last one's gradients scattered, while a layer computes.
xla_flags:
  - --xla_gpu_enable_latency_hiding_scheduler=true
  - --xla_gpu_enable_pipelined_all_gather=true
  - --xla_gpu_enable_pipelined_reduce_scatter=true
