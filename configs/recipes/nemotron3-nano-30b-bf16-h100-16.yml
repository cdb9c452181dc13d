# Nemotron 3 Nano in bfloat16 on 2 nodes of 8 H100s. It trains on synthetic tokens until you name your data.
base_config: gemma4-26b-bf16-h100-16.yml
model_name: nemotron3-nano-30b-a3b
