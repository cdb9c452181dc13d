"""Signals that come during a user's code, and those that are not meant for the command itself."""

import signal
import subprocess
import sys
import time

import pytest

WITH_A_WORKER = """
import os, signal
from maxmoe.io import stopping

with stopping.handling_signals():
    if not (worker := os.fork()):
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
"""


def test_ending_a_forked_worker_ends_only_that_worker():
    done = subprocess.run([sys.executable, "-c", WITH_A_WORKER], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "-15\n")


HANGING = """
import re, sys, time
from concurrent.futures import ThreadPoolExecutor
from maxmoe.io import stopping

stopping._REPEAT_SECONDS = stopping._SHUTDOWN_SECONDS = 0.02

def swallowing(times):
    for _ in range(times):
        try:
            time.sleep(100)
        except:
            pass

def in_a_pool():
    with ThreadPoolExecutor() as pool:
        pool.submit(time.sleep, 100).result()

with stopping.{}(), stopping.deferred():
    try:
        stopping.interruptibly(lambda: (print(flush=True), {}))
    except stopping.Interrupted as interruption:
        print("saved", flush=True)
        code = 128 + interruption.signal_number
stopping.limit_shutdown(code)
sys.exit(code)
"""


@pytest.mark.parametrize(
    ("handling", "hang", "code"),
    [
        ("handling_signals", "time.sleep(100)", 143),
        ("handling_signals", "re.match('(a+)+b', 'a' * 99)", 143),  # It never lets another thread run.
        ("handling_signals", "swallowing(1)", 143),
        ("handling_signals", "swallowing(10**9)", 143),
        ("handling_signals", "in_a_pool()", 143),
        ("borrowing_signals", "swallowing(3)", -15),
    ],
)
def test_a_signal_interrupts_code_that_hangs(handling, hang, code):
    script = HANGING.format(handling, hang)
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            time.sleep(0.1)
            process.send_signal(signal.SIGTERM)
            assert (process.wait(20), process.stdout.read()) == (code, "saved\n")
        finally:
            process.kill()
