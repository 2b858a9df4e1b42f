"""Lets `status` and `report` see a run through its backup, from any machine. It writes nothing there."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..buckets import Bucket, open_bucket
from ..config import RunConfig
from ..errors import RunError, UserError
from ..files import cache_folder, digest_of, read_json
from ..folders import DOCUMENT_FOLDERS
from ..lease import seems_held
from ..manifest import MANIFEST, PRUNED, mark_pruned
from ..retry import retry
from . import store
from .restore import is_ahead, refuse_another_name
from .store import FOLDER, BackupError, Stored
from .upload import STATUS

RETRY_S = 5.0
_VIEWED = (MANIFEST, "comparison.json")


@dataclass(frozen=True)
class View:
    """A run as `status` and `report` see it: its own folder, or the small files of its backup."""

    config: RunConfig
    backup: dict[str, Any] | None = None
    """url, the step and time that the backup holds, and its problem, if any."""
    parts: frozenset[str] = field(default_factory=frozenset)
    """What the backup holds, if the view is of the backup."""
    running: bool = False


def view(config: RunConfig) -> View:
    """The run folder if it is at least as far as the backup, or else a copy of the backup's logs and manifests."""
    if not config.backup:
        return View(config)
    status = config.run_dir / STATUS
    noted = {"url": str(config.backup), "step": 0, "time": None, "problem": None}
    noted |= read_json(status) if status.exists() else {}
    if seems_held(config.run_dir / FOLDER):
        return View(config, noted)
    try:  # the writer may retire a snapshot's logs while they are read
        return retry(lambda: _view_of_backup(config), on=BackupError, timeout_s=RETRY_S, first_pause_s=0.5)
    except (RunError, UserError) as error:
        if not (config.run_dir / store.EVENTS).exists():
            raise
        return View(config, noted | {"problem": str(error)})


def _view_of_backup(config: RunConfig) -> View:
    bucket = open_bucket(str(config.backup))
    bucket.retry_s = RETRY_S
    snapshot, (_, writer) = store.read_snapshot(bucket), store.newest_writer(bucket)
    refuse_another_name(config, snapshot)
    backup = {"url": bucket.url, "step": snapshot.step, "time": snapshot.time or None, "problem": writer.get("problem")}
    if is_ahead(config, snapshot):
        return View(config, backup)
    cache = cache_folder("backups") / digest_of(bucket.url)
    copy = config.model_copy(update=dict.fromkeys(("run_dir", "data_dir"), cache / config.run_dir.name))
    small = [stored for stored in snapshot.parts.get(store.DATA, ()) if stored.name.endswith(_VIEWED)]
    _replace_copy(bucket, copy, [*small, *snapshot.parts.get("eval", ()), *snapshot.parts.get(store.LOGS, ())])
    running = not writer.get("released") and time.time() - writer.get("time", 0) < 2 * store.EXPIRY_S
    return View(copy, backup, frozenset(snapshot.parts), running)


def _replace_copy(bucket: Bucket, config: RunConfig, files: Sequence[Stored]) -> None:
    """Makes a folder in our own cache hold these files and no others."""
    store.fetch(bucket, config, files)
    for folder in DOCUMENT_FOLDERS.values():
        if (config.data_dir / folder / MANIFEST).exists():
            mark_pruned(config.data_dir / folder)
    wanted = {store.local_path(config, stored.name) for stored in files}
    for path in config.run_dir.rglob("[!.]*"):
        if path.is_file() and path not in wanted and path.name != PRUNED:
            path.unlink(missing_ok=True)
