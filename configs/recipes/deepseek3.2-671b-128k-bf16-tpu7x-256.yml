# DeepSeek-V3.2 at 131,072 tokens a row, on 128 TPU7x chips. It trains on synthetic tokens until you name your data.
model_name: deepseek3.2-671b
compile_topology: tpu7x-256
dataset_type: synthetic

max_target_length: 131072
per_device_batch_size: 0.03125
ici_context_parallelism: 32
mu_dtype: bfloat16
grad_dtype: bfloat16
