"""`make gpu-bundle`: packs the GPU check for a machine that has Python, torch and transformers, and no internet.

python -m benchmarks.gpu_bundle FOLDER PYTHON_VERSION
"""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from .gpu_check import BUNDLED_SHARDS, write_random_shards
from .harness import ROOT

MOST_BYTES = 40_000_000
# The machine's own transformers may be older than ours. These come with what they need, apart from `_LEFT_OUT`.
WITH_DEPENDENCIES = (
    *("transformers", "pydantic", "frostwork", "loky", "orjson", "psutil", "python-xz"),
    *("tenacity", "xxhash", "zstandard"),
    *("einops", "hjson", "msgpack", "ninja", "py-cpuinfo"),  # DeepSpeed's
)
NEEDING_TORCH = ("deepspeed", "accelerate")
_LEFT_OUT = ("numpy*", "hf_xet*")  # the machine's numpy suits its torch, and nothing is downloaded there
_RUN = """#!/bin/sh
# Runs the GPU check. PYTHON names a Python {version} that has torch and transformers; nothing is installed into it.
set -eu
python=${{PYTHON:-python3}}
"$python" -c 'import sys; sys.exit(0 if sys.version.startswith("{version}.") else "Set PYTHON to a Python {version}.")'
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
tar -xzf "$(dirname "$0")/packages.tar.gz" -C "$site"
PATH="$site/bin:$PATH" PYTHONPATH="$site${{PYTHONPATH:+:$PYTHONPATH}}" "$python" -P -m benchmarks.gpu_check
"""


def write_bundle(folder: Path, version: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        site, wheels = Path(scratch, "site"), Path(scratch, "wheels")
        _pip("wheel", "--no-deps", "--wheel-dir", wheels, *NEEDING_TORCH)  # DeepSpeed is published as source
        install = ["install", "--no-compile", "--no-warn-conflicts", "--target", site]
        install += ["--only-binary=:all:", "--python-version", version]
        _pip(*install, "--no-deps", *wheels.iterdir())
        _pip(*install, "--upgrade", *WITH_DEPENDENCIES)  # or bin/ would lack ninja
        for pattern in _LEFT_OUT:
            for path in site.glob(pattern):
                shutil.rmtree(path)
        copy_source(site)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.make_archive(str(folder / "packages"), "gztar", site)
    (folder / "run.sh").write_text(_RUN.format(version=version))
    size = sum(path.stat().st_size for path in folder.iterdir())
    if size > MOST_BYTES:
        sys.exit(f"{folder} takes {size / 1e6:.1f} MB, which is over {MOST_BYTES / 1e6:.0f} MB.")
    print(f"Wrote {folder}, {size / 1e6:.1f} MB. Copy it to the GPU machine, and there run: sh {folder.name}/run.sh")


def copy_source(site: Path) -> None:
    """Lays this checkout out as it is imported, with the shards that the check trains on."""
    write_random_shards(site / BUNDLED_SHARDS)
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for package, source in (folders | {"benchmarks": "benchmarks"}).items():
        shutil.copytree(ROOT / source, site / package.replace(".", "/"), ignore=shutil.ignore_patterns("__pycache__"))


def _pip(command: str, *arguments: object) -> None:
    pinned = ["--quiet", "--disable-pip-version-check", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([sys.executable, "-m", "pip", command, *map(str, (*pinned, *arguments))], check=True)


if __name__ == "__main__":
    write_bundle(Path(sys.argv[1]), sys.argv[2])
