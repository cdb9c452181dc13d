"""The `check` command compares each of a config's kernels with its reference, and prints a table for a bug report."""

import importlib.metadata
import logging
import math
from typing import Any

import jax

from maxmoe.config.schema import Config
from maxmoe.generation.kernel_check import check_generation_kernels
from maxmoe.io.errors import check_writable
from maxmoe.kernels.checking.check import passes_check, run_checks
from maxmoe.kernels.checking.comparison import TOLERANCE, Finding
from maxmoe.model.kernel_check import check_kernels
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.process import runtime
from maxmoe.parallel.target import Target
from maxmoe.planning.report import write_report

logger = logging.getLogger(__name__)


def check(config: Config) -> int:
    """Checks the kernels. Returns 1 if any is wrong, even though training would go on with the next."""
    check_writable("report_file", config.compiling.report_file)
    mesh = build_mesh(config.mesh, runtime.start(config))
    target = Target.of(mesh.devices.flat[0])
    software = _software(target)
    logger.info("Devices: %d x %s, on %d hosts", mesh.size, target.device_kind, jax.process_count())
    logger.info("Software: %s", ", ".join(f"{name} {version}" for name, version in software.items()))
    logger.info("Numbers: %s", " and ".join(filter(None, [config.numerics.dtype, config.numerics.quantization])))

    findings = check_kernels(config, mesh)
    if target.is_host and config.kernels.gmm_backend in ("auto", "cpu"):
        findings += run_checks([passes_check(target, config.mlp, config.model.base_emb_dim, config.numerics.dtype)])
    findings += check_generation_kernels(config, target)
    _log_table(findings)
    passed = all(finding.passed for finding in findings)
    kernels = [{key: _as_json(value) for key, value in finding._asdict().items()} for finding in findings]
    if jax.process_index() == 0:
        report = {"passed": passed, "kernels": kernels, "device": target.device_kind, "software": software}
        write_report(config.compiling.report_file, report)
    return 0 if passed else 1


def _software(target: Target) -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")}
    # The back end's own words, which name the versions of CUDA or libtpu.
    return versions | {target.platform: " ".join(jax.local_devices()[0].client.platform_version.split())}


def _log_table(findings: list[Finding]) -> None:
    width = max((len(finding.name) for finding in findings), default=0)
    logger.info("\n%-*s  %9s  %8s", width, "Kernel", "Worst row", "TFLOP/s")
    for name, error, rate, passed, fault in findings:
        logger.info("%-*s  %9.1e  %8.3g  %s", width, name, error, rate, "ok" if passed else f"WRONG {fault}".strip())
    wrong = sum(not finding.passed for finding in findings)
    logger.info(
        "\n%d of %d kernels are within %g of their references.", len(findings) - wrong, len(findings), TOLERANCE
    )


def _as_json(value: Any) -> Any:
    """Turns NaN, which JSON lacks, into None."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
