# Every key of maxmoe, with its default. Your own file holds only what it changes.
# From lowest to highest: this file, the preset, your file, M_<KEY> variables, the command line.

# ---- Run ---------------------------------------------------------------------------------------
run_name: ""                    # This names the run's folder. If it is empty, the model's name serves.
base_output_directory: runs     # Each run's folder lies in this one, which may be in a gs:// bucket.
# The run ends after this many steps, counted from its first stage. With -1 it ends with num_epoch passes, or with the
# schedule. Unless you set it, it ends with those where they come first.
steps: 1000
init_weights_seed: 0            # Random starting weights are drawn from this seed.
jax_cache_dir: ~/jax_cache      # This folder keeps compiled programs between runs. If it is empty, none are kept.
cpu_devices: 0                  # The CPU simulates this many devices. With 0 the run uses the real ones.
# With cpu a run keeps off the accelerators. With tpu or gpu, a host that has none is refused.
hardware: ""
# The process runs alone, even where the environment shows a job of several hosts.
skip_jax_distributed_system: false
jax_distributed_initialization_timeout: 300     # A host waits this many seconds for the others to join.

# ---- Model -------------------------------------------------------------------------------------
# This preset replaces the architecture below. The name "default" takes these values as they stand.
model_name: deepseek3-tiny
override_model_config: false    # A config file may contradict its preset's architecture.
base_emb_dim: 2048              # The residual stream has this width.
base_mlp_dim: 7168              # A dense layer's MLP has this width.
base_num_decoder_layers: 16     # The model has this many layers.
vocab_size: 32000               # The embedding and the head have this many ids, which must cover the tokenizer's.
# RMS norms add this to the mean square. The two inner norms of MLA always add 1e-6.
normalization_layer_epsilon: 1.0e-5
logits_via_embedding: false     # The output head is tied to the embedding.
normalize_embedding_logits: true        # A tied head's logits are divided by the square root of base_emb_dim.
embedding_multiplier: 1.0       # The embedded tokens are multiplied by this.
residual_multiplier: 1.0        # What each half of a layer adds to the residual stream is multiplied by this.
logits_scaling: 1.0             # The logits are divided by this.
final_logits_soft_cap: 0.0      # The logits then become cap x tanh(logit / cap). With 0 they are left alone.
zero_centered_norms: false      # A norm multiplies by 1 plus its weight, which starts at 0 and decays towards it.
use_post_attn_norm: false       # A mixer's output is normed before it joins the residual stream.
use_post_ffw_norm: false        # The output of a layer's MLP and experts is normed before it joins the residual stream.
use_layer_scale: false          # Each layer ends by multiplying the residual stream by a learned number.

# ---- Residual streams and n-gram embeddings ----------------------------------------------------
# A token's state is this many streams, which DeepSeek's manifold-constrained hyper-connections (mHC) mix. With 1 it is
# the plain residual sum.
mhc_expansion_rate: 1
sinkhorn_iterations: 20         # The rows and columns of each of mHC's mixing matrices are normalized this many times.
mhc_epsilon: 1.0e-6             # This is added to mHC's gates, and to the sums that it divides by.
hc_count: 1                     # A token's state is this many streams, which Qwen's gates read and write.
hc_lowrank: 320                 # The gate that reads those streams has this rank.
use_ple_layer: false            # Some layers start by adding embeddings of the last few tokens' n-grams to the streams.
ple_layer_id: [1]               # These layers do that. They are numbered from 0.
ple_embed_dim: -1               # All n-gram embeddings of a token have this width together. With -1 it is base_emb_dim.
ple_conv_kernel_size: 4         # A convolution then sees this many tokens, which lie ngram_size apart.
ple_seed: 1234                  # The hash of an n-gram is drawn from this seed.
ple_eos_token_id: 0             # This id ends an n-gram, and stands in for the tokens before a document.
ngram_size: 3                   # The n-grams have from 2 to this many tokens.
heads_per_ngram: 8              # Each length of n-gram is hashed into this many tables.
ngram_vocab_size_base: 20_000_000       # The tables' sizes are the primes from this number on.
make_ngram_vocab_size_divisible_by: 128 # A layer's tables are stored as one, whose rows are padded to a multiple of this.

# ---- Hugging Face ------------------------------------------------------------------------------
# This folder or hub id gives the architecture, the weights and the tokenizer, in place of a preset.
hf_model_path: ""
# The model is read at this branch, tag or commit. If it is empty, main serves as it was when the run started.
hf_revision: ""
# The hub gets this token, which is never logged or saved. If it is empty, HF_TOKEN or your saved login serves.
hf_access_token: ""
upcycle: false                  # Each MLP of a dense hf_model_path is copied into num_experts experts.
export_path: ""                 # The commands export and prune write this folder, or for gguf this file.
# The export has weights in bf16, float32, fp8_block, nvfp4 or mxfp4. With peft it has the adapters alone, and with gguf
# it is one file for llama.cpp.
export_format: bf16
# A GGUF file has its matrices in float32, bf16, q8_0 or q4_0. With mxfp4 the experts have 4 bits, and the others 8.
gguf_type: bf16
export_shard_bytes: 2_000_000_000       # No safetensors file is larger than this, unless one tensor is.

# ---- Pruning -----------------------------------------------------------------------------------
prune_to_experts: -1            # The command prune keeps this many experts in each layer.
prune_tokens: 131072            # It scores them on this many tokens, and takes the held-out loss on as many at most.

