import json
import subprocess
import sys
import time

import pytest

from mallam.errors import UserError
from mallam.lease import Lease, LeaseLost, seems_held


def test_a_live_holder_keeps_others_out_and_attempts_rise(tmp_path):
    with Lease(tmp_path, expiry_seconds=0.5) as first:
        assert seems_held(tmp_path)
        with pytest.raises(UserError, match="is being written by process"), Lease(tmp_path):
            pass
        first.check()
    assert not seems_held(tmp_path)
    with Lease(tmp_path) as second:
        assert (first.attempt, second.attempt) == (1, 2)


def test_a_killed_holder_on_this_host_is_not_waited_for(tmp_path):
    code = "import os, sys, pathlib, mallam.lease as m; m.Lease(pathlib.Path(sys.argv[1])).__enter__(); os._exit(9)"
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 9
    with Lease(tmp_path, expiry_seconds=10_000) as lease:
        assert lease.attempt == 2


def test_a_silent_holder_elsewhere_expires_whatever_its_clock_says(tmp_path):
    (tmp_path / ".lease").mkdir()
    record = {"host": "other", "pid": 1, "space": "other", "time": time.time() + 10**6}
    (tmp_path / ".lease/4").write_text(json.dumps(record))
    with Lease(tmp_path, expiry_seconds=0.2) as lease:
        assert lease.attempt == 5


def test_a_holder_that_wakes_after_a_takeover_is_fenced(tmp_path):
    with Lease(tmp_path, expiry_seconds=10_000) as sleeper, Lease(tmp_path, expiry_seconds=0.2):
        with pytest.raises(LeaseLost):
            sleeper.check()
        with pytest.raises(LeaseLost):
            sleeper.advance()


def test_advancing_fences_the_last_attempt_s_workers(tmp_path):
    with Lease(tmp_path, after_attempt=3) as lease:
        old, new = lease.fence, lease.advance()
        assert (old.attempt, new.attempt) == (4, 5)
        new.check()
        with pytest.raises(LeaseLost):
            old.check()


def test_an_old_attempt_is_stopped_while_nfs_still_remembers_that_the_new_claim_was_absent(tmp_path, monkeypatch):
    with Lease(tmp_path) as old:
        old.check()
        (tmp_path / ".lease/2").write_text("{}")
        monkeypatch.setattr("mallam.lease._read", lambda path: None)
        with pytest.raises(LeaseLost):
            old.check()
