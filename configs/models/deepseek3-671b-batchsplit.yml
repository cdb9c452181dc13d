# DeepSeek-V3 under the batch-split schedule, which hides expert parallelism's traffic behind arithmetic.
# Set ici_expert_parallelism, and ragged_buffer_factor if buffers for the worst case do not fit.
base_config: deepseek3-671b.yml

use_batch_split_schedule: true
batch_split_factor: 2
libtpu_flags: [--xla_tpu_enable_async_ragged_all_to_all=true]    # Otherwise nothing can overlap with the exchange.
