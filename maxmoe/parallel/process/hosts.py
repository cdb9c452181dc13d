"""Joins several processes as one job, and lets them agree on what to do next."""

import contextlib
import itertools
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import distributed, hardware_utils
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from maxmoe.config.sections.host import RunConfig
from maxmoe.io.errors import InputError, RunError
from maxmoe.parallel.process import launchers
from maxmoe.parallel.target import Target

logger = logging.getLogger(__name__)

T = TypeVar("T")

_NAMED_CLUSTER = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_HEARTBEAT_SECONDS = 60  # A host that is silent for this long ends the job on all others.
_SECONDS_TO_LEAVE = 10
_LONGEST_WORK_MS = 7 * 24 * 3600 * 1000
_barrier_numbers = itertools.count()
_groups: list[Mesh] = []  # Within `as_group`, this holds the group's devices as [hosts, devices of a host].


def has_tpu() -> bool:
    """Says whether this host has a TPU, without loading libtpu."""
    return hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0


def join_cluster(run: RunConfig) -> None:
    """Joins only a cluster that the environment shows, since JAX would otherwise probe the network for it."""
    if run.skip_jax_distributed_system or jax.distributed.is_initialized():
        return
    if (options := _cluster_options(run)) is None:
        return
    if (address := options.get("coordinator_address", "")).startswith(f"{launchers.LOOPBACK}:"):
        options["coordinator_bind_address"] = address  # JAX would listen on every interface.
    # Otherwise JAX takes SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    timeout = run.jax_distributed_initialization_timeout
    jax.distributed.initialize(**options, initialization_timeout=timeout, heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)


def _cluster_options(run: RunConfig) -> dict[str, Any] | None:
    """Gives the arguments of `jax.distributed.initialize`, or None if this process is the whole job."""
    address, processes, number = (os.environ.get(name, "") for name in _NAMED_CLUSTER)
    if not (processes or number):
        if options := launchers.cluster_options():
            return options
        if not (run.cpu_devices or run.hardware == "cpu") and has_tpu():
            return {}  # JAX finds a pod's other hosts itself.
        if not address:
            return None
    if not (address and processes.isdigit() and number.isdigit() and int(number) < int(processes)):
        found = ", ".join(f"{name}={os.environ.get(name, '')}" for name in _NAMED_CLUSTER)
        raise InputError(f"A job of several processes needs HOST:PORT, their number and an id from 0, not {found}.")
    return launchers.explicit_options(address, int(processes), int(number))


def quiet_other_hosts() -> None:
    """Lets every host but the first log only errors."""
    logging.getLogger("maxmoe").setLevel(logging.ERROR if jax.process_index() else logging.INFO)


@contextlib.contextmanager
def as_group(devices: Sequence[jax.Device]) -> Iterator[None]:
    """Makes "all hosts" in this module mean those of these devices, so that the job's others can do different work."""
    in_order = sorted(devices, key=lambda device: device.process_index)
    hosts = len({device.process_index for device in devices})
    _groups.append(Mesh(np.array(in_order).reshape(hosts, -1), ("hosts", "devices")))
    try:
        yield
    finally:
        _groups.pop()


def members() -> list[int]:
    """Gives the process indices of all hosts that work together with this one."""
    return [row[0].process_index for row in _groups[-1].devices] if _groups else list(range(jax.process_count()))


def count() -> int:
    return len(_groups[-1].devices) if _groups else jax.process_count()


def index() -> int:
    """Gives this host's place among `members`."""
    return members().index(jax.process_index()) if _groups else jax.process_index()


def _gathered(values: np.ndarray) -> np.ndarray:
    """Stacks all hosts' vectors."""
    if not _groups:
        return np.array(multihost_utils.process_allgather(values))
    each = NamedSharding(_groups[-1], jax.P("hosts"))
    stacked = jax.make_array_from_callback((count(), len(values)), each, lambda _: values[None])
    return np.array(jax.jit(_identity, out_shardings=each.update(spec=jax.P()))(stacked))


def _identity(array: jax.Array) -> jax.Array:
    return array


