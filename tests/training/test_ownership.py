"""The heartbeat, which stands in for a lock in a bucket."""

import pytest

from maxmoe.errors import InputError
from maxmoe.paths import as_path
from maxmoe.training import ownership


def test_a_live_job_is_refused_and_a_dead_one_is_replaced(monkeypatch):
    monkeypatch.setattr(ownership, "BEAT_SECONDS", 0.2)
    folder = as_path(".")
    with ownership.beating(folder), pytest.raises(InputError, match="Another job"), ownership.beating(folder):
        pass
    assert not (folder / ".heartbeat").exists()
    (folder / ".heartbeat").write_bytes(b"process 1 on a host that is gone")
    with ownership.beating(folder):
        assert b"gone" not in (folder / ".heartbeat").read_bytes()
