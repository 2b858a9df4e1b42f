"""Writes shards with the side tables that lead back to their documents, and commits them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from ..config.data import PackConfig
from ..documents import arrow_array
from ..files import atomic_file, describe, read_json
from ..lease import Lease
from ..manifest import MANIFEST, Fingerprint, Manifest, read_manifest
from ..output import Output, Part
from . import mds
from .catalog import (
    HELD_OUT,
    SHARDS,
    SIDE_TABLE_SUFFIX,
    TRAIN,
    Catalog,
    Counts,
    SourceSummary,
    Vocabulary,
    refuse_changing,
)
from .placement import METHODS, Ints, Placements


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
        """Builds it from lists of ids. The documents are named by their positions."""
        lengths = [len(document) for document in documents]
        if masks is not None and [len(mask) for mask in masks] != lengths:
            raise ValueError("Each loss mask must be as long as its document.")
        mask = None if masks is None else (_joined(masks) != 0).astype(np.uint8)
        names = pa.array(map(str, range(len(documents))), pa.string())
        return cls(_joined(documents), np.array(lengths, np.int64), names, text_bytes, mask)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Joins parts that have no loss mask."""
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


def _records(documents: Encoded, pieces: Placements, padding: npt.NDArray[Any]) -> Iterator[bytes]:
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
    """Groups records into shards. A record larger than a shard gets one to itself."""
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


def _write_side_table(path: Path, documents: Encoded, pieces: Placements) -> None:
    """A row for each piece: its sample within the window, its document, and which of that one's tokens."""
    columns = {
        "sample": arrow_array(pieces.sample),
        "id": documents.ids.take(arrow_array(pieces.document)),
        "offset": arrow_array(pieces.offset),
        "tokens": arrow_array(pieces.length),
    }
    table = pa.table(columns).combine_chunks()
    pq.write_table(table, path, compression="zstd", use_dictionary=False, write_statistics=False)


Documents = Encoded | Sequence[Sequence[int]]


def train_part(scratch: Path, number: int, documents: Encoded, vocabulary: Vocabulary, pack: PackConfig) -> Part:
    written = write_window(scratch / TRAIN, number, documents, vocabulary, pack)
    details = {"number": number, TRAIN: written.entries, "counts": asdict(written.counts)}
    return Part.of(scratch, [f"{TRAIN}/{name}" for name in written.files], details)


def held_out_part(
    scratch: Path,
    languages: Mapping[str, Encoded],
    vocabulary: Vocabulary,
    pack: PackConfig,
    more: Iterable[str] = (),
) -> Part:
    """Packs each language apart, so that its loss can be measured. `more` names files that go with them."""
    entries, files, counts = [], list(more), {}
    for number, (language, documents) in enumerate(languages.items()):
        written = write_window(scratch / HELD_OUT, number, documents, vocabulary, pack)
        entries += written.entries
        files += [f"{HELD_OUT}/{name}" for name in written.files]
        counts[language] = asdict(written.counts)
    return Part.of(scratch, files, {HELD_OUT: entries, "languages": counts})


def _windows(output: Output) -> list[Mapping[str, Any]]:
    parts = (part.details for part in output.parts.values())
    return sorted((part for part in parts if TRAIN in part), key=lambda part: part["number"])


def training_shards(output: Output) -> list[mds.Entry]:
    return [entry for window in _windows(output) for entry in window[TRAIN]]


def training_digest(output: Output) -> str:
    """The digest that the source will have once it is committed."""
    return xxhash.xxh3_128_hexdigest(mds.encode_index(training_shards(output)))


def commit_source(output: Output, details: Mapping[str, Any] | None = None) -> None:
    parts = [part.details for part in output.parts.values()]
    held_out: Mapping[str, Any] = next((part for part in parts if HELD_OUT in part), {HELD_OUT: [], "languages": {}})
    splits = {TRAIN: training_shards(output), HELD_OUT: held_out[HELD_OUT]}
    for split, entries in splits.items():
        (output.scratch / split).mkdir(exist_ok=True)
        (output.scratch / split / mds.INDEX).write_bytes(mds.encode_index(entries))
    output.add("indexes", Part.of(output.scratch, [f"{split}/{mds.INDEX}" for split in splits]))
    train = sum((Counts(**window["counts"]) for window in _windows(output)), Counts())
    output.commit({"train": asdict(train), "held_out": held_out["languages"], **(details or {})})


def commit_folder(lease: Lease, names: Iterable[str], context: int, vocabulary: Vocabulary) -> Catalog:
    """Commits these sources as the leased folder, with one index that lists all their training shards."""
    folder, entries, sources = lease.folder, [], {}
    for name in names:
        manifest = read_manifest(folder / name, SHARDS)
        assert manifest is not None
        sources[name] = SourceSummary.of(manifest)
        index = read_json(folder / name / TRAIN / mds.INDEX)
        entries += [mds.moved_under(f"{name}/{TRAIN}", entry) for entry in index["shards"]]
    lease.check()
    with atomic_file(folder / mds.INDEX) as file:
        file.write(mds.encode_index(entries))
    files = {name: describe(folder / name) for name in (mds.INDEX, *(f"{name}/{MANIFEST}" for name in sources))}
    catalog = Catalog(context, vocabulary, sources)
    Manifest(SHARDS, Fingerprint(), files, asdict(catalog)).write(folder)
    return catalog


def write_shards(
    folder: Path | str,
    sources: Mapping[str, Documents],
    *,
    vocabulary: Vocabulary | int,
    held_out: Mapping[str, Mapping[str, Documents]] | None = None,
    **settings: Any,
) -> Catalog:
    """Writes a whole shards folder from documents that are already ids, begin and end tokens included.

    `held_out` is by source and then language. `settings` are keys of the `pack` section, such as `context`.
    """
    pack = PackConfig(**settings)
    vocabulary = Vocabulary(vocabulary) if isinstance(vocabulary, int) else vocabulary
    with Lease(Path(folder)) as lease:
        outputs = {name: Output(lease.folder / name, SHARDS, Fingerprint(), lease) for name in sources}
        for name, output in outputs.items():
            output.parts.clear()  # nothing says that an interrupted call had the same documents
            output.add(TRAIN, train_part(output.scratch, 0, _encoded(sources[name]), vocabulary, pack))
            languages = {language: _encoded(d) for language, d in (held_out or {}).get(name, {}).items()}
            output.add(HELD_OUT, held_out_part(output.scratch, languages, vocabulary, pack))
        refuse_changing(lease.folder, {name: training_digest(output) for name, output in outputs.items()})
        for output in outputs.values():
            commit_source(output)
        return commit_folder(lease, sources, pack.context, vocabulary)


def _encoded(documents: Documents) -> Encoded:
    return documents if isinstance(documents, Encoded) else Encoded.of(documents)