# ---- Attention ---------------------------------------------------------------------------------
# Layers mix tokens by global (grouped-query attention), mla (latent attention), compressed (DeepSeek-V4's attention),
# gated_delta_net, mamba2 or kda (Kimi's delta attention).
attention_type: global
# This list gives each layer's attention_type where they differ, and repeats to the last layer. With no_mixer a layer has
# only its MLP or its experts.
mixer_pattern: []
mlp_after_mixer: true           # A layer that has a mixer also has an MLP or experts.
base_num_query_heads: 16        # Attention has this many query heads.
base_num_kv_heads: 16           # Grouped-query attention has this many heads of keys and values.
head_dim: 128                   # A head of grouped-query or compressed attention has this size.
global_head_dim: 0              # In layers without the sliding window a head has this size instead, unless this is 0.
global_num_kv_heads: 0          # Layers without the sliding window have this many KV heads instead, unless this is 0.
share_kv_projections: false     # In layers without the sliding window, the projection of the keys also gives the values.
use_value_norm: false           # Grouped-query attention puts an RMS norm without a weight on each head's values.
q_lora_rank: 0                  # MLA and compressed attention narrow their queries to this width, unless it is 0.
kv_lora_rank: 512               # MLA compresses its keys and values to this width.
qk_nope_head_dim: 128           # The part of MLA's queries and keys that is not rotated has this size.
qk_rope_head_dim: 64            # In MLA and compressed attention, the rotated part of a head has this size.
v_head_dim: 128                 # A value of MLA has this size.
attn_logits_soft_cap: 0.0       # Attention's scores become cap x tanh(score / cap). With 0 they are left alone.
use_qk_norm: false              # Grouped-query attention puts an RMS norm on each head's queries and keys.
qk_norm_across_heads: false     # That norm takes all of a token's heads together, with a weight for each element.
# Grouped-query attention clamps queries, keys and values to this size, after any norm. With -1 it does not.
clip_qkv: -1.0
# Grouped-query attention multiplies its scores by this. With -1 that is 1 / sqrt(head_dim).
attention_multiplier: -1.0
partial_rotary_factor: 1.0      # In grouped-query attention, RoPE rotates this share of each head, from its start.
gated_attention: false          # Attention's result is multiplied by the sigmoid of one more projection of its input.
attention_bias: false           # The projections of attention's input have biases.
attention_out_bias: true        # Under attention_bias, the projection of its output has one too.
attention_sink: false           # Each head has a learned score that takes a share of the softmax.
sliding_window_size: 0          # A query sees this many keys, its own included. With 0 it sees all earlier ones.
sliding_window_pattern: [true]  # This list says which layers have that window, and repeats to the last layer.
# An indexer chooses the keys to which each query attends. A layer with the sliding window has none, unless its
# attention is compressed.
use_indexer: false
indexer_n_heads: 64             # The indexer has this many heads, which share one key for each token.
indexer_head_dim: 128           # A head of the indexer has this size.
indexer_topk: 2048              # It chooses this many tokens, or in compressed attention this many compressed entries.
indexer_rope_interleave: false  # The indexer rotates neighbouring elements together, and not the two halves.
# With 0 the indexer is DeepSeek's, which scores single tokens. Otherwise it is Qwen's, which scores blocks of this many.
index_select_block_size: 0
use_index_share: false          # Some layers have no indexer, and attend to the keys that an earlier layer's has chosen.
index_share_pattern: FSSS       # A layer has an indexer at F and shares at S. The letters repeat to the last layer.
# In compressed attention, a layer also attends to one entry for each so many earlier tokens, or with 0 to its window
# alone. The list repeats to the last layer.
compress_ratios: []
sparse_compress_ratio: 4        # In the layers with this ratio, an entry also pools the run before, and the indexer works.
o_groups: 0                     # Compressed attention projects its heads in this many groups first, unless this is 0.
o_lora_rank: 0                  # Each of those groups is projected to this width.
gdn_num_key_heads: 16           # Gated DeltaNet has this many heads of queries and keys.
# It has this many heads of values, each with a state. They must be a multiple of its key heads.
gdn_num_value_heads: 32
gdn_key_head_dim: 128           # A query or key of Gated DeltaNet has this size.
gdn_value_head_dim: 128         # A value of Gated DeltaNet has this size.
gdn_conv_kernel_dim: 4          # The causal convolution of Gated DeltaNet sees this many tokens.
gdn_output_gate_activation: silu        # Gated DeltaNet gates its output by silu or by sigmoid.
kda_num_heads: 32               # Kimi's delta attention has this many heads.
kda_head_dim: 128               # A query, key or value of Kimi's delta attention has this size.
kda_conv_kernel_dim: 4          # The causal convolution of Kimi's delta attention sees this many tokens.
mamba_num_heads: 64             # Mamba-2 has this many heads, each with a state. They must be a multiple of its groups.
mamba_num_groups: 8             # Those heads form this many groups, each of which shares its B, its C and its norm.
mamba_head_dim: 64              # A head of Mamba-2 has this size.
mamba_state_dim: 128            # Its state holds this many numbers for each element of the head.
mamba_conv_kernel_dim: 4        # The causal convolution of Mamba-2 sees this many tokens.
mamba_conv_bias: true           # That convolution has a bias.

# ---- Rotary positions --------------------------------------------------------------------------
# The frequencies are plain (default), or stretched as yarn or llama3.1 does it. With nope nothing is rotated.
rope_type: default
rope_max_timescale: 10000       # This is the base of the frequencies, which is often called theta.
global_rope_max_timescale: -1.0 # Layers without the sliding window have this base instead, unless this is -1.
global_rope_proportion: 1.0     # In layers without the sliding window, only this share of the pairs turn: the fastest.
# Layers that have compressed entries have this base instead, and in compressed attention only they are stretched.
compressed_rope_max_timescale: 160_000
# Neighbouring elements are rotated together. Otherwise a head's first half is paired with its second.
rope_interleave: true
rope_linear_scaling_factor: 1.0 # Plain RoPE divides positions by this.
# An export announces this context. Left at its default, it announces the trained length, or YaRN's.
max_position_embeddings: 163840
original_max_position_embeddings: 4096  # YaRN extends a model that was trained on this many positions.
rope_factor: 40                 # YaRN slows the low frequencies by this factor.
# YaRN leaves alone the frequencies that turn more often than this in the original context.
beta_fast: 32
# YaRN fully slows the frequencies that turn less often than this in the original context.
beta_slow: 1
# With MLA and an extended context, scores grow by (0.1 x mscale x ln(rope_factor) + 1) squared.
mscale: 1.0
rope_truncate: true             # YaRN rounds the ends of its blended range to whole dimensions.
rope_attention_scaling: false   # YaRN multiplies sines and cosines by 0.1 x ln(rope_factor) + 1.
rope_attention_factor: -1.0     # YaRN multiplies sines and cosines by this instead, unless it is -1.
llama3_rope_factor: 8.0         # Llama 3.1's scaling slows the low frequencies by this factor.
llama3_low_freq_factor: 1.0     # It fully slows the frequencies that turn less often than this in the original context.
# It leaves alone the frequencies that turn more often than this in the original context.
llama3_high_freq_factor: 4.0
llama3_original_context: 8192   # That original context has this many positions.

