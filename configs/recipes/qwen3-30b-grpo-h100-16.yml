# GRPO on Qwen3-30B-A3B, on two nodes of 8 H100s. One node trains, and the other samples a step ahead of it.
# It plays the calculator's episodes until you name your weights, your prompts, and your rewards or environment.
base_config: qwen3-30b-bf16-h100-8.yml
compile_topology_num_slices: 2

use_grpo: true
dataset_type: environment
environment_path: configs/calculator.py
environment: Calculator
num_generations: 8
learning_rate: 1.0e-6
grpo_beta: 0                    # A reference would be another copy of the weights.

sampler_devices_fraction: 0.5
rollout_expert_parallelism: 8
off_policy_steps: 1
