"""The runner of the data stages.

A stage is pieces in (`inputs.py`), a function, and a sink (`sinks.py`). A run chooses an earlier stage's parts and a
folder; a command that stands alone chooses a user's files and --out. The runner does the rest for both: it holds the
lease, skips what is up to date or finished, spreads the pieces over the workers, shows progress and commits.
"""

import contextlib
import pickle
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from .allocator import return_freed_memory
from .console import Progress
from .executor import Executor
from .files import atomic_file, digest_of
from .lease import Lease
from .ledger import Ledger
from .manifest import Fingerprint, Format
from .output import Output, Part

_SAVED = ".passes"

Store = Callable[[Any, int, Path], Any]
"""In a worker, turns a function's result, the piece's number and the scratch folder into what `add` takes."""


class Sized(Protocol):
    @property
    def size(self) -> int: ...


class SourceOutput(Protocol):
    """The unfinished output of one source."""

    scratch: Path
    parts: dict[str, Part]
    """By the piece's number: those that are finished, by this attempt or an earlier one."""

    def add(self, key: str, part: Any) -> None: ...


class Sink:
    """A folder with a subfolder for each source. Subclasses say how results are stored and committed."""

    def __init__(self, folder: Path, format: Format) -> None:
        self.folder, self.format = folder, format
        self.leased = folder
        """The folder whose lease keeps other writers out."""
        self.store: Store = _as_it_is
        """Called in the worker with each result of `Runner.write`, to turn it into a part's files."""

    def open(self, source: str, fingerprint: Fingerprint, lease: Lease) -> SourceOutput | None:
        """Returns None if the source's committed output is up to date."""
        return Output(self.folder / source, self.format, fingerprint, lease)

    def commit_source(self, output: Any, details: Mapping[str, Any]) -> None:
        output.commit(details)

    def commit(self, lease: Lease, sources: list[str], fingerprint: Fingerprint) -> None:
        """Publishes the whole, where that takes more than committing each source."""

    def close(self, error: BaseException | None) -> None:
        """Ends the attempt. Finished parts stay for the next one."""


def _as_it_is(result: Any, number: int, scratch: Path) -> Any:
    return result


class Job(NamedTuple):
    """Applies `function` to each piece of a source, in the workers."""

    source: str
    function: Callable[[Any], Any]
    pieces: Iterable[Sized]
    first: int = 0
    """The number of the first piece, for a source that skips its finished pieces itself."""
    key: str = ""
    """A digest of all that decides the results. With one, `map` saves them so that a killed pass resumes."""


class Runner:
    """One attempt at a stage, for a `with` block. The workers start only when there is work for them."""

    def __init__(self, sink: Sink, executor: AbstractContextManager[Executor]) -> None:
        self._sink, self._unopened_executor = sink, executor
        self._stack = contextlib.ExitStack()
        self.outputs: dict[str, Any] = {}
        """The opened sources that are not up to date."""

    def __enter__(self) -> Self:
        self.lease = self._stack.enter_context(Lease(self._sink.leased))
        self._stack.push(lambda _, error, __: self._sink.close(error))
        self._scratches = self.lease.folder / ".scratch"
        shutil.rmtree(self._scratches, ignore_errors=True)
        self._stack.callback(self._remove_scratch)
        self._workers = self._stack.enter_context(contextlib.ExitStack())
        return self

    def __exit__(self, *failure: Any) -> None:
        if failure[0] is None:
            shutil.rmtree(self.lease.folder / _SAVED, ignore_errors=True)
        self._stack.__exit__(*failure)
        return_freed_memory()

    @cached_property
    def executor(self) -> Executor:
        return self._workers.enter_context(self._unopened_executor)

    def stop_workers(self) -> None:
        """Frees their memory, for a stage that does the rest of its work in this process."""
        self._workers.close()

    @cached_property
    def scratch(self) -> Path:
        """For working files that the workers share. It is deleted at the end."""
        (folder := self._scratches / str(self.lease.attempt)).mkdir(parents=True)
        return folder

    def open(self, source: str, fingerprint: Fingerprint) -> bool:
        """Returns whether the source must be written, and if so picks up the pieces that are finished."""
        if (output := self._sink.open(source, fingerprint, self.lease)) is not None:
            self.outputs[source] = output
        return output is not None

    def map(self, label: str, jobs: Iterable[Job], total: int | None) -> Iterator[tuple[str, Any]]:
        """A pass that gives the sink nothing: yields each piece's source and result, in order."""
        running = deque[tuple[str, int]]()

        def tasks() -> Iterator[_Pass]:
            for job in jobs:
                for number, piece in enumerate(job.pieces):
                    running.append((job.source, piece.size))
                    saved = self.lease.folder / _SAVED / digest_of([job.key, job.source, number]) if job.key else None
                    yield job.function, piece, saved

        with Progress(label, total) as progress:
            for result in self.executor.map(_apply, tasks()):
                source, size = running.popleft()
                progress.advance(size)
                yield source, result

    def write(self, label: str, jobs: Iterable[Job], total: int | None) -> None:
        """Gives the sink the result of each piece that it lacks, in order. The sources share the workers."""
        running = deque[tuple[SourceOutput, int, int]]()

        def missing() -> Iterator[_Task]:
            for job in jobs:
                output = self.outputs[job.source]
                for number, piece in enumerate(job.pieces, job.first):
                    if str(number) in output.parts:
                        progress.skip(piece.size)
                    else:
                        running.append((output, number, piece.size))
                        yield _Task(job.function, piece, self._sink.store, number, output.scratch)

        with Progress(label, total) as progress:
            for part in self.executor.map(_work, missing()):
                output, number, size = running.popleft()
                output.add(str(number), part)
                progress.advance(size)

    def details(self, source: str) -> list[Mapping[str, Any]]:
        """What the function recorded for each finished piece, in order."""
        parts = self.outputs[source].parts
        return [parts[key].details for key in sorted(parts, key=int)]

    def ledger(self, source: str) -> Ledger:
        return Ledger.total(Ledger(**details["ledger"]) for details in self.details(source))

    def commit_source(self, source: str, details: Mapping[str, Any] | None = None) -> None:
        self._sink.commit_source(self.outputs[source], details or {})

    def commit(self, sources: Iterable[str], fingerprint: Fingerprint | None = None) -> None:
        """Publishes the stage's output as these sources, each of which is committed or was up to date."""
        self._sink.commit(self.lease, list(sources), fingerprint or Fingerprint())

    def _remove_scratch(self) -> None:
        shutil.rmtree(self._scratches / str(self.lease.attempt), ignore_errors=True)
        with contextlib.suppress(OSError):  # absent, or in use by a later attempt
            self._scratches.rmdir()


class _Task(NamedTuple):
    function: Callable[[Any], Any]
    piece: Sized
    store: Store
    number: int
    scratch: Path


_Pass = tuple[Callable[[Any], Any], Sized, Path | None]


def _apply(task: _Pass) -> Any:
    function, piece, saved = task
    if saved and saved.exists():
        return pickle.loads(saved.read_bytes())
    result = function(piece)
    if saved:
        with atomic_file(saved) as file:
            pickle.dump(result, file)
    return result


def _work(task: _Task) -> Any:
    return task.store(task.function(task.piece), task.number, task.scratch)