# ---- MLPs, dense and expert alike --------------------------------------------------------------
mlp_bias: false                 # The projections of MLPs and experts have biases.
# The activation is SwiGLU as [silu, linear], GeGLU as [gelu, linear], or a squared ReLU without a gate as [relu2].
mlp_activations: [silu, linear]
# The gate of SwiGLU is clamped to this from above, and the up projection from both sides. With -1 neither is.
mlp_activations_limit: -1.0
swiglu_alpha: 1.0               # The activation is gate x sigmoid(swiglu_alpha x gate) x (up + swiglu_up_offset).
swiglu_up_offset: 0.0           # The activation adds this to the up projection.

# ---- Experts -----------------------------------------------------------------------------------
num_experts: 1                  # An MoE layer has this many routed experts. With 1 the model is dense.
num_experts_per_tok: 1          # Each token goes to this many of them.
base_moe_mlp_dim: -1            # A routed expert has this width. With -1 it is base_mlp_dim.
# Routed experts work at this width, to which tokens are projected and from which they return. With -1 there is no
# such projection.
moe_expert_input_dim: -1
# The router and the routed experts each norm their own input, and routed and shared experts each their own output.
separate_expert_norms: false
shared_experts: 0               # Every token also goes through this many shared experts.
shared_expert_mlp_dim: -1       # A shared expert has this width. With -1 it is that of a routed one.
gated_shared_expert: false      # The shared experts' output is multiplied by a learned sigmoid of each token.
first_num_dense_layers: 0       # The model starts with this many dense layers.
mlp_only_layers: []             # These further layers are dense. They are numbered from 0.
first_num_hash_layers: 0        # In this many first layers, a fixed table gives each token's experts by its id.
routed_score_func: softmax      # The router turns its logits into scores by softmax, sigmoid or sqrtsoftplus.
norm_topk_prob: false           # Each token's chosen weights are made to sum to 1.
routed_scaling_factor: 1.0      # The chosen weights are then multiplied by this.
routed_expert_scale: false      # Each chosen weight is also multiplied by a learned number of its expert.
routed_bias: false              # The router has a selection bias, which helps to choose experts and never weights them.
n_routing_groups: -1            # The experts form this many groups. With -1 there are none.
topk_routing_group: -1          # One token may use this many of the groups.
routing_group_top_k: 2          # A group's score is the sum of this many of its best experts' scores.
router_logit_bias: false        # The router's logits have a learned bias.

# ---- Sending tokens to experts -----------------------------------------------------------------
# Under expert parallelism, tokens travel by all-gather and reduce-scatter instead of all-to-all.
use_ring_of_experts: false
# A device takes this multiple of an even share of rows, and drops the rest. With -1 it drops none.
ragged_buffer_factor: -1.0
# An expert takes this multiple of an even share of each sequence, and drops the rest. With -1 it drops none.
capacity_factor: -1.0
# Tokens go to random experts, which gives benchmarks an even load. Such a model cannot learn to route.
use_random_routing: false
# An expert layer works through a device's tokens in this many pieces, which saves memory.
num_moe_token_chunks: 1

# ---- Objective ---------------------------------------------------------------------------------
# Each step moves the selection bias this far towards an even load. With 0 it stays. Unless you or a preset balance a
# new router, one with a selection bias gets 0.001.
routed_bias_update_rate: 0.0
# This weights the balance loss, which is a mean over layers. With 0 it is off. Unless you or a preset balance a new
# router, one without a selection bias gets 0.01.
load_balance_loss_weight: 0.0
# That loss evens the load within each sequence, or with global over a whole micro-batch.
load_balance_scope: sequence
router_z_loss_weight: 0.0       # This weights the mean squared log-partition of the router's logits. With 0 it is off.
z_loss_multiplier: 0.0          # This weights the mean squared log-partition of the output logits. With 0 it is off.
mtp_num_layers: 0               # Multi-token prediction looks this many tokens further ahead, with a layer for each.
mtp_loss_scaling_factor: 0.1    # This weights the mean of those layers' losses.
# Multi-token prediction takes the hidden state after the final norm, as serving engines run it. Weights that were
# trained otherwise, such as MaxText's, turn this off.
mtp_norm_main_hidden_state: true
# The loss makes the logits in at least this many parts, and in more if they would be large.
num_vocab_tiling: 1
# This weights the loss from which indexers learn, and with 0 they stay as they are. Unless you set it, it is 1 in a model
# that starts from nothing, and where you set use_indexer or indexer_sparse_training.
indexer_loss_scaling_factor: 0.0
# Under that loss, attention is sparse and the whole model learns. Otherwise attention is dense, and only the indexers
# learn. It is on wherever the factor is 1 without your having set either.
indexer_sparse_training: false

# ---- LoRA ----------------------------------------------------------------------------------------
enable_lora: false              # The run freezes the model, and trains low-rank adapters on it.
lora_rank: 0                    # Each adapter has this rank. It must be set, unless lora_restore_path gives it.
lora_alpha: 0.0                 # An adapter's output is multiplied by lora_alpha / lora_rank. With 0 that factor is 1.
lora_dropout: 0.0               # In training, each input of an adapter is dropped with this probability.
# The matrices that this regular expression finds get adapters. If it is empty, mixers, MLPs and experts do.
# The router gets one only if the expression spells out router/kernel.
lora_module_path: ""
lora_restore_path: ""           # The adapters start from this checkpoints/<step> folder, or from this PEFT folder.
lora_weight_qtype: ""           # The frozen experts stay packed in the weights of this moe_quant format, such as w4a16.

# ---- DPO -----------------------------------------------------------------------------------------
# The run trains on preference pairs: records with chosen and rejected, and perhaps a prompt.
use_dpo: false
# This scales the log-ratios to the starting weights. A larger value keeps the model nearer to them.
dpo_beta: 0.1
dpo_label_smoothing: 0.0        # This share of the pairs is taken to be labelled the wrong way round.

