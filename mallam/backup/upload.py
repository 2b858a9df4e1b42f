"""Uploads a run's committed files in the background. Training neither waits for it nor sees its failures."""

import contextlib
import importlib
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from .. import notify
from ..buckets import Bucket, Unavailable, open_bucket
from ..config import RunConfig
from ..console import harmless_writes, warn
from ..errors import RunError, UserError
from ..files import FileEntry, describe, read_json, write_json
from ..folders import DATA_FOLDERS, DOCUMENT_FOLDERS
from ..lease import seems_held
from ..manifest import MANIFEST, has_checkpoints, listed_files
from . import inputs, store
from .restore import identity, is_behind, refuse_another_run, restore
from .store import CHECKPOINTS, DATA, EVENTS, FOLDER, INPUTS, LOGS, BackupError, Snapshot, Stored, local_path

STATUS = f"{FOLDER}/status.json"
POLL_S, LOGS_EVERY_S = 1.0, 60.0
RETRY_S = 20.0  # a request that fails for this long is reported, and then tried again
START_S = 15.0  # a run that has its checkpoints here waits no longer for the bucket
_LOG_BLOCK = 1 << 20  # a growing log costs an upload of its last block, not of the whole
_LEAST_KEPT = 2
_FILES = "files"


def _checkpoints() -> Any:
    return importlib.import_module("mallam.pretrain.checkpoints")


