"""Settings of glibc's allocator, for XLA:CPU's large scratch memory. Elsewhere they do nothing."""

import contextlib
import ctypes
import importlib.util
import os
import platform
import threading

LARGE_BYTES = 128 << 20
_SECONDS_TO_START = 0.01
_TIMER_NAME = "malloc_trim"
# These five are from glibc's and Linux's headers.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_DEFAULT_MMAP_MAX = 65536
_MADV_HUGEPAGE = 14


def may_have_accelerator() -> bool:
    """Says whether JAX could find an accelerator, from its variable and its plugins, without starting it."""
    return os.environ.get("JAX_PLATFORMS") != "cpu" and any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory.

    XLA:CPU frees its scratch memory after each step. Left alone, glibc would unmap it and fault it in again.

    Call it before any thread starts, since one that has an arena of its own shares it with later ones. All threads
    then wait for one lock, so that compiling takes half as long again even on two cores.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_ARENA_MAX, 1)  # Other arenas map large blocks whatever the two settings above say.


def return_freed_memory() -> None:
    """Undoes `keep_freed_memory` for large blocks, which then go back to the system as soon as they are freed."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.malloc_trim(0)


def return_moved_scratch() -> None:
    """Returns a scratch block that has moved to the system. Call it once a step is dispatched. It does not wait.

    glibc often cannot reuse an aligned block for the same request, and would hold on to the old one as well. XLA frees
    the old block and takes the new one on its own threads, with no event to wait for, so a timer trims a little later.
    """
    if platform.libc_ver()[0] == "glibc":
        timer = threading.Timer(_SECONDS_TO_START, _trim)
        timer.name = _TIMER_NAME
        timer.start()


def _trim() -> None:
    """Trims the heap, and asks for huge pages, with which a moved block is faulted in several times sooner."""
    libc = ctypes.CDLL(None)
    with contextlib.suppress(OSError), open("/proc/self/maps") as lines:
        for line in [line for line in lines if line.endswith("[heap]\n")]:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_HUGEPAGE)
    libc.malloc_trim(0)


def wait_for_trim() -> None:
    """Waits for any trim that `return_moved_scratch` has started."""
    for thread in threading.enumerate():
        if thread.name == _TIMER_NAME:
            thread.join()
