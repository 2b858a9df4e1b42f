"""Run folders that releases have stored. Every later release must open and resume them, so never remake one.

run-1 holds version 1 of every format: a crawl of the demo's site, two files of model-written text, and a model saved at
step 8 by two workers. Its `expected.json` has what that release got on going on to step 12.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import mallam
from mallam import runlog
from mallam.pretrain import generate
from mallam.report import connect, status, write_report
from mallam.shards import documents_of, held_out_documents, open_shards

STORED = sorted((Path(__file__).parents[1] / "fixtures").glob("run-*.tar.gz"))


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def folder(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_it_opens_whole_and_up_to_date(folder):
    config, expected = mallam.load_config(folder / "run.yaml"), json.loads((folder / "expected.json").read_text())
    assert {stage["state"] for stage in status(config)["stages"]} == {"done"}
    with connect(config) as tables:
        assert {name: tables.table(name).shape[0] for name in expected["rows"]} == expected["rows"]
    shards = open_shards(config.data_dir / "shards")
    assert all(documents_of(source.train, 0) for source in shards.sources.values())
    assert any(len(held_out_documents(shards, name)) for name in shards.sources)
    assert "Bits per byte" in write_report(config).read_text()
    assert generate(folder / "model", "Penduduk", max_tokens=5, temperature=0) == expected["sample"]


def test_it_keeps_its_data_and_says_once_what_a_new_run_would_do(folder, cli):
    first, second = (cli("run", "-c", folder / "run.yaml") for _ in range(2))
    assert "A new run would also" in first.stdout and "redact personal data" in first.stdout
    assert second.stdout.strip() == "Everything is up to date." and "up to date" in first.stdout


def test_stating_its_releases_default_is_no_change_and_asking_for_redaction_is_one(folder, cli):
    """That release's config.resolved.yaml states `redact: []`."""
    command = ("run", "-c", folder / "run.yaml", "--dry-run", "--set")
    assert "Everything is up to date." in cli(*command, "clean.redact=[]").stdout
    assert "clean.redact changed" in cli(*command, "clean.redact=[email]", status=2).stderr


def test_without_its_checkpoints_the_data_is_made_by_the_new_rules(folder, cli):
    shutil.rmtree(folder / "train")
    listed = cli("run", "-c", folder / "run.yaml", "--dry-run", "--until", "dedup").stdout.splitlines()[1:]
    assert [line.split()[0] for line in listed] == ["scrape", "clean", "dedup"]
    assert all("another release made it" in line for line in listed)


def test_its_crawl_is_extracted_again_with_no_server(folder):
    config = mallam.load_config(folder / "run.yaml", ["sources.site.keep=/berita/"])
    mallam.run_stage("scrape", config)
    with connect(config) as tables:
        assert tables.sql("SELECT count(*) FROM documents WHERE source = 'site'").fetchall() == [(12,)]


def test_its_training_resumes_as_it_would_have(folder, fork_server):
    assert mallam.run(mallam.load_config(folder / "run.yaml", ["train.steps=12"]), until="train") == ["train"]
    rows = runlog.standing(runlog.read_metrics(folder))
    assert [row["attempt"] for row in rows] == [1] * 8 + [2] * 4
    expected = json.loads((folder / "expected.json").read_text())["losses"]
    assert [row["loss"] for row in rows] == pytest.approx(expected, abs=1e-3)
