import itertools
import subprocess
import tempfile

import pytest

from .cluster import Cluster
from .control_plane import PROGRAMS, ControlPlane, program
from .kubelet import SANDBOX

_numbers = itertools.count()


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    if missing := [name for name in PROGRAMS if program(name) is None]:
        pytest.skip(f"{', '.join(missing)} not on PATH or in .tools/k8s/bin; .ci/run installs them")
    control_plane = ControlPlane(tmp_path_factory.mktemp("plane"))
    try:
        control_plane.start()
        yield control_plane
    finally:
        control_plane.stop()


@pytest.fixture
def cluster(plane, tmp_path):
    if program("unshare") is None or subprocess.run([*SANDBOX, "true"], capture_output=True).returncode:
        pytest.skip("pods need `unshare --pid`: run as root, or allow user namespaces")
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp") as ray_folder:
        made = Cluster(plane, f"test-{next(_numbers)}", tmp_path, ray_folder)
        yield made
        made.close()
