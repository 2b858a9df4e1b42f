import json
import os
import resource
import shutil
import subprocess

import pytest

import mallam
from mallam import pipeline
from mallam.ledger import DOCUMENTS, committed_sources
from mallam.manifest import Fingerprint, Manifest
from mallam.rules import wanted_fingerprint
from mallam.shards import claim_shards, open_shards
from mallam.sizing import Machine, first_run, this_machine
from mallam.stage import Runner
from tests.conftest import MALLAM
from tests.small_run import RUN_FILE, paragraphs, write_rows, write_run


def run(file, *overrides, until=None):
    return mallam.run(mallam.load_config(file, overrides), until)


def stored(folder):
    names = ("documents", "clean", "dedup", "tokenizer", "shards")
    paths = (path for name in names for path in (folder / name).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): p.read_bytes() for p in paths if "/." not in str(p.relative_to(folder))}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    file = write_run(tmp_path_factory.mktemp("packed"))
    assert run(file, until="pack") == list(pipeline.DATA_STAGES)
    return file.parent


@pytest.fixture
def copy(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "a copy") / "run.yaml"


def test_a_copied_folder_is_up_to_date_and_its_ledgers_join(copy, cli):
    assert "up to date" in cli("run", "-c", copy, "--until", "pack", "--set", "executor.workers=2").stdout
    scraped, cleaned, unique = (committed_sources(copy.parent / name) for name in ("documents", "clean", "dedup"))
    for name in ("news", "blog"):
        assert scraped[name].ledger.kept == cleaned[name].ledger.received
        assert cleaned[name].ledger.kept == unique[name].ledger.received
    assert unique["blog"].ledger.dropped == {"exact_duplicate": 1}


def test_a_changed_setting_reruns_its_stage_and_none_before(copy, cli):
    listed = cli("run", "-c", copy, "--dry-run", "--until", "pack", "--set", "dedup.threshold=0.7").stdout
    assert [line.split()[0] for line in listed.splitlines()[1:]] == ["dedup", "pack"]
    assert "dedup.threshold changed from 0.95 to 0.7" in listed
    assert run(copy, "dedup.threshold=0.7", until="pack") == ["dedup", "pack"]


@pytest.mark.parametrize(("command", "last"), [("dedup", "clean"), ("pack", "tokenizer"), ("train", "pack")])
def test_a_stage_stops_when_an_earlier_one_is_out_of_date(copy, cli, command, last):
    before = (copy.parent / "config.resolved.yaml").read_text()
    error = cli(command, "-c", copy, "--set", "clean.redact=[email]", status=2).stderr
    assert "depends on clean, which is out of date: clean.redact" in error and f"run --until {last}`" in error
    assert (copy.parent / "config.resolved.yaml").read_text() == before and not (copy.parent / "train").exists()


def test_a_stage_needs_no_sources_once_they_are_documents(copy, cli):
    (copy.parent / "news.jsonl").unlink()
    assert "up to date" in cli("pack", "-c", copy).stdout
    assert "depends on dedup" in cli("pack", "-c", copy, "--set", "dedup.threshold=0.7", status=2).stderr


def test_a_value_that_became_the_default_is_no_change(tmp_path):
    (checkpoint := tmp_path / "train/checkpoints/step-1").mkdir(parents=True)
    (checkpoint / "manifest.json").write_text("{}")
    config = mallam.RunConfig(run_dir=tmp_path)
    for threshold, kept in ((config.dedup.threshold, True), (0.5, False)):
        stored = Fingerprint({"dedup": {"threshold": threshold}})
        Manifest(DOCUMENTS, stored, {}).write(tmp_path / "dedup")
        assert (wanted_fingerprint(config, "dedup", tmp_path / "dedup", Fingerprint({"dedup": {}})) == stored) == kept


def test_pruned_stages_stay_up_to_date_and_come_back_when_needed(copy, cli):
    cli("prune", "-c", copy, "--all")
    assert not list(copy.parent.glob("clean/*/part-*")) and run(copy, until="pack") == []
    assert run(copy, "pack.context=32", until="pack") == ["pack"]


