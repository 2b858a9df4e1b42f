import json
import signal
import subprocess

import psutil
import pyarrow.parquet as pq
import pytest

from mallam.config import load_config
from mallam.dedup.cleaning import functions, stage
from mallam.documents import commit_source, from_rows, write_part
from mallam.files import digest_of
from mallam.lease import Lease
from mallam.ledger import DOCUMENTS, commit_sources, committed_sources
from mallam.manifest import Fingerprint
from mallam.output import Output
from mallam.ray_runtime import quiet_home, started
from tests.conftest import MALLAM, wait_until

from .samples import CODE, PROSE, article, write_rows

NEWS = [
    {"url": f"https://berita.test/{n}", "text": f"Menu utama\n{article(n)}" if n % 10 else "404 Not Found"}
    for n in range(60)
]
SOURCES = {"news": NEWS, "code": [{"text": CODE}], "others": [{"text": text} for text in PROSE.values()], "none": []}


def scraped(folder, sources=SOURCES, **settings):
    """A run file whose documents are in place, ten to a part."""
    with Lease(folder / "documents") as lease:
        for name, rows in sources.items():
            output = Output(lease.folder / name, DOCUMENTS, Fingerprint(inputs={name: digest_of(rows)}), lease)
            table = from_rows({"id": str(number), "source": name, **row} for number, row in enumerate(rows))
            for number, start in enumerate(range(0, len(rows), 10)):
                part = table.slice(start, 10)
                output.add(str(number), write_part(output.scratch, number, len(part), part))
            commit_source(output)
        commit_sources(lease, Fingerprint(), sources)
    named = {name: {"path": "unread.jsonl", "profile": "code" if name == "code" else "prose"} for name in sources}
    (folder / "run.yaml").write_text(json.dumps({"run_dir": ".", "sources": named, **settings}))
    return folder / "run.yaml"


def files(folder):
    found = [path for path in (folder / "clean").rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path for path in found if "/." not in str(path.relative_to(folder))}


def contents(folder):
    return {name: path.read_bytes() for name, path in files(folder).items()}


def stamps(folder, source):
    return {name: path.stat().st_mtime_ns for name, path in files(folder).items() if f"/{source}/" in name}


def kept(folder, source):
    return [
        row for path in committed_sources(folder / "clean")[source].parts for row in pq.read_table(path).to_pylist()
    ]


def test_each_source_is_cleaned_by_its_profile_and_the_ledger_balances(cli, tmp_path):
    shown = cli("clean", "-c", scraped(tmp_path)).stdout
    assert [row["text"] for row in kept(tmp_path, "news")] == [article(n) for n in range(60) if n % 10]
    assert [(row["text"], row["lang"]) for row in kept(tmp_path, "code")] == [(CODE, "code")]
    assert {row["lang"]: row["text"] for row in kept(tmp_path, "others")} == PROSE
    news = committed_sources(tmp_path / "clean")["news"]
    assert (news.ledger.received, news.ledger.kept, news.ledger.dropped) == (60, 54, {"error_page": 6})
    assert pq.read_table(list(news.dropped_parts))["detail"].to_pylist() == ["says '404 not found'"] * 6
    assert ["news", "Latin", "60", "54", "6", "error_page", "54", "boilerplate"] in [
        s.split()[:8] for s in shown.split("\n")
    ]


def test_a_change_redoes_only_the_sources_that_it_touches(cli, tmp_path):
    run_file = scraped(tmp_path)
    cli("clean", "-c", run_file)
    assert "up to date" in cli("clean", "-c", run_file, "--workers", 1).stdout
    news, code = stamps(tmp_path, "news"), stamps(tmp_path, "code")
    cli("clean", "-c", run_file, "--set", "clean.profiles.code.min_words=2")
    assert stamps(tmp_path, "news") == news
    assert stamps(tmp_path, "code") != code
    cli("clean", "-c", scraped(tmp_path, {"news": NEWS, "more": [{"text": PROSE["ms"]}]}))
    assert stamps(tmp_path, "news") != news  # since clean learns from all sources
    assert list(committed_sources(tmp_path / "clean")) == ["news", "more"]
    assert not (tmp_path / "clean" / "code").exists()


