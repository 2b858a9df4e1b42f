import gzip
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mallam.config import load_config
from mallam.config.sources import Source
from mallam.errors import RunError
from mallam.scraping.sources import hub


@pytest.fixture
def stack(tmp_path):
    """Shaped like The Stack: a folder of Parquet files for each language, every text 10 bytes."""
    for lang in ("Python", "Go", "C"):
        (folder := tmp_path / "stack/data" / lang.lower()).mkdir(parents=True)
        for shard in range(2):
            names = [f"{lang}{n}" for n in range(5 * shard, 5 * shard + 5)]
            rows = [{"hexsha": name, "content": name.ljust(10), "lang": lang, "stars": len(name)} for name in names]
            pq.write_table(pa.Table.from_pylist(rows), folder / f"train-{shard}.parquet", row_group_size=2)
    return {"dataset": "stack", "text_field": "content", "id_field": "hexsha"}


def test_each_folder_has_its_cap_and_is_read_no_further(run, stack):
    run({**stack, "folders": ["data/python", "data/c"], "cap": 25})
    assert list(run.texts()) == ["Python0", "Python1", "C0", "C1"]
    assert run.ledger()["dropped"] == {"over_cap": 2}
    assert json.loads(run.rows()[0]["meta"]) == {"stars": 7}


def test_filters_and_a_cap_for_each_value_of_a_column(run, stack):
    run({**stack, "where": {"lang": ["Go", "Python"], "stars": [2, "3", 7.0]}, "cap": "30B", "cap_by": "lang"})
    assert list(run.texts()) == ["Go0", "Go1", "Go2", "Python0", "Python1", "Python2"]
    assert run.ledger()["dropped"] == {"filtered": 10, "over_cap": 8}


def test_a_stream_resumes_from_its_bookmark_with_the_same_batches(tmp_path, stack, monkeypatch):
    monkeypatch.setattr(hub, "_BATCH_ROWS", 3)
    source = Source.model_validate(
        {**stack, "dataset": tmp_path / "stack", "folders": ["data/go", "data/c"], "cap": 85}
    )
    whole = list(hub.dataset_batches("s", source, {}))
    assert sum(len(batch.read().documents) for batch in whole) == 16
    for done, batch in enumerate(whole, 1):
        resumed = hub.dataset_batches("s", source, json.loads(json.dumps(batch.bookmark)))
        assert [each.read() for each in resumed] == [each.read() for each in whole[done:]]


def test_named_files_are_read_beside_a_loading_script(run):
    (folder := run.folder / "madlad/data/ms").mkdir(parents=True)
    (run.folder / "madlad/madlad.py").write_text("raise SystemExit")
    (folder / "ms_clean_0000.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": "Satu\\nDua"}).encode()))
    run({"dataset": "./madlad", "files": "data/ms/ms_clean_*.jsonl.gz", "escaped_newlines": True})
    assert run.texts() == {"madlad:1": "Satu\nDua"}


def test_a_saved_dataset_of_chats_keeps_its_turns(run):
    import datasets

    datasets.Dataset.from_list([{"inputs": "Apa?", "targets": "Ini."}]).save_to_disk(run.folder / "saved")
    run({"dataset": "saved", "prompt_field": "inputs", "answer_field": "targets"})
    assert [turn["content"] for turn in run.rows()[0]["messages"]] == ["Apa?", "Ini."]


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"where": {"lan": "Go"}}, "Did you mean 'lang'"), ({"split": "test"}, "split"), ({"text_field": "x"}, "row 1")],
)
def test_a_wrong_name_is_explained(run, stack, settings, words):
    assert words in run(stack | settings, status=2).stderr