# ---- GRPO ----------------------------------------------------------------------------------------
use_grpo: false                 # The run samples completions of each record's prompt, and learns from their rewards.
num_generations: 2              # Each prompt gets a group of this many completions. The batch counts completions.
num_iterations: 1               # Each batch of completions serves this many steps.
grpo_beta: 0.08                 # This weights the KL divergence from the starting weights. With 0 they are not kept.
# Each token's divergence is multiplied by its ratio and its importance weight, so that the gradient is that of
# KL(model, reference).
use_bias_correction_kl: false
grpo_epsilon: 0.2               # The ratio to the sampling policy is clipped from below at 1 minus this.
epsilon_high: None              # It is clipped from above at 1 plus this. With None, grpo_epsilon serves.
loss_algo: grpo                 # With grpo each token has its own ratio, and with gspo-token it has its completion's.
# With token-mean the loss is a mean over all tokens. With sequence-mean-token-mean it is a mean over completions of
# each one's mean, and with sequence-mean of each one's sum.
loss_agg_mode: sequence-mean-token-mean
routing_replay: true            # The update uses the experts that the sampler chose.
# An advantage is divided by the standard deviation of its group's rewards or its batch's, or with none by nothing.
scale_rewards: group
# In each batch, up to this many groups whose rewards are all equal give way to groups of the next prompts.
max_replaced_groups: 0
# A rollout's weights may be this many updates old. With 0 the sampler and the trainer take turns.
off_policy_steps: 0
# This share of the devices only samples, and the rest train. With 1 the sampler and the trainer share all devices.
sampler_devices_fraction: 1.0
# The sampler has this many copies of the model. With -1 they fill its devices. If this and the next two keys are all
# -1, each copy is split as ici_expert_parallelism and ici_tensor_parallelism say.
rollout_data_parallelism: -1
rollout_expert_parallelism: -1  # Each copy splits its experts this many ways. Beside another of these keys, -1 is 1.
# Each copy splits its matrices this many ways. With -1 that fills the devices that rollout_data_parallelism leaves.
rollout_tensor_parallelism: -1

# ---- Distillation ------------------------------------------------------------------------------
# These keys describe a teacher, and any of them turns distillation on. On the command line each is written as in
# teacher_overrides.hf_model_path=NAME. A teacher that names no weights is the model that the run starts from.
teacher_overrides: {}
distill_alpha: 0.5              # The divergence from the teacher is this share of the loss, and the next token the rest.
distill_temperature: 1.0        # Both models' logits are divided by this, and the divergence is multiplied by its square.
distill_on_policy: false        # The student completes each record's prompt, and learns by KL(student, teacher) on that.

# ---- Rewards and episodes ----------------------------------------------------------------------
# This Python file holds the reward functions. A relative path starts at the working folder.
reward_functions_path: ""
# These functions of that file score each completion, and their results are summed. The built-in
# exact_match needs no file. Outside GRPO they score generated answers in each evaluation.
reward_functions: []
# Where a prompt is a conversation, reward functions get the prompts and completions as messages, as TRL's do.
reward_functions_take_messages: false
# This many processes on each host run the reward functions, a group at a time. With 0 the trainer's own process runs
# them, and with -1 there is one for each CPU.
reward_num_workers: 0
# A call of a tool, of an environment or of the reward functions is given up after this long. With 0 none is.
reward_worker_timeout_seconds: 180
tools_path: ""                  # This Python file holds the tools.
tools: []                       # The model may call these functions of that file.
environment_path: ""            # This Python file holds the environment.
environment: ""                 # Each episode has its own instance of this class of that file.
max_turns: -1                   # An episode is cut after this many turns of the model. With -1 only its row limits it.
max_concurrency: 256            # Each host runs the tools or environments of at most this many episodes at once.
logged_episodes: 16             # Each step and evaluation writes this many to episodes.jsonl, or with -1 all.

# ---- Number formats ----------------------------------------------------------------------------
dtype: bfloat16                 # Activations and products are in this type, bfloat16 or float32.
weight_dtype: float32           # The weights are kept in this type. In bfloat16, each update is rounded stochastically.
grad_dtype: float32             # Gradients are summed across devices in this type.
mu_dtype: ""                    # Adam's first moment is kept in this type. If it is empty, weight_dtype serves.
# Experts and projections multiply in 8 bits, by the recipe fp8_full, fp8, fp8_block or int8.
quantization: ""
# Weights are scaled by their largest magnitude (absmax), or clamped to a range such as "fixed,-224,224".
weight_quantization_calibration_method: absmax
act_quantization_calibration_method: absmax     # Activations are scaled by absmax, or clamped to a fixed range.
bwd_quantization_calibration_method: absmax     # Gradients are scaled by absmax, or clamped to a fixed range.
# The model computes with its weights rounded to this format of moe_quant, and the unrounded ones take the updates.
qat_format: ""

# ---- Kernels -----------------------------------------------------------------------------------
# On an accelerator, each kernel is compared with a reference and its tilings are timed before step 0.
kernel_check: true
# The grouped matmul is that of cpu, xla, megablox, mosaic_gpu, triton, tokamax or tokamax_v2. Under auto, a CPU takes
# cpu, a GPU takes mosaic_gpu or triton, and on a TPU the next three keys choose.
gmm_backend: auto
# Under auto, a TPU takes the megablox kernel. If this is false, an accelerator takes XLA's product.
megablox: true
use_tokamax_gmm: false          # Under auto, an accelerator takes tokamax's kernel.
use_gmm_v2: false               # With use_tokamax_gmm, that is the second version of the kernel.
use_gmm_v2_tiling_fn: false     # With use_gmm_v2, the heuristic of tokamax chooses all tiles.
# The products of mosaic_gpu and triton also gather the experts' rows and compute their activation.
fuse_experts: true
# With flash attention is a fused kernel, which autoselected prefers. With dot_product it is XLA's.
attention: autoselected
use_iota_embed: false           # Embeddings are looked up by a one-hot product instead of a gather.

