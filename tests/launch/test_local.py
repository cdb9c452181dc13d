"""The local launcher's care for its processes. They run a small module here, in place of the trainer."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from maxmoe.launch import local

WORKER = """
import os, signal, sys, time

def save(*_):
    os.write(1, b"saved\\n")
    sys.exit(143)

if (role := os.environ["ROLE"]).isdecimal():
    sys.exit(int(role))
signal.signal(signal.SIGTERM, save if role == "saves" else signal.SIG_IGN)
os.write(1, b"%d\\n" % os.getpid())
for _ in range(800):  # A signal that reaches another thread cuts no sleep short.
    time.sleep(0.05)
"""
LAUNCHER = """
import os, sys
from maxmoe.io import stopping
from maxmoe.launch.local import run_processes

with stopping.handling_signals():
    sys.exit(run_processes(["worker"], [os.environ | {"ROLE": sys.argv[1]}] * 2, float(sys.argv[2])))
"""


@pytest.fixture(autouse=True)
def worker(in_empty_folder):
    Path("worker.py").write_text(WORKER)


def start(role, grace_seconds=600):
    """The launcher, and its workers' ids. Its output ends only when the workers too have ended, as they share it."""
    launcher = subprocess.Popen([sys.executable, "-c", LAUNCHER, role, str(grace_seconds)], stdout=subprocess.PIPE)
    return launcher, [int(launcher.stdout.readline()) for _ in range(2)]


@pytest.mark.parametrize(
    ("roles", "expected"), [("0 0", 0), ("1 2", 2), ("0 1", 1), ("143 143", 143), ("129 129", 129), ("2 hangs", 2)]
)
def test_it_exits_as_its_processes_do_and_waits_for_no_straggler(roles, expected, monkeypatch):
    monkeypatch.setattr(local, "_PATIENCE_SECONDS", 1)
    assert local.run_processes(["worker"], [os.environ | {"ROLE": role} for role in roles.split()], 600) == expected


def test_a_suspended_process_is_woken_to_save():
    launcher, workers = start("saves")
    os.kill(workers[0], signal.SIGSTOP)
    launcher.terminate()
    assert (launcher.communicate(timeout=20)[0].count(b"saved"), launcher.returncode) == (2, 143)


def test_a_second_signal_kills_what_the_first_did_not_stop():
    launcher, _ = start("hangs")
    launcher.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        launcher.wait(1)
    launcher.terminate()
    launcher.communicate(timeout=20)
    assert launcher.returncode == 143


def test_so_does_the_end_of_the_grace_period():
    launcher, _ = start("hangs", grace_seconds=0.1)
    launcher.terminate()
    launcher.communicate(timeout=20)
    assert launcher.returncode == 143


@pytest.mark.parametrize(("role", "grace_seconds", "saves"), [("saves", 600, 2), ("hangs", 0.1, 0)])
def test_the_processes_end_with_a_killed_launcher(role, grace_seconds, saves):
    launcher, _ = start(role, grace_seconds)
    launcher.kill()
    assert launcher.communicate(timeout=20)[0].count(b"saved") == saves
