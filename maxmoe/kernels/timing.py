"""Picks the fastest of several kernels, alike on all hosts, and remembers it on disk."""

import contextlib
import hashlib
import json
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from maxmoe.io.paths import as_path, written_whole
from maxmoe.kernels.native import build
from maxmoe.parallel.process.hosts import largest_of_hosts


def fastest_of(names: Sequence[str], measure: Callable[[], list[float]], case: Any) -> int:
    """Gives the winner's index. `measure` gives each one's seconds, unless all hosts have them for this case."""
    if len(names) == 1:
        return 0
    digest = hashlib.sha256(repr((case, list(names), jax.__version__, build.supported_instruction_sets())).encode())
    path = as_path(str(build.cache_directory() / f"timings-{digest.hexdigest()[:20]}.json"))
    seconds = [math.inf] * len(names)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # A damaged file is as good as none.
        seconds = [float(json.loads(path.read_bytes())[name]) for name in names]
    if largest_of_hosts(np.array([not np.isfinite(seconds).all()], np.int64))[0]:
        seconds = measure()
        with contextlib.suppress(OSError), written_whole(path) as file:
            file.write(json.dumps(dict(zip(names, seconds, strict=True))).encode())
    return int(largest_of_hosts((np.array(seconds) * 1e9).astype(np.int64)).argmin())


def seconds_of(trial: Callable[[], Any], calls: int = 1) -> float:
    """Times the best of three rounds, of which the first also compiles. A round's calls are queued back to back."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(calls):
            result = trial()
        jax.block_until_ready(result)
        seconds.append((time.perf_counter() - start) / calls)
    return min(seconds)