# ---- Tiles of the TPU grouped matmuls ----------------------------------------------------------
# For gate and up, a tile of the forward pass has this many rows. A tile key of -1 is fitted to the shape and the chip,
# or under tokamax_v2 gives 512 x 1024 x 1024.
wi_tile_fwd_batch_seq: -1
wi_tile_fwd_embed_dim: -1       # For gate and up, a tile of the forward pass spans this much of the model's width.
wi_tile_fwd_mlp_dim: -1         # For gate and up, a tile of the forward pass spans this much of an expert's width.
wi_tile_dlhs_batch_seq: -1      # For gate and up, a tile of the pass for the inputs' gradient has this many rows.
# For gate and up, a tile of the pass for the inputs' gradient spans this much of the model's width.
wi_tile_dlhs_embed_dim: -1
# For gate and up, a tile of the pass for the inputs' gradient spans this much of an expert's width.
wi_tile_dlhs_mlp_dim: -1
wi_tile_drhs_batch_seq: -1      # For gate and up, a tile of the pass for the weights' gradient has this many rows.
# For gate and up, a tile of the pass for the weights' gradient spans this much of the model's width.
wi_tile_drhs_embed_dim: -1
# For gate and up, a tile of the pass for the weights' gradient spans this much of an expert's width.
wi_tile_drhs_mlp_dim: -1
wo_tile_fwd_batch_seq: -1       # For down, a tile of the forward pass has this many rows.
wo_tile_fwd_embed_dim: -1       # For down, a tile of the forward pass spans this much of the model's width.
wo_tile_fwd_mlp_dim: -1         # For down, a tile of the forward pass spans this much of an expert's width.
wo_tile_dlhs_batch_seq: -1      # For down, a tile of the pass for the inputs' gradient has this many rows.
# For down, a tile of the pass for the inputs' gradient spans this much of the model's width.
wo_tile_dlhs_embed_dim: -1
# For down, a tile of the pass for the inputs' gradient spans this much of an expert's width.
wo_tile_dlhs_mlp_dim: -1
wo_tile_drhs_batch_seq: -1      # For down, a tile of the pass for the weights' gradient has this many rows.
# For down, a tile of the pass for the weights' gradient spans this much of the model's width.
wo_tile_drhs_embed_dim: -1
# For down, a tile of the pass for the weights' gradient spans this much of an expert's width.
wo_tile_drhs_mlp_dim: -1
# For gate and up, the forward pass has this many input buffers. Buffers are tokamax's, and its second version has none
# for the weights' gradient.
wi_tile_fwd_buffer_count: 2
wi_tile_dlhs_buffer_count: 2    # For gate and up, the pass for the inputs' gradient has this many input buffers.
wi_tile_drhs_buffer_count: 2    # For gate and up, the pass for the weights' gradient has this many input buffers.
wo_tile_fwd_buffer_count: 2     # For down, the forward pass has this many input buffers.
wo_tile_dlhs_buffer_count: 2    # For down, the pass for the inputs' gradient has this many input buffers.
wo_tile_drhs_buffer_count: 2    # For down, the pass for the weights' gradient has this many input buffers.

# ---- Splash attention, on a TPU ----------------------------------------------------------------
use_tokamax_splash: false       # Splash attention is tokamax's instead of JAX's. Its backward pass is always fused.
sa_block_q: 512                 # The forward pass takes this many queries at a time.
sa_block_kv: 512                # The forward pass loads this many keys and values at a time.
sa_block_kv_compute: 512        # The forward pass computes with this many of the loaded keys at a time.
sa_block_q_dkv: 512             # The pass for the gradients of keys and values takes this many queries at a time.
sa_block_kv_dkv: 512            # The pass for the gradients of keys and values loads this many of them at a time.
sa_block_kv_dkv_compute: 512    # That pass computes with this many of the loaded keys at a time.
sa_block_q_dq: 512              # The unfused pass for the queries' gradient takes this many queries at a time.
sa_block_kv_dq: 512             # The unfused pass for the queries' gradient loads this many keys at a time.
sa_use_fused_bwd_kernel: false  # One kernel computes the gradients of queries, keys and values.
# The queries' innermost axis is the head's (HEAD_DIM_MINOR) or the sequence's (SEQ_MINOR).
sa_q_layout: HEAD_DIM_MINOR
sa_k_layout: HEAD_DIM_MINOR     # The keys' innermost axis is chosen in the same way.
sa_v_layout: HEAD_DIM_MINOR     # The values' innermost axis is chosen in the same way.
use_max_logit_estimate: -1      # If this is positive, tokamax's kernel takes it in place of each row's largest logit.
# The scheduler is told that tokamax's forward kernel costs this many FLOPs. With -1 it estimates them.
cost_estimate_flops_fwd: -1
# The scheduler is told that tokamax's backward kernel costs this many FLOPs. With -1 it estimates them.
cost_estimate_flops_bwd: -1

# ---- Compiling ---------------------------------------------------------------------------------
# The commands plan and train_compile take this slice or GPU node, such as tpu7x-512 or h100-80gb-8.
compile_topology: ""
compile_topology_num_slices: -1 # They take this many slices or GPU nodes. With -1 they take one.
# The plan command takes each device to have this rate between slices or nodes. With 0 it takes Google Cloud's.
dcn_gigabits_per_second: 0
# The train_compile command writes the step to this file, and train loads it instead of compiling.
compiled_trainstep_file: ""
report_file: ""                 # The commands plan, train_compile, check and evaluate write their result here, as JSON.
# These flags of the TPU compiler are added to a preset's or a base_config's. Those in LIBTPU_INIT_ARGS win.
libtpu_flags: []
xla_flags: []                   # These flags of the GPU compiler are added in the same way. Those in XLA_FLAGS win.

# ---- Memory ------------------------------------------------------------------------------------
scan_layers: true               # One layer is compiled, and looped over. Checkpoints are the same either way.
# This says what a layer keeps for its backward pass. With none it keeps everything, with minimal the results of its
# projections, and with full its input alone. With custom, each tensor below is computed again (remat), kept on the
# device, or kept on the host (offload).
remat_policy: full
decoder_layer_input: device     # This places each layer's input, which cannot be computed again.
query_wa_proj: remat            # This places MLA's compressed queries.
kv_wa_proj: remat               # This places MLA's compressed keys and values.
query_proj: remat               # This places attention's queries.
key_proj: remat                 # This places attention's keys.
value_proj: remat               # This places attention's values.
context: remat                  # This places attention's result, before its last projection.
out_proj: remat                 # This places the result of that projection.
mlpwi_0: remat                  # This places the gate of a dense MLP or a shared expert.
mlpwi_1: remat                  # This places the up projection of a dense MLP or a shared expert.
moe_mlpwi_0: remat              # This places the gate of the routed experts.
moe_mlpwi_1: remat              # This places the up projection of the routed experts.
optimizer_memory_host_offload: false    # Adam's moments stay in the host's memory between steps.

