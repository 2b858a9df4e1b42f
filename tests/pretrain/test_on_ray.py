"""Failures on a real Ray of several nodes on loopback."""

import json
import os
import random
import re
import signal
import subprocess
import time
from collections import Counter
from functools import partial

import pytest

from mallam import runlog
from mallam.pretrain.drill.cluster import loopback_cluster
from mallam.pretrain.drill.faults import FaultyRun
from mallam.ray_runtime import RECONNECT_VARIABLE
from tests.conftest import MALLAM, wait_until
from tests.ray_k8s.control_plane import free_port
from tests.small_run import write_run

from .tiny import Run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_thread")]


@pytest.fixture(scope="module")
def nodes(fork_server):
    with loopback_cluster(nodes=2, port=free_port()) as cluster:
        yield cluster


def on(cluster, run, **overrides):
    cluster.reset()
    return run.set(train__launcher="ray", ray__address=cluster.address, **overrides)


def drill(run, *options):
    result = subprocess.run([*MALLAM, "drill", "-c", run.file, *options], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not list(run.dir.glob("drill-*"))
    return result.stdout


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_through_every_fault_is_bit_identical(tmp_path, tiny_data, nodes, precision):
    settings = {"train__steps": 40, "train__precision": precision, "train__workers": 2}
    unbroken = Run(tmp_path / "unbroken", tiny_data, **settings).train()
    run = on(nodes, Run(tmp_path / "run", tiny_data, **settings))
    run.set(train__recovery={"stall_seconds": 4, "node_seconds": 5})
    faults = ["kill", "torn-save", "corrupt", "notice", "freeze"]
    if precision == "fp32":  # a new placement group each, so once is enough
        faults += ["drain", "head", "worker", "replace"]
    plan = [(name, 6 + 4 * number) for number, name in enumerate(faults)]
    assert FaultyRun(run.config, plan, nodes).run() == 0, (run.dir / "output.log").read_text()
    kinds = Counter(event["kind"] for event in run.events("failure"))
    assert kinds >= Counter(killed=3, evicted=1 + ("drain" in faults), stalled=1)
    assert len(run.events("damaged")) == 1 and len(run.events("start")) > len(faults)
    run.assert_same_as(unbroken)


def test_twenty_sigkills_at_random_moments(tmp_path, tiny_data, nodes):
    settings = {"train__steps": 100, "checkpoint__every_steps": 2}
    unbroken = Run(tmp_path / "unbroken", tiny_data, **settings).train()
    run, draw = on(nodes, Run(tmp_path / "run", tiny_data, **settings)), random.Random(3)

    def rank_of(attempt, rank):
        log = runlog.folder(run.dir) / "logs" / f"rank-{rank}.log"
        found = re.findall(r"== attempt (\d+), process (\d+)", log.read_text() if log.exists() else "")
        return next((int(pid) for number, pid in found if int(number) == attempt), None)

    with run.started() as process:
        for attempt, step in enumerate(sorted(draw.sample(range(1, 70), 20)), 1):
            pid = wait_until(partial(rank_of, attempt, draw.randrange(2)), 300)
            if draw.random() < 0.75:  # otherwise while it starts or loads
                run.reach(step, process, attempt)
            time.sleep(draw.uniform(0, 0.08))
            os.kill(pid, signal.SIGKILL)
        assert process.wait(300) == 0
    assert [event["kind"] for event in run.events("failure")] == ["killed"] * 20
    run.assert_same_as(unbroken)
    assert sorted(n for row in run.rows for n in runlog.sample_numbers(row)) == list(range(100 * 5))


def test_waiting_below_the_minimum_has_a_deadline(tiny_run, nodes):
    with on(nodes, tiny_run, train__workers=[3, 4], train__recovery={"wait_minutes": 0.02}).started() as process:
        assert process.wait(300) == 1
    assert "for 3 workers" in tiny_run.output
    assert tiny_run.events("wait")[-1]["need"] == 3


@pytest.mark.parametrize("replaced", [True, False])
def test_a_lost_head_ends_the_command_with_start_me_again(tiny_run, nodes, replaced):
    """Left to itself Ray ends it with status 1, when another head answers or when its own patience is over."""
    run, address = on(nodes, tiny_run, train__steps=1_000_000, train__recovery={"node_seconds": 5}), nodes.address
    with run.started(env=os.environ | {RECONNECT_VARIABLE: "60" if replaced else "2"}) as process:
        run.reach(2, process)
        nodes.restart() if replaced else nodes.kill_head()
        status = process.wait(300)
    if not replaced:
        nodes.restart()
    assert (status, nodes.address) == (75, address)
    assert run.events("exit")[-1]["outcome"] == "interrupted"


def test_the_drill_on_the_users_cluster_lists_what_it_cannot_cause(tiny_run, nodes):
    output = drill(on(nodes, tiny_run), "--fault", "driver", "--fault", "head")
    assert re.search(r"driver killed .* bit-identical +ok", output)
    assert re.search(r"Not caused on your cluster.*: head lost", output)


def test_the_drill_shrinks_and_grows_a_cluster_of_its_own(tiny_run):
    output = drill(tiny_run.set(train__launcher="ray"), "--fault", "resize")
    assert re.search(r"shrink and grow +[\d.]+ +2 .* ok", output)  # growing replays nothing


def test_rays_gpus_reach_the_ranks_and_one_that_does_not_work_is_an_error(tiny_run):
    """The GPUs are logical: Ray hands out their numbers, and CUDA finds none behind them."""
    tiny_run.set(train__launcher="ray", train__device="auto", train__recovery={"max_crashes": 1})
    with tiny_run.started_with(("note_gpus",), env=os.environ | {"CUDA_VISIBLE_DEVICES": "30,31"}) as process:
        assert process.wait(300) == 1
    assert [json.loads(path.read_text()) for path in sorted(tiny_run.dir.glob("gpus-*"))] == [
        ["0", "30,31"],
        ["1", "30,31"],
    ]
    assert tiny_run.events("launch")[0]["gpus"] == 2
    assert "cannot use a GPU" in tiny_run.events("exit")[0]["message"] and not tiny_run.events("start")


def test_a_run_on_an_embedded_ray_prints_no_error_of_rays(tmp_path, fork_server, cli):
    file = write_run(tmp_path)
    cli("run", "-c", file, "--until", "tokenizer")  # each stage would start a Ray of its own
    on_ray = ["--set", "executor=ray", "--set", "train.launcher=ray", "--until", "train"]
    done = subprocess.run([*MALLAM, "run", "-c", file, *on_ray], capture_output=True, text=True)
    assert done.returncode == 0 and "Training is done" in done.stdout, done.stderr
    assert not re.search(r"(?i)traceback|error\b|failed|\bray\b|raylet|pid=", done.stderr), done.stderr
