# DeepSeek-V4-Flash in bfloat16 on 64 TPU7x chips. It trains on synthetic tokens until you name your data.
model_name: deepseek4-284b
compile_topology: tpu7x-128
dataset_type: synthetic

max_target_length: 8192
per_device_batch_size: 1
mu_dtype: bfloat16
grad_dtype: bfloat16
