"""The backup's rules, on runs whose checkpoints hold random tensors."""

import json
import shutil
import signal
import threading
from types import SimpleNamespace

import pytest

from mallam import backup, buckets, pipeline, runlog
from mallam.backup import store, upload, viewing
from mallam.backup.store import BackupError
from mallam.buckets import Unavailable, open_bucket
from mallam.config import load_config
from mallam.errors import RunError, UserError
from mallam.lease import LeaseLost
from mallam.pretrain.checkpoints import Checkpoint, Lineage, Reader, list_checkpoints
from mallam.pretrain.outcomes import GaveUp
from mallam.report import status
from mallam.shards import write_shards
from tests.buckets import azure_connection
from tests.conftest import wait_until
from tests.pretrain.stored import random_tensors, write_files
from tests.shards.helpers import flip

SHAPES = {"weight": (30, 7)}


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    for name, value in {"POLL_S": 0.01, "LOGS_EVERY_S": 0.05, "RETRY_S": 0}.items():
        monkeypatch.setattr(upload, name, value)
    monkeypatch.setattr(store, "EXPIRY_S", 2.0)
    monkeypatch.setattr(viewing, "RETRY_S", 0)
    monkeypatch.setattr(backup, "FINAL_PATIENCE_S", 10)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


class Machine:
    def __init__(self, folder, url, **settings):
        folder.mkdir(exist_ok=True)
        self.file, self.dir = folder / "run.yaml", folder / settings.get("run_dir", "run")
        self.file.write_text(json.dumps({"run_dir": "run", "backup": str(url), **settings}))
        self.config = load_config(self.file)

    def pack(self, first=10):
        write_shards(self.dir / "shards", {"news": [[1, first + n, 2] for n in range(40)]}, vocabulary=99, context=8)
        return self

    def save(self, step, attempt=1, keep_last=2):
        runlog.log_event(self.dir, "save", attempt, step=step, checkpoint=f"step-{step}-a{attempt}")
        checkpoint = Checkpoint.of(self.dir, step, attempt)
        line = Lineage(attempt, tuple((a, step) for a in range(1, attempt)), step).to_json()
        checkpoint.commit(write_files(checkpoint, random_tensors(SHAPES), SHAPES, 2) | {"line": line})
        for old in list_checkpoints(self.dir)[:-keep_last]:
            old.remove()

    def train(self, *steps, **options):
        """One command, in which each checkpoint reaches the backup before the next is made."""
        with backup.session(self.config):
            backup.data_is_ready(self.config)
            for step in steps:
                self.save(step, **options)
                wait_until(lambda: self.held().step == step, 30)  # noqa: B023
        return self

    def held(self):
        return store.read_snapshot(open_bucket(self.config.backup)) if self.config.backup else None

    @property
    def steps(self):
        return [checkpoint.step for checkpoint in list_checkpoints(self.dir)]


@pytest.fixture
def place(tmp_path):
    return tmp_path / "bucket"


@pytest.fixture
def machine(tmp_path, place):
    return lambda name, url=place, **settings: Machine(tmp_path / name, url, **settings)


@pytest.fixture
def outage(monkeypatch):
    """While it is set, every request to a folder fails as a dead network's would."""
    down, path = threading.Event(), buckets._Folder._path

    def reach(self, key):
        if down.is_set():
            raise ConnectionError("the network is down")
        return path(self, key)

    monkeypatch.setattr(buckets._Folder, "_path", reach)
    return down


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    named = ((str(path.relative_to(folder)), path) for path in paths)
    return {name: path.read_bytes() for name, path in named if ".lease" not in name and not name.startswith(".")}


def round_trip(machine, url, monkeypatch):
    monkeypatch.setattr(upload, "_LOG_BLOCK", 100)
    first = machine("first", url).pack().train(10, 20, 30)
    (first.dir / "model").mkdir()
    for name in ("model/model.safetensors", "model/manifest.json", "report.html"):
        (first.dir / name).write_text(name)
    first.train()
    assert files(machine("second", url).train().dir) == files(first.dir)
    stored = open_bucket(url).sizes()
    assert {key.split("/")[2] for key in stored if key.startswith("train/")} == {"step-20-a1", "step-30-a1"}
    assert "model/model.safetensors" in stored and sum(key.startswith(store.SNAPSHOTS) for key in stored) == 2


