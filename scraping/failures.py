"""Lets each source fail by itself, and reports the failures together once the others have finished."""

import contextlib
import sqlite3
from collections.abc import Iterator

from mallam.buckets import Unavailable
from mallam.console import warn
from mallam.errors import RunError, UserError
from mallam.files import storage_problem
from mallam.ledger import Ledger

_NETWORK_REASONS = ("timeout", "connection_failed", "robots_unreachable", "host_closed", "http_429", "http_5")


def require_documents(ledger: Ledger, example: str | None) -> None:
    """Raise unless the source gave a document. `example` describes one of its drops."""
    if ledger.kept:
        return
    if not ledger.dropped:
        raise UserError("it gave no documents: nothing was found in it. Check its entry, or remove it.")
    counts = ", ".join(f"{count:,} {reason}" for reason, count in ledger.dropped.items())
    problem = f"it gave no documents ({counts}), such as {example}."
    if any(reason.startswith(_NETWORK_REASONS) for reason in ledger.dropped):
        raise RunError(f"{problem} Run the same command when the site answers.")
    raise UserError(f"{problem} Check its entry, or remove it.")


def _explained(error: Exception) -> Exception:
    if isinstance(error, sqlite3.OperationalError):
        return RunError(
            f"its index of addresses failed ({error}). Free some space here and in the temporary folder, or set "
            "SQLITE_TMPDIR, and run the same command: what was fetched is kept."
        )
    return RunError(storage_problem(error) or str(error)) if isinstance(error, OSError) else error


class Failures:
    def __init__(self, sources: int) -> None:
        self._errors: dict[str, Exception] = {}
        self._alone = sources == 1

    @contextlib.contextmanager
    def of(self, name: str) -> Iterator[None]:
        try:
            yield
        except (UserError, RunError, OSError, sqlite3.OperationalError) as error:
            self._errors.setdefault(name, _explained(error))
            if not self._alone:
                warn(f"Source {name} failed. The others go on, and the cause follows at the end.")

    def report(self) -> None:
        if self._errors:
            message = "\n".join(f"source {name}: {error}" for name, error in self._errors.items())
            for kind in (UserError, Unavailable):  # each has an exit status of its own
                if all(isinstance(error, kind) for error in self._errors.values()):
                    raise kind(message)
            raise RunError(message)
