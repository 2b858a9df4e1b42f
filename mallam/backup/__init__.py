"""A run's second home, in a bucket or another folder, and the command that runs when the run has ended.

`session` wraps the stages: it restores what the run folder lacks, uploads in the background, and finishes uploading.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import notify
from ..buckets import Unavailable
from ..config import RunConfig
from ..console import harmless_writes, say, warn
from ..errors import RunError, UserError
from ..files import digest_of, write_text
from ..lease import Lease, LeaseLost, seems_held
from ..manifest import MANIFEST
from ..retry import wait_until
from ..runlog import EXIT_STATUS
from .restore import forget_restored_data as forget_restored_data
from .restore import has_restored_data as has_restored_data
from .restore import record_data
from .store import FOLDER, BackupError
from .upload import STATUS, Uploader
from .viewing import View as View
from .viewing import view as view

FINAL_PATIENCE_S = 600.0  # of a bucket that is down, when the run has ended for good
_ENDINGS = {EXIT_STATUS["budget"]: "budget", EXIT_STATUS["gave_up"]: "gave_up"}
_uploaders: dict[Path, Uploader] = {}


class LateUserError(UserError):
    """A mistake that showed only after training, when nobody may be watching. The run has ended for good."""


@contextlib.contextmanager
def session(config: RunConfig, steps: Sequence[int | None] = (), beside_training: bool = False) -> Iterator[None]:
    """Backs the run up for the length of the block. `steps` name checkpoints that the block needs.

    With `beside_training`, a command that is already backing this folder up is left to it, and not refused.
    """
    folder = config.run_dir / FOLDER
    if not config.backup or config.run_dir in _uploaders or (beside_training and seems_held(folder)):
        yield
    elif not _is_first_rank():
        with _beside_first_rank(config):
            yield
    else:
        uploader = Uploader(config, [step for step in (*steps, config.export.step) if step])
        with Lease(folder), _sigterm_as_exit(), contextlib.ExitStack() as stack:
            stack.callback(notify.flush)
            stack.callback(uploader.close)
            uploader.start()
            _uploaders[config.run_dir] = uploader
            stack.callback(_uploaders.pop, config.run_dir)
            stack.push(lambda _, error, __: _finish(config, uploader, error))
            yield


def data_is_ready(config: RunConfig) -> None:
    """Called once the data stages are known to be up to date."""
    if (uploader := _uploaders.get(config.run_dir)) is None:
        return
    if uploader.fatal:
        raise uploader.fatal
    record_data(config)
    uploader.data_is_ready = True


@contextlib.contextmanager
def _sigterm_as_exit() -> Iterator[None]:
    """So that an eviction outside training, which has a handler of its own, still leaves time to upload."""
    is_unhandled = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if ours := is_unhandled and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(EXIT_STATUS["interrupted"]))
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


@contextlib.contextmanager
def _beside_first_rank(config: RunConfig) -> Iterator[None]:
    """Waits for rank 0's restore, and for its last upload: torchrun and srun end it soon after another rank exits."""

    def wait_for_upload() -> None:
        while seems_held(config.run_dir / FOLDER):
            time.sleep(0.2)

    while not wait_until((config.run_dir / STATUS).exists, 120, every_s=0.5):
        if not seems_held(config.run_dir / FOLDER):
            raise Unavailable(f"Rank 0 has not opened the backup {config.backup}. Its own output says why.")
    try:
        yield
    except SystemExit as pause:
        if pause.__cause__ is None:  # after a failure, the other ranks learn of it by this one's exit
            wait_for_upload()
        raise
    wait_for_upload()


def _outcome(error: BaseException | None) -> str | None:
    """done, budget or gave_up; None if the run has not ended for good."""
    if error is None:
        return "done"
    if isinstance(error, SystemExit):
        return _ENDINGS.get(error.code) if isinstance(error.code, int) else None
    if isinstance(error, LateUserError):
        return "gave_up"
    if isinstance(error, UserError | BackupError | LeaseLost) or not isinstance(error, Exception):
        return None
    return _ENDINGS.get(getattr(error, "exit_status", EXIT_STATUS["gave_up"]))


def _finish(config: RunConfig, uploader: Uploader, error: BaseException | None) -> None:
    if isinstance(error, KeyboardInterrupt):
        return
    with harmless_writes():
        say(f"Finishing the backup to {config.backup}. Ctrl-C leaves the rest to the next run.")
    try:
        uploader.finish(FINAL_PATIENCE_S if _outcome(error) else 0)
    except SystemExit as eviction:  # a second SIGTERM ends this too
        if not isinstance(error, SystemExit) or _outcome(error):
            _finish(config, uploader, eviction)
        raise
    except Exception as failure:
        message = f"The backup is not whole; the same command completes it. {failure}"
        if failure is uploader.fatal:
            raise BackupError(str(failure)) from None
        if _outcome(error):
            message = f"{error}\n{message}" if isinstance(error, Exception) else message
            notify.notify(config, message, {"event": "backup", "time": time.time()})
            raise (Unavailable if isinstance(failure, Unavailable) else BackupError)(message) from failure
        with harmless_writes():
            warn(message)


@contextlib.contextmanager
def ending(config: RunConfig) -> Iterator[None]:
    """Runs `on_end` if the block ends the run for good. It goes around `session`, which fails unless it is whole."""
    try:
        yield
    except BaseException as error:
        if config.on_end and isinstance(error, LateUserError):
            _notify_now(config, f"The run failed after training. {error}")
        if outcome := _outcome(error):
            _run_on_end(config, outcome, error)
        elif config.on_end and isinstance(error, UserError | BackupError):
            _notify_now(config, f"The run failed, and on_end was not run. {error}")
        raise
    _run_on_end(config, "done", None)


def _run_on_end(config: RunConfig, outcome: str, error: BaseException | None) -> None:
    """Once for an ending, or a machine that is booted to look at its results would power off again."""
    if not config.on_end or not _is_first_rank():
        return
    mark = config.run_dir / FOLDER / "ended"
    saves = sorted(path.parent.name for path in config.run_dir.glob(f"train/checkpoints/*/{MANIFEST}"))
    state = digest_of([outcome, saves, config.model_dump(mode="json")])
    may_differ_next_time = outcome == "gave_up" and not isinstance(error, LateUserError)
    if not may_differ_next_time and mark.exists() and mark.read_text() == state:
        say("on_end has already been run for this ending.")
        return
    with harmless_writes():
        if outcome == "gave_up":  # the command may end this process before the error is printed
            warn(f"The run has given up: {error}")
        say(f"Running on_end: {config.on_end}")
    with contextlib.suppress(OSError):  # a full disk must not keep the bill running
        write_text(mark, state)  # before, since the command may not return
    variables = {"MALLAM_OUTCOME": outcome, "MALLAM_RUN_DIR": str(config.run_dir)}
    if (status := subprocess.run(config.on_end, shell=True, env=os.environ | variables).returncode) > 0:
        mark.unlink(missing_ok=True)
        message = f"on_end failed with status {status}, so the machine may still be running: {config.on_end}"
        _notify_now(config, message)
        raise RunError(message) from error


def _notify_now(config: RunConfig, message: str) -> None:
    notify.notify(config, message, {"event": "on_end"})
    notify.flush()
