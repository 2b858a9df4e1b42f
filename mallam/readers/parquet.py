"""Blocks of a Parquet file's rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from ..config.sources import ReadOptions
from ..documents import SCHEMA
from ..errors import UserError
from .block import ROW_OVERHEAD, Block, Rows
from .files import MAX_ROW_BYTES, TOO_LARGE, BadRow, InputFile, refuse_lfs_pointer
from .rows import Entry, plain_names


@dataclass(frozen=True)
class TableBlock(Block):
    name: str
    id_prefix: str
    first_row: int
    table: pa.Table

    def entries(self) -> Iterator[Entry]:
        try:
            records = self.table.to_pylist()
        except (OverflowError, ValueError) as error:  # such as a date after the year 9999
            place = f"{self.name}, rows {self.first_row} to {self.first_row + len(self.table) - 1}"
            raise UserError(f"{place}: a value cannot be read ({error}). Fix or remove its column.") from None
        for at, record in enumerate(records):
            too_large = self.size > MAX_ROW_BYTES and self.table.slice(at, 1).nbytes > MAX_ROW_BYTES
            row = self.first_row + at
            yield Entry(
                f"{self.name}, row {row}", f"{self.id_prefix}:{row}", BadRow(TOO_LARGE) if too_large else record
            )

    def read(self, full: bool = True) -> Rows:
        names = self._plain_columns(full)
        if names is None or self.size > MAX_ROW_BYTES:
            return super().read(full)
        columns = {column: self.table[name].cast(SCHEMA.field(column).type) for column, name in names.items()}
        return self.rows_of_columns(columns, self.id_prefix, self.first_row)

    def _plain_columns(self, full: bool) -> dict[str, str] | None:
        """Each column's name in the table, if no row needs Python's attention."""
        is_own_part = self.table.column_names in (SCHEMA.names, SCHEMA.names[:-1])  # 0.1.0 wrote no `quality`
        if is_own_part and not self.options.text_field:
            return {name: name for name in self.table.column_names}
        if (found := plain_names(tuple(self.table.column_names), self.options)) is None:
            return None
        names = {column: name for column, name in found._asdict().items() if name}
        strings = all(self.table[name].type in (pa.string(), pa.large_string()) for name in names.values())
        return names if strings and (not full or len(names) == self.table.num_columns) else None


def parquet_blocks(file: InputFile, source: str, options: ReadOptions, block_bytes: int) -> Iterator[Block]:
    row = 1
    try:
        with pq.ParquetFile(
            file.path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        ) as parquet:
            if len(set(names := parquet.schema_arrow.names)) < len(names):
                raise UserError(f"{file.path} has two columns of one name ({', '.join(names)}). Rename one.")
            for table in _tables(parquet, block_bytes):
                table.validate(full=True)
                yield TableBlock(
                    source, options, table.nbytes, file.name, file.id_prefix, row, table, folder=file.folder
                )
                row += len(table)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        refuse_lfs_pointer(file.path)
        raise UserError(f"{file.path} is damaged from row {row} on ({error}). Copy it again.") from None


def _tables(parquet: pq.ParquetFile, block_bytes: int) -> Iterator[pa.Table]:
    """Cut by the rows' real size. A footer's sizes are those after encoding, where a repeated text counts once."""
    batches, size = [], 0
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    widest = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    for batch in parquet.iter_batches(batch_size=1, use_threads=False):
        row_bytes = max(widest, batch.nbytes // max(len(batch), 1))
        parquet.reader.set_batch_size(min(block_bytes // (row_bytes + 1) + 1, 4 * len(batch) + 1, 256))
        batches.append(batch)
        size += batch.nbytes + ROW_OVERHEAD * len(batch)
        if size >= block_bytes:
            yield pa.Table.from_batches(batches).combine_chunks()
            batches, size = [], 0
    if batches:
        yield pa.Table.from_batches(batches).combine_chunks()
