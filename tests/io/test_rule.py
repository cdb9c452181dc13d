"""The rule itself: what is retried, for how long, and with which exit code it ends."""

import errno
import os
import subprocess
import sys
import types

import pytest

from maxmoe.io import faults, paths
from maxmoe.io.errors import InputError, RunError


@pytest.fixture
def clock(monkeypatch):
    """A clock that only sleeping moves, with the patience that users have."""
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(faults, "time", clock)
    monkeypatch.delenv(faults.PATIENCE_VARIABLE)
    return clock


def failing(error, times=10**9):
    left = iter(range(times))

    def action():
        if next(left, None) is not None:
            raise error
        return "done"

    return action


def os_error(name):
    return OSError(getattr(errno, name), os.strerror(getattr(errno, name)))


PASSING = [
    *map(os_error, ["ENOSPC", "EDQUOT", "EIO", "ESTALE", "ETIMEDOUT", "ECONNRESET"]),
    ValueError("UNAVAILABLE: Error reading gs://b/x"),
    ValueError("RESOURCE_EXHAUSTED: Failed writing: x [os_error_code='28']"),
    OSError("Forbidden: b/x\nThe project exceeded its rate limit"),
    ValueError("INTERNAL: Error reading gs://b/x"),
    ValueError("UNAUTHENTICATED: Invalid Credentials"),
    TimeoutError(),
]


@pytest.mark.parametrize("error", PASSING, ids=repr)
def test_what_may_pass_is_retried_for_under_five_minutes_and_is_then_exit_1(clock, caplog, error):
    assert faults.attempt("read x", failing(error, times=5)) == "done"
    assert caplog.text.count("Trying again") == 1
    start = clock.now
    with pytest.raises(RunError, match=r"Cannot read x: .*run the same command again"):
        faults.attempt("read x", failing(error))
    assert 200 < clock.now - start <= 241
    with pytest.raises(RunError):  # What is still saved on the way out does not wait for minutes again.
        faults.attempt("write y", failing(error))
    assert clock.now - start < 255


@pytest.mark.parametrize(
    "error",
    [*map(os_error, ["EACCES", "EROFS", "EISDIR"]), OSError("Forbidden: b/x"), ValueError("PERMISSION_DENIED: b/x")],
    ids=repr,
)
def test_what_a_restart_cannot_mend_is_exit_2_at_once_and_is_no_missing_file(clock, error):
    with pytest.raises(InputError, match=r"Cannot read x: .* Set the key\.") as caught:
        faults.attempt("read x", failing(error), advice="Set the key.")
    assert clock.now == 0 and not isinstance(caught.value, faults.Missing)


def test_an_error_that_is_not_about_a_file_is_left_alone(clock):
    with pytest.raises(KeyError):
        faults.attempt("read x", failing(KeyError("a bug"), times=1))


def test_a_disk_that_does_not_answer_is_not_an_empty_one(monkeypatch):
    monkeypatch.setenv(faults.PATIENCE_VARIABLE, "0")
    assert (paths.exists("gone"), paths.list_folder("gone"), paths.read_if_present("gone")) == (False, [], None)
    with monkeypatch.context() as patch:
        for name in ("stat", "listdir"):
            patch.setattr(paths.os, name, lambda *_: failing(os_error("ESTALE"))())
        for function in (paths.exists, paths.list_folder):
            with pytest.raises(RunError, match="Stale file handle"):
                function("gone")


@pytest.mark.slow
@pytest.mark.parametrize(("redirection", "code", "errors"), [(">&-", 0, ""), (">/dev/full", 1, "No space left")])
def test_an_output_that_is_closed_or_full_gives_no_traceback(redirection, code, errors):
    line = f'"$0" -m maxmoe.plan smoke.yml compile_topology=v5e-4 report_file=report.json {redirection}'
    result = subprocess.run(["sh", "-c", line, sys.executable], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (code, bool(errors)), result.stderr
    assert errors in result.stderr
