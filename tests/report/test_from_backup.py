"""A whole small run, which loses its machine and its sources."""

import json
import shutil

import pytest

import mallam
from tests.small_run import write_run

pytestmark = pytest.mark.slow


def test_a_machine_with_only_the_run_file_shows_the_run_and_finishes_it(tmp_path, cli, fork_server, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first = write_run(tmp_path / "first")
    first.write_text(f"{first.read_text()}backup: {tmp_path / 'bucket'}\n")
    cli("run", "-c", first, "--until", "train", "--set", "train.steps=4")
    for name in ("laptop", "second"):
        (tmp_path / name).mkdir()
        shutil.copy(first, tmp_path / name)
    laptop, second = tmp_path / "laptop/run.yaml", tmp_path / "second/run.yaml"
    shutil.move(first.parent, tmp_path / "gone")

    state = json.loads(cli("status", "-c", laptop, "--json").stdout)
    assert (state["training"]["step"], state["backup"]["step"], state["backup"]["is_source"]) == (4, 4, True)
    assert [stage["state"] for stage in state["stages"]] == ["done"] * 5 + ["out of date"] * 3

    output = cli("run", "-c", second).stdout
    assert "Restored step 4" in output and "== scrape" not in output and "== pack" not in output
    assert (tmp_path / "bucket/model/model.safetensors").read_bytes() == (
        second.parent / "model/model.safetensors"
    ).read_bytes()
    assert "news" in (tmp_path / "bucket/model/README.md").read_text()
    assert "up to date" in cli("train", "-c", second).stdout
    assert {stage["state"] for stage in json.loads(cli("status", "-c", second, "--json").stdout)["stages"]} == {"done"}

    assert "holds step 12" in cli("status", "-c", laptop).stdout
    cli("report", "-c", laptop)
    page = (laptop.parent / "report.html").read_text()
    assert all(words in page for words in ("step 12 of 12", 'id="corpus"', 'id="evaluation"'))
    assert sorted(path.name for path in laptop.parent.iterdir()) == ["report.html", "run.yaml"]

    # Neither a changed setting nor new text is ignored.
    assert "does not exist" in cli("run", "-c", second, "--set", "dedup.threshold=0.5", status=2).stderr
    for name in ("news.jsonl", "blog.jsonl"):
        shutil.copy(tmp_path / "gone" / name, second.parent)
    assert mallam.run(mallam.load_config(second)) == []
    with (second.parent / "news.jsonl").open("a") as file:
        file.write('{"text": "Berita baharu."}\n')
    assert "scrape" in cli("run", "-c", second, "--dry-run").stdout
