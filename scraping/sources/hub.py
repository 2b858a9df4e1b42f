"""Streams Hub and local datasets through `datasets`, with filters and caps."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from mallam.buckets import Unavailable
from mallam.config.sources import Source
from mallam.errors import RunError, UserError, nearest_hint
from mallam.readers import BadRow, Entry, InputFile, Rows
from mallam.readers.block import EntryBlock
from mallam.readers.cutting import check_fields
from mallam.readers.files import ROW_FORMATS
from mallam.readers.rows import to_document
from mallam.retry import retry

from ..extract.documents import Row
from .batch import Batch, as_tables

_BATCH_BYTES = 16 << 20
_BATCH_ROWS = 50_000
_BUILDERS = {suffix: name.removesuffix("l") for suffix, name in ROW_FORMATS.items()} | {
    ".txt": "text",
    ".arrow": "arrow",
}
_RETRY_SECONDS = 600  # the Hub counts requests in windows of five minutes


def _read(block: EntryBlock, left_out: list[Row]) -> Rows:
    rows, drops = block.read(), as_tables(block.source, (row | {"text": ""} for row in left_out)).skipped
    return Rows(rows.documents, pa.concat_tables([rows.skipped, drops]))


class _Caps:
    """The bytes of text taken under each cap. A value is full once one of its rows did not fit."""

    def __init__(self, source: Source, bookmark: Mapping[str, Any]) -> None:
        self._source = source
        self.taken = Counter[str](bookmark.get("taken", {}))
        self.full = set[str](bookmark.get("full", ()))

    def admit(self, record: Mapping[str, Any], folder: str, size: int) -> bool:
        source = self._source
        key = _plain(record[source.cap_by]) if source.cap_by else folder
        if source.cap and self.taken[key] + size > source.cap:
            self.full.add(key)
        if key not in self.full:
            self.taken[key] += size
        return key not in self.full

    def nothing_more_fits(self, folder: str) -> bool:
        if not (column := self._source.cap_by):
            return folder in self.full
        return column in self._source.where and self.full.issuperset(map(_plain, self._source.where[column]))


def _plain(value: Any) -> str:
    """So that 1 equals "1", and true equals "true", however YAML and the dataset typed them."""
    return value if isinstance(value, str) else json.dumps(value, default=str).removesuffix(".0")


def dataset_batches(name: str, source: Source, bookmark: Mapping[str, Any]) -> Iterator[Batch]:
    """Yields the batches after a bookmark. When the Hub is busy or down, it goes on from the last one it yielded."""
    stream: Iterator[Batch] | None = None

    def next_batch() -> Batch | None:
        nonlocal stream
        current, stream = stream or _streamed(name, source, bookmark), None  # an error ends a generator
        batch, stream = next(current, None), current
        return batch

    with _explained(source):
        while batch := retry(next_batch, on=_is_transient, timeout_s=_RETRY_SECONDS, first_pause_s=1, max_pause_s=60):
            bookmark = batch.bookmark
            yield batch


def _streamed(name: str, source: Source, bookmark: Mapping[str, Any]) -> Iterator[Batch]:
    caps, is_first = _Caps(source, bookmark), not bookmark
    for index, folder in enumerate(source.folders or ("",)):
        if index < bookmark.get("folder", 0):
            continue
        resumed = bookmark if index == bookmark.get("folder") else {}
        stream = _open(source, folder)
        if resumed.get("state"):
            stream.load_state_dict(resumed["state"])
        rows = enumerate(stream, resumed.get("row", 0) + 1)
        ended = False
        while not ended:
            entries, left_out, size, row = _take(rows, source, folder, caps)
            ended = row is None
            place = {"folder": index + 1} if ended else {"folder": index, "row": row, "state": stream.state_dict()}
            mark = {**place, "taken": dict(caps.taken), "full": sorted(caps.full)}
            if is_first:
                check_fields(source, entries)
            is_first = False
            yield Batch(partial(_read, EntryBlock(name, source, size, tuple(entries)), left_out), size, mark)


def _take(
    rows: Iterator[tuple[int, Any]], source: Source, folder: str, caps: _Caps
) -> tuple[list[Entry], list[Row], int, int | None]:
    """One batch's rows, its drops, its bytes and its last row's number, which is None when no more follow."""
    entries, left_out, total = list[Entry](), list[Row](), 0
    prefix = "/".join(filter(None, [Path(source.dataset or "").name, folder]))
    for number, record in rows:
        entry = Entry(f"{prefix}, row {number}", f"{prefix}:{number}", record)
        if mismatch := _mismatch(record, source):
            left_out.append({"id": entry.default_id, "reason": "filtered", "detail": mismatch})
        elif caps.admit(record, folder, size := _text_bytes(record, source)):
            entries.append(entry)
            total += size
        else:
            left_out.append(
                {"id": entry.default_id, "reason": "over_cap", "detail": f"the cap is {source.cap:,} bytes"}
            )
        if caps.nothing_more_fits(folder):
            break
        if total >= _BATCH_BYTES or len(entries) + len(left_out) >= _BATCH_ROWS:
            return entries, left_out, total, number
    return entries, left_out, total, None


def _mismatch(record: Mapping[str, Any], source: Source) -> str | None:
    for column in filter(None, [*source.where, source.cap_by]):
        if column not in record:
            raise UserError(f"{source.dataset} has no column '{column}'. {nearest_hint(column, record)}")
    for column, allowed in source.where.items():
        if _plain(record[column]) not in map(_plain, allowed):
            return f"{column} is {_plain(record[column])[:80]}"
    return None


def _text_bytes(record: Any, source: Source) -> int:
    try:
        return len((to_document(record, source, with_meta=False)["text"] or "").encode())
    except BadRow:  # the worker names it, or counts it
        return 0


def _open(source: Source, folder: str) -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports even a local file's loading to a server
    datasets.disable_progress_bars()
    name = str(source.dataset)
    local = source.dataset if isinstance(source.dataset, Path) else None
    if local and any((local / marker).exists() for marker in ("state.json", "dataset_dict.json")):
        saved = datasets.load_from_disk(name)
        return (saved[source.split] if isinstance(saved, dict) else saved).to_iterable_dataset()
    if source.files or (local and local.is_file()):
        # Naming the files also opens a dataset whose loading script `datasets` no longer runs.
        root = name if local else f"hf://datasets/{name}{f'@{source.revision}' if source.revision else ''}"
        patterns = ["/".join(filter(None, [root, folder, pattern])) for pattern in source.files or ("",)]
        suffix = InputFile(Path(patterns[0]), "").suffix
        if suffix not in _BUILDERS:
            raise UserError(f"{patterns[0]}: end the name with one of {', '.join(_BUILDERS)}, to tell its format.")
        options = {"sep": "\t"} if suffix == ".tsv" else {}
        return datasets.load_dataset(_BUILDERS[suffix], data_files=patterns, split="train", streaming=True, **options)
    return datasets.load_dataset(
        name, source.subset, data_dir=folder or None, split=source.split, revision=source.revision, streaming=True
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _is_transient(error: Exception) -> bool:
    """The libraries wrap a 429 or a 5xx in errors that say "not found", so the HTTP status decides."""
    statuses = (getattr(getattr(cause, "response", None), "status_code", None) for cause in _causes(error))
    if status := next(filter(None, statuses), None):
        return status in (408, 429) or status >= 500
    return any(isinstance(cause, ConnectionResetError | TimeoutError) for cause in _causes(error))


@contextlib.contextmanager
def _explained(source: Source) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        is_offline = any(type(cause).__name__ == "LocalEntryNotFoundError" for cause in _causes(error))
        is_wrong = isinstance(error, FileNotFoundError | ValueError | KeyError | TypeError)
        if is_wrong and not (is_offline or _is_transient(error)):
            raise UserError(
                f"Cannot read the dataset {source.dataset}: {error}. Check its name, `subset`, `split` and `folders`; "
                "a gated dataset needs HF_TOKEN, and a local path can start with ./ to keep it from the Hub."
            ) from error
        raise (Unavailable if _is_transient(error) else RunError)(
            f"Streaming {source.dataset} failed: {error}. Run the same command to go on from the last finished part."
        ) from error
