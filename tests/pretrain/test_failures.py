"""Signals, hangs and changes of size, with real processes and no Ray."""

import http.server
import json
import os
import signal
import threading

import pytest

from mallam import runlog
from mallam.pretrain.checkpoints import Checkpoint, find_checkpoint
from mallam.pretrain.launch.workers import free_port
from tests.conftest import wait_until

from .stored import write_files
from .tiny import Run

pytestmark = pytest.mark.slow
ENDLESS = {"train__steps": 100_000, "checkpoint__every_steps": 100_000}


def assert_saved_its_last_step(run):
    assert find_checkpoint(run.dir).step == runlog.read_metrics(run.dir)[-1]["step"]


def test_ctrl_c_sigterm_and_stop_each_save_and_exit(tiny_run, cli):
    ways = [
        (lambda process: os.killpg(process.pid, signal.SIGINT), 130),
        (lambda process: cli("stop", "-c", tiny_run.file), 0),
        (lambda process: process.terminate(), 75),
    ]
    for attempt, (ask, status) in enumerate(ways, 1):
        with tiny_run.set(**ENDLESS).started(start_new_session=True) as process:
            tiny_run.reach(1, process, attempt)
            ask(process)
            assert process.wait(120) == status
        assert_saved_its_last_step(tiny_run)
    assert [event["outcome"] for event in tiny_run.events("exit")] == ["ctrl_c", "stopped", "interrupted"]
    assert len(tiny_run.rows) == len(runlog.read_metrics(tiny_run.dir))
    assert "Traceback" not in tiny_run.output
    assert "Nothing is training" in cli("stop", "-c", tiny_run.file).stdout


def test_a_second_command_is_kept_out_while_another_run_on_the_host_trains(tmp_path, tiny_run, unbroken, cli):
    with tiny_run.set(**ENDLESS).started() as process:
        tiny_run.reach(1, process)
        assert "is being written" in cli("train", "-c", tiny_run.file, status=2).stderr
        Run(tmp_path / "other", tiny_run.config.data_dir).train().assert_same_as(unbroken)
        ranks = [tiny_run.pid(0), tiny_run.pid(1)]
    wait_until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in ranks))  # they die with their driver


def test_the_budget_cap_saves_stops_and_counts_across_restarts(tiny_run, cli):
    tiny_run.set(**ENDLESS, train__max_hours=1, train__price_per_gpu_hour=2)
    with tiny_run.started() as process:
        tiny_run.reach(1, process)
        launch = tiny_run.events("launch")[0]
        runlog.log_event(tiny_run.dir, "launch", 1, workers=2, gpus=0, time=launch["time"] - 3600)
        assert process.wait(120) == 3
    assert_saved_its_last_step(tiny_run)
    assert "train.max_hours is 1" in cli("train", "-c", tiny_run.file, status=3).stdout
    assert len(tiny_run.events("start")) == 1
    assert tiny_run.events("exit")[-1]["cost"] >= 4


def test_ten_evictions_go_on(tiny_run, unbroken):
    tiny_run.train(("evicted_at_each_first_step", 10))
    assert [event["kind"] for event in tiny_run.events("failure")] == ["evicted"] * 10
    tiny_run.assert_same_as(unbroken)


def test_a_slow_save_is_no_hang_and_commits_only_when_all_have_written(tiny_run):
    tiny_run.set(train__steps=6, train__recovery={"stall_seconds": 3}).train(("slow_writes", 4))
    assert not tiny_run.events("failure")
    assert tiny_run.saved == ["step-4-a1", "step-6-a1"]


def test_saves_also_go_by_the_clock(tiny_run):
    tiny_run.set(checkpoint__every_steps=100, checkpoint__every_minutes=1e-5).train()
    reasons = [event["reason"] for event in tiny_run.events("save")]
    assert (reasons[0], reasons[-1]) == ("minutes", "end")


@pytest.fixture
def webhook(monkeypatch):
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(404)  # which must not matter

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MALLAM_WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}/secret")
        yield received
        server.shutdown()


def test_a_stuck_group_is_restarted_and_the_webhook_hears_of_it(tiny_run, unbroken, webhook, capfd):
    tiny_run.set(train__recovery={"stall_seconds": 3}).train(("hang_at", 7)).assert_same_as(unbroken)
    assert {message.get("kind") or message["outcome"] for message in webhook} == {"stalled", "done"}
    assert all(message["text"].startswith("run: ") for message in webhook)
    assert "secret" not in "".join(capfd.readouterr())


def test_two_then_one_then_three_workers_agree_with_two_over_50_steps(tmp_path, tiny_data):
    settings = {"train__steps": 50, "train__schedule": "cosine", "checkpoint__keep_every": 10}
    steady = Run(tmp_path / "steady", tiny_data, **settings, train__spikes={"lr_factor": 1}).train()
    resized = steady.copy(tmp_path / "resized", train__workers=1).train(rollback_to=10)
    resized.set(train__workers=3).train(rollback_to=30)
    assert [row["workers"] for row in resized.rows] == [2] * 10 + [1] * 20 + [3] * 20
    assert [row["samples"] for row in resized.rows] == [row["samples"] for row in steady.rows]
    assert resized.losses == pytest.approx(steady.losses, abs=1e-5)


def test_a_checkpoint_of_80_ranks_loads_on_two_through_throttled_storage(tmp_path, unbroken):
    run = unbroken.copy(tmp_path, train__recovery={"stall_seconds": 3})
    find_checkpoint(run.dir, 12).set_aside("to be trained again")
    old, tensors = find_checkpoint(run.dir, 8), run.tensors(8)
    manifest, shapes = old.manifest, old.shapes
    old.remove()
    cut = Checkpoint.of(run.dir, 8, 1)
    cut.commit(manifest | write_files(cut, tensors, shapes, ranks=80))
    run.train(("slow_reads", cut.size / 20), ("slow_writes", 1))
    assert (run.events("start")[-1]["checkpoint"], run.events("failure")) == (cut.name, [])
    assert len(list(cut.path.glob("*.safetensors"))) == 80
    run.assert_same_as(unbroken)


def test_training_goes_on_while_wandb_is_down(tiny_run, unbroken, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr("mallam.pretrain.wandb_mirror._FINISH_S", 2)
    tiny_run.set(wandb__mode="online").train().assert_same_as(unbroken)
    assert "wandb lacks some metrics" in capfd.readouterr().err
