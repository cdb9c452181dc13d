"""Checks the kernels that a config's model would get, at the sizes of its own layers."""

import logging

import jax
from jax.sharding import Mesh

from maxmoe.config.groups.model import ModelSettings
from maxmoe.kernels.attention.ring import has_ring
from maxmoe.kernels.attention.selection import AttentionKernels
from maxmoe.kernels.checking.cases import ExpertShape
from maxmoe.kernels.checking.check import (
    attention_check,
    fusion_check,
    matmul_check,
    recurrence_check,
    run_checks,
    sparse_check,
)
from maxmoe.kernels.checking.comparison import Finding
from maxmoe.kernels.gmm.selection import MatmulChoice
from maxmoe.kernels.recurrence.selection import RecurrenceChoice
from maxmoe.kernels.sparse.selection import SparseChoice
from maxmoe.parallel.layout import Layout
from maxmoe.parallel.target import Target

logger = logging.getLogger(__name__)


def check_before_training(config: ModelSettings, mesh: Mesh) -> None:
    """Checks an accelerator's kernels. A run calls this on every host, before it declares its model."""
    if config.kernels.kernel_check and not Target.of(mesh.devices.flat[0]).is_host:
        findings = check_kernels(config, mesh)
        if findings and all(finding.passed for finding in findings):
            worst = max(finding.relative_error for finding in findings)
            logger.info("Check:   %d kernels match their references, to %.0e", len(findings), worst)


def check_kernels(config: ModelSettings, mesh: Mesh) -> list[Finding]:
    """Tries the kernels that training would use. A model that is declared later gets none that failed."""
    layout = Layout(mesh, config.mesh, Target.of(mesh.devices.flat[0]))
    numerics = config.numerics
    checks = []
    later = []
    if config.moe_layer_count:
        choice = MatmulChoice(layout.target, config.kernels, config.tiles, numerics.quantization, numerics.dtype)
        checks.append(matmul_check(choice, _expert_shape(config, layout), numerics))
        if not (numerics.quantization or config.mlp.mlp_bias or config.lora.lora_weight_qtype):
            gathers = not layout.expert_axes or config.dispatch.use_ring_of_experts
            later.append(fusion_check(choice, _expert_shape(config, layout), config.mlp, gathers))
    kernels = AttentionKernels(layout.target, config.kernels, config.splash, numerics.dtype)
    needs_tiles = has_ring(layout) or config.optimizer.use_qk_clip
    length = config.batch.max_target_length
    checks += [attention_check(kernels, shape, length, needs_tiles) for shape in config.spec.attention_shapes]
    recurrences = (RecurrenceChoice(layout.target, shape, numerics.dtype) for shape in config.spec.recurrence_shapes)
    checks += [recurrence_check(choice, length) for choice in recurrences]
    checks += [sparse_check(SparseChoice(layout.target, x), numerics.dtype) for x in config.spec.sparse_shapes]
    with jax.default_device(mesh.local_devices[0]):
        return run_checks(checks) + run_checks(later)


def _expert_shape(config: ModelSettings, layout: Layout) -> ExpertShape:
    """Gives the sizes of one device's experts, and its rows under an even load."""
    tokens = config.batch.per_device_batch_size * config.batch.max_target_length
    return ExpertShape(
        groups=config.moe.num_experts // layout.size(layout.expert_axes),
        width=config.expert_width,
        hidden_size=config.expert_size // layout.size(layout.tensor_axes),
        rows=int(tokens * config.moe.num_experts_per_tok),
    )
