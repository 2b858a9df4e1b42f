"""Dedup as a stage of a run: what it writes, what it redoes, and what it survives."""

import itertools
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from mallam import ray_runtime
from mallam.config import load_config
from mallam.dedup import dedup
from mallam.dedup.duplicates import stage
from mallam.documents import DUPLICATE_SCHEMA, commit_source, from_rows, write_part
from mallam.files import digest_of
from mallam.lease import Lease
from mallam.ledger import DOCUMENTS, commit_sources, readable_sources
from mallam.manifest import Fingerprint
from mallam.output import Output

from .support import brute_force, families, text, write_texts


def make_run(folder, sources, rows_in_part=40):
    """A run file, and a finished clean stage that holds these texts."""
    with Lease(folder / "clean") as lease:
        for name, texts in sources.items():
            output = Output(lease.folder / name, DOCUMENTS, Fingerprint({"texts": digest_of(texts)}), lease)
            table = from_rows({"id": str(row), "text": each, "source": name} for row, each in enumerate(texts))
            for number, start in enumerate(range(0, len(table), rows_in_part)):
                part = table.slice(start, rows_in_part)
                output.add(str(number), write_part(output.scratch, number, len(part), part))
            commit_source(output)
        commit_sources(lease, Fingerprint(), sources)
    lines = ["run_dir: .", "sources:", *(f"  {name}: {{path: {name}.jsonl}}" for name in sources)]
    (folder / "run.yaml").write_text("\n".join(lines))
    return folder / "run.yaml"


def rows(folder, kind):
    sources = readable_sources(folder / "dedup").values()
    return [row for source in sources for path in getattr(source, kind) for row in pq.read_table(path).to_pylist()]


def contents(folder):
    paths = (path for path in sorted((folder / "dedup").rglob("*")) if path.is_file() and ".lease" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in paths}


@pytest.fixture
def corpus(rng):
    texts = families(rng, 400)
    return {"news": texts[:250], "empty": [], "forum": texts[250:]}


def test_earlier_sources_win_and_the_ledger_balances(tmp_path, corpus, cli):
    cli("dedup", "-c", make_run(tmp_path, corpus))
    names = [(name, str(row)) for name, texts in corpus.items() for row in range(len(texts))]
    removed = brute_force(list(itertools.chain(*corpus.values())), 0.95)
    assert [(row["source"], row["id"]) for row in rows(tmp_path, "parts")] == [
        name for number, name in enumerate(names) if number not in removed
    ]
    columns = ("source", "id", "kept_source", "kept_id", "similarity")
    assert [tuple(map(row.get, columns)) for row in rows(tmp_path, "dropped_parts")] == [
        (*names[gone], *names[keeper], similarity) for gone, (keeper, similarity) in removed.items()
    ]
    sources = readable_sources(tmp_path / "dedup")
    assert [source.ledger.received for source in sources.values()] == [250, 0, 150]
    assert pq.read_schema(next(iter(sources["forum"].dropped_parts))) == DUPLICATE_SCHEMA


def test_a_new_source_reuses_the_signatures_and_output_of_the_others(tmp_path, corpus, cli, rng):
    cli("dedup", "-c", make_run(tmp_path, corpus))
    written = (tmp_path / "dedup/news/manifest.json").stat().st_mtime_ns
    run = make_run(tmp_path, {**corpus, "blogs": [corpus["news"][0], text(rng)]})
    assert "signatures of 11 of 12 parts" in cli("dedup", "-c", run).stdout
    assert (tmp_path / "dedup/news/manifest.json").stat().st_mtime_ns == written
    assert readable_sources(tmp_path / "dedup")["blogs"].ledger.dropped == {"exact_duplicate": 1}
    assert "up to date" in cli("dedup", "-c", run).stdout


@pytest.mark.parametrize("change", ["threshold", "order", "removal", "lost part"])
def test_after_a_change_the_folder_is_that_of_a_fresh_run(tmp_path, corpus, cli, change):
    cli("dedup", "-c", make_run(tmp_path / "old", corpus))
    after = {"order": dict(reversed(corpus.items())), "removal": {"forum": corpus["forum"]}}.get(change, corpus)
    if change == "lost part":
        (tmp_path / "old/dedup/forum/part-00001.parquet").unlink()
    for folder in ("old", "new"):
        options = ["--threshold", "0.8"] if change == "threshold" else []
        assert "up to date" not in cli("dedup", "-c", make_run(tmp_path / folder, after), *options).stdout
    assert contents(tmp_path / "old") == contents(tmp_path / "new")


def test_within_each_source_the_others_do_not_matter(tmp_path):
    config = load_config(make_run(tmp_path, {"a": ["ya", "ya"], "b": ["ya"]}), ["dedup.scope=source"])
    stage.run(config)
    assert [(row["source"], row["id"]) for row in rows(tmp_path, "parts")] == [("a", "0"), ("b", "0")]
    written = (tmp_path / "dedup/b/manifest.json").stat().st_mtime_ns
    make_run(tmp_path, {"a": ["tak"], "b": ["ya"]})
    assert stage.why_outdated(config) == "clean/a changed"
    stage.run(config)
    assert (tmp_path / "dedup/b/manifest.json").stat().st_mtime_ns == written


