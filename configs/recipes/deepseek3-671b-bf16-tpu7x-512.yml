# DeepSeek-V3 in bfloat16 on 256 TPU7x chips. It trains on synthetic tokens until you name your data.
# The layout, attention blocks and compiler flags follow Google's recipe in AI-Hypercomputer/tpu-recipes.
model_name: deepseek3-671b-2dfsdp
compile_topology: tpu7x-512
dataset_type: synthetic

per_device_batch_size: 8
max_target_length: 4096
routed_bias_update_rate: 1.0e-3
load_balance_loss_weight: 1.0e-4

ici_fsdp_parallelism: -1
ici_fsdp_transpose_parallelism: 2
use_2d_fsdp_sharding: true
allow_split_physical_axes: true

remat_policy: custom
decoder_layer_input: offload
mu_dtype: bfloat16
grad_dtype: bfloat16

use_iota_embed: true
use_tokamax_gmm: true
use_tokamax_splash: true
sa_block_q: 2048
sa_block_kv: 2048
sa_block_q_dkv: 2048
sa_block_kv_dkv: 2048
sa_block_kv_dkv_compute: 2048
cost_estimate_flops_fwd: 5_000_000_000_000
cost_estimate_flops_bwd: 5_000_000_000_000

libtpu_flags:
  - --xla_tpu_scoped_vmem_limit_kib=65536
  - --xla_tpu_bf16_emission_mode=NATIVE_EMISSION
  - --xla_tpu_enable_sparse_core_reduce_scatter_v2=true
  - --xla_tpu_enable_sparse_core_collective_offload_all_gather=true
  - --xla_tpu_enable_sparse_core_collective_offload_2d_all_gather=true
  - --xla_tpu_enable_all_gather_offload_tracing=true
  - --xla_tpu_use_tc_device_shape_on_sc=True
  - --xla_sc_disable_megacore_partitioning=True
  - --xla_tpu_enable_async_collective_fusion_fuse_all_gather=false
  - --xla_enable_async_all_gather=true
  - --xla_tpu_prefer_async_allgather_to_allreduce=true
  - --xla_tpu_enable_sparse_core_collective_offload_all_reduce=true
  - --xla_tpu_enable_sparse_core_collective_offload_reduce_scatter=true
  - --xla_tpu_enable_sparse_core_collective_offload_3d_all_gather=true
  - --xla_tpu_use_single_sparse_core_for_all_gather_offload=true
  - --xla_tpu_enable_concurrent_sparse_core_offloading=true
  - --xla_tpu_aggressive_opt_barrier_removal=true
  - --xla_tpu_enable_offloading_gather_to_sparsecore=true
  - --xla_tpu_sparse_core_all_gather_latency_multiplier=1
  - --xla_tpu_sparse_core_reduce_scatter_latency_multiplier=3
  - --xla_tpu_enable_sparse_core_collective_aggregator=true
  - --xla_tpu_enable_latency_hiding_layer_scheduler=true
  - --xla_tpu_scheduler_percent_shared_memory_limit=150
  - --xla_tpu_enable_layer_scheduler_for_dependent_collectives=true
  - --xla_tpu_pcie_bandwidth_multiplier=0.03
  - --xla_tpu_enable_multi_compute_overlap_in_layer_scheduler=false
  - --xla_tpu_enable_sparse_core_offload_queuing_in_lhs=true
  - --xla_tpu_enable_sparse_core_collective_offload_nd_reduce_scatter=true
  - --xla_tpu_enable_3d_reduce_scatter_decomposer=false
