# DeepSeek-V3 with its weights stored over two mesh axes, for pods too large for one FSDP axis.
base_config: deepseek3-671b.yml

mesh_axes: [data, stage, fsdp, fsdp_transpose, expert, context]
data_sharding: [[data, stage, fsdp, fsdp_transpose, expert, context]]
override_logical_axis_rules: true
logical_axis_rules:
  - [activation_batch, [data, fsdp, fsdp_transpose, expert, context]]
  - [embed, [fsdp]]
  - [embed_attn, [fsdp]]
  - [embed_moe, [fsdp]]
  - [embed_router, [fsdp]]
  - [embed_vocab, [fsdp, fsdp_transpose]]
  - [q_lora, [fsdp]]
  - [kv_lora, [fsdp]]
  - [q_lora_up_proj, [fsdp_transpose, expert]]
  - [kv_lora_up_proj, [fsdp_transpose, expert]]
  - [heads, [fsdp_transpose, expert]]
  - [q_heads, [fsdp_transpose, expert]]
  - [kv_heads, [fsdp_transpose, expert]]
  - [mlp, [fsdp_transpose, expert]]
  - [mlp_moe, [fsdp_transpose, expert]]
  - [layers, [stage]]