# ---- Mesh --------------------------------------------------------------------------------------
# The mesh has these axes, from the outermost to the innermost.
mesh_axes: [data, stage, fsdp, fsdp_transpose, context, tensor, expert]
# These mesh axes split the rows of a batch as it arrives.
data_sharding: [[data, stage, fsdp, fsdp_transpose, expert]]
# Your rules replace all of those below. Otherwise they replace those of the same name.
override_logical_axis_rules: false
# Each rule says which mesh axes split a named axis of an array. Earlier rules go first, and a rule is passed over where
# the array already uses one of its mesh axes.
logical_axis_rules:
  - [activation_batch, [data, fsdp, fsdp_transpose, expert]]
  - [exp, [expert]]
  - [mlp, [fsdp_transpose, tensor]]
  - [mlp_moe, [fsdp_transpose, tensor]]
  - [vocab, [tensor]]
  - [heads, [tensor]]
  - [q_heads, [tensor]]
  - [kv_heads, [tensor]]
  - [embed, [fsdp, fsdp_transpose, context, expert]]
  - [embed, [fsdp, context, expert]]
  - [embed_attn, [fsdp, fsdp_transpose, context, expert]]
  - [embed_vocab, [fsdp, fsdp_transpose, context, expert]]
  - [embed_moe, [fsdp, fsdp_transpose, context]]
  - [embed_moe, [fsdp, context]]
  - [embed_router, [fsdp, fsdp_transpose, context]]
  - [q_lora, [fsdp, fsdp_transpose, context, expert]]
  - [kv_lora, [fsdp, fsdp_transpose, context, expert]]
  - [q_lora_up_proj, []]
  - [kv_lora_up_proj, []]
  - [ngram_vocab, [stage, fsdp, fsdp_transpose, context, expert, tensor]]
  - [norm, []]
  - [layers, [stage]]
# Within a slice or node, this many devices each hold a copy of the weights. Any one ici size may be -1, for all devices
# that are left.
ici_data_parallelism: 1
# Within a slice, this many devices split the weights and the batch, and gather each layer as they need it.
ici_fsdp_parallelism: -1
ici_fsdp_transpose_parallelism: 1       # Within a slice, this many devices do the same along the weights' other axis.
ici_context_parallelism: 1      # Within a slice, this many devices split the length of each sequence.
ici_tensor_parallelism: 1       # Within a slice, this many devices split the heads and the width of each MLP.
ici_expert_parallelism: 1       # Within a slice, this many devices split the experts, and tokens travel to them.
# Within a slice, this many stages split the layers. Only activations cross between them.
ici_pipeline_parallelism: 1
# This many slices or GPU nodes each hold a copy of the weights. Any one dcn size may be -1, for all that are left.
dcn_data_parallelism: -1
dcn_fsdp_parallelism: 1         # This many slices split the weights and the batch.
dcn_fsdp_transpose_parallelism: 1       # This many slices do the same along the weights' other axis.
dcn_context_parallelism: 1      # This many slices split the length of each sequence.
dcn_tensor_parallelism: 1       # This many slices split the heads and the width of each MLP.
dcn_expert_parallelism: 1       # This many slices split the experts.
dcn_pipeline_parallelism: 1     # This many slices are the stages of a pipeline.
allow_split_physical_axes: false        # One axis of a TPU's torus may serve several mesh axes.
shard_exp_on_fsdp: false        # FSDP splits the experts' weights by expert, and not by width.
use_2d_fsdp_sharding: false     # FSDP splits them by expert, and fsdp_transpose and expert split their contracted axis.
moe_fsdp_use_two_stage_all_gather: false        # The experts' weights are gathered along one mesh axis at a time.
use_batch_split_schedule: false # One micro-batch's tokens travel while another's are computed.
batch_split_factor: 1           # That schedule has this many micro-batches, which must be 2 or more.
context_parallel_load_balance: true     # Each context shard gets an equal share of causal attention's work.
context_parallel_strategy: all_gather   # Shards gather all keys and values (all_gather), or pass them round (ring).

# ---- Pipeline ------------------------------------------------------------------------------------
# A batch goes through the stages in this many parts, a multiple of the stages. With -1 there is one for each stage.
num_pipeline_microbatches: -1
# Each micro-batch goes round the stages this many times. With -1 it follows from the next key.
num_pipeline_repeats: -1
# A stage runs this many layers in each repeat. With -1 any number is shared out, by default one at a time.
num_layers_per_pipeline_stage: -1
# The model's last so many layers are pipelined. With -1 all are, but for its leading dense ones.
pipeline_parallel_layers: -1
pipeline_fsdp_ag_once: false    # A stage gathers its FSDP weights once for all micro-batches, which costs memory.

# ---- Batch -------------------------------------------------------------------------------------
# Each device takes this many sequences at once. A fraction is fine where the mesh can split the total.
per_device_batch_size: 8
gradient_accumulation_steps: 1  # A step adds up the gradients of this many such batches.
enable_rampup_batch_size: false # The batch grows to per_device_batch_size at the start of the run.
per_device_batch_size_start: 4.0        # The ramp-up begins with this many sequences on each device.
per_device_batch_size_increment: 2.0    # The ramp-up adds this many at a time.
global_rampup_samples: 500      # The ramp-up lasts for this many sequences, in equal shares at each size.
max_target_length: 256          # Each sequence, or row, has this many tokens.

# ---- Data --------------------------------------------------------------------------------------
# The data is your files (grain), a Hugging Face data set (hf), random ids (synthetic) or builtin. That is Python's
# standard library, or under DPO and GRPO a spelling task. With environment, which is the default where one is
# named, that environment's reset makes each prompt from a seed.
dataset_type: builtin
# The run trains on this file, folder or glob, which may be in a bucket. A mixture reads "a/*.parquet,0.3;b.txt,0.7".
grain_train_files: ""
# These files are held out. Each part between semicolons is reported as a set of its own. A file that training also
# reads is refused.
grain_eval_files: ""
# The files are text, jsonl, csv, parquet, arrow, arrayrecord, npy or mmap (.bin). If this is empty, their extensions
# tell.
grain_file_type: ""
hf_path: ""                     # Under dataset_type=hf, this is a data set's name or folder, or a loader such as json.
hf_name: ""                     # This names the data set's configuration.
hf_data_dir: ""                 # The data set is read from this subfolder.
hf_train_files: ""              # The loader reads these files for training.
hf_eval_files: ""               # The loader reads these files for evaluation.
train_split: train              # The run trains on this split, which may be a slice such as train[:90%].
hf_eval_split: ""               # The run is evaluated on this split.
# This field of a record holds its text, ids, messages or prompt. SFT also takes those of a prompt and its completion,
# and DPO takes those of the prompt, the chosen and the rejected answer.
train_data_columns: [text]
eval_data_columns: [text]       # This names the same for the held-out records.
tokenize_train_data: true       # That field is tokenized. Otherwise it holds ids, which are used as they are.
tokenize_eval_data: true        # This says the same of the held-out records.
use_sft: false                  # The run fine-tunes on records with messages, which go through the chat template.
sft_train_on_completion_only: true      # Only the assistant's turns are in the loss.
packing: true                   # Rows are filled with several documents, which cannot see one another.
enable_data_shuffling: true     # Records are shuffled anew for each pass.
data_shuffle_seed: 0            # The shuffles, and synthetic ids, are drawn from this seed.
num_epoch: 1                    # The data ends after this many passes. Builtin and synthetic data never ends.
# Each host indexes files with this many workers. With -1 it has one for each core, up to 16.
grain_worker_count: -1
skip_bad_records: false         # Records that cannot be used are left out, and their number is reported.
# The ids in a .bin file with no .idx are uint16 or uint32. If this is empty, the file's content tells.
token_dtype: ""
# The train command prints this many rows as text, with the trained tokens marked, and stops.
show_data: 0
# The batches of these steps are passed over, as after a spike. Ranges read "120-139,400-409".
skip_data_steps: ""
reuse_example_batch: false      # Every step trains on the first batch, so that steps can be timed without their input.
# This folder keeps each file's index. If it is empty, data_index in base_output_directory serves.
data_index_directory: ""

