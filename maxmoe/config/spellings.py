"""MaxText's keys that are spelt otherwise here, or that ask for what always happens anyway."""

OTHER_SPELLINGS = {"use_gmm_v2_heuristic_tiling": "use_gmm_v2_tiling_fn", "fsdp_shard_on_exp": "shard_exp_on_fsdp"}

# None of them can change a result beyond rounding. docs/configuration.md gives each one's reason.
WITHOUT_EFFECT = (
    "enable_single_replica_ckpt_restoring",
    "float32_weight_sum",
    "mlpwo",
    "moe_mlpwo",
    "sparse_matmul",
    "use_custom_sort_vjp",
    "use_qwix_quantization",
)
