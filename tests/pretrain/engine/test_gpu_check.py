"""The GPU check at toy size, in a new environment that holds only torch and what the GPU bundle brings.

The packages are links to the installed ones, so nothing is downloaded. `make test-gpu-bundle` runs the real bundle.
"""

import os
import re
import subprocess
import sysconfig
import venv
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from benchmarks import gpu_bundle


def with_dependencies(names):
    found, waiting = {}, list(names)
    while waiting:
        distribution = metadata.distribution(waiting.pop())
        if found.setdefault(distribution.name, distribution) is distribution:
            needs = map(Requirement, distribution.requires or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return list(found.values())


@pytest.mark.slow
@pytest.mark.timeout(1600)
def test_the_check_passes_with_inductor_and_needs_nothing_that_the_bundle_lacks(tmp_path):
    venv.create(tmp_path / "node", symlinks=True)
    site = tmp_path / "node" / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
    packages = with_dependencies(["torch", *gpu_bundle.WITH_DEPENDENCIES])
    for distribution in [*packages, *map(metadata.distribution, gpu_bundle.NEEDING_TORCH)]:
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    gpu_bundle.copy_source(site)
    assert not {"ray", "pyarrow", "numba", "wandb"} & {path.name for path in site.iterdir()}

    environment = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
    command = [tmp_path / "node" / "bin" / "python", "-P", "-m", "benchmarks.gpu_check"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for line in (r"toy, width 40 \(fp32, sdpa, compiled\)", "gemma3_text", "A rank of 2 was killed", "The original's"):
        assert re.search(rf" ok +{line}", result.stdout), result.stdout
    assert len(re.findall(r"^ +\d+%  \S", result.stdout, re.MULTILINE)) == 10