def test_from_shards_to_a_model_and_a_second_model_on_the_same_shards(copy, cli, fork_server):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    assert run(copy) == ["train", "eval", "export"]
    assert run(copy) == []
    model = AutoModelForCausalLM.from_pretrained(copy.parent / "model")
    assert model.config.vocab_size == len(AutoTokenizer.from_pretrained(copy.parent / "model")) == 512

    before = stored(copy.parent)
    (second := copy.with_name("second.yaml")).write_text("extends: run.yaml\nrun_dir: second\ndata_dir: .\nseed: 1")
    assert run(second, until="train") == ["train"] and stored(copy.parent) == before

    assert "would be overwritten" in cli("run", "-c", copy, "--set", "dedup.threshold=0.7", status=2).stderr
    assert stored(copy.parent) == before


@pytest.fixture
def second(copy):
    """A run file that shares its data with a run that has a checkpoint."""
    claim_shards(open_shards(copy.parent / "shards"), copy.parent)
    (checkpoint := copy.parent / "train/checkpoints/step-1").mkdir(parents=True)
    (checkpoint / "manifest.json").write_text("{}")
    pipeline.save_config(mallam.load_config(copy))
    (file := copy.with_name("second.yaml")).write_text("extends: run.yaml\nrun_dir: second\ndata_dir: .")
    return file


@pytest.mark.parametrize(
    ("command", "override"),
    [
        ("run", "dedup.threshold=0.7"),
        ("run", "clean.redact=[]"),
        ("clean", "clean.redact=[]"),
        ("run", "sources.news={path: news.jsonl, text_field: url}"),
        ("scrape", "sources.news=blog.jsonl"),
    ],
)
def test_a_conflict_in_a_shared_data_dir_is_refused_before_any_work(second, cli, monkeypatch, command, override):
    monkeypatch.chdir(second.parent)
    before = stored(second.parent)
    assert f"the run in {second.parent} depends" in cli(command, "-c", second, "--set", override, status=2).stderr
    assert stored(second.parent) == before


def test_a_run_with_other_sources_leaves_the_documents_in_use_alone(second):
    write_rows(second.with_name("more.jsonl"), [{"text": "\n".join(paragraphs("bahasa/english.html"))}])
    second.write_text(RUN_FILE.replace("blog", "more").replace("run_dir: .", "run_dir: second\ndata_dir: ."))
    before = {name: content for name, content in stored(second.parent).items() if {"news", "blog"} & {*name.split("/")}}
    run(second, until="dedup")
    assert before.items() <= stored(second.parent).items()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=1", "unknown key 'train.stpes'. Did you mean 'steps'?"),
        ("sources.more=missing.jsonl", "missing.jsonl does not exist"),
        ("train.mix.nwes=1", "Did you mean 'news'?"),
        ("run_dir=s3://bucket/x", "run_dir is 's3://bucket/x': it should be a local path"),
        ("data_dir=gs://bucket/x", "it should be a local path"),
        ("train.shard_cache=azure://bucket/x", "it should be a local path"),
        ("eval.tasks=https://example.my/task.jsonl", "it should be a local path"),
    ],
)
def test_a_mistake_stops_the_run_before_any_work(tmp_path, cli, override, message):
    error = cli("run", "-c", write_run(tmp_path), "--set", override, status=2).stderr
    assert message in error and len(error.splitlines()) == 1
    assert not (tmp_path / "documents").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run -c run.yaml --config other.yaml", "--config is given more than once"),
        ("dedup news.jsonl -o a.jsonl -o b.jsonl", "--out is given more than once"),
        ("k8s doctor -c run.yaml -c run.yaml", "--config is given more than once"),
        ("dedup news.jsonl --out s3://bucket/x", "is a URL"),
        ("report -c run.yaml --out s3://bucket/x.html", "is a URL"),
        ("k8s render -c run.yaml --out gs://bucket/x", "is a URL"),
        ("init s3://bucket/x --data news.jsonl", "is a URL"),
    ],
)
def test_a_repeated_option_or_a_url_for_a_path_is_refused(tmp_path, cli, monkeypatch, arguments, message):
    monkeypatch.chdir(write_run(tmp_path).parent)
    assert message in cli(*arguments.split(), status=2).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["blog.jsonl", "news.jsonl", "run.yaml"]


def test_a_broken_line_is_named(tmp_path, cli):
    file = write_run(tmp_path)
    with (tmp_path / "news.jsonl").open("a") as news:
        news.write('{"text": "terputus\n')
    assert "news.jsonl, line 25" in cli("run", "-c", file, status=2).stderr