def test_the_overflow_is_recorded_for_its_source(tmp_path, cli):
    run = make_run(tmp_path, {"a": ["tak"], "b": ["ya" + "!" * count for count in range(10)]})
    assert "6 documents each resemble more than 4" in cli("dedup", "-c", run, "--bucket-size", 4).stderr
    assert [source.manifest.details["overflowed"] for source in readable_sources(tmp_path / "dedup").values()] == [0, 6]


def test_a_missing_or_damaged_input_is_named(tmp_path, corpus, cli):
    run, part = make_run(tmp_path, corpus), tmp_path / "clean/forum/part-00002.parquet"
    part.write_bytes(part.read_bytes()[::-1])
    assert f"{part} is damaged" in cli("dedup", "-c", run, status=2).stderr
    shutil.rmtree(tmp_path / "clean")
    assert "Run `mallam clean` first" in cli("dedup", "-c", run, status=2).stderr


def undisturbed(folder, corpus):
    stage.run(load_config(make_run(folder, corpus), ["executor.workers=1"]))
    return contents(folder)


def test_two_workers_and_small_tasks_write_the_same_bytes(tmp_path, corpus, tiny_tasks):
    expected = undisturbed(tmp_path / "one", corpus)
    tiny_tasks()
    stage.run(load_config(make_run(tmp_path / "two", corpus), ["executor.workers=2"]))
    assert contents(tmp_path / "two") == expected


# Runs `mallam ARGUMENT...`, and sends itself SIGKILL when the named function is called for the Nth time.
KILLER = """
import itertools, os, signal, sys
from mallam.cli import main
from mallam.dedup.duplicates import signatures, verdicts
from mallam import inputs, output, sinks
inputs.BLOCK_BYTES = 20_000
owner, _, name = sys.argv[1].rpartition(".")
real, calls = getattr(eval(owner), name), itertools.count(1)
def fatal(*arguments):
    if next(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*arguments)
setattr(eval(owner), name, fatal)
main(sys.argv[3:])
"""


def killed(function, call, *arguments):
    command = [sys.executable, "-c", KILLER, function, str(call), *map(str, arguments)]
    assert subprocess.run(command, capture_output=True).returncode == -9


@pytest.mark.slow
def test_sigkill_in_each_step_changes_no_byte(tmp_path, corpus, cli):
    expected, run = undisturbed(tmp_path / "calm", corpus), make_run(tmp_path / "killed", corpus)
    steps = [("signatures.write_whole", 6), ("verdicts.VerdictWriter.decide", 1), ("output.Output.add", 9)]
    for function, call in [*steps, ("output.Output.commit", 2)]:
        killed(function, call, "dedup", "-c", run)
        assert stage.why_outdated(load_config(run))
    assert "signatures of 11 of 11 parts" in cli("dedup", "-c", run).stdout
    assert contents(tmp_path / "killed") == expected


@pytest.mark.slow
def test_sigkill_without_a_run_file_leaves_no_output_and_no_litter(tmp_path, rng, tiny_tasks):
    tiny_tasks()
    source, out = write_texts(tmp_path / "in.jsonl", families(rng, 400)), tmp_path / "killed/kept.jsonl"
    for function in ("signatures.write_whole", "sinks._append"):
        killed(function, 4, "dedup", source, "--out", out)
        assert not out.exists()
    dedup(source, out)
    dedup(source, tmp_path / "calm/kept.jsonl")
    calm, again = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("calm", "killed")
    )
    assert again == calm


# Runs the stage on a Ray of two nodes. A task on the second node stalls once it has written its first file of
# band keys, and then that node is killed.
TWO_NODES = """
import sys, threading, time
from pathlib import Path
from ray.cluster_utils import Cluster
from mallam.config import load_config
from mallam.dedup.duplicates import search, stage
from mallam.ray_runtime import started

run = Path(sys.argv[1])
stalled = run.with_name("stalled")
node = {"num_cpus": 1, "resources": {"TPU": 0}, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
watchful = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
head = {**node, "include_dashboard": False, "_system_config": watchful}
cluster = started(Cluster, initialize_head=True, head_node_args=head)
doomed = started(cluster.add_node, **node)
doomed_id = doomed.node_id

def stalling(*arguments, **options):
    import ray
    from mallam.dedup.duplicates.search import spill_band_keys
    result = spill_band_keys(*arguments, **options)
    if ray.get_runtime_context().get_node_id() == doomed_id:
        stalled.touch()
        time.sleep(600)
    return result

def kill():
    while not stalled.exists():
        time.sleep(0.05)
    cluster.remove_node(doomed, allow_graceful=False)

search.spill_band_keys, search.MOST_RECORDS = stalling, 300
threading.Thread(target=kill, daemon=True).start()
try:
    stage.run(load_config(run, ["executor=ray", f"ray.address={cluster.address}"]))
finally:
    cluster.shutdown()
"""


@pytest.mark.slow
def test_on_ray_a_node_killed_midway_changes_no_byte(tmp_path, corpus, monkeypatch):
    expected, run = undisturbed(tmp_path / "calm", corpus), make_run(tmp_path / "ray", corpus)
    for name, value in ray_runtime.quiet_home(tmp_path / "home").items():
        monkeypatch.setenv(name, value)
    subprocess.run([sys.executable, "-c", TWO_NODES, run], check=True)
    assert (tmp_path / "ray/stalled").exists()
    assert contents(tmp_path / "ray") == expected