# ---- Tokenizer ---------------------------------------------------------------------------------
# The tokenizer is byte, huggingface, sentencepiece or tiktoken. It follows from tokenizer_path, or else from the
# weights. It is empty for weights whose tokenizer is not known, which then take stored ids alone.
tokenizer_type: byte
# The tokenizer comes from this file, folder or hub id. If it is empty, that of the weights serves.
tokenizer_path: ""
tokenizer_revision: ""          # A hub id in tokenizer_path is read at this branch, tag or commit.
add_bos: true                   # Each document starts with BOS, if the tokenizer has one. For bytes that is the id 256.
add_eos: true                   # Each document ends with EOS, if the tokenizer has one. For bytes that is the id 257.
chat_template: ""               # This Jinja text replaces the tokenizer's own template.
# The chat template gets these variables, such as {enable_thinking: false}. A record's column of this name overrides
# them.
chat_template_kwargs: {}

# ---- Optimizer ---------------------------------------------------------------------------------
# The optimizer is adamw, sgd or muon. Muon updates the layers' matrices and experts, and leaves the rest to AdamW.
opt_type: adamw
# These regular expressions find the parameters that train. If there are any, the rest are frozen.
trainable_parameters_mask: []
gradient_clipping_threshold: 1.0        # Gradients are scaled down to this global norm. With 0 they are not clipped.
adam_b1: 0.9                    # Adam's mean of the gradients keeps this share at each step.
adam_b2: 0.95                   # Adam's mean of their squares keeps this share at each step.
adam_eps: 1.0e-8                # Adam adds this to the root of that mean before it divides.
adam_eps_root: 0.0              # Adam adds this under the root.
adam_weight_decay: 0.1          # Each step shrinks a weight by this times the learning rate.
# The parameters that these regular expressions find do not decay. An example is [norm, embedding].
adamw_mask: []
muon_beta: 0.95                 # Muon's momentum keeps this share at each step.
muon_weight_decay: 0.0          # This is the weight decay of the matrices that Muon updates.
# Muon's updates are scaled to this RMS, such as 0.2, so that AdamW's rate serves. With None their shape decides.
muon_consistent_rms: None
# After each step, a head whose largest attention logit is too high has its weights scaled down.
use_qk_clip: false
qk_clip_threshold: 100.0        # QK-Clip holds attention logits to this size.
skip_step_on_spikes: false      # A step is skipped if its loss or gradient norm is a spike, or is not finite.
skip_step_interval: 128         # A spike is judged against the mean of this many earlier steps.
skip_step_scaling_factor: 6.0   # A spike is above that mean by this many standard deviations.

# ---- Learning rate -----------------------------------------------------------------------------
learning_rate: 3.0e-5           # The rate rises to this peak.
# After the warm-up, the rate follows a cosine, or with wsd it stays level and then decays.
lr_schedule_type: cosine
# The schedule lasts this many steps, after which the rate is 0. With -1 it lasts as long as the run.
learning_rate_schedule_steps: -1
warmup_steps_fraction: 0.1      # The rate rises from 0 during this share of the schedule.
learning_rate_final_fraction: 0.1       # The rate ends at this share of its peak.
wsd_decay_steps_fraction: 0.1   # Under wsd, the rate decays during this last share of the schedule.
wsd_decay_style: linear         # That decay is linear, or follows a cosine.

# ---- Evaluation --------------------------------------------------------------------------------
# The run evaluates after every so many steps, and after the last. With -1 it never does.
eval_interval: -1
eval_steps: -1                  # An evaluation takes this many batches of each set. With -1 it takes them all.
eval_tasks: []                  # The evaluate command also runs these lm-eval tasks.
eval_task_path: ""              # This folder holds task files of your own.
eval_task_limit: -1             # Each task is cut to this many documents. With -1 it has all of them.
eval_num_fewshot: -1            # Each question follows this many examples. With -1 the task decides.
# A task scores only what the model writes after this text. If it is empty, the tokenizer's end of reasoning serves.
think_end_token: ""
# The reward functions score the answers to this file's prompts. If it is empty, the held-out records serve.
eval_prompts_file: ""
# Each held-out prompt gets this many answers. With -1 that is num_generations under GRPO, and otherwise 1.
num_generations_eval: -1
pass_threshold: 1.0             # For pass@k, an answer passes if its reward is at least this.
# The run keeps its best checkpoint by this held-out metric, such as loss, reward or pass@1.
metric_for_best_model: ""
greater_is_better: None         # A larger value of that metric is better. With None it is, unless the metric is a loss.
# The run stops after this many evaluations in a row that are no better than the best. With 0 it never does.
early_stopping_patience: 0

