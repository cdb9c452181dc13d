"""The kernel check. It runs before the model is declared, since what it finds decides which kernels the model gets."""

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from maxmoe.config.sections.architecture import MlpConfig
from maxmoe.config.sections.step import NumericsConfig
from maxmoe.config.specs.mixers import AttentionShape
from maxmoe.kernels.attention.selection import AttentionKernels
from maxmoe.kernels.checking.cases import ExpertShape, attention_trial, matmul_trial, multiplying, passes_trial
from maxmoe.kernels.checking.comparison import Finding, Trial, compiled_together, run_trials, time_calls
from maxmoe.kernels.checking.fusion import fusion_trial
from maxmoe.kernels.checking.recurrence import recurrence_trial
from maxmoe.kernels.checking.sparse import sparse_trial
from maxmoe.kernels.checking.tiles import tile_trial
from maxmoe.kernels.choice import REFERENCE, KernelChoice
from maxmoe.kernels.gmm.backend import Backend, Product, Tunable, untuned
from maxmoe.kernels.gmm.selection import FusionChoice, MatmulChoice
from maxmoe.kernels.passes.selection import PassesChoice
from maxmoe.kernels.recurrence.selection import RecurrenceChoice
from maxmoe.kernels.sparse.selection import SparseChoice
from maxmoe.kernels.timing import fastest_of
from maxmoe.parallel.target import Target

logger = logging.getLogger(__name__)

_WORTH_TUNING_FLOPS = 2e10  # A smaller product takes about as long as its launch, whatever its tiles.
_NEVER = 1e6  # The seconds of a tiling that does not compile.


class Check(NamedTuple):
    """A choice of kernel, and a function that gives the trials for any of its kernels by name."""

    choice: KernelChoice
    trials: Callable[[str], list[Trial]]


def run_checks(checks: Sequence[Check]) -> list[Finding]:
    """Tries each chosen kernel, and after a wrong one the next. Later choices in this process follow the result."""
    findings: list[Finding] = []
    tried: set[tuple[Check, str]] = set()
    while True:
        chosen = [(check, check.choice.usable()[0]) for check in checks]
        due = {
            (check, name): check.trials(name)
            for check, name in chosen
            if name != REFERENCE and (check, name) not in tried
        }
        if not due:
            return findings
        tried.update(due)
        found = run_trials([trial for trials in due.values() for trial in trials])  # They are compiled together.
        findings += found
        unread = iter(found)
        for (check, name), trials in due.items():
            if failed := [finding for finding in itertools.islice(unread, len(trials)) if not finding.passed]:
                check.choice.reject(name)
                _report(failed[0], stand_in=check.choice.usable()[0])


def _report(failed: Finding, stand_in: str) -> None:
    how = f"did not run ({failed.fault})" if failed.fault else f"is off by {failed.relative_error:.2g} on this host"
    logger.warning(
        "A kernel failed its check, and %s takes its place: %s, %s. Please report this, with the output of "
        "python -m maxmoe.check.",
        stand_in,
        failed.name,
        how,
    )


def attention_check(kernels: AttentionKernels, shape: AttentionShape, length: int, needs_tiles: bool) -> Check:
    """Gives the check of one shape of attention. `needs_tiles` adds what only ring attention and QK-Clip use."""
    choice = kernels.choice(shape)

    def trials(name: str) -> list[Trial]:
        kernel = choice.build(name)
        whole = attention_trial(kernel, shape, length, kernels.dtype, kernels.target)
        if not needs_tiles or length < 2:
            return [whole]
        unwindowed = attention_trial(kernel, shape._replace(window=0), length, kernels.dtype, kernels.target)
        return [whole, tile_trial(kernel, unwindowed, shape.soft_cap)]

    return Check(choice, trials)


def recurrence_check(choice: RecurrenceChoice, length: int) -> Check:
    """Gives the check of one shape of recurrent mixer."""
    return Check(choice, lambda name: [recurrence_trial(choice.build(name), choice.shape, length, choice.dtype)])


def sparse_check(choice: SparseChoice, dtype: str) -> Check:
    """Gives the check of one shape of sparse attention."""
    return Check(choice, lambda name: [sparse_trial(choice.build(name), choice.shape, dtype)])


def passes_check(target: Target, mlp: MlpConfig, width: int, dtype: str) -> Check:
    """Gives the check of a CPU's passes, on rows of this width."""
    choice = PassesChoice(target)
    return Check(choice, lambda name: [passes_trial(name, choice.build(name), mlp, width, dtype)])


def matmul_check(choice: MatmulChoice, experts: ExpertShape, numerics: NumericsConfig) -> Check:
    """Gives the check of the grouped matmul. Each product is tried in its fastest tiling, which the choice keeps."""

    def tuned_trials(backend: Backend, projection: str) -> tuple[list[Trial], dict[Product, Any]]:
        trials = []
        tilings = {}
        for product in Product:
            trial = matmul_trial(backend, experts, projection, product, numerics, choice.target)
            if isinstance(backend, Tunable) and trial.flops >= _WORTH_TUNING_FLOPS:
                tilings[product] = _fastest_tiling(trial, backend, product, numerics.dtype, choice.target)
                kernel = multiplying(backend.with_tilings(tilings), product, numerics.dtype)
                trial = trial._replace(name=f"{trial.name}, {tilings[product]}", kernel=kernel)
            trials.append(trial)
        return trials, tilings

    def trials(name: str) -> list[Trial]:
        wi, wo = (untuned(choice.build(name, projection)) for projection in ("wi", "wo"))
        is_same_kernel = experts.width == experts.hidden_size and wi == wo
        wi_trials, wi_tilings = tuned_trials(wi, "wi")
        wo_trials, wo_tilings = ([], wi_tilings) if is_same_kernel else tuned_trials(wo, "wo")
        choice.keep_tilings(name, "wi", wi_tilings)
        choice.keep_tilings(name, "wo", wo_tilings)
        return wi_trials + wo_trials

    return Check(choice, trials)


def fusion_check(matmul: MatmulChoice, experts: ExpertShape, mlp: MlpConfig, gathers: bool) -> Check:
    """Gives the check of fused experts. It follows that of the grouped matmul, which settles the back end."""
    choice = FusionChoice(matmul.target, matmul)

    def trials(_: str) -> list[Trial]:
        backend = choice.build()
        assert backend
        return [fusion_trial(backend, experts, mlp, gathers, matmul.dtype, matmul.target)]

    return Check(choice, trials)


def _fastest_tiling(trial: Trial, backend: Tunable, product: Product, dtype: str, target: Target) -> Any:
    shapes = jax.eval_shape(trial.draw)
    tilings = backend.tilings(product, *shapes)

    def measure() -> list[float]:
        tuned: list[Backend] = [backend.with_tilings({product: tiling}) for tiling in tilings]
        draw, *kernels = compiled_together(
            [(trial.draw, ()), *((multiplying(x, product, dtype), shapes) for x in tuned)]
        )
        operands = draw.result()()
        return [
            _NEVER if kernel.exception() else time_calls(kernel.result(), operands, trial.flops) for kernel in kernels
        ]

    case = (trial.name, str(shapes), target, target.compiler_version)
    return tilings[fastest_of([str(tiling) for tiling in tilings], measure, case)]
