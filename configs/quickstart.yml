# A small DeepSeek-V3 learns Python's standard library, byte by byte, on a laptop's CPU.
run_name: quickstart
model_name: deepseek3-tiny
dataset_type: builtin

steps: 320
per_device_batch_size: 16
max_target_length: 64
remat_policy: none              # A model this small has no need to recompute.

learning_rate: 3.0e-3
lr_schedule_type: wsd
wsd_decay_steps_fraction: 0.4
learning_rate_final_fraction: 0.02

eval_interval: 160
eval_steps: 48

sample_after_training: true
prompt: "    def "
decode_sampling_strategy: weighted
decode_sampling_temperature: 0.6
