"""Reads the tables beside the shards: which documents each sample holds, and the held-out texts."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from ..errors import UserError
from ..manifest import MANIFEST
from .catalog import HELD_OUT_TEXTS, SIDE_TABLE_SUFFIX
from .reader import Shard, Shards, Split, read_manifest_at
from .storage import read_small


class DocumentSpan(NamedTuple):
    """`tokens` tokens of document `id`, from its token `offset` on, lie in sample `sample` of a split."""

    sample: int
    id: str
    offset: int
    tokens: int


def documents_of(split: Split, sample: int) -> list[DocumentSpan]:
    """Lists the documents of one sample, in order."""
    split.place([sample])
    return [span for table in side_tables(split, sample) for span in _spans(table, pc.field("sample") == sample)]


def samples_of(split: Split, document_id: str) -> list[DocumentSpan]:
    """Lists where a document's tokens lie. The list is empty if it is not in this split."""
    spans = (span for table in side_tables(split) for span in _spans(table, pc.field("id") == document_id))
    return sorted(spans, key=lambda span: span.offset)


def held_out_documents(shards: Shards, source: str) -> pa.Table:
    """Reads the `id`, `lang` and `text` of a source's held-out documents; no rows if it has none."""
    folder = f"{shards.location}/{source}"
    checksums = _checksums(folder) if len(shards.sources[source].held_out) else {}
    if (place := f"{folder}/{HELD_OUT_TEXTS}") not in checksums:
        return pa.schema([(name, pa.string()) for name in ("id", "lang", "text")]).empty_table()
    return _read(place, checksums)


def side_tables(split: Split, sample: int | None = None) -> Iterator[pa.Table]:
    """Yields each window's table, or only that of one sample. Their `sample` counts from the split's start."""
    if not split.files:
        return
    if split.reader is not Shard:
        raise UserError(f"{split.files[0].folder} was not written by mallam, so it does not name its documents.")
    checksums, first = _checksums(split.files[0].folder.rpartition("/")[0]), 0
    for stem, files in groupby(split.files, lambda file: file.place.rpartition("-")[0]):
        count = sum(file.entry["samples"] for file in files)
        if sample is None or first <= sample < first + count:
            table = _read(stem + SIDE_TABLE_SUFFIX, checksums)
            yield table.set_column(table.column_names.index("sample"), "sample", pc.add(table["sample"], first))
        first += count


def _spans(table: pa.Table, condition: pc.Expression) -> list[DocumentSpan]:
    return [DocumentSpan(**row) for row in table.filter(condition).to_pylist()]


def _checksums(source_folder: str) -> dict[str, str]:
    if (files := read_manifest_at(source_folder).get("files")) is None:
        raise UserError(f"{source_folder}/{MANIFEST} is missing. Restore it, or run `mallam pack`.")
    return {f"{source_folder}/{name}": entry["checksum"] for name, entry in files.items()}


def _read(place: str, checksums: dict[str, str]) -> pa.Table:
    content = read_small(place)
    if content is None or xxhash.xxh3_128_hexdigest(content) != checksums.get(place):
        raise UserError(f"{place} is damaged or missing. Restore it, or delete it and run `mallam pack`.")
    return pq.ParquetFile(pa.BufferReader(content)).read()
