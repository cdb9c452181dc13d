# DeepSeek-V4-Flash in bfloat16 on 16 nodes of 8 H100s. It trains on synthetic tokens until you name your data.
base_config: deepseek3-671b-bf16-h100-256.yml
model_name: deepseek4-284b
compile_topology_num_slices: 16
dcn_fsdp_parallelism: 16

per_device_batch_size: 1
max_target_length: 8192
