"""What may happen to a run while nobody looks."""

import errno
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from mallam import runlog
from mallam.lease import Fence, Lease, LeaseLost
from mallam.pretrain import announcer
from mallam.pretrain.checkpoints import is_rolling_back
from mallam.pretrain.launch import monitor

from .tiny import Run


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run", tmp_path / "data")


def test_a_rollback_is_under_way_until_its_command_ends_for_good():
    by_hand = {"event": "rollback", "reason": "by hand", "to_step": 4}
    spike = {"event": "rollback", "reason": "a spike", "to_step": 8}
    interrupted, done = ({"event": "exit", "outcome": outcome} for outcome in ("interrupted", "done"))
    assert is_rolling_back([done, by_hand], 4)
    assert is_rolling_back([by_hand, spike, interrupted], 4)
    assert not is_rolling_back([by_hand, spike], 8)
    assert not is_rolling_back([by_hand, done, interrupted], 4)
    assert not is_rolling_back([by_hand, by_hand | {"to_step": 0}], 4)


def test_a_read_error_is_passed_over_and_a_lost_lease_is_not(run, monkeypatch):
    def stale(_):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(monitor, "_CHECK_S", 0)
    with Lease(runlog.folder(run.dir)) as lease:
        watching = monitor.Monitor(run.config, lease, announcer.Announcer(run.config))
        watching.log("skip", step=1)
        with monkeypatch.context() as broken:
            broken.setattr(Fence, "check", stale)
            broken.setattr(runlog.Follower, "news", stale)
            watching.check()
        assert [event["event"] for event in watching.events] == ["skip"]
        (lease.folder / ".lease" / str(lease.attempt + 1)).touch()
        with pytest.raises(LeaseLost):
            watching.check()


@pytest.mark.parametrize(("handler", "outcome"), [(lambda *_: None, "interrupted"), (signal.SIG_IGN, None)])
def test_a_hangup_asks_to_save_except_under_nohup(run, handler, outcome):
    watching, before = monitor.Monitor(run.config, None, None), signal.signal(signal.SIGHUP, handler)
    try:
        with watching.taking_signals():
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert (watching.request and watching.request.kind) == outcome


def test_children_can_be_kept_from_a_hangup():
    with monitor.sighup_blocked():
        child = subprocess.run([sys.executable, "-c", "import signal; signal.raise_signal(signal.SIGHUP)"])
    assert child.returncode == 0


def test_a_dead_pipe_changes_neither_the_run_nor_its_exit_status(run):
    code = """
import sys
from mallam import runlog
from mallam.config import load_config
from mallam.pretrain.announcer import Announcer
config = load_config(sys.argv[1])
with Announcer(config):
    runlog.log_event(config.run_dir, "skip", 1, step=1)
    runlog.log_event(config.run_dir, "heldout", 1, step=1, loss=1.0)
sys.exit(75)
"""
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as dead:
        assert subprocess.run([sys.executable, "-c", code, run.file], stdout=dead, stderr=dead).returncode == 75


def test_every_fifth_failure_since_a_save_is_posted(run, monkeypatch, capsys):
    posted = []
    monkeypatch.setenv(run.config.train.webhook_env, "unused")
    monkeypatch.setattr("mallam.notify._deliver", lambda _, body: posted.append(body["step"]))
    with announcer.Announcer(run.config):
        for step in range(1, 16):
            runlog.log_event(run.dir, "failure", 1, step=step, kind="killed", rank=0, error="Rank 0 was killed.")
            if step == 4:
                runlog.log_event(run.dir, "save", 1, step=step)
    assert sorted(posted) == [9, 14]
    assert "10 failures with no new checkpoint" in capsys.readouterr().err


def test_a_rank_does_not_wait_for_ever_for_its_group(run):
    code = """
import sys, time
from mallam.config import load_config
from mallam.pretrain.launch import external
external.join_process_group = lambda device: time.sleep(60)
external.train_as_rank(external.Task(load_config(sys.argv[1])), None)
"""
    run.set(train__recovery__slow_seconds=1)
    rank = subprocess.run(
        [sys.executable, "-c", code, run.file],
        env=os.environ | {"MASTER_ADDR": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert rank.returncode == 1
    assert "while starting" in rank.stderr


def test_gloo_gets_the_interface_of_the_node_unless_one_is_named(monkeypatch):
    from mallam.pretrain.launch.ray_workers import gloo_interface

    interfaces = {"lo": [SimpleNamespace(address="127.0.0.1")], "ens5": [SimpleNamespace(address="192.0.2.7")]}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert gloo_interface("192.0.2.7") == {"GLOO_SOCKET_IFNAME": "ens5"}
    assert gloo_interface("192.0.2.8") == {}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    assert gloo_interface("192.0.2.7") == {}


def test_a_stop_file_is_seen_although_the_volume_caches_its_absence(run, monkeypatch):
    """As NFS does, until the folder is listed."""
    with Lease(runlog.folder(run.dir)) as lease:
        watching = monitor.Monitor(run.config, lease, announcer.Announcer(run.config))
        listdir = os.listdir

        def revalidating(folder):
            if folder == runlog.folder(run.dir):
                monitor.stop_file(run.dir).touch()
            return listdir(folder)

        monkeypatch.setattr(os, "listdir", revalidating)
        watching.check()
    assert watching.request.kind == "stopped"