# ---- Checkpoints -------------------------------------------------------------------------------
# The run saves as it goes, and at its end. A run that has a checkpoint resumes either way.
enable_checkpointing: true
checkpoint_period: 10000        # The run saves after every so many steps.
# It also saves when this long has passed, unless this is 0. Such a checkpoint gives way to newer ones.
checkpoint_period_seconds: 900
max_num_checkpoints_to_keep: None       # Only the newest so many checkpoints stay. With None all do.
async_checkpointing: true       # Training goes on while a checkpoint is written.
async_checkpointing_timeout_secs: 1200  # A save that is still going on in the background after this long has failed.
# A new run starts from the weights in this checkpoints/<step> folder, which may be MaxText's.
load_parameters_path: ""
# A new stage starts from such a folder's weights, optimizer state, step and data position.
load_full_state_path: ""
# The commands export, decode and evaluate read the run's checkpoint of this step. With -1 they read the latest, and
# with best the one that metric_for_best_model has chosen.
checkpoint_step: -1
# A host holds at most this many gigabytes while it saves. With more to save, training waits.
checkpoint_storage_concurrent_gb: 96
# This is MaxText's name for that limit. The smaller of the two holds.
checkpoint_storage_device_host_concurrent_gb: None
# Orbax aims at data files of this size.
checkpoint_storage_target_data_file_size_bytes: 2147483648

# ---- Reporting ---------------------------------------------------------------------------------
metrics_file: ""                # This file gets a line of JSON for each step and each evaluation.
enable_tensorboard: true        # The metrics are also written for TensorBoard.
# TensorBoard flushes, and the experts' load is recorded and judged, after this many steps.
log_period: 100
profiler: ""                    # With xplane, the run writes a trace under tensorboard/.
skip_first_n_steps_for_profiler: 1      # The trace starts this many steps after the run does.
profiler_steps: 5               # A trace covers this many steps.
profile_periodically_period: -1 # A new trace starts after every so many steps. With -1 there is only one.
# A step, evaluation batch or save that takes longer prints every thread's stack. With 0 none does.
stalled_step_seconds: 600
enable_report: true             # The run draws report.png at its end.
enable_wandb: false             # The metrics and the config also go to Weights & Biases.
wandb_project_name: maxmoe      # The run belongs to this project there.
wandb_run_name: ""              # The run has this name there. If it is empty, the name of the run's folder serves.

# ---- Sampling ----------------------------------------------------------------------------------
prompt: I love to               # The decode command continues this text.
system_prompt: ""               # This system message opens each conversation that has none.
prompts_file: ""                # The decode command continues each prompt of this JSON Lines file, in batches.
completions_file: ""            # It writes those records here, each with its completion.
interactive: false              # The decode command holds a chat on the terminal, and streams each answer.
# A completion, or one turn of an episode, has at most this many tokens. With -1 it goes on until the text is
# max_target_length long.
max_new_tokens: -1
# These ids end a text. If there are none, those of hf_model_path or of the tokenizer serve.
eos_token_ids: []
stop_strings: []                # A text also ends at any of these, which decode and serve leave out of it.
use_chat_template: false        # A prompt is sent as a user's message.
# Tokens are chosen by greedy, weighted, topk, nucleus or composite, which is top-k and then nucleus. Unless you set
# this, it follows from which of the next three keys you set.
decode_sampling_strategy: greedy
decode_sampling_temperature: 1.0        # The logits are divided by this before sampling.
decode_sampling_top_k: 0        # Under topk and composite, only this many of the likeliest tokens can be drawn.
# Under nucleus and composite, only the likeliest tokens that make up this probability can be drawn.
decode_sampling_nucleus_p: -1.0
decode_seed: 0                  # Samples, and GRPO's rollouts, are drawn from this seed.
return_log_prob: false          # The decode command also gives each token's log-probability.
sample_after_training: false    # The train command ends by continuing the prompt.
# A step of the generation engine has at most this many texts, on all devices together. With -1 each set of
# tensor-parallel devices takes 128 on a CPU and 256 on an accelerator, or in GRPO its share of the batch.
max_num_seqs: -1
# A step has at most this many tokens, and a longer prompt takes several. With -1 each set of tensor-parallel devices
# takes 512 on a CPU and 2,048 on an accelerator.
max_num_batched_tokens: -1
# The engine's cache holds this many tokens, on all devices together. With -1 it has room for a step's texts at
# max_target_length, within a quarter of the memory that the weights leave on a CPU, and half on an accelerator.
max_cache_tokens: -1
use_mtp_drafts: true            # A model's first prediction layer drafts tokens, which changes no text.
# The sampler's experts run on cpu, xla, pallas or triton. Under auto they run on the platform's own, if it can serve.
moe_runner: auto
# The sampler packs its experts as bf16, w4a16, nvfp4, fp8_per_tensor, fp8_block, mxfp8_mxfp4, mxfp8, w4a8 or humming.
# If this is empty, they are in dtype.
moe_quant: ""
# The sampler also packs the matrices of the mixers, the dense MLPs, the shared experts and the head, in one of the
# formats of moe_quant. If this is empty, they are in dtype.
dense_quant: ""
reshard_chunk_size: 8           # This many weights are in flight at once while the sampler takes new ones.
delete_dst_buffers: true        # Each chunk's old weights are freed before the new ones arrive.

# ---- Serving -----------------------------------------------------------------------------------
serve_host: 127.0.0.1           # The serve command listens on this address. Any but a loopback one needs serve_api_key.
serve_port: 8000                # It listens on this port. With 0 it takes a free one, and prints that.
serve_api_key: ""               # Clients must send this as their API key. It is never logged or saved.

# ---- Submitting --------------------------------------------------------------------------------
launcher: xpk                   # The job is started through xpk, as a jobset on plain GKE, or as local processes.
submit_command: train           # The job runs this command: train, evaluate, decode or check.
dry_run: false                  # The submit command prints what would run, and runs nothing.
cluster: ""                     # The job goes to this GKE cluster.
project: ""                     # The cluster belongs to this Google Cloud project.
zone: ""                        # The cluster lies in this zone.
docker_image: ""                # The job runs this image, which scripts/build_image.sh makes.
# One slice or GPU node is of this type, such as tpu7x-512 or h100-80gb-8. If it is empty, compile_topology serves.
device_type: ""
num_slices: 1                   # The job has this many slices or GPU nodes.
num_processes: 2                # The local launcher starts this many processes.
max_restarts: 20                # The job restarts this many times after a failure. A bad config never restarts.
termination_grace_seconds: 600  # After SIGTERM, the job has this long for a last checkpoint.
# Under jobset, the pods run as this Kubernetes service account, which buckets can grant access to.
service_account: ""
volume_claim: ""                # Given as NAME:/PATH, this mounts a PersistentVolumeClaim, or under xpk a storage.
