"""Runs a job as several processes on this host."""

import contextlib
import logging
import math
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time

from maxmoe.config.sections.host import LaunchConfig
from maxmoe.io import paths, stopping
from maxmoe.io.faults import attempt
from maxmoe.launch.job import CONFIG_FILE, Job

logger = logging.getLogger(__name__)

Processes = list[subprocess.Popen[bytes]]

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 5.0
# `timeout` signals a process and then its whole group. So soon after the first, a signal is the same request.
_ECHO_SECONDS = 0.2
_STOPPED = (128 + signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGHUP)


def _environments(count: int) -> list[dict[str, str]]:
    """Gives each process the variables with which it joins the others."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": str(count)}
    # Where there are GPUs, each process takes one.
    return [job | {"JAX_PROCESS_ID": str(rank), "JAX_LOCAL_DEVICE_IDS": str(rank)} for rank in range(count)]


def run_locally(job: Job, launch: LaunchConfig, hf_token: str) -> int:
    """Runs the job, or prints it in a dry run, and returns its exit code."""
    places = _environments(launch.num_processes)
    with attempt("make a temporary folder", tempfile.TemporaryDirectory) as folder:
        texts = {os.path.join(folder, name): "\n".join([*lines, ""]) for name, lines in job.files.items()}
        words = [job.module, os.path.join(folder, CONFIG_FILE), *job.arguments]
        if launch.dry_run:
            for file, text in texts.items():
                print(f"# {file}\n{text}")
            for place in places:
                print(*(f"{name}={value}" for name, value in place.items()), shlex.join([sys.executable, "-m", *words]))
            return 0
        for file, text in texts.items():
            paths.write_bytes(file, text.encode())
        # The file holds what the M_ variables said, and the command line outranked.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("M_")}
        inherited |= {"HF_TOKEN": hf_token} if hf_token else {}
        return run_processes(words, [inherited | place for place in places], launch.termination_grace_seconds)


def run_processes(module_and_arguments: list[str], environments: list[dict[str, str]], grace_seconds: float) -> int:
    """Runs a Python module once in each environment, and returns the job's exit code. No process outlives the call."""
    command = [sys.executable, "-m", "maxmoe.launch.child", str(grace_seconds), *module_and_arguments]
    with stopping.deferred() as stop, contextlib.ExitStack() as cleanup:
        processes = []
        for environment in environments:
            processes.append(cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)))
            cleanup.callback(processes[-1].kill)
        if _wait(processes, stop, math.inf) or not stop.signal_number:
            return _exit_code(processes, stop.signal_number)
        for process in processes:
            process.send_signal(stop.signal_number)
            process.send_signal(signal.SIGCONT)  # A suspended process would never see the first.
        time.sleep(_ECHO_SECONDS)
        with stopping.deferred() as second_stop:
            if not _wait(processes, second_stop, time.monotonic() + grace_seconds):
                logger.warning("Killing the processes that have not stopped. The run resumes from its last checkpoint.")
        return _exit_code(processes, stop.signal_number)


def _wait(processes: Processes, stop: stopping.Request, deadline: float) -> bool:
    """Returns whether all have ended. It gives up on a signal, at the deadline, or a moment after one has failed,
    since the others would wait a minute for that one."""
    while None in (codes := [process.poll() for process in processes]):
        if stop.signal_number or time.monotonic() > deadline:
            return False
        if any(code not in (None, 0, *_STOPPED) for code in codes):
            deadline = min(deadline, time.monotonic() + _PATIENCE_SECONDS)
        time.sleep(_POLL_SECONDS)
    return True


def _exit_code(processes: Processes, signal_number: int) -> int:
    codes = {process.returncode for process in processes}
    if 2 in codes or 1 in codes:
        return 2 if 2 in codes else 1
    if codes == {0}:
        return 0
    # One that had not yet started to handle the signal died of it, and may have taken the others along.
    if signal_number and -signal.SIGKILL not in codes:
        return 128 + signal_number
    return next((code for code in _STOPPED if code in codes), 1)
