"""Packing encoded documents into shard files, with the side table that leads back to the documents."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq

from ..config.data import PackConfig
from . import mds
from .catalog import Counts, Vocabulary
from .packing import METHODS, Ints, Pieces

SIDE_TABLE_SUFFIX = ".documents.parquet"


@dataclass(frozen=True)
class Encoded:
    """Documents' tokens end to end, each with its begin and end token."""

    tokens: npt.NDArray[Any]
    lengths: Ints
    ids: pa.Array
    text_bytes: int = 0
    loss_mask: npt.NDArray[np.uint8] | None = None

    @classmethod
    def of(
        cls,
        documents: Sequence[Sequence[int]],
        masks: Sequence[Sequence[int]] | None = None,
        text_bytes: int = 0,
    ) -> Self:
        """From lists of ids. The documents are named by their positions."""
        lengths = [len(document) for document in documents]
        if masks is not None and [len(mask) for mask in masks] != lengths:
            raise ValueError("Each loss mask must be as long as its document.")
        mask = None if masks is None else (_joined(masks) != 0).astype(np.uint8)
        names = pa.array(map(str, range(len(documents))), pa.string())
        return cls(_joined(documents), np.array(lengths, np.int64), names, text_bytes, mask)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Of parts that have no loss mask."""
        tokens, lengths = np.concatenate([p.tokens for p in parts]), np.concatenate([p.lengths for p in parts])
        return cls(tokens, lengths, pa.concat_arrays([p.ids for p in parts]), sum(p.text_bytes for p in parts))


def _joined(lists: Sequence[Sequence[int]]) -> Ints:
    return np.concatenate([np.asarray(values, np.int64) for values in [(), *lists]])


@dataclass(frozen=True)
class Written:
    entries: list[mds.Entry]
    files: list[str]
    counts: Counts


def write_window(folder: Path, number: int, documents: Encoded, vocabulary: Vocabulary, pack: PackConfig) -> Written:
    """Packs documents together, as `shard-NUMBER-*.mds` in `folder`. Nothing depends on any other window."""
    tokens = documents.tokens
    if len(tokens) and not 0 <= tokens.min() <= tokens.max() < vocabulary.size:
        raise ValueError(f"Ids from {tokens.min()} to {tokens.max()} do not fit a vocabulary of {vocabulary.size}.")
    dtype, stem = mds.token_dtype(vocabulary.size), f"shard-{number:05d}"
    kind = mds.describe(dtype, pack.context, documents.loss_mask is not None, pack.compression, pack.shard_size)
    pieces = METHODS[pack.method](documents.lengths, pack.context)
    records = _records(documents, pieces, np.full(pack.context, vocabulary.pad_id, dtype))
    folder.mkdir(parents=True, exist_ok=True)
    entries: list[mds.Entry] = []
    for group in _fitting(records, pack.shard_size - len(mds.header_json(kind)) - 8):
        data, entry = mds.encode_shard(f"{stem}-{len(entries):03d}.mds", group, kind)
        (folder / mds.stored_file(entry)["basename"]).write_bytes(data)
        entries.append(entry)
    files = [mds.stored_file(entry)["basename"] for entry in entries]
    if entries:
        files.append(stem + SIDE_TABLE_SUFFIX)
        _write_side_table(folder / files[-1], documents, pieces)
    return Written(entries, files, Counts(pieces.samples, len(documents.lengths), len(tokens), documents.text_bytes))


def _records(documents: Encoded, pieces: Pieces, padding: npt.NDArray[Any]) -> Iterator[bytes]:
    tokens, context = documents.tokens.astype(padding.dtype, copy=False).data, len(padding)
    mask = None if documents.loss_mask is None else documents.loss_mask.data
    starts = (np.cumsum(documents.lengths) - documents.lengths)[pieces.document] + pieces.offset
    spans = list(map(slice, starts.tolist(), (starts + pieces.length).tolist()))
    lengths, pad = pieces.length.astype("<u4").tobytes(), padding.tobytes()
    for first, stop in pairwise(np.searchsorted(pieces.sample, np.arange(pieces.samples + 1)).tolist()):
        ids = b"".join([tokens[span] for span in spans[first:stop]])
        masked = b"" if mask is None else b"".join([mask[span] for span in spans[first:stop]]).ljust(context, b"\0")
        yield mds.encode_record(ids + pad[len(ids) :], lengths[4 * first : 4 * stop], masked)


def _fitting(records: Iterator[bytes], room: int) -> Iterator[list[bytes]]:
    """Groups that each fill a shard. One record is never too many."""
    group: list[bytes] = []
    used = 0
    for record in records:
        if group and used + 4 + len(record) > room:
            yield group
            group, used = [], 0
        group.append(record)
        used += 4 + len(record)
    if group:
        yield group


def _write_side_table(path: Path, documents: Encoded, pieces: Pieces) -> None:
    """A row for each piece: its sample within the window, its document, and which of that one's tokens."""
    columns = {
        "sample": pieces.sample,
        "id": documents.ids.take(pieces.document),
        "offset": pieces.offset,
        "tokens": pieces.length,
    }
    table = pa.table(columns).combine_chunks()
    pq.write_table(table, path, compression="zstd", use_dictionary=False, write_statistics=False)
