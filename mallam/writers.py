"""The formats of an --out file: JSONL or Parquet, with the input's other fields back in place.

Workers `encode` each piece's documents, the chunks are appended to a draft, and `finish` makes the draft a whole file.
"""

import gzip
import itertools
import json
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from .column_types import Shape, arrow_type, widened
from .errors import UserError

Lines = bytes | memoryview

_SUFFIXES = (".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet", ".ndjson", ".ndjson.gz", ".ndjson.zst")
_OPTIONAL = ("url", "lang", "messages", "quality")


def suffix_of(out: Path) -> str:
    for suffix in _SUFFIXES:
        if out.name.lower().endswith(suffix):
            return out.name[-len(suffix) :]
    raise UserError(f"--out {out}: end the name with .jsonl, .jsonl.gz, .jsonl.zst or .parquet.")


def beside(out: Path, label: str) -> Path:
    """kept.dropped.jsonl for kept.jsonl and "dropped"."""
    suffix = suffix_of(out)
    return out.with_name(f"{out.name.removesuffix(suffix)}.{label}{suffix}")


def encode(documents: "pa.Table | Lines", suffix: str) -> Lines:
    """A chunk of a draft: JSON lines, compressed by themselves, or an Arrow stream that waits to become Parquet."""
    if not len(documents):
        return b""
    if suffix != ".parquet":
        return _compressed(json_lines(documents) if isinstance(documents, pa.Table) else documents, suffix)
    assert isinstance(documents, pa.Table)
    with pa.ipc.new_stream(buffer := pa.BufferOutputStream(), documents.schema) as stream:
        stream.write_table(documents)
    return bytes(buffer.getvalue())


def finish(draft: Path, suffix: str, schema: pa.Schema) -> Path:
    """Returns the finished file: the draft itself, or one beside it."""
    finished = draft.with_suffix(".finished")
    if suffix == ".parquet":
        _write_parquet(draft, finished, schema)
    elif draft.stat().st_size:
        return draft
    else:
        finished.write_bytes(_compressed(b"", suffix))
    return finished


def holds_drops(path: Path) -> bool:
    """Whether the file is one of dropped documents: it has no rows, or they have a `reason`."""
    try:
        if suffix_of(path).lower() == ".parquet":
            return "reason" in (stored := pq.ParquetFile(path)).schema_arrow.names or not stored.metadata.num_rows
        openers: dict[str, Any] = {".gz": gzip.open, ".zst": zstandard.open}
        with openers.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8") as lines:
            return not (first := lines.readline()) or bool(json.loads(first).get("reason"))
    except (OSError, EOFError, ValueError, AttributeError, zstandard.ZstdError):
        return False


def _compressed(lines: Lines, suffix: str) -> Lines:
    if suffix.endswith(".gz"):
        return gzip.compress(lines, compresslevel=4, mtime=0)
    if suffix.endswith(".zst"):  # with a size in its header, some readers would take the first frame for the file
        return zstandard.ZstdCompressor(write_checksum=True, write_content_size=False).compress(lines)
    return lines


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


def _write_parquet(draft: Path, path: Path, schema: pa.Schema) -> None:
    """A Parquet file has one schema, so a first pass finds each field's type."""
    used, shapes = {name for name in schema.names if name not in _OPTIONAL}, dict[str, Shape]()
    for table in _tables(draft):
        used |= {name for name in table.column_names if table[name].null_count < len(table)}
        for row in _other_fields(table):
            for name, value in row.items():
                shapes[name] = widened(shapes.get(name), value)
    types = {name: arrow_type(shape) for name, shape in shapes.items() if name != "id"}
    columns = _expanded(schema.empty_table(), used, types).schema
    with pq.ParquetWriter(path, columns, compression="zstd", write_page_checksum=True) as writer:
        for table in _tables(draft):
            writer.write_table(_expanded(table, used, types).combine_chunks())


def _tables(draft: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(draft)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()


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
