"""This checkout and release 0.1.0, as two commands that can be measured side by side."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from .harness import ROOT, Bench, Usage, measure

STAGES = ("scrape", "clean", "dedup", "tokenizer", "pack")
_COMMIT = "2806dc8"


@dataclass(frozen=True)
class Version:
    folder: Path
    python_path: Path | None = None

    def python(self, *arguments: object) -> Usage:
        path = {"PYTHONPATH": str(self.python_path)} if self.python_path else {}
        return measure([sys.executable, "-P", *arguments], path)

    def mallam(self, *arguments: object) -> Usage:
        return self.python("-m", "mallam", *arguments)

    def new_run(self, source: Path, **sections: object) -> Path:
        """Returns the run file of an empty run, in place of the last one."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        (self.folder / "run.yaml").write_text(json.dumps({"run_dir": ".", "sources": {"text": str(source)}} | sections))
        return self.folder / "run.yaml"


def prepare() -> Path:
    """Unpacks the release, with its folders where its packaging puts them. Returns the folder to import it from."""
    folder = ROOT / ".bench" / f"release-{_COMMIT}"
    if not folder.exists():
        (draft := folder.with_suffix(f".{os.getpid()}")).mkdir(parents=True)
        archive = subprocess.run(["git", "-C", ROOT, "archive", _COMMIT], capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", draft], input=archive, check=True)
        for name in ("scraping", "dedup", "tokenizer", "pretrain", "ray_k8s", "report"):
            (draft / name).rename(draft / "mallam" / name)
        draft.rename(folder)
    return folder


def checkout(bench: Bench) -> Version:
    return _compiled(Version(bench.scratch / "now"), bench.recombined(1))


def release(bench: Bench) -> Version:
    return _compiled(Version(bench.scratch / "then", prepare()), bench.recombined(1))


def _compiled(version: Version, source: Path) -> Version:
    version.mallam("run", "-c", version.new_run(source, executor={"workers": 1}), "--until", "dedup")
    version.mallam("dedup", source, "--out", version.folder / "kept.jsonl")
    return version