def test_a_new_machine_gets_the_same_files_from_a_folder(machine, place, monkeypatch):
    round_trip(machine, place, monkeypatch)


@pytest.mark.slow
def test_a_new_machine_gets_the_same_files_from_a_bucket(machine, bucket, monkeypatch):
    monkeypatch.setattr(upload, "LOGS_EVERY_S", 60)
    round_trip(machine, f"{bucket}/runs/a", monkeypatch)
    with pytest.raises(UserError, match="does not exist"):
        machine("third", bucket.partition("://")[0] + "://absent-bucket").train()


@pytest.mark.slow
def test_wrong_credentials_are_refused_before_any_work(machine, azure_bucket, azurite, monkeypatch, cli):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_connection(azurite, key="d3Jvbmc="))
    run = machine("first", azure_bucket, sources={"news": "news.jsonl"})
    (run.file.parent / "news.jsonl").write_text('{"text": "Selamat pagi"}\n')
    assert "credentials" in cli("run", "-c", run.file, status=2).stderr
    assert not (run.dir / "documents").exists()


def test_a_bucket_that_is_down_costs_no_reading_of_checkpoints(machine, outage, monkeypatch):
    first, verified, verify = machine("first").pack().train(10), [], Reader.verify
    with backup.session(first.config):
        backup.data_is_ready(first.config)
        monkeypatch.setattr(Reader, "verify", lambda self: verified.append(outage.is_set()) or verify(self))
        wait_until(lambda: store.DATA in backup._uploaders[first.dir]._seen, 30)
        outage.set()
        first.save(20)
        wait_until(lambda: "files" in backup._uploaders[first.dir]._errors, 30)
        outage.clear()
    assert verified == [False] and first.held().step == 20


def test_a_cut_upload_counts_for_nothing_and_is_cleared_away(machine, place):
    first = machine("first").pack().train(10)
    first.save(20)
    shutil.copytree(first.dir / "train/checkpoints/step-20-a1", cut := place / "train/checkpoints/step-20-a1")
    assert machine("second").train().steps == [10] and not cut.exists()


@pytest.mark.parametrize("harm", [lambda path: flip(path, 300), lambda path: path.unlink()])
def test_a_damaged_copy_falls_back_to_the_one_before_which_is_not_pruned(machine, place, harm, capsys):
    machine("first").pack().train(10, 20)
    harm(place / "train/checkpoints/step-20-a1/rank-00001.safetensors")
    second = machine("second").train()
    assert second.steps == [10] and "step-20-a1 is damaged" in capsys.readouterr().err
    Reader(list_checkpoints(second.dir)[0]).verify()
    second.train(15, attempt=2, keep_last=1)
    assert [name.rpartition("/")[2] for name in second.held().checkpoints] == ["step-15-a2", "step-10-a1"]


def test_a_damaged_snapshot_falls_back_and_no_damage_is_taken_for_a_new_run(machine, place):
    machine("first").pack().train(10)
    newest = max((place / store.SNAPSHOTS).iterdir())
    newest.with_name("00000001-99999999.json").write_text(newest.read_text().replace('"size": ', '"size": 1'))
    assert machine("second").train().steps == [10]
    flip(place / "train/checkpoints/step-10-a1/manifest.json", 5)
    with pytest.raises(BackupError, match="Every checkpoint"):
        machine("third").train()
    assert (place / "train/checkpoints/step-10-a1/rank-00000.safetensors").exists()
    for snapshot in (place / store.SNAPSHOTS).iterdir():
        snapshot.write_text("{")
    with pytest.raises(BackupError, match="Every snapshot"):
        machine("fourth").train()


def test_checkpoints_that_are_damaged_here_never_displace_sound_ones(machine):
    first = machine("first").pack().train(10)
    for step in (20, 30):
        first.save(step)
        flip(first.dir / f"train/checkpoints/step-{step}-a1/rank-00000.safetensors", -1)
    assert first.train().held().checkpoints == ["train/checkpoints/step-10-a1"]