def test_a_great_loss_stops_the_stage_and_accepting_it_redoes_nothing(cli, tmp_path):
    command = ["clean", "-c", scraped(tmp_path), "--set", "sources.news.languages=[ta]"]
    message = cli(*command, status=2).stderr
    assert "'news' would lose 100% of its text (100% to language" in message
    assert "--set clean.max_loss=1" in message
    assert committed_sources(tmp_path / "clean") is None
    before = stamps(tmp_path, "news")
    cli(*command, "--set", "clean.max_loss=1")
    assert (kept(tmp_path, "news"), stamps(tmp_path, "news")) == ([], before)
    cli(*command, status=2)


def test_editing_a_function_or_benchmark_is_noticed_and_moving_the_folder_is_not(cli, tmp_path):
    (folder := tmp_path / "a").mkdir()
    (folder / "rules.py").write_text("def keep(document):\n    return document['id'] != '1'\n")
    write_rows(folder / "quiz.jsonl", [{"soalan": article(2)}])
    cli(
        "clean",
        "-c",
        scraped(folder, clean={"functions": ["rules.py:keep"], "benchmarks": ["quiz.jsonl"]}),
        "--workers",
        1,
    )
    assert [row["id"] for row in kept(folder, "news")][:2] == ["3", "4"]
    folder = folder.rename(tmp_path / "b")
    config = load_config(folder / "run.yaml")
    assert stage.why_outdated(config) is None
    (folder / "rules.py").write_text("def keep(document):\n    return True\n")
    write_rows(folder / "quiz.jsonl", [{"soalan": article(3)}])
    assert stage.why_outdated(config) == "function 1, rules.py:keep, changed; benchmark 1, quiz.jsonl, changed"


def importing_rules(folder):
    (folder / "own_lists").mkdir()
    (folder / "rules.py").write_text("from own_helpers import keep\n")
    (folder / "own_helpers.py").write_text("from own_lists.ids import BAD\ndef keep(d): return d['id'] != BAD\n")
    (folder / "own_lists/ids.py").write_text("BAD = '1'\n")
    return load_config(scraped(folder, {"news": NEWS}, clean={"functions": ["rules.py:keep"]}, executor={"workers": 1}))


def test_editing_what_a_function_imports_cleans_again_with_the_new_code(tmp_path):
    stage.run(config := importing_rules(tmp_path))
    assert kept(tmp_path, "news")[0]["id"] == "2"
    (tmp_path / "own_lists/ids.py").write_text("BAD = 'none'\n")
    assert stage.why_outdated(config) == "function 1, rules.py:keep, changed"
    stage.run(config)
    assert kept(tmp_path, "news")[0]["id"] == "1"


def test_a_run_in_progress_keeps_data_whose_fingerprint_has_no_imports(tmp_path, monkeypatch):
    config = importing_rules(tmp_path)
    with monkeypatch.context() as earlier:
        earlier.setattr(functions, "_with_imports", lambda path, root: (path,))
        stage.run(config)
    assert stage.why_outdated(config) is not None
    (tmp_path / "train/checkpoints/step-1").mkdir(parents=True)
    (tmp_path / "train/checkpoints/step-1/manifest.json").write_text("{}")
    assert stage.why_outdated(config) is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sources.news.languages=[malay]", "sources.news.languages has 'malay'"),
        ("clean.benchmarks=[gone.jsonl]", "gone.jsonl does not exist"),
        ("clean.functions=[gone.py:keep]", "gone.py, which was not found"),
        ("clean.redact=[emails]", "Did you mean 'email'"),
    ],
)
def test_a_faulty_setting_is_refused_before_any_work(cli, tmp_path, override, message):
    assert message in cli("clean", "-c", scraped(tmp_path), "--set", override, status=2).stderr
    assert not (tmp_path / "clean").exists()


