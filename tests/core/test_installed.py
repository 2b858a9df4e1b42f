"""The package as a user gets it: built, installed outside the checkout, and run from there."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def output(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so it also shows that nothing is missing there."""
    folder = tmp_path_factory.mktemp("build")
    ignored = shutil.ignore_patterns(".*", "runs", "build", "data", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder / "source", ignore=ignored)
    output(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "source")
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_every_folder(wheel):
    held = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("mallam/")}
    folders = ("mallam", "scraping", "dedup", "tokenizer", "pretrain", "ray_k8s", "report")
    files = (path.relative_to(ROOT) for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file())
    wanted = {"mallam/" + str(path).removeprefix("mallam/") for path in files if "__pycache__" not in path.parts}
    assert held == {name for name in wanted if "/." not in name}


def test_the_demo_runs_from_the_wheel_and_a_second_run_does_nothing(wheel, tmp_path):
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python, packages = tmp_path / "env/bin/python", next(tmp_path.glob("env/lib/*/site-packages"))
    output(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel)
    # The libraries come from this environment; its hook for the checkout is not loaded this way.
    (packages / "libraries.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    options = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if "MALLAM" not in name}}
    assert output(python, "-c", "import mallam.dedup as m; print(m.__file__)", **options).startswith(str(packages))

    mallam = tmp_path / "env/bin/mallam"
    printed = output(mallam, "demo", "demo", **options)
    first, last = map(float, re.search(r"loss fell from ([\d.]+) to ([\d.]+)", printed).groups())
    assert last < 0.7 * first
    report = (tmp_path / "demo/report.html").read_text()
    assert all(text in report for text in ("gambling spam", "near duplicate", "killed (rank 1)"))
    assert re.search(r"The weights of demo/run.yaml take [\d.]+% fewer bits", report)
    scores = json.loads((tmp_path / "demo/eval/results.json").read_text())["heldout"][-1]
    assert scores["total"]["bits_per_byte"] < 0.95 * scores["total"]["unigram_bits_per_byte"]
    assert all(
        language["bits_per_byte"] < language["unigram_bits_per_byte"] for language in scores["languages"].values()
    )
    assert "2 workers" in output(mallam, "status", "-c", "demo/run.yaml", **options)
    assert (tmp_path / "demo/model/model.safetensors").exists() and (tmp_path / "demo/report.html").exists()
    assert output(mallam, "run", "-c", "demo/run.yaml", **options) == "Everything is up to date.\n"