def test_what_the_bucket_lost_is_sent_again(machine, place):
    first = machine("first").pack().train(10)
    for pattern in ("shards/news/train/*.mds", "train/checkpoints/*/rank-00000.safetensors", ".backup/logs/*"):
        for path in place.glob(pattern):
            path.unlink()
    assert files(first.train().dir) == files(machine("second").train().dir)


def test_milestones_stay_and_are_fetched_only_when_they_are_named(machine):
    settings = {"checkpoint": {"every_steps": 10, "keep_every": 20}}
    machine("first", **settings).pack().train(10, 20, 30, 40, 50, 60, 70)
    second = machine("second", **settings).train(80, attempt=2, keep_last=1)
    assert [store.step_of(name) for name in second.held().checkpoints] == [80, 70, 60, 40, 20]
    with backup.session(second.config, steps=[20]):
        assert second.steps == [20, 80]


def test_new_shards_replace_nothing_until_all_of_them_are_there(machine, monkeypatch):
    first = machine("first").pack().train()
    before, put = files(first.dir), buckets.Bucket.upload

    def cut(self, key, source):
        if key.startswith("shards/manifest.json"):
            raise Unavailable("the line dropped")
        put(self, key, source)

    shutil.rmtree(first.dir / "shards")
    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="not whole"):
        patch.setattr(buckets.Bucket, "upload", cut)
        patch.setattr(backup, "FINAL_PATIENCE_S", 0)
        first.pack(first=20).train()
    monkeypatch.setattr(store, "EXPIRY_S", 0.2)
    second = machine("second").train()
    assert files(second.dir) == before
    assert files(first.train().dir) == files(second.train().dir) != before


def test_a_second_machine_is_refused_while_the_first_writes(machine, monkeypatch):
    monkeypatch.setattr(store, "EXPIRY_S", 10.0)  # which a busy machine's heartbeat cannot miss
    monkeypatch.setattr(store, "BEATS_PER_EXPIRY", 50)
    first = machine("first").pack()
    with backup.session(first.config), pytest.raises(UserError, match="is being written by process"):
        machine("second").train()
    first.train(10)


def test_a_machine_that_was_taken_over_stops_and_writes_nothing(machine, monkeypatch):
    first = machine("first").pack().train(10)
    with pytest.raises(BackupError, match="taken over"), backup.session(first.config):
        backup.data_is_ready(first.config)
        with monkeypatch.context() as patch:
            patch.setattr(store.Claim, "_wait_out", lambda *_: None)  # as if the first had been silent
            second = machine("second").train(20, attempt=2)
        first.save(30)
        wait_until((first.dir / "train/stop").exists, 30)
    assert [store.step_of(name) for name in second.held().checkpoints] == [20, 10]
    with pytest.raises(UserError, match="each hold training that the other lacks"):
        first.train()


def test_a_machine_that_fell_behind_catches_up(machine):
    first = machine("first").pack().train(10)
    machine("second").train(20, attempt=2)
    assert first.train().steps == [10, 20]


def test_other_shards_and_other_people_s_files_are_left_alone(machine, tmp_path):
    first = machine("first").pack().train(10)
    with pytest.raises(UserError, match="is not the one that the checkpoints"):
        machine("second").pack(first=20).train()
    (tmp_path / "theirs/model").mkdir(parents=True)
    (tmp_path / "theirs/model/config.json").write_text("{}")
    for place in (tmp_path / "theirs", first.dir):
        with pytest.raises(UserError, match="is not a backup"):
            machine("third", place).train()
    with pytest.raises(UserError, match="mount its volume"):
        machine("third", tmp_path / "unmounted/run").train()
    assert first.steps == [10]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"run_dir": "copy"}, "backup of the run 'run', and this is 'copy'"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"model": {"layers": 3}}, "model.layers was None and is now 3"),
        ({"train": {}}, "train.lr was 0.001 and is now auto"),
        ({"dedup": {"threshold": 0.5}}, "dedup.threshold was"),
    ],
)
def test_another_run_with_the_same_backup_is_refused_and_changes_nothing(machine, place, settings, message):
    own = {"train": {"lr": 0.001}}
    machine("first", **own).pack().train(10)
    before, second = files(place), machine("second", **own | settings)
    with pytest.raises(UserError, match=message):
        second.train()
    assert files(place) == before and not second.steps


