"""Checks the kernels that generation would get, at the sizes of a config's own layers."""

import jax

from maxmoe.config.groups.generation import GenerationSettings
from maxmoe.generation.weights import expert_format
from maxmoe.kernels.checking.cases import ExpertShape, runner_trial
from maxmoe.kernels.checking.check import Check, recurrence_check, run_checks, sparse_check
from maxmoe.kernels.checking.comparison import Finding
from maxmoe.kernels.checking.paged import paged_trial
from maxmoe.kernels.paged.selection import PagedChoice
from maxmoe.kernels.recurrence.selection import RecurrenceChoice
from maxmoe.kernels.runners.selection import RunnerChoice
from maxmoe.kernels.sparse.selection import SparseChoice
from maxmoe.parallel.layout import Layout
from maxmoe.parallel.target import Target


def check_before_generating(config: GenerationSettings, layout: Layout) -> None:
    """Checks an accelerator's kernels. Every host calls this before it chooses any, so that none gets a wrong one."""
    if config.kernels.kernel_check and not layout.target.is_host:
        with jax.default_device(layout.mesh.local_devices[0]):
            check_generation_kernels(config, layout.target)
            dtype = config.numerics.dtype
            choices = (RecurrenceChoice(layout.target, x, dtype) for x in config.spec.recurrence_shapes)
            checks = [recurrence_check(choice, config.batch.max_target_length) for choice in choices]
            run_checks(
                checks + [sparse_check(SparseChoice(layout.target, x), dtype) for x in config.spec.sparse_shapes]
            )


def check_generation_kernels(config: GenerationSettings, target: Target) -> list[Finding]:
    dtype = config.numerics.dtype
    checks = []
    if config.moe_layer_count:
        runners = RunnerChoice(target, config.sampling.moe_runner, expert_format(config))
        experts = ExpertShape(config.moe.num_experts, config.expert_width, config.expert_size, rows=0)
        case = (experts, config.mlp, runners.format, dtype, target)
        checks.append(Check(runners, lambda name: [runner_trial(name, runners.build(name), *case)]))

    paged = PagedChoice(target)
    specs = {layer.spec for layer in config.spec.all_layers}
    shapes = sorted({x for spec in specs if spec.mixer and (x := spec.mixer.cached_attention_shape(spec.window))})
    checks.append(Check(paged, lambda name: [paged_trial(name, paged.build(name), x, dtype, target) for x in shapes]))
    return run_checks(checks)
