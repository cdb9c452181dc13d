"""Keeps compiled programs between runs, in JAX's cache."""

import contextlib
import functools
import logging
import os
from typing import Any

import jax
from jax._src import compilation_cache

from maxmoe.io import faults
from maxmoe.io.errors import first_line
from maxmoe.parallel.target import Target

logger = logging.getLogger(__name__)


def enable(directory: str) -> None:
    """Turns the cache on, in this folder or bucket."""
    if jax.process_count() > 1 and Target.local().is_host:
        # A cached XLA:CPU program orders its collectives unlike a fresh one, so hosts that mix them deadlock.
        logger.info("The compilation cache is off, as it must be for several CPU processes.")
        jax.config.update("jax_enable_compilation_cache", False)
        return
    _replace_damaged_entries()  # Also in a cache that JAX's own variable names.
    if not directory:
        return
    if "://" not in directory:
        directory = os.path.abspath(os.path.expanduser(directory))
        try:
            os.makedirs(directory, exist_ok=True)
        except OSError as error:
            logger.warning("Compiling without a cache: cannot make jax_cache_dir %s (%s).", directory, error.strerror)
            return
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@functools.cache
def _replace_damaged_entries() -> None:
    """Makes JAX delete an entry that it cannot read.

    JAX writes an entry in place, so a kill or a full disk can cut one short. It then compiles that program again in
    every run, since it never overwrites an entry. It has no hook for this, so its reader is wrapped.
    """
    read = compilation_cache.get_executable_and_time

    def read_or_remove(key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read(key, *arguments, **options)
        except Exception as error:
            if faults.classify(error):  # The read failed, which says nothing about the entry. JAX warns, and compiles.
                raise
            logger.warning("An entry of the compilation cache is damaged, and is rebuilt (%s).", first_line(error))
            with contextlib.suppress(OSError):  # The cache may be read-only, or another host may have been quicker.
                (compilation_cache._cache._path / f"{key}-cache").unlink()  # type: ignore[union-attr]
            return None, None

    compilation_cache.get_executable_and_time = read_or_remove  # type: ignore[assignment]