class Uploader:
    """Holds the backup's claim and keeps the backup current, on three threads: files, logs and heartbeat."""

    def __init__(self, config: RunConfig, steps: Sequence[int] = ()) -> None:
        """`steps` name checkpoints to fetch besides the newest."""
        self.data_is_ready = False
        """Set once the data stages are known to be up to date. Until then, no data or checkpoint is sent."""
        self.fatal: Exception | None = None
        """Why this machine may not write the backup, once that is known. Training is then asked to stop."""
        self._config, self._steps = config, steps
        self._previous = self._current = Snapshot()
        self._present: dict[str, int] = {}
        self._sent: dict[tuple[str, str], Stored] = {}
        """By name and checksum, what a part's unfinished upload has sent."""
        self._seen: dict[str, object] = {}
        """How each part's files looked when it was last sent."""
        self._damaged_here: set[str] = set()
        self._errors: dict[str, Exception] = {}
        """By thread, its last failure, until it next succeeds."""
        self._claimed = self._restoring = self._started = self._told_of_lag = False
        self._starting, self._committing = threading.Lock(), threading.Lock()
        self._connected, self._finishing, self._whole, self._closed, self._wake = (threading.Event() for _ in range(5))

    @cached_property
    def _bucket(self) -> Bucket:
        bucket = open_bucket(str(self._config.backup))
        bucket.retry_s = RETRY_S
        return bucket

    @cached_property
    def _claim(self) -> store.Claim:
        return store.Claim(self._bucket)

    def start(self) -> None:
        """Claims the backup and fetches what this folder lacks. Only a folder with checkpoints goes on without it."""
        self._spawn(self._send_files)
        self._spawn(self._repeat, "heartbeat", self._beat, store.EXPIRY_S / store.BEATS_PER_EXPIRY)
        self._spawn(self._repeat, "logs", self._send_logs, LOGS_EVERY_S)
        run_dir, deadline = self._config.run_dir, time.monotonic() + START_S
        while not self._connected.wait(0.02):
            error = self._errors.get(_FILES)
            with self._starting:
                can_go_on = not self._restoring and has_checkpoints(run_dir) and (run_dir / EVENTS).exists()
                if error and not (can_go_on and isinstance(error, Unavailable)):
                    raise error
                if can_go_on and (error or time.monotonic() > deadline):
                    self._started = True
                    self._tell(f"Training goes on while the backup is not yet reached. {error or ''}".strip())
                    break
        self._started = True
        self._write_status()

    def finish(self, patience_s: float) -> None:
        """Waits until the backup is whole. Raises the last error after `patience_s` of nothing but failures."""
        self._finishing.set()
        self._wake.set()
        deadline = time.monotonic() + patience_s
        while not self._whole.wait(0.02):
            if (error := self.fatal or self._errors.get(_FILES)) is None:
                deadline = time.monotonic() + patience_s
            elif not isinstance(error, Unavailable) or time.monotonic() > deadline:
                raise error

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        if self._claimed and isinstance(self._errors.get(_FILES), Unavailable):
            self._claim.let_expire()
        elif self._claimed:
            self._bucket.retry_s = 0
            with contextlib.suppress(RunError, UserError):
                if self._connected.is_set() or self._restoring:
                    self._claim.release()
                else:  # a refusal must not cost a writer that was merely cut off its claim
                    self._claim.withdraw()

    def _spawn(self, target: Callable[..., None], *arguments: object) -> None:
        threading.Thread(target=target, args=arguments, name="backup", daemon=True).start()

    def _repeat(self, thread: str, action: Callable[[], object], every_s: float) -> None:
        while not self._closed.wait(every_s) and not self.fatal:
            with self._outcome_noted(thread):
                action()

    def _beat(self) -> None:
        if self._claimed:
            self._claim.check()
            self._claim.renew(problem=self._problem)

    def _send_logs(self) -> None:
        if self._connected.is_set():
            self._commit({})

    def _send_files(self) -> None:
        while not (self._closed.is_set() or self._whole.is_set() or self.fatal):
            finishing, busy, whole = self._finishing.is_set(), False, False
            with self._outcome_noted(_FILES):
                if not self._connected.is_set():
                    self._connect()
                busy = self._send_next(finishing) or (finishing and self._compare_with_bucket())
                if finishing and not busy:
                    self._commit({})
                    # One more snapshot frees the objects that only the previous one lists.
                    self._commit({}, force=self._previous.parts != self._current.parts)
                    whole = True
            if whole:
                self._whole.set()
            elif not busy and self._wake.wait(POLL_S):
                self._wake.clear()
        while self.fatal and self._started and not self._closed.is_set():
            with contextlib.suppress(OSError):  # again and again, since training removes it as it starts
                (self._config.run_dir / "train" / "stop").touch()
            self._closed.wait(POLL_S)

    def _connect(self) -> None:
        config, bucket = self._config, self._bucket
        present = [key for key in bucket.sizes() if store.is_ours(key)]
        is_a_backup = any(key.startswith((store.WRITERS, store.SNAPSHOTS)) for key in present)
        if present and (not is_a_backup or any(key.startswith(f"{FOLDER}/.lease/") for key in present)):
            raise UserError(f"{config.backup} holds {max(present)}, and is not a backup. Name an empty place.")
        self._claim.take()
        self._claimed = True
        snapshot, damaged = store.read_snapshot(bucket), []
        refuse_another_run(config, snapshot)
        behind = is_behind(bucket, config, snapshot)
        with self._starting:
            self._restoring = not self._started
        if self._restoring:
            damaged = restore(bucket, config, snapshot, behind, self._steps)
            self._restoring = False
        elif behind:
            raise BackupError(f"Another machine has trained further in {config.backup}. Run the same command again.")
        self._previous = store.read_snapshot(bucket, before=snapshot)
        self._current = replace(snapshot, parts={k: part for k, part in snapshot.parts.items() if k not in damaged})
        self._compare_with_bucket()
        self._connected.set()

    @contextlib.contextmanager
    def _outcome_noted(self, thread: str) -> Iterator[None]:
        """Swallows any failure, and tells the user when the backup starts or stops failing."""
        error = None
        try:
            yield
        except Exception as failure:
            error = failure
        before = self._problem
        if error is None:
            self._errors.pop(thread, None)
        else:
            self._errors[thread] = error
            if isinstance(error, BackupError) or (isinstance(error, UserError) and not self._connected.is_set()):
                self.fatal = error
        if self._started and not self._closed.is_set() and (before is None) != (self._problem is None):
            self._write_status()
            self._tell(
                f"The backup is failing, at step {self._current.step:,}. {error}"
                if error
                else "The backup works again."
            )

    @property
    def _problem(self) -> str | None:
        return next((str(error) for error in list(self._errors.values())), None)

    def _write_status(self) -> None:
        if self._connected.is_set() or not (self._config.run_dir / STATUS).exists():
            status = {"step": self._current.step, "time": self._current.time or None}
        else:
            status = read_json(self._config.run_dir / STATUS)
        with contextlib.suppress(OSError):
            write_json(self._config.run_dir / STATUS, status | {"problem": self._problem})

    def _tell(self, text: str) -> None:
        with harmless_writes():
            warn(text)
        notify.notify(self._config, text, {"event": "backup", "time": time.time(), "step": self._current.step})

    def _send_next(self, finishing: bool) -> bool:
        """Sends the part that matters most: data, inputs, the best and newest checkpoints, results, older ones."""
        config, live = self._config, []
        if self.data_is_ready:
            if self._send_if_changed(DATA, _data_records(config), ("tokenizer", "shards")):
                return True
            names = [name for entry in inputs.named(config).items() for name in inputs.names_here(*entry)]
            if self._send_if_changed(INPUTS, names):
                return True
            live = [c for c in _checkpoints().list_checkpoints(config.run_dir) if c.name not in self._damaged_here]
        lacking = [c for c in reversed(live) if CHECKPOINTS + c.name not in self._current.parts]
        if best := [c for c in lacking if c.step == live[-1].better_step]:
            return self._send_checkpoint(best[0], is_newest=False)
        if lacking and lacking[0] == live[-1]:
            return self._send_checkpoint(lacking[0], is_newest=True)
        if any(self._send_if_changed(name, _result_files(config, name)) for name in store.RESULTS):
            return True
        older = [c for c in lacking if not finishing or self._is_milestone(c.step)]
        return bool(older) and self._send_checkpoint(older[0], is_newest=False)

    def _send_if_changed(self, part: str, names: Sequence[str], with_manifests: Sequence[str] = ()) -> bool:
        """Sends the named files, and those that the manifests of the folders in `with_manifests` list."""
        config = self._config
        look = [(name, (status := local_path(config, name).stat()).st_size, status.st_mtime_ns) for name in names]
        if not names or self._seen.get(part) == look:
            return False
        self._claim.check()
        files = {name: describe(local_path(config, name)) for name in names}
        for folder in with_manifests:
            files |= {f"{folder}/{name}": entry for name, entry in listed_files(config.data_dir / folder).items()}
        self._commit({part: self._upload(part, files, lambda name: local_path(config, name))})
        self._seen[part] = look
        return True

    def _send_checkpoint(self, checkpoint: Any, is_newest: bool) -> bool:
        part = CHECKPOINTS + checkpoint.name
        self._claim.check()  # first, or a bucket that is down would have the checkpoint read again and again
        try:
            with _pinned(checkpoint.path, self._config.run_dir / FOLDER / "uploading") as folder:
                _checkpoints().Reader(_checkpoints().Checkpoint.open(folder), patience_s=1).verify()
                files = {f"{part}/{path.name}": describe(path) for path in folder.iterdir()}
                stored = self._upload(part, files, lambda name: folder / Path(name).name)
        except Exception as error:
            if not checkpoint.committed:  # it was pruned meanwhile
                return True
            if not isinstance(error, _checkpoints().Damaged):
                raise
            self._damaged_here.add(checkpoint.name)
            self._tell(f"The checkpoint {checkpoint.name} is damaged here ({error.reason}), and is not backed up.")
            return True
        self._compare_with_bucket()
        live = [CHECKPOINTS + c.name for c in _checkpoints().list_checkpoints(self._config.run_dir)]
        held = store.newest_first([part, *self._current.checkpoints])
        unwanted = [
            name for name in held[_LEAST_KEPT:] if name not in live and not self._is_milestone(store.step_of(name))
        ]
        self._commit({part: stored} | dict.fromkeys(unwanted, ()))
        if is_newest and part not in live[-2:] and not self._told_of_lag:
            self._told_of_lag = True
            self._tell("The backup is slower than the saves, so it skips to the newest. `mallam status` shows its lag.")
        return True

    def _is_milestone(self, step: int) -> bool:
        every = self._config.checkpoint.keep_every
        return step == self._config.export.step or (every is not None and step % every == 0)

    def _upload(self, part: str, files: Mapping[str, FileEntry], path_of: Callable[[str], Path]) -> list[Stored]:
        """Uploads the files that the bucket lacks, with the manifests last."""
        self._sent = {key: stored for key, stored in self._sent.items() if stored.name in files}
        held = {(s.name, s.checksum): s for s in self._current.parts.get(part, ()) if self._is_present(s)} | self._sent
        taken = self._current.objects | self._previous.objects

        def upload(name: str) -> Stored:
            entry, path = files[name], path_of(name)
            if (name, entry.checksum) in held:
                return held[name, entry.checksum]
            if self._closed.is_set() or self.fatal:
                raise RunError("The upload was cut short.")
            if part == DATA and describe(path) != entry:
                raise UserError(f"{path} is damaged, or is being rewritten. If it stays so, delete it and run again.")
            # Nothing that a snapshot lists is replaced, except results: those keep their names, and can be made again.
            key = f"{name}.{secrets.token_hex(4)}" if name in taken and part not in store.RESULTS else name
            self._bucket.upload(key, path)
            self._present[key] = entry.size
            self._sent[name, entry.checksum] = Stored(name, key, entry.size, entry.checksum)
            return self._sent[name, entry.checksum]

        manifests = store.manifests_among(files)
        return store.in_parallel(upload, sorted(files.keys() - set(manifests))) + [upload(name) for name in manifests]

    def _is_present(self, stored: Stored) -> bool:
        return self._present.get(stored.key) == stored.size

    def _commit(self, changes: Mapping[str, Sequence[Stored]], force: bool = False) -> None:
        """Writes a snapshot with these parts, an empty one for a part that goes, and with the logs as they are now."""
        with self._committing:
            parts = {**self._current.parts, **changes, LOGS: self._upload_logs()}
            parts = {name: part for name, part in parts.items() if part}
            if parts != self._current.parts or force:
                self._claim.check()
                snapshot = Snapshot(f"{store.SNAPSHOTS}{self._claim.next_name()}.json", time.time(), parts)
                # Settings count once they have been trained with: training may yet refuse them.
                has_trained = snapshot.checkpoints[:1] != self._current.checkpoints[:1] or not self._current.run
                snapshot = replace(snapshot, run=identity(self._config) if has_trained else self._current.run)
                self._bucket.upload(snapshot.key, snapshot.encoded())
                retired, self._previous, self._current = self._previous, self._current, snapshot
                self._write_status()
                for key in sorted(retired.objects - self._previous.objects - snapshot.objects - self._uploading):
                    self._bucket.delete(key)
            if changes:
                self._sent = {}

    @property
    def _uploading(self) -> set[str]:
        return {stored.key for stored in list(self._sent.values())}

    def _upload_logs(self) -> list[Stored]:
        held = {(s.name, s.offset, s.checksum): s for s in self._current.parts.get(LOGS, ()) if self._is_present(s)}
        logs = []
        for name in _log_names(self._config):
            for offset, block in _blocks(self._config.run_dir / name):
                if (stored := held.get((name, offset, checksum := store.checksum(block)))) is None:
                    key = f"{FOLDER}/logs/{Path(name).name}.{offset // _LOG_BLOCK}.{secrets.token_hex(4)}"
                    self._bucket.upload(key, block)
                    stored, self._present[key] = Stored(name, key, len(block), checksum, offset), len(block)
                logs.append(stored)
        return logs

    def _compare_with_bucket(self) -> bool:
        """Deletes what cut uploads left. Returns whether a part has lost an object, and is to be sent again."""
        with self._committing:
            self._claim.check()
            self._present = self._bucket.sizes()
            parts, seen = self._current.parts, len(self._seen)
            lost = [name for name, part in parts.items() if not all(map(self._is_present, part))]
            self._seen = {name: look for name, look in self._seen.items() if name not in lost}
            gone = {name for name in lost if name.startswith(CHECKPOINTS)}
            self._current = replace(self._current, parts={k: part for k, part in parts.items() if k not in gone})
            listed = self._previous.objects | self._current.objects | self._uploading
            # Another run's backup may lie inside this one, under a name such as finetune/.
            others = tuple(key.partition(store.WRITERS)[0] for key in self._present if f"/{store.WRITERS}" in key)
            for key in self._present.keys() - listed:
                if store.is_ours(key) and not key.startswith(others) and not self._claim.may_be_live(key):
                    self._bucket.delete(key)
            return bool(gone) or len(self._seen) < seen


