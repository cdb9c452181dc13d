# Granite 4.0 H Tiny in bfloat16 on one node of 8 H100s. It trains on synthetic tokens until you name your data.
base_config: gemma4-26b-bf16-h100-16.yml
model_name: granite-4.0-h-tiny
compile_topology_num_slices: 1
per_device_batch_size: 4