def test_the_originals_five_groups_are_named_and_the_hub_is_asked_rightly(monkeypatch):
    import datasets

    sources = load_config(Path(__file__).parents[2] / "configs/sources/mallam.yaml").sources
    assert list(sources) == ["lowyat", "cari", "carigold", "news", "code", "madlad", "instructions", "papers"]
    assert (len(set(sources["code"].folders)), sources["code"].cap) == (17, 10**10)
    calls = []
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *_, **options: calls.append((name, options)) or [])
    for name in ("madlad", "code"):
        list(hub.dataset_batches(name, sources[name], {}))
    assert calls[0][1]["data_files"] == ["hf://datasets/allenai/MADLAD-400/data/ms/ms_clean_*.jsonl.gz"]
    assert [options["data_dir"] for _, options in calls[1:]] == list(sources["code"].folders)
    assert all(options["streaming"] for _, options in calls)


def test_a_broken_stream_goes_on_after_its_last_part(run, stack, monkeypatch):
    take, calls = hub._take, []

    def failing_once(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise ConnectionError("reset")
        return take(*arguments)

    monkeypatch.setattr(hub, "_BATCH_ROWS", 4)
    monkeypatch.setattr(hub, "_take", failing_once)
    assert "Run the same command" in run({**stack, "folders": "data/go"}, status=1).stderr
    run.scrape()
    assert (list(run.texts()), len(calls)) == ([f"Go{n}" for n in range(10)], 4)


class BusyHub(BaseHTTPRequestHandler):
    """One dataset of one file. Its first answers are the statuses in `failures`."""

    content = b'{"text": "Satu"}\n{"text": "Dua"}\n'

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(path)
        file = {"type": "file", "path": "a.jsonl", "size": len(self.content), "oid": "0" * 40}
        listed = "/tree/" in path or "/paths-info/" in path
        about = {"id": "owner/news", "sha": "1" * 40, "siblings": [{"rfilename": "a.jsonl"}]}
        body = self.content if path.endswith("a.jsonl") else json.dumps([file] if listed else about).encode()
        missing = "/resolve/" in path and not path.endswith("a.jsonl")
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(self.server.failures.pop() if self.server.failures else 404 if missing else 200)
        self.send_header("Content-Length", str(len(body)))
        if missing:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def busy_hub(monkeypatch, tmp_path):
    import datasets
    import huggingface_hub

    with ThreadingHTTPServer(("127.0.0.1", 0), BusyHub) as server:
        server.asked, server.failures, address = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        constants = {"ENDPOINT": address, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path / "cache")}
        constants["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        monkeypatch.setattr(time, "sleep", lambda _: None)
        yield server
        server.shutdown()


@pytest.mark.parametrize("keys", [{}, {"files": "*.jsonl"}], ids=["whole", "files"])
@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again_and_never_called_missing(busy_hub, monkeypatch, keys, status):
    source = Source(dataset="hf://owner/news", **keys)
    busy_hub.failures = [status] * 100
    with monkeypatch.context() as impatient:
        impatient.setattr(hub, "_RETRY_SECONDS", 0)
        with pytest.raises(RunError, match="Run the same command") as failure:
            list(hub.dataset_batches("s", source, {}))
    assert failure.value.exit_status == 75
    busy_hub.failures = [status] * 15
    (batch,) = hub.dataset_batches("s", source, {})
    assert batch.read().documents["text"].to_pylist() == ["Satu", "Dua"]


def test_the_command_ends_with_status_75_if_the_hub_stays_busy(run, busy_hub, monkeypatch):
    busy_hub.failures = [503] * 100
    monkeypatch.setattr(hub, "_RETRY_SECONDS", 0)
    assert "Run the same command" in run({"dataset": "hf://owner/news"}, status=75).stderr


@pytest.mark.parametrize("name", ["corpsu/news", "data/news", "news"])
def test_a_mistyped_folder_is_not_looked_up_on_the_hub(run, busy_hub, name):
    (run.folder / "corpus/news").mkdir(parents=True)
    assert "does not exist" in run({"dataset": name}, status=2).stderr
    assert not busy_hub.asked