def largest_of_hosts(values: np.ndarray) -> np.ndarray:
    """Gives the elementwise maximum of int64 arrays. They travel as pairs of int32, the widest that JAX keeps."""
    if count() == 1:
        return values
    return _gathered(values.view(np.int32)).view(np.int64).max(axis=0)


def from_every_host(value: Any) -> list[Any]:
    """Gives each host's value, which travels as JSON."""
    text = json.dumps(value).encode()
    if count() == 1:
        return [json.loads(text)]
    longest = int(largest_of_hosts(np.array([len(text)], np.int64))[0])
    size = 1 << longest.bit_length()  # Each size compiles.
    return [json.loads(row.tobytes()) for row in _gathered(np.frombuffer(text.ljust(size), np.uint8))]


def on_every_host(action: Callable[[], T], *more_kinds: type[Exception]) -> T:
    """Runs `action`. If it fails on any host, all raise that kind of error, so that they end alike and none waits.

    Where hosts fail in different ways, InputError wins over RunError, since no restart would mend it, and both win over
    `more_kinds`.
    """
    kinds: tuple[type[Exception], ...] = (*more_kinds, RunError, InputError)
    rank = 0
    try:
        result = action()
    except kinds as error:
        failure = error
        rank = next(number for number, kind in enumerate(kinds, 1) if isinstance(error, kind))
    if highest := int(largest_of_hosts(np.array([rank], np.int64))[0]):
        raise failure if rank == highest else kinds[highest - 1]("Another host has failed. Its output says why.")
    return result


def after_long_work(action: Callable[[], None]) -> None:
    """Does as `on_every_host` for work that can take hours, when a collective between devices would give up."""
    if count() == 1:
        return action()

    def work_and_wait() -> None:
        try:
            action()
        except (InputError, RunError) as error:
            logger.error("This host will stop once the others have done their share. %s", error)
            wait_for_all()
            raise
        wait_for_all()

    on_every_host(work_and_wait)


def coordinator() -> Any:
    """Gives the client of JAX's coordination service, which has barriers and a store of keys, and uses no device."""
    client = distributed.global_state.client
    assert client
    return client


def wait_for_all() -> None:
    """Waits until all hosts have called this, however long that takes."""
    if count() > 1:
        coordinator().wait_at_barrier(f"maxmoe-{members()[0]}-{next(_barrier_numbers)}", _LONGEST_WORK_MS, members())


def leave_after_failure() -> None:
    """Holds the first host until the others have left, or for some seconds. Its end would abort any that remain."""
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    state = distributed.global_state
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # They have not failed, or are gone.
        if state.process_id:
            coordinator().key_value_set(f"maxmoe-left-{state.process_id}", "")
            return
        for host in range(1, state.num_processes):
            coordinator().blocking_key_value_get(
                f"maxmoe-left-{host}", max(1, int(1e3 * (deadline - time.monotonic())))
            )
        time.sleep(0.5)


def on_first_host(action: Callable[[], None]) -> None:
    """Runs `action` on the first host. The other hosts wait for it, and fail if it does."""
    on_every_host(action if index() == 0 else lambda: None)


class Poll:
    """A vote between two steps, which finds the largest of each host's small numbers. It runs on the devices."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._each = NamedSharding(mesh, jax.P(mesh.axis_names))
        self._largest = jax.jit(lambda votes: votes.max(axis=0), out_shardings=NamedSharding(mesh, jax.P()))

    def __call__(self, after: Any, *votes: int) -> Any:
        """Gives the largest votes. On an accelerator it waits neither for the arrays `after` nor for the answer."""
        of_this_host = np.array([votes], np.int32)
        if count() == 1:
            return of_this_host[0]
        # A CPU runs independent programs at once, and their collectives would meet in another order on each host.
        wait = jax.block_until_ready if Target.local().is_host else lambda arrays: arrays
        wait(after)
        return wait(
            self._largest(
                jax.make_array_from_callback((self._mesh.size, len(votes)), self._each, lambda _: of_this_host)
            )
        )