@pytest.mark.parametrize("stage", pipeline.DATA_STAGES)
def test_after_a_full_disk_the_same_command_finishes(stage, tmp_path, packed, cli):
    """A limit on the size of files fails a write just as a full disk does."""
    file, earlier = write_run(tmp_path), pipeline.DATA_STAGES[: pipeline.DATA_STAGES.index(stage)]
    if earlier:
        run(file, until=earlier[-1])
    pipeline.save_config(mallam.load_config(file))
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))  # noqa: E731
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    failed = subprocess.run([*MALLAM, stage, "-c", file], preexec_fn=limit, env=environment, capture_output=True)
    assert failed.returncode == 1 and b"No room is left" in failed.stderr and b"Traceback" not in failed.stderr
    cli("run", "-c", file, "--until", "pack")
    assert stored(tmp_path) == stored(packed)


def test_a_run_folder_that_cannot_be_made_is_named(tmp_path, cli):
    error = cli("run", "-c", write_run(tmp_path), "--set", f"run_dir={tmp_path}/news.jsonl/run", status=1).stderr
    assert "Cannot use" in error and "news.jsonl" in error


def test_init_makes_a_source_of_each_table_and_of_each_other_folder(tmp_path, cli):
    write_run(tmp_path / "teks saya").unlink()
    (tmp_path / "news").mkdir()
    (tmp_path / "news/a.py").write_text("print(1)\n")
    cli("init", tmp_path / "run", "--data", tmp_path / "teks saya", tmp_path / "news")
    config = mallam.load_config(tmp_path / "run/run.yaml")
    profiles = {name: source.profile for name, source in config.sources.items()}
    assert profiles == {"blog": "prose", "news": "prose", "news_2": "code"} and config.run_dir == tmp_path / "run"
    assert "exists already" in cli("init", tmp_path / "run", "--data", tmp_path / "news", status=2).stderr
    assert "does not exist" in cli("init", tmp_path / "other", "--data", tmp_path / "none", status=2).stderr


def test_a_small_text_gets_small_batches_and_twelve_epochs():
    train = first_run(200_000, Machine(2))["train"]
    assert (train["global_batch"], train["steps"]) == (4, 590)


def test_cores_without_bf16_get_half_the_tokens_and_the_machine_is_read_as_torch_reads_it():
    import torch

    slow, fast = (first_run(50_000_000, Machine(2, has_bf16=bf16))["train"]["steps"] for bf16 in (False, True))
    assert slow > 100 and slow == pytest.approx(fast / 2, rel=0.05)
    assert this_machine().has_bf16 == torch.cpu._is_avx512_bf16_supported()


@pytest.mark.parametrize(("visible", "count"), [("3", 1), ("0,1", 2), ("", 0)])
def test_init_counts_only_the_visible_gpus(tmp_path, monkeypatch, visible, count):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nfor n in 1 2 3 4; do echo 81920; done\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert this_machine().gpu_memory == (80 * 2**30,) * count


@pytest.mark.parametrize(
    ("text_bytes", "gpus", "model"),
    [(50e6, 0, "small"), (50e6, 8, "small"), (1e9, 1, "mallam-125m"), (300e9, 8, "mallam-1.1b")],
)
def test_the_first_model_suits_the_text_and_the_machine(text_bytes, gpus, model, tmp_path):
    sections = first_run(int(text_bytes), Machine(2, (80 * 10**9,) * gpus))
    config = mallam.RunConfig(run_dir=tmp_path, **json.loads(json.dumps(sections)))
    assert config.model.preset == model
    assert config.train.steps * config.train.global_batch * config.pack.context <= 1.05 * 12 * text_bytes / 4


def test_one_run_surveys_the_text_once_and_packs_what_separate_commands_do(tmp_path, cli, monkeypatch):
    passes, original = [], Runner.map

    def spy(self, label, jobs, total):
        passes.append((label, total))
        return original(self, label, jobs, total)

    monkeypatch.setattr(Runner, "map", spy)
    cli("run", "-c", config := write_run(tmp_path), "--until", "pack")
    assert sum(label == "surveying" and total > 0 for label, total in passes) == 1
    together = (tmp_path / "shards" / "manifest.json").read_bytes()
    shutil.rmtree(tmp_path / "shards")
    cli("pack", "-c", config)
    assert (tmp_path / "shards" / "manifest.json").read_bytes() == together
