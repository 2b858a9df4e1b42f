import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mallam import ray_runtime
from mallam.cli import main

os.environ.update(ray_runtime.QUIET | ray_runtime.ONE_MACHINE)
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
os.environ.pop("RAY_ADDRESS", None)
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))

pytest_plugins = ["tests.buckets"]
MALLAM = [sys.executable, "-m", "mallam"]


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold a time stamp, and every test process must collect the same ids."""
    return argname if isinstance(val, bytes) else None


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


@pytest.fixture(scope="session")
def shared_data():
    """Real text, pages and schemas, which the project may not redistribute."""
    folder = os.environ.get("MALLAM_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set MALLAM_TEST_DATA to the folder of real test data")
    return Path(folder).resolve()


@pytest.fixture
def cli(capfd):
    """Runs `mallam ARGUMENT...` in this process, and checks its exit status."""

    def run(*arguments, status=0):
        capfd.readouterr()
        code = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert code == status, out + err
        return subprocess.CompletedProcess(arguments, code, out, err)

    return run


@pytest.fixture(scope="session")
def ray_cluster(tmp_path_factory):
    """The address of one Ray on loopback, with four logical CPUs. Pass it as `ray.address`."""
    from ray.cluster_utils import Cluster

    with pytest.MonkeyPatch.context() as patch:
        for name, value in ray_runtime.quiet_home(tmp_path_factory.mktemp("home")).items():
            patch.setenv(name, value)
        head = {
            "num_cpus": 4,
            "resources": {"TPU": 0},
            "include_dashboard": False,
            "node_ip_address": "127.0.0.1",
        }
        cluster = ray_runtime.started(Cluster, initialize_head=True, head_node_args=head)
    yield cluster.address
    cluster.shutdown()


@pytest.fixture(scope="session")
def fork_server(request):
    """Every run started after this forks its ranks from one process, and so skips 10 s of imports."""
    from mallam.pretrain.launch.fork_server import shared_fork_server

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=os.pathsep)  # for the tests' own rank entries
        with shared_fork_server():
            patch.undo()
            yield
