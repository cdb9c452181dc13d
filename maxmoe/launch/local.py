"""A job of several processes on this host."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time

from maxmoe import stopping
from maxmoe.config import Config
from maxmoe.launch.job import config_lines

_POLL_SECONDS, _PATIENCE_SECONDS = 0.05, 5.0
_STOPPED = (128 + signal.SIGTERM, 128 + signal.SIGINT)


def _environments(config: Config) -> list[dict[str, str]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address, count = f"127.0.0.1:{probe.getsockname()[1]}", config.launch.num_processes
    job = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": str(count)}
    # Where there are GPUs, each process takes one.
    return [job | {"JAX_PROCESS_ID": str(rank), "JAX_LOCAL_DEVICE_IDS": str(rank)} for rank in range(count)]


def run_locally(config: Config) -> int:
    text = "".join(f"{line}\n" for line in config_lines(config))
    with tempfile.NamedTemporaryFile("w", suffix=".yml") as file:
        command = [sys.executable, "-m", "maxmoe.train", file.name]
        if config.launch.dry_run:
            print(f"# {file.name}\n{text}")
            for own in _environments(config):
                print(*(f"{name}={value}" for name, value in own.items()), shlex.join(command))
            return 0
        file.write(text)
        file.flush()
        # The file holds what the M_ variables said, and the command line outranked.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("M_")}
        inherited |= {"HF_TOKEN": config.hub.hf_access_token} if config.hub.hf_access_token else {}
        with stopping.deferred() as stop:
            processes = [subprocess.Popen(command, env=inherited | own) for own in _environments(config)]
            try:
                return _wait(processes, stop)
            finally:
                for process in processes:
                    process.kill()
                    process.wait()


def _wait(processes: list[subprocess.Popen[bytes]], stop: stopping.Request) -> int:
    """The others get a moment to follow one that fails. They would otherwise wait a minute for it."""
    passed_on, deadline = 0, float("inf")
    while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
        if stop.signal_number and not passed_on:
            passed_on = stop.signal_number
            for process in processes:
                process.send_signal(passed_on)
        if any(code not in (None, 0, *_STOPPED) for code in codes):
            deadline = min(deadline, time.monotonic() + _PATIENCE_SECONDS)
        time.sleep(_POLL_SECONDS)
    if 2 in codes or 1 in codes:
        return 2 if 2 in codes else 1
    if set(codes) == {0}:
        return 0
    # One that had not yet started to handle the signal died of it, and may have taken the others along.
    return 128 + passed_on if passed_on and -signal.SIGKILL not in codes else next(iter(set(_STOPPED) & set(codes)), 1)
