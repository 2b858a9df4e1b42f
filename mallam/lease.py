"""One writer for a folder, across hosts, with nothing but files.

Attempt K is claimed by creating `.lease/K` exclusively. Its holder rewrites that file every few seconds.
A newcomer watches the file with its own clock, so the hosts' clocks need not agree.
"""

import contextlib
import json
import os
import socket
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from .console import warn
from .errors import RunError, UserError

EXPIRY_SECONDS = 20.0
_BEATS_PER_EXPIRY = 10


class LeaseLost(RunError):
    """A later attempt has taken over: this one may neither commit nor delete."""


@dataclass(frozen=True)
class Fence:
    """An attempt's right to write. It can be sent to workers on other hosts."""

    folder: Path
    attempt: int

    def check(self) -> None:
        # NFS remembers a file's absence for up to 60 s, until its folder is listed. SMB caches listings instead.
        if latest_attempt(self.folder) > self.attempt or _read(_claim(self.folder, self.attempt + 1)) is not None:
            raise LeaseLost(f"A newer attempt took over {self.folder}, so attempt {self.attempt} stops here.")


def _claim(folder: Path, attempt: int) -> Path:
    return folder / ".lease" / str(attempt)


def _read(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except ValueError:
        return {}


def latest_attempt(folder: Path) -> int:
    try:
        return max((int(name) for name in os.listdir(folder / ".lease") if name.isdigit()), default=0)
    except FileNotFoundError:
        return 0


def _process_space() -> str:
    """Equal for two processes only if each can see the other's id."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def this_process() -> dict[str, Any]:
    """What a holder's record says of it."""
    return {"host": socket.gethostname(), "pid": os.getpid(), "space": _process_space()}


def is_over(record: dict[str, Any]) -> bool:
    if record.get("released"):
        return True
    if not record.get("space") or record["space"] != _process_space():
        return False
    try:
        state = Path(f"/proc/{record['pid']}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return True
    return state == "Z"


def seems_held(folder: Path) -> bool:
    """Whether a writer is at work, judged at once. It trusts the clocks, so it is for display only."""
    record = _read(_claim(folder, latest_attempt(folder)))
    return bool(record and not is_over(record) and time.time() - record["time"] < 2 * EXPIRY_SECONDS)


class Lease:
    """Held for a `with` block. Refuses while another holder lives, and waits out a dead one."""

    def __init__(self, folder: Path, expiry_seconds: float = EXPIRY_SECONDS, after_attempt: int = 0) -> None:
        """Attempts are numbered above `after_attempt`, for a copied folder that lost its `.lease`."""
        self.folder = folder
        self.attempt = 0
        self._floor = after_attempt
        self._expiry = expiry_seconds
        self._ended = threading.Event()
        self._writing = threading.Lock()

    @property
    def fence(self) -> Fence:
        return Fence(self.folder, self.attempt)

    def check(self) -> None:
        self.fence.check()

    def __enter__(self) -> Self:
        (self.folder / ".lease").mkdir(parents=True, exist_ok=True)
        previous = latest_attempt(self.folder)
        self._wait_for_expiry(previous)
        while not self._take(previous + 1):
            previous += 1
            self._wait_for_expiry(previous)
        while self.attempt <= self._floor:
            self.advance()
        threading.Thread(target=self._keep_alive, name="lease", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._beat()

    def advance(self) -> Fence:
        """Begins the next attempt, which shuts out every worker of the present one."""
        self.check()
        if not self._take(self.attempt + 1):
            self.check()
        return self.fence

    def _take(self, attempt: int) -> bool:
        try:
            _claim(self.folder, attempt).touch(exist_ok=False)
        except FileExistsError:
            return False
        self.attempt = attempt
        self._beat()
        return True

    def _wait_for_expiry(self, attempt: int) -> None:
        path = _claim(self.folder, attempt)
        first = record = _read(path)
        started, told = time.monotonic(), False
        while record is not None and not is_over(record):
            if record and record != first:
                raise UserError(
                    f"{self.folder} is being written by process {record['pid']} on {record['host']}. "
                    "Wait for it to finish, or stop it."
                )
            waited = time.monotonic() - started
            if waited > self._expiry:
                return
            if waited > self._expiry / 4 and not told:
                warn(f"Waiting up to {self._expiry:.0f} s for the last writer of {self.folder} to expire.")
                told = True
            time.sleep(self._expiry / 200)
            record = _read(path)

    def _keep_alive(self) -> None:
        while not self._ended.wait(self._expiry / _BEATS_PER_EXPIRY):
            self._beat()

    def _beat(self) -> None:
        holder = this_process()
        # Written in place at one length: a full disk cannot silence a holder.
        with (
            self._writing,
            contextlib.suppress(OSError),
            _claim(self.folder, self.attempt).open("r+") as file,
        ):
            record = {**holder, "time": time.time(), "released": self._ended.is_set()}
            file.write(json.dumps(record).ljust(512))