def test_a_run_may_change_its_own_settings_and_its_backup_follows_once_it_has_trained(machine):
    changed = {"train": {"lr": 0.001}}
    machine("first", seed=5).pack().train()  # no checkpoint depends on these
    machine("first").train(10)
    machine("first", seed=1).train()  # which training would refuse
    assert machine("second", train={"steps": 5000, "workers": 2}).train().steps == [10]
    machine("second", **changed).train(20, attempt=2)
    assert machine("third", **changed).train().steps == [10, 20]
    assert machine("fourth", run_dir=".", **changed).train().steps == [10, 20]
    with pytest.raises(UserError, match="backup of the run 'run'"):
        backup.view(machine("laptop", run_dir="copy").config)


def test_a_backup_inside_another_is_left_alone(machine, place):
    first = machine("first").pack().train(10)
    machine("inner", place / "finetune").pack().train(30)
    first.train(20)
    assert machine("second", place / "finetune").train().steps == [30]


def test_a_new_machine_gets_the_inputs_that_it_lacks_even_after_a_cut(machine, monkeypatch):
    settings = {
        "model": {"init_from": "base"},
        "eval": {"tasks": ["quiz.jsonl", "kept.jsonl"]},
        "finetune": {"data": ["chats", "more/*/*.jsonl"]},
    }
    names = ["base/config.json", "quiz.jsonl", "kept.jsonl", "chats/a.jsonl", "chats/in/b.jsonl", "more/x/c.jsonl"]
    first, second, get = machine("first", **settings), machine("second", **settings), buckets.Bucket.download
    for name in names:
        (path := first.file.parent / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    first.pack().train(10)
    (second.file.parent / "kept.jsonl").write_text("newer")

    def cut(self, key, path):
        if key.endswith("b.jsonl"):
            raise Unavailable("the line dropped")
        get(self, key, path)

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(buckets.Bucket, "download", cut)
        second.train()
    second.train()
    found = {name: (second.file.parent / name).read_text() for name in names}
    assert found == {name: name for name in names} | {"kept.jsonl": "newer"}


def test_a_bucket_that_is_down_is_not_taken_for_an_empty_one(machine, outage, cli):
    machine("first").pack().train(10)
    outage.set()
    second = machine("second")
    for command in ("run", "status"):
        assert "Cannot reach" in cli(command, "-c", second.file, status=75).stderr
    assert not (second.dir / "train").exists()


def test_an_outage_holds_nothing_shows_in_status_and_ends_with_only_the_newest_sent(
    machine, outage, capsys, monkeypatch
):
    told = []
    monkeypatch.setattr(pipeline, "stages_of", lambda _: [])  # these checkpoints hold no model
    monkeypatch.setattr("mallam.notify.notify", lambda config, text, fields: told.append(text))
    first = machine("first").pack().train(10)
    outage.set()
    with backup.session(first.config):
        backup.data_is_ready(first.config)
        for step in (20, 30, 40):
            first.save(step, keep_last=1)
        lag = status(first.config)["backup"]
        assert (lag["step"], lag["steps_behind"]) == (10, 30) and "network is down" in lag["problem"]
        outage.clear()
    assert [store.step_of(name) for name in first.held().checkpoints] == [40, 10]
    assert "network is down" in told[0] and told[-1] == "The backup works again."


def test_a_checkpoint_that_is_pruned_during_a_slow_upload_still_arrives(machine, monkeypatch):
    first, put, began, resume = machine("first").pack(), buckets.Bucket.upload, threading.Event(), threading.Event()

    def slow(self, key, source):
        if "step-10" in key:
            began.set()
            resume.wait(30)
        put(self, key, source)

    monkeypatch.setattr(buckets.Bucket, "upload", slow)
    with backup.session(first.config):
        backup.data_is_ready(first.config)
        first.save(10)
        assert began.wait(30)
        for step in (20, 30, 40):
            first.save(step, keep_last=1)
        resume.set()
    assert [store.step_of(name) for name in first.held().checkpoints] == [40, 10]
    assert not (first.dir / ".backup/uploading").exists()


ENDINGS = [
    (None, 0, "done"),
    (SystemExit(3), 3, "budget"),
    (GaveUp("it keeps crashing"), 1, "gave_up"),
    (SystemExit(75), 75, None),
    (SystemExit(0), 0, None),
    (UserError("a typo"), 2, None),
    (LeaseLost("another command trains on this machine"), 1, None),
]


@pytest.mark.parametrize(("error", "exit_status", "outcome"), ENDINGS)
def test_on_end_runs_when_the_run_is_over_and_backed_up(machine, place, monkeypatch, cli, error, exit_status, outcome):
    def run(config, until):
        backup.data_is_ready(config)
        if not first.steps:
            first.save(10)
        if error:
            raise error

    ended = place.with_name("ended")
    first = machine("first", on_end=f"test -d {place}/train/checkpoints/step-10-a1 && echo $MALLAM_OUTCOME >> {ended}")
    monkeypatch.setattr(pipeline, "run", run)
    monkeypatch.setattr(pipeline, "write_report", lambda _: None)
    for _ in range(2):  # the machine is booted again, to fetch the model
        cli("run", "-c", first.pack().file, status=exit_status)
    assert first.held().step == 10
    assert (ended.read_text().split() if ended.exists() else []) == [outcome] * {None: 0, "gave_up": 2}.get(outcome, 1)


@pytest.mark.parametrize(("name", "outcomes"), [("train", ""), ("finetune", "gave_up\n")])
def test_on_end_runs_once_after_a_mistake_that_shows_after_training(machine, place, monkeypatch, cli, name, outcomes):
    def refuse(_):
        raise UserError("chat 9,000 is broken")

    (ended := place.with_name("ended")).touch()
    first = machine("first", on_end=f"echo $MALLAM_OUTCOME >> {ended}").pack()
    stage = SimpleNamespace(check=lambda _: None, why_outdated=lambda _: "it has not run", run=refuse)
    finished = SimpleNamespace(check=lambda _: None, why_outdated=lambda _: None)
    monkeypatch.setattr(pipeline, "stages_of", lambda *_: ["train", "finetune"])
    monkeypatch.setattr(pipeline, "stage", lambda each: stage if each == name else finished)
    for _ in range(2):
        assert "chat 9,000" in cli("run", "-c", first.file, status=2).stderr
    assert ended.read_text() == outcomes


def test_on_end_waits_for_a_whole_backup_and_its_own_failure_is_an_error(machine, outage, monkeypatch):
    first = machine("first", on_end="exit 9").pack().train(10)
    monkeypatch.setattr(backup, "FINAL_PATIENCE_S", 0.1)
    with pytest.raises(Unavailable, match="not whole"), backup.ending(first.config), backup.session(first.config):
        outage.set()
    for _ in range(2):
        with pytest.raises(RunError, match="on_end failed with status 9"), backup.ending(first.config):
            pass


def test_under_torchrun_only_rank_zero_writes_and_the_others_wait_for_it_at_both_ends(machine, monkeypatch):
    machine("first").pack().train(10)
    second, found = machine("second"), []

    class OwnUploaders(dict):  # each rank is a process of its own
        def __contains__(self, _):
            return False

    monkeypatch.setattr(backup, "_is_first_rank", lambda: threading.current_thread() is threading.main_thread())

    monkeypatch.setattr(backup, "_uploaders", OwnUploaders())

    def other_rank():
        with backup.session(second.config):
            found.extend(second.steps)
        found.append(second.held().step)

    (thread := threading.Thread(target=other_rank)).start()
    with backup.session(second.config):
        backup.data_is_ready(second.config)
        wait_until(lambda: found, 30)
        second.save(20, attempt=2)
    thread.join()
    assert found == [10, 20]


def test_an_eviction_between_stages_still_uploads_what_is_there(machine, monkeypatch):
    monkeypatch.setattr(upload, "POLL_S", 60)
    first, before = machine("first").pack(), signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="75"), backup.session(first.config):
            backup.data_is_ready(first.config)
            first.save(10)
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
    assert first.held().step == 10
