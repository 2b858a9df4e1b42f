"""Training as ranks that torchrun or Slurm start and restart."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from mallam.pretrain.launch.workers import free_port

from .tiny import ROOT, Run

pytestmark = pytest.mark.usefixtures("one_thread")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=6"]
KILLS = [("killed_once_at", 3, 1), ("killed_once_at", 7, 0), ("killed_once_at", 11, 1)]

# What srun and a requeue do. The ranks are forked, so that torch is imported once.
REQUEUE = """
import multiprocessing, os, sys
from mallam.pretrain.engine.zero import import_deepspeed
import_deepspeed("cpu")
from mallam.config import load_config
from mallam.errors import UserError
from mallam.pretrain.launch.workers import free_port
from tests.pretrain import mishaps

def task(rank, port):
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_STEP_NUM_TASKS="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    try:
        mishaps.stage.launch(mishaps.Task(load_config(file), entry="tests.pretrain.mishaps:work"), rollback_to)
    except UserError:
        sys.exit(2)

for file, rollback_to in ((sys.argv[1], None), (sys.argv[2], 5)):
    for _ in range(6):
        port = str(free_port())
        tasks = [multiprocessing.get_context("fork").Process(target=task, args=(rank, port)) for rank in "01"]
        [each.start() for each in tasks], [each.join() for each in tasks]
        print("statuses", *(each.exitcode for each in tasks), flush=True)
        if max(each.exitcode for each in tasks) != 75:
            break
"""


@pytest.mark.slow
def test_torchrun_comes_through_three_kills_and_a_rollback_with_no_ray(tmp_path, tiny_data, monkeypatch):
    spike, settings = ("wild_update_at", 18, 1.0), {"train__steps": 24, "train__spikes": {"patience": 2}}
    unbroken = Run(tmp_path / "local", tiny_data, **settings).train(spike)
    run = Run(tmp_path / "run", tiny_data, **settings, train__launcher="ray")
    (tmp_path / "ray.py").write_text("raise ImportError('no Ray here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    torchrun = [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with run.started_with(*KILLS, spike, ("note_live_engines", 24), before=torchrun) as process:
        assert process.wait(550) == 0
    assert [event["step"] for event in run.events("start")][-2:] == [8, 16]
    assert len(list(run.dir.glob("killed-*"))) == 3
    assert {path.read_text() for path in run.dir.glob("engines-*")} == {"1"}
    run.assert_same_as(unbroken)


@pytest.mark.slow
def test_two_torchrun_agents_come_through_three_kills(tiny_run, unbroken):
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=test"]
    torchrun = [*TORCHRUN, "--nnodes=2", "--nproc-per-node=1", "--local-addr=127.0.0.1", *rendezvous]
    with contextlib.ExitStack() as stack:
        agents = [stack.enter_context(tiny_run.started_with(*KILLS, before=torchrun)) for _ in range(2)]
        assert [agent.wait(550) for agent in agents] == [0, 0]
    assert len(list(tiny_run.dir.glob("killed-*"))) == 3
    tiny_run.assert_same_as(unbroken)


@pytest.mark.slow
def test_under_slurm_neither_a_repeating_crash_nor_a_refusal_is_requeued_for_ever(tmp_path, tiny_run, unbroken):
    (tiny_run.dir / "mishaps.json").write_text(json.dumps([("crash_at", 2)]))
    no_such_step = unbroken.copy(tmp_path / "refused")
    command = [sys.executable, "-c", REQUEUE, tiny_run.file, no_such_step.file]
    job = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    statuses = [line.removeprefix("statuses ") for line in job.stdout.splitlines() if line.startswith("statuses")]
    assert statuses == ["75 75"] * 3 + ["1 1", "2 2"], job.stderr
    assert "ValueError: a bug in process" in tiny_run.events("exit")[-1]["message"]


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"),
    [(0, 0, False), (1, 0, False), (2, 0, False), (75, 99, True), (134, 0, True), (137, 19, True), (137, 20, False)],
)
def test_the_batch_script_requeues_what_can_go_on_and_names_the_interface(tmp_path, status, restarts, requeued):
    programs = {
        "scontrol": f'[ "$1" = show ] && echo first-node || echo "$@" > {tmp_path}/requeued',
        "getent": "echo '192.0.2.1 STREAM first-node'",
        "ip": "echo '192.0.2.1 dev ens5 src 192.0.2.2 uid 1000'",
        "srun": f'echo "$MASTER_ADDR $GLOO_SOCKET_IFNAME" > {tmp_path}/environment; exit {status}',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[1-2]"}
    env["SLURM_RESTART_COUNT"] = str(restarts)
    assert subprocess.run(["bash", ROOT / "ray_k8s/slurm.sbatch", "run.yaml"], env=env).returncode == status
    assert (tmp_path / "requeued").exists() == requeued
    assert (tmp_path / "environment").read_text().split() == ["first-node", "ens5"]
