# DeepSeek-V3.2 at 131,072 tokens a row, on 32 nodes of 8 H100s. It trains on synthetic tokens until you name your data.
base_config: deepseek3-671b-bf16-h100-256.yml
model_name: deepseek3.2-671b

# All nodes share each row, and each card of a node has a row of its own. Only the narrow entries cross between nodes.
max_target_length: 131072
per_device_batch_size: 0.03125
dcn_fsdp_parallelism: 1
dcn_context_parallelism: 32
shard_exp_on_fsdp: false
