# A few steps with an evaluation and a checkpoint: does this install, and this machine, train?
run_name: smoke
model_name: deepseek3-tiny
dataset_type: builtin

steps: 6
per_device_batch_size: 4
max_target_length: 64
learning_rate: 3.0e-3

eval_interval: 3
eval_steps: 2
checkpoint_period: 3