@contextlib.contextmanager
def _pinned(checkpoint: Path, folder: Path) -> Iterator[Path]:
    """Hard links to the checkpoint's files, so that training can prune it during a slow upload."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        for path in [checkpoint / MANIFEST, *checkpoint.glob("*.safetensors")]:
            try:
                os.link(path, folder / path.name)
            except OSError:  # some volumes have none
                (folder / path.name).symlink_to(path)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _data_records(config: RunConfig) -> list[str]:
    """The data's files that no manifest lists. The documents' manifests hold the counts for the report and card."""
    patterns = [f"{folder}/{MANIFEST}" for folder in DATA_FOLDERS.values()]
    patterns += [f"{folder}/*/{MANIFEST}" for folder in DOCUMENT_FOLDERS.values()]
    patterns += ["tokenizer/*.json", "shards/index.json", "shards/.claims/*.json"]
    paths = {path for pattern in patterns for path in config.data_dir.glob(pattern)}
    return [*sorted(str(path.relative_to(config.data_dir)) for path in paths), store.DATA_RECORD]


def _result_files(config: RunConfig, name: str) -> list[str]:
    """A result's files, or none while it is unfinished. A tuning counts once its model is there."""
    top = config.run_dir / name
    if top.is_file():
        return [name]
    committed = top / "model" if name == "finetune" else top
    if not (committed / MANIFEST).exists() or any(map(seems_held, (top, top / "train", committed))):
        return []
    older = [checkpoint.path for checkpoint in _checkpoints().list_checkpoints(top)[:-1]]
    names = []
    for folder, inner, files in os.walk(top):
        unwanted = (".", "attempts", "logs", "wandb")
        inner[:] = [each for each in inner if not each.startswith(unwanted) and Path(folder, each) not in older]
        names += [
            str(Path(folder, file).relative_to(config.run_dir)) for file in files if not file.endswith(".partial")
        ]
    return sorted(names)


def _log_names(config: RunConfig) -> list[str]:
    """The logs and small records of training. The events come last, so they know every attempt in the others."""
    paths = (path for pattern in ("*.jsonl", "*.json", "*.txt") for path in (config.run_dir / "train").glob(pattern))
    names = (f"train/{path.name}" for path in paths if not path.name.startswith("profile-"))
    return sorted(names, key=lambda name: (name == EVENTS, name))


def _blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """The file by offset, in blocks. A log's blocks hold whole lines, since its last may be torn and cut off later."""
    with path.open("rb") as file:
        offset = 0
        while block := file.read(_LOG_BLOCK) + file.readline():
            if is_torn := path.suffix == ".jsonl" and not block.endswith(b"\n"):
                block = block[: block.rfind(b"\n") + 1]
            if block:
                yield offset, block
            if is_torn:
                return
            offset += len(block)
