"""The --out file of a stage that works alone: JSONL or Parquet, with the input's other fields back in place."""

import contextlib
import gzip
import itertools
import json
import tempfile
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from .column_types import Shape, arrow_type, widened
from .documents import SCHEMA
from .errors import UserError
from .files import atomic_file, remove_partials

_SUFFIXES = (".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet", ".ndjson", ".ndjson.gz", ".ndjson.zst")
_OPTIONAL = ("url", "lang", "messages", "quality")


def _suffix(out: Path) -> str:
    for suffix in _SUFFIXES:
        if out.name.lower().endswith(suffix):
            return out.name[-len(suffix) :]
    raise UserError(f"--out {out}: end the name with .jsonl, .jsonl.gz, .jsonl.zst or .parquet.")


def beside(out: Path, label: str) -> Path:
    """kept.dropped.jsonl for kept.jsonl and "dropped"."""
    suffix = _suffix(out)
    return out.with_name(f"{out.name.removesuffix(suffix)}.{label}{suffix}")


def check_out(out: Path, inputs: Iterable[Path], labels: Iterable[str] = ("dropped",)) -> None:
    """Refuses, before any work, a name that is no known format or that would overwrite an input."""
    written = {path.resolve() for path in (out, *(beside(out, label) for label in labels))}
    if (clash := next((path for path in inputs if path.resolve() in written), None)) is not None:
        raise UserError(f"--out {out} would overwrite the input {clash}. Choose another name or folder.")
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file.")


def json_lines(table: pa.Table) -> bytes:
    """Null columns are left out. An input's own `id` and `source` keep their values and types."""
    names = [name for name in table.column_names if table[name].null_count < len(table)]
    lines = bytearray()  # a list would keep the 4 kB that orjson allocates for each row
    rows = zip(*(table[name].to_pylist() for name in names), strict=True)
    if "meta" not in names and not any(table[name].null_count for name in names):  # three times as fast
        for row in map(dict, map(zip, itertools.repeat(names), rows)):
            lines += orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
        return bytes(lines)
    for values in rows:
        row = {name: value for name, value in zip(names, values, strict=True) if value is not None}
        if meta := row.pop("meta", None):
            for name, value in json.loads(meta).items():
                row[name if name in ("id", "source") else _free_name(name, row)] = value
        try:
            lines += orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
        except orjson.JSONEncodeError:  # an integer of more than 64 bits
            lines += json.dumps(row, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"
    return bytes(lines)


def _free_name(name: str, taken: Container[str]) -> str:
    return _free_name(f"input_{name}", taken) if name in taken else name


class DocumentWriter:
    """For a `with` block. The file appears whole if the block ends well, and otherwise not at all."""

    def __init__(self, out: Path) -> None:
        self._out, self._suffix = out, _suffix(out).lower()
        self.takes_lines = self._suffix != ".parquet"
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        remove_partials(self._out)
        file: Any = self._stack.enter_context(atomic_file(self._out))
        if self._suffix.endswith(".gz"):
            file = self._stack.enter_context(gzip.GzipFile("", "wb", compresslevel=4, fileobj=file, mtime=0))
        elif self._suffix.endswith(".zst"):
            compressor = zstandard.ZstdCompressor(write_checksum=True)
            file = self._stack.enter_context(compressor.stream_writer(file, closefd=False))
        elif not self.takes_lines:
            file = self._stack.enter_context(_parquet_sink(file, self._out.parent))
        self._file = file
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    def write(self, table: pa.Table) -> None:
        self._file.write(json_lines(table) if self.takes_lines else table)

    def write_lines(self, lines: bytes | memoryview) -> None:
        """Finished JSON lines, which a worker can make with `json_lines`. Only if `takes_lines`."""
        self._file.write(lines)


class _Spool:
    """Holds the tables until every field's type is known: a Parquet file has one schema."""

    def __init__(self, file: Any) -> None:
        self._file, self._count = file, 0
        self.schema = SCHEMA
        self.used = {"id", "text", "source"}
        self.shapes: dict[str, Shape] = {}

    def write(self, table: pa.Table) -> None:
        self.schema = table.schema
        self.used |= {
            name for name in table.column_names if name not in _OPTIONAL or table[name].null_count < len(table)
        }
        for row in _other_fields(table):
            for name, value in row.items():
                self.shapes[name] = widened(self.shapes.get(name), value)
        with pa.ipc.new_stream(self._file, table.schema) as stream:
            stream.write_table(table)
        self._count += 1

    def tables(self) -> Iterator[pa.Table]:
        self._file.seek(0)
        return (pa.ipc.open_stream(self._file).read_all() for _ in range(self._count))


def _other_fields(table: pa.Table) -> list[dict[str, Any]]:
    return [json.loads(meta) if meta else {} for meta in table["meta"].to_pylist()]


def _expanded(table: pa.Table, used: set[str], types: dict[str, pa.DataType | None]) -> pa.Table:
    rows = _other_fields(table)
    table = table.select([name for name in table.column_names if name in used and name != "meta"])
    for name, kind in types.items():
        values = [row.get(name) for row in rows]
        if kind is None:
            values = [value if value is None else json.dumps(value, ensure_ascii=False) for value in values]
        table = table.append_column(_free_name(name, table.column_names), pa.array(values, kind or pa.string()))
    return table


@contextlib.contextmanager
def _parquet_sink(file: Any, folder: Path) -> Iterator[_Spool]:
    with tempfile.TemporaryFile(dir=folder) as scratch:
        yield (spool := _Spool(scratch))
        types = {name: arrow_type(shape) for name, shape in spool.shapes.items() if name != "id"}
        schema = _expanded(spool.schema.empty_table(), spool.used, types).schema
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for table in spool.tables():
                if len(table):
                    writer.write_table(_expanded(table, spool.used, types).combine_chunks())
