"""Compiles the C++ kernels on first use, for this CPU and this jaxlib, and keeps the result."""

import atexit
import contextlib
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import jax
import jaxlib

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_FLAGS = [
    "-std=c++17",
    "-O3",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-DNDEBUG",
    "-w",
]

# Each part is a library of its own, so that a run waits only for those that it uses. These are their source files.
_PARTS = {
    "training": ("training", "products", "passes"),
    "recurrence": ("training", "recurrence"),
    "sparse": ("training", "sparse"),
    "sampling": ("sampling",),
}

# Each build's CPU features, fastest first, in the spelling of /proc/cpuinfo.
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
INSTRUCTION_SETS = {
    "amx": (*_AVX512, "avx512_bf16", "amx_tile", "amx_bf16"),
    "avx512_bf16": (*_AVX512, "avx512_bf16"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}


class BuildError(Exception):
    """The kernel cannot be had on this machine."""


@functools.cache
def supported_instruction_sets() -> list[str]:
    features: set[str] = set()
    if platform.system() == "Linux":
        with open("/proc/cpuinfo") as lines:
            features.update(next((line for line in lines if line.startswith("flags")), "").split())
    elif platform.system() == "Darwin" and platform.machine() == "x86_64":
        names = ["machdep.cpu.features", "machdep.cpu.leaf7_features"]
        features.update(
            subprocess.run(["/usr/sbin/sysctl", "-n", *names], capture_output=True, text=True).stdout.lower().split()
        )
    return [name for name, needed in INSTRUCTION_SETS.items() if features.issuperset(needed)]


def flags_for(instruction_set: str) -> list[str]:
    return [f"-m{feature.replace('amx_', 'amx-').replace('_', '')}" for feature in INSTRUCTION_SETS[instruction_set]]


def build(extra_flags: list[str], part: str = "training") -> Path:
    """Gives the path of one part's shared library, compiled now unless an earlier process has done it."""
    sources = [_SOURCES / f"{name}.cc" for name in _PARTS[part]]
    flags = [*_FLAGS, f"-DMAXMOE_{part.upper()}", *extra_flags]
    digest = hashlib.sha256(repr((flags, jaxlib.__version__, platform.machine(), platform.libc_ver())).encode())
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cc")]):
        digest.update(source.read_bytes())
    library = cache_directory() / f"{part}-{digest.hexdigest()[:20]}.so"
    if _is_whole(library):
        return library
    compiler = _find_compiler()
    try:
        # The lock only spares racing processes the work. The rename is what keeps a half-written file unseen.
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                stack.enter_context(filelock.FileLock(library.with_suffix(".lock"), fallback_to_soft=False))
            if _is_whole(library):
                return library
            reason = "again, since their file is damaged" if library.exists() else "once for this machine"
            logger.info("Compiling the CPU's %s kernels, %s", part, reason)
            work = stack.enter_context(tempfile.TemporaryDirectory(dir=library.parent))
            built = _compile_and_link(compiler, flags, sources, Path(work))
            library.with_suffix(".sha256").write_text(_checksum(built))
            built.replace(library)
    except OSError as error:
        raise BuildError(str(error)) from None
    return library


def _is_whole(library: Path) -> bool:
    """Loading a library that was cut short is a bus error, so each has a checksum beside it."""
    with contextlib.suppress(OSError):
        return library.with_suffix(".sha256").read_bytes() == _checksum(library).encode()
    return False


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _compile_and_link(compiler: list[str], flags: list[str], sources: list[Path], folder: Path) -> Path:
    """The source files compile side by side, since a first run waits for them."""

    def run(output: Path, *arguments: str | Path) -> Path:
        command = [*compiler, *flags, *arguments, "-o", output]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
            raise BuildError(f"{compiler[0]} failed: {next((x for x in lines if 'error' in x), lines[0])}")
        return output

    def compile_file(source: Path) -> Path:
        return run(folder / f"{source.stem}.o", "-isystem", jax.ffi.include_dir(), "-c", source)

    with ThreadPoolExecutor() as pool:
        return run(folder / "kernels.so", "-shared", *pool.map(compile_file, sources))


def _find_compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"CXX names {named[0]}, which was not found" if named else "no C++ compiler (g++ or clang++)")


def cache_directory() -> Path:
    directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "maxmoe"
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        if os.access(directory, os.W_OK):
            return directory
    logger.warning("Cannot write to %s, so every run compiles the CPU kernel. Set XDG_CACHE_HOME.", directory)
    private = tempfile.mkdtemp(prefix="maxmoe-")
    atexit.register(shutil.rmtree, private, ignore_errors=True)
    return Path(private)
