# OpenAI's gpt-oss-120b: 116.8B parameters.
base_config: gpt-oss-20b.yml

base_num_decoder_layers: 36
num_experts: 128
