"""Ray on two hosts, which are network namespaces joined by a veth and with no other route."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from mallam import ray_runtime
from mallam.pretrain.launch.fork_server import SHARED
from tests.conftest import MALLAM, wait_until
from tests.small_run import write_run

from .tiny import ROOT

pytestmark = pytest.mark.slow
HEAD, CUT_S = "192.0.2.1:6379", 40


class Host:
    def __init__(self, stack, address, env):
        self.address, self.env, self._stack = address, env, stack
        self.pid = self._start(["unshare", "--net", "sleep", "infinity"]).pid
        wait_until(lambda: namespace_of(self.pid) != namespace_of("self"))
        self.inside = ["nsenter", f"--target={self.pid}", "--net"]
        self.ip("link set lo up")

    def ip(self, words):
        subprocess.run([*self.inside, "ip", *words.split()], check=True)

    def start(self, command, log):
        with log.open("w") as output:
            return self._start([*self.inside, *command], env=self.env, cwd=ROOT, stdout=output, stderr=output)

    def start_ray(self, log, *options):
        ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--node-ip-address={self.address}"]
        size = ["--num-cpus=1", "--num-gpus=0", '--resources={"TPU": 0}', f"--object-store-memory={100 << 20}"]
        node = self.start([*ray, *size, *options], log)
        wait_until(lambda: node.poll() is not None or "Ray runtime started" in log.read_text(), 240)
        assert node.poll() is None, log.read_text()

    def processes(self):
        here, found = namespace_of(self.pid), []
        for process in psutil.process_iter(["cmdline"]):
            if namespace_of(process.pid) == here:
                found.append(process)
        return found

    def _start(self, command, **options):
        process = subprocess.Popen(command, start_new_session=True, **options)
        self._stack.callback(process.wait)
        self._stack.callback(end_group, process.pid)
        return process


def namespace_of(pid):
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")


def end_group(pid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


@pytest.fixture
def hosts(tmp_path):
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("network namespaces need root and iproute2")
    unset = {*ray_runtime.ONE_MACHINE, *ray_runtime.KEEPALIVE, SHARED} - {"RAY_worker_niceness"}
    env = {name: value for name, value in os.environ.items() if name not in unset}
    env |= ray_runtime.quiet_home(tmp_path / "home") | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short, contextlib.ExitStack() as stack:
        first, second = (Host(stack, f"192.0.2.{n}", env | {"PYTHONPATH": str(ROOT)}) for n in (1, 2))
        first.ip(f"link add wire type veth peer name wire netns {second.pid}")
        for host in (first, second):
            host.ip(f"address add {host.address}/24 dev wire")
            host.ip("link set wire up")
        first.start_ray(tmp_path / "head.log", "--head", "--include-dashboard=false", f"--temp-dir={Path(short)}")
        second.start_ray(tmp_path / "node.log", f"--address={HEAD}")
        yield first, second


@pytest.mark.timeout(900)
def test_training_and_a_data_stage_both_come_through_a_cut_of_the_link(tmp_path, hosts, tiny_run, unbroken):
    """One cut serves both. Training holds both hosts' CPUs, so the data stages' tasks go to a further node."""
    first, second = hosts
    tiny_run.set(train__launcher="ray", ray__address=HEAD)
    hold = ("held_at", 7, "link-is-cut")
    with tiny_run.started_with(hold, before=[*first.inside, sys.executable], env=first.env) as training:
        tiny_run.reach(6, training)
        assert {namespace_of(tiny_run.pid(rank)) for rank in (0, 1)} == {namespace_of(host.pid) for host in hosts}

        second.start_ray(tmp_path / "further.log", f"--address={HEAD}")
        file, log = write_run(tmp_path / "data"), tmp_path / "data.log"
        on_ray = ["--set", "executor=ray", "--set", f"ray.address={HEAD}"]
        data = first.start([*MALLAM, "run", "-c", file, "--until", "dedup", *on_ray], log)
        wait_until(lambda: any("ray::_apply" in " ".join(p.info["cmdline"] or ()) for p in second.processes()), 240)

        second.ip("link set wire down")
        (tiny_run.dir / "link-is-cut").touch()
        time.sleep(CUT_S)
        stages_before = log.read_text().count(" took ")
        assert f"Waiting for the Ray node at {second.address}" in log.read_text()
        second.ip("link set wire up")

        wait_until(lambda: log.read_text().count(" took ") > stages_before, 60)
        assert data.wait(400) == 0 and "Traceback" not in log.read_text(), log.read_text()
        assert training.wait(400) == 0
    assert tiny_run.events("failure")[0]["kind"] == "lost"
    tiny_run.assert_same_as(unbroken)
