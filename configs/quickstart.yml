# A small DeepSeek-V3 learns Python's standard library, byte by byte, on a laptop's CPU.
run_name: quickstart
model_name: deepseek3-tiny
dataset_type: builtin

steps: 400
per_device_batch_size: 8
max_target_length: 128
learning_rate: 3.0e-3
remat_policy: none              # A model this small has no need to recompute.

eval_interval: 100
eval_steps: 32
