# A tiny MoE learns from rewards alone to use a calculator, on a laptop's CPU. An episode reads 4+8> 4+8 =12> =12.
run_name: calculator
use_grpo: true
environment_path: configs/calculator.py
environment: Calculator
chat_template: "{% for x in messages %}{{ x.content }}{{ eos_token if x.role == 'assistant' else '>' }}{% endfor %}"
max_turns: 2
max_new_tokens: 3               # This is for each turn.
max_target_length: 16

model_name: default
vocab_size: 264
base_emb_dim: 64
base_num_decoder_layers: 1
base_num_query_heads: 8
base_num_kv_heads: 8
head_dim: 16
sliding_window_size: 4
rope_max_timescale: 20          # In so short a row, each frequency should tell neighbours apart.
num_experts: 4
num_experts_per_tok: 2
base_moe_mlp_dim: 32
dtype: float32
remat_policy: none

steps: 700
per_device_batch_size: 128      # These are episodes: 16 for each of 8 problems.
num_generations: 16
learning_rate: 4.0e-3
adam_weight_decay: 0
learning_rate_final_fraction: 0.3
warmup_steps_fraction: 0.02
# The reference is near uniform, so the true gradient of the divergence from it keeps the model exploring.
grpo_beta: 0.008
use_bias_correction_kl: true
scale_rewards: none             # Scaled up, a tiny difference would make the model settle on a guess.

eval_interval: 100
num_generations_eval: 2
metric_for_best_model: reward
