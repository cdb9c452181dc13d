# Gemma 4 26B-A4B in bfloat16 on 2 nodes of 8 H100s. It trains on synthetic tokens until you name your data.
base_config: qwen3-30b-bf16-h100-8.yml
model_name: gemma4-26b
compile_topology_num_slices: 2

per_device_batch_size: 2
dcn_data_parallelism: 1
dcn_fsdp_parallelism: -1

# A turn of this model's loop holds several layers, whose gathers overlap one another's work. Gathering a whole turn
# ahead would cost its memory again, and make the compiler unroll short loops.
xla_flags:
  - --xla_gpu_enable_pipelined_all_gather=false
  - --xla_gpu_enable_pipelined_reduce_scatter=false