def test_a_missing_part_is_made_again(cli, tmp_path):
    cli("clean", "-c", run_file := scraped(tmp_path))
    before = contents(tmp_path)
    (tmp_path / "clean" / "news" / "part-00003.parquet").unlink()
    cli("clean", "-c", run_file)
    assert contents(tmp_path) == before


# It lets everything pass, but logs each document, and waits at the 35th for as long as the file `hold` exists.
HOLDING = """
import os, pathlib, time
here = pathlib.Path(__file__).parent

def hold(document):
    with (here / "seen").open("a") as seen:
        print(document["id"], file=seen)
    if document["id"] == "35" and (here / "hold").exists():
        (here / "held").write_text(str(os.getpid()))
        while (here / "hold").exists():
            time.sleep(0.02)
    return True
"""


def held_run(folder):
    folder.mkdir()
    (folder / "rules.py").write_text(HOLDING)
    return scraped(folder, {"news": NEWS}, clean={"functions": ["rules.py:hold"]})


@pytest.fixture
def unbroken(cli, tmp_path):
    cli("clean", "-c", held_run(tmp_path / "unbroken"), "--workers", 1)
    return contents(tmp_path / "unbroken")


def test_threads_give_the_bytes_of_one_worker(cli, tmp_path):
    for workers in (1, 3):
        cli("clean", "-c", scraped(tmp_path / str(workers)), "--workers", workers)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")


@pytest.mark.slow
def test_a_killed_run_resumes_by_part_in_two_processes_to_the_same_bytes(cli, tmp_path, unbroken):
    run_file = held_run(folder := tmp_path / "killed")
    (folder / "hold").touch()
    with subprocess.Popen([*MALLAM, "clean", "-c", run_file, "--workers", "1"]) as process:
        try:
            wait_until((folder / "held").exists)
        finally:
            process.send_signal(signal.SIGKILL)
    assert committed_sources(folder / "clean") is None
    for name in ("hold", "seen"):
        (folder / name).unlink()
    cli("clean", "-c", run_file, "--workers", 2)
    assert contents(folder) == unbroken
    assert min(map(int, (folder / "seen").read_text().split())) == 31


@pytest.fixture
def two_ray_nodes(tmp_path, monkeypatch):
    """A cluster of its own, since the test breaks it. The head takes no tasks."""
    from ray.cluster_utils import Cluster

    for name, value in quiet_home(tmp_path / "home").items():
        monkeypatch.setenv(name, value)
    node = {"resources": {"TPU": 0}, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    cluster = started(Cluster, initialize_head=True, head_node_args=node | {"num_cpus": 0, "include_dashboard": False})
    try:
        yield cluster, [started(cluster.add_node, num_cpus=1, **node) for _ in range(2)]
    finally:
        cluster.shutdown()


@pytest.mark.slow
def test_ray_gives_the_same_bytes_when_a_node_is_killed_midway(tmp_path, unbroken, two_ray_nodes):
    cluster, nodes = two_ray_nodes
    run_file = held_run(folder := tmp_path / "ray")
    (folder / "hold").touch()
    on_ray = ["--set", "executor=ray", "--set", f"ray.address={cluster.address}"]
    with subprocess.Popen([*MALLAM, "clean", "-c", run_file, *on_ray]) as process:
        try:
            worker = psutil.Process(
                int(wait_until(lambda: (folder / "held").exists() and (folder / "held").read_text()))
            )
            (busy,) = (node for node in nodes if node.all_processes["raylet"][0].process.pid == worker.ppid())
            cluster.remove_node(busy, allow_graceful=False)
            wait_until(lambda: (folder / "seen").read_text().split().count("35") == 2)
            (folder / "hold").unlink()
            assert process.wait(300) == 0
        finally:
            process.kill()
    assert contents(folder) == unbroken
