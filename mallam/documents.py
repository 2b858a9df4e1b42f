"""Documents as Arrow tables, and as the Parquet parts that pass between stages."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from .errors import UserError
from .files import FileEntry
from .ledger import Ledger
from .output import Output, Part

Texts: TypeAlias = "pa.Array | pa.ChunkedArray | Sequence[str]"

MESSAGES = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("text", pa.string()),
        ("source", pa.string()),
        ("url", pa.string()),
        ("lang", pa.string()),
        ("messages", MESSAGES),
        ("meta", pa.string()),  # the input's other fields as a JSON object, so that all parts have one schema
        ("quality", pa.float64()),  # from 0 to 1, once clean has scored the document
    ]
)
DROPPED_SCHEMA = SCHEMA.append(pa.field("reason", pa.string())).append(pa.field("detail", pa.string()))
DUPLICATE_SCHEMA = pa.schema(
    [*DROPPED_SCHEMA, ("kept_source", pa.string()), ("kept_id", pa.string()), ("similarity", pa.float64())]
)
NO_DROPS = pa.table([pa.nulls(0, field.type) for field in DROPPED_SCHEMA], schema=DROPPED_SCHEMA)


def arrow_array(values: NDArray[Any] | Sequence[str]) -> pa.Array:
    """Numbers, booleans or a few strings as an Arrow array.

    When Arrow itself converts a Python or NumPy value, it first imports pandas, which takes 0.4 s and 30 MB.
    """
    if isinstance(values, np.ndarray):
        data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else np.ascontiguousarray(values)
        return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])
    encoded = [value.encode() for value in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def from_rows(rows: Iterable[Mapping[str, Any]], schema: pa.Schema = SCHEMA) -> pa.Table:
    """A table from dictionaries; a field that a row lacks is null."""
    return pa.Table.from_pylist(list(rows), schema=schema)


def with_column(table: pa.Table, name: str, values: Any) -> pa.Table:
    """The table with a column replaced, or added at the end."""
    index = table.schema.get_field_index(name)
    if index < 0:
        kind = DUPLICATE_SCHEMA.field(name)
        return table.append_column(kind, _as_array(values, kind.type))
    return table.set_column(index, table.schema.field(index), _as_array(values, table.schema.field(index).type))


def _as_array(values: Any, kind: pa.DataType) -> Any:
    return values.cast(kind) if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, kind)


def utf8_buffers(texts: Texts) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Read-only bytes, and offsets into them: text i is `data[offsets[i]:offsets[i + 1]]`.

    One Arrow array is not copied. A null counts as an empty text.
    """
    if isinstance(texts, pa.ChunkedArray):
        texts = texts.chunk(0) if texts.num_chunks == 1 else texts.cast(pa.large_string()).combine_chunks()
    array = texts if isinstance(texts, pa.Array) else pa.array(texts, pa.large_string())
    if array.type not in (pa.string(), pa.large_string()):
        array = array.cast(pa.large_string())
    if array.null_count:
        array = array.fill_null("")
    if not len(array):
        return np.frombuffer(b"", np.uint8), np.zeros(1, np.int64)
    _, offset_buffer, data_buffer = array.buffers()
    width = np.int32 if array.type == pa.string() else np.int64
    offsets = np.frombuffer(offset_buffer, width, array.offset + len(array) + 1)[array.offset :]
    data = np.frombuffer(data_buffer or b"", np.uint8)
    data.flags.writeable = False  # numba would compile each kernel twice, for writable bytes and for others
    return data, offsets.astype(np.int64)


def utf8_texts(table: pa.Table, column: str = "text") -> Iterator[bytes]:
    for chunk in table[column].chunks:
        data, offsets = utf8_buffers(chunk)
        view = data.data
        yield from (view[start:stop].tobytes() for start, stop in pairwise(offsets.tolist()))


def text_bytes(table: pa.Table) -> int:
    return sum(int(np.ptp(utf8_buffers(chunk)[1])) for chunk in table["text"].chunks)


def chat_text(messages: Iterable[Mapping[str, str]]) -> str:
    """The `text` of a chat."""
    return "\n\n".join(message["content"] for message in messages)


def ledger_of(received: int, kept: pa.Table, dropped: pa.Table | None) -> Ledger:
    reasons = Counter(dropped["reason"].to_pylist()) if dropped is not None and len(dropped) else Counter()
    return Ledger(received, len(kept), text_bytes(kept), dict(sorted(reasons.items())))


def write_parquet(table: pa.Table, path: Path) -> None:
    """The bytes depend on the rows alone, not on how the table was cut into chunks."""
    few_values = [name for name in ("source", "lang", "reason", "kept_source") if name in table.column_names]
    pq.write_table(
        table.combine_chunks(),
        path,
        compression="zstd",
        compression_level=1,
        use_dictionary=few_values,
        write_statistics=few_values,
        write_batch_size=64,
    )


def write_part(
    scratch: Path,
    number: int,
    received: int,
    kept: pa.Table,
    dropped: pa.Table | None = None,
    details: Mapping[str, Any] | None = None,
) -> Part:
    """Writes part `number` of a source. It fails unless `received` is what was kept plus what was dropped."""
    ledger = ledger_of(received, kept, dropped)
    tables = {f"part-{number:05d}.parquet": kept, f"dropped-{number:05d}.parquet": dropped}
    written = [name for name, table in tables.items() if table is not None and len(table)]
    for name in written:
        write_parquet(tables[name], scratch / name)
    return Part.of(scratch, written, {"ledger": ledger.to_json(), **(details or {})})


def commit_source(output: Output, details: Mapping[str, Any] | None = None) -> Ledger:
    """Commits a source's parts under the sum of their ledgers."""
    ledgers = (part.details["ledger"] for part in output.parts.values() if "ledger" in part.details)
    ledger = Ledger.total(Ledger(**stored) for stored in ledgers)
    output.commit({"ledger": ledger.to_json(), **(details or {})})
    return ledger


def read_part(path: Path, entry: FileEntry, columns: Sequence[str] | None = None) -> pa.Table:
    """A committed part, checked against its manifest's entry."""
    remedy = "`mallam run` makes it again."
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise UserError(f"{path} is missing. {remedy}") from None
    if xxhash.xxh3_128_hexdigest(content) != entry.checksum:
        raise UserError(f"{path} is damaged: its checksum is wrong. Delete it, and {remedy}")
    table = pq.ParquetFile(pa.BufferReader(content)).read(columns=columns, use_threads=False)
    if "quality" in (columns or SCHEMA.names) and "quality" not in table.column_names:  # a part of release 0.1.0
        place = (columns or SCHEMA.names).index("quality")
        table = table.add_column(place, SCHEMA.field("quality"), pa.nulls(len(table), pa.float64()))
    return table
