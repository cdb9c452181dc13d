"""The heartbeat, which stands in for a lock in a bucket."""

from contextlib import closing

import pytest

from maxmoe.io.errors import InputError, RunError
from maxmoe.io.paths import as_path
from maxmoe.training.run_folder import ownership
from maxmoe.training.run_folder.ownership import Heartbeat


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(ownership, "BEAT_SECONDS", 0.2)
    monkeypatch.setenv("MAXMOE_RETRY_SECONDS", "60")


def test_a_live_job_is_refused_and_a_dead_one_is_replaced():
    folder = as_path(".")
    with closing(Heartbeat(folder)), pytest.raises(InputError, match="Another job"):
        Heartbeat(folder)
    assert not (folder / ".heartbeat").exists()
    (folder / ".heartbeat").write_bytes(b"process 1 on a host that is gone")
    with closing(Heartbeat(folder)):
        assert b"gone" not in (folder / ".heartbeat").read_bytes()


def test_a_job_that_was_taken_for_dead_stops_and_leaves_the_new_heartbeat():
    folder = as_path(".")
    first = Heartbeat(folder)
    first.check()
    with first._beating:  # It cannot beat, as in an outage.
        second = Heartbeat(folder)
    with pytest.raises(RunError, match="Another job has taken"):
        first.check()
    first.close()
    with pytest.raises(InputError, match="Another job"):
        Heartbeat(folder)
    second.check()
    second.close()
