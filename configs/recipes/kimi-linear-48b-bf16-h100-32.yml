# Kimi Linear in bfloat16 on 4 nodes of 8 H100s. It trains on synthetic tokens until you name your data.
base_config: gemma4-26b-bf16-h100-16.yml
model_name: kimi-linear-48b-a3b
compile_topology_num_slices: 4

# Experts within a node, and FSDP across nodes.
ici_fsdp_parallelism: 1
ici_expert_parallelism: 8
