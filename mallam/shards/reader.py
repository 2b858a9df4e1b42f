"""Opens a shards folder, local or remote, ours or another tool's, and reads its samples."""

import json
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from ..console import warn
from ..errors import UserError
from ..files import cache_folder, digest_of, is_url
from ..manifest import MANIFEST
from . import mds
from .batch import Batch, Rows, Sample
from .catalog import HELD_OUT, SHARDS, TRAIN, Catalog, Counts, SourceSummary, Vocabulary, read_vocabulary, source_of
from .placement import Ints
from .storage import Cache, ShardFile, read_small, request_pages

if TYPE_CHECKING:
    from ..config import RunConfig

_HEAD_SIZE, _unpack_head = mds.RECORD_HEAD.size, mds.RECORD_HEAD.unpack_from
_TOKEN_COLUMNS = ("input_ids", "tokens", "token_ids")


class Shard:
    """A shard of ours. Every sample is checked against its own checksum as it is read."""

    def __init__(self, file: ShardFile, context: int, vocabulary: Vocabulary) -> None:
        self._file, self._context, self._vocabulary = file, context, vocabulary
        self._data = file.map()
        count, size = file.entry["samples"], file.entry["raw_data"]["bytes"]
        if len(self._data) != size or size < 4 * (count + 2):
            raise file.damaged(f"it has {len(self._data):,} bytes instead of {size:,}")
        table = self._data[: 4 * (count + 2)]
        request_pages(table)
        numbers = table.view(np.uint32)
        if numbers[0] != count or numbers[-1] != size or (numbers[2:] <= numbers[1:-1]).any():
            raise file.damaged("its table of offsets is wrong")
        self._view, self._offsets = self._data.data, numbers[1:].data
        self._prepare(self._data[len(table) : numbers[1]].tobytes())

    def _prepare(self, header: bytes) -> None:
        if header != mds.header_json(self._file.entry):
            raise self._file.damaged("its header is wrong")
        sizes = self._file.entry["column_sizes"]
        self._ids_end, self._fixed_size = _HEAD_SIZE + sizes[1], 4 + sum(filter(None, sizes))

    def fetch(self, row: int) -> Sample:
        """Reads a sample from slow storage in one round trip; other threads run meanwhile."""
        record = self._data[self._offsets[row] : self._offsets[row + 1]]
        request_pages(record)
        record.max()  # numpy touches them without the GIL
        return self.read(row)

    def read(self, row: int) -> Sample:
        data, start, stop = self._view, self._offsets[row], self._offsets[row + 1]
        body, ids_end, size = start + _HEAD_SIZE, start + self._ids_end, stop - start - self._fixed_size
        if size <= 0 or _unpack_head(data, start) != (size, xxh3_64_intdigest(data[body:stop])):
            raise self._file.damaged(f"its sample {row} fails its checksum")
        mask = ids_end + size
        lengths = data[ids_end + 1 + (1 << (data[ids_end] & 3)) : mask]
        return data[body:ids_end], lengths, data[mask:stop] if mask < stop else b""


class ForeignShard(Shard):
    """A shard with a column of token ids, in which a document ends at each end token."""

    def _prepare(self, header: bytes) -> None:
        entry = self._file.entry
        for column, name in enumerate(entry["column_names"]):
            self._column, self._encoding = column, entry["column_encodings"][column]
            if name in _TOKEN_COLUMNS and mds.holds_integer_array(self._encoding, entry["column_sizes"][column]):
                return
        found = ", ".join(map("{} ({})".format, entry["column_names"], entry["column_encodings"]))
        raise UserError(
            f"{self._file.place} has no array of integers named {' or '.join(_TOKEN_COLUMNS)}. Its columns are "
            f"{found}. Text must go through `mallam pack` first."
        )

    def tokens(self, row: int) -> np.typing.NDArray[np.integer]:
        record = self._view[self._offsets[row] : self._offsets[row + 1]].tobytes()
        try:
            return mds.decode_array(mds.column_bytes(record, self._file.entry, self._column), self._encoding)
        except (ValueError, IndexError, struct.error) as error:
            raise self._file.damaged(f"its sample {row} cannot be read ({error})") from None

    def read(self, row: int) -> Sample:
        tokens, vocabulary = self.tokens(row), self._vocabulary
        self._check(tokens, row)
        ids = np.full(self._context, vocabulary.pad_id, mds.token_dtype(vocabulary.size))
        ids[: len(tokens)] = tokens
        ends = np.flatnonzero(tokens == vocabulary.end_id) + 1
        if vocabulary.pad_id == vocabulary.end_id:  # then a run of them closes the row: one end, and padding
            last = np.flatnonzero(tokens != vocabulary.end_id)[-1:] + 2
        else:
            last = np.flatnonzero(tokens != vocabulary.pad_id)[-1:] + 1
        last = np.minimum(last, len(tokens))
        lengths = np.diff(np.concatenate([ends[ends < last.sum()], last]), prepend=0)
        return ids.tobytes(), lengths.astype(np.uint32).tobytes(), b""

    def _check(self, tokens: np.typing.NDArray[np.integer], row: int) -> None:
        place = f"Sample {row} of {self._file.place}"
        if len(tokens) > self._context:
            raise UserError(f"{place} has {len(tokens)} tokens. Set pack.context to at least that.")
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self._vocabulary.size:
            raise UserError(
                f"{place} has ids from {tokens.min()} to {tokens.max()}, but the tokenizer has "
                f"{self._vocabulary.size} tokens. Set tokenizer.use to the one that these shards were made with."
            )


# Linux allows a process 65,530 maps. With shards of 64 MiB, these cover a terabyte.
MAX_MAPS = 16_384

Spread = Callable[..., Iterable[Any]]
"""`map`, or a pool of threads' version of it."""


class Split:
    """Many shards as one sequence of samples. Each is mapped when first read, and the whole can be pickled."""

    def __init__(
        self, files: Sequence[ShardFile], context: int, vocabulary: Vocabulary, reader: type[Shard] = Shard
    ) -> None:
        self.files, self.context, self.vocabulary, self.reader = files, context, vocabulary, reader
        self.shard_sizes: list[int] = [file.entry["samples"] for file in files]
        self._firsts = np.cumsum([0, *self.shard_sizes])
        self._dtype = mds.token_dtype(vocabulary.size)
        self._open: dict[int, Shard] = {}
        self._cached: dict[int, str] = {}

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Split, (self.files, self.context, self.vocabulary, self.reader)

    def batch(self, indices: npt.ArrayLike) -> Batch:
        return self.rows(indices).batch()

    def rows(self, indices: npt.ArrayLike) -> Rows:
        shards, rows = self.open(indices)
        return self.stack(list(map(self.reader.read, shards, rows)))

    def stack(self, samples: list[Sample]) -> Rows:
        return Rows.stack(samples, self.context, self._dtype)

    def place(self, indices: npt.ArrayLike) -> tuple[Ints, Ints]:
        """Returns each sample's shard, and its row there."""
        wanted = np.asarray(indices, np.int64)
        if len(wanted) and not 0 <= wanted.min() <= wanted.max() < len(self):
            raise IndexError(f"Samples {wanted.min()} to {wanted.max()} were asked of a split of {len(self)}.")
        numbers = np.searchsorted(self._firsts, wanted, side="right") - 1
        return numbers, wanted - self._firsts[numbers]

    def open(self, indices: npt.ArrayLike, spread: Spread = map) -> tuple[list[Shard], list[int]]:
        """Does what `place` does, and also fetches and maps the shards."""
        numbers, rows = (values.tolist() for values in self.place(indices))
        needed = set(numbers)
        for number in needed & self._cached.keys():
            self.files[number].cache.touch(self._cached[number])
        if missing := sorted(needed - self._open.keys()):
            self._open.update(zip(missing, spread(self._map, missing), strict=True))
            self._cached.update({n: key for n in missing if (key := self.files[n].cache_key)})
        shards = [self._open[number] for number in numbers]
        if missing:
            self._release()
        return shards, rows

    def _map(self, number: int) -> Shard:
        return self.reader(self.files[number], self.context, self.vocabulary)

    def _release(self) -> None:
        """Unmaps evicted files, which take up disk space for as long as they are mapped."""
        evicted = [number for number, key in self._cached.items() if not self.files[number].cache.holds(key)]
        for number in evicted + list(self._open)[: max(len(self._open) - MAX_MAPS, 0)]:
            self._open.pop(number, None)
            self._cached.pop(number, None)


@dataclass(frozen=True)
class Source:
    train: Split
    held_out: Split
    summary: SourceSummary

    @property
    def held_out_ranges(self) -> dict[str, range]:
        """The samples of `held_out` that each language has."""
        counts = self.summary.held_out
        stops = accumulate(language.samples for language in counts.values())
        return {name: range(stop - counts[name].samples, stop) for name, stop in zip(counts, stops, strict=True)}


@dataclass(frozen=True)
class Shards:
    location: str
    context: int
    vocabulary: Vocabulary
    sources: Mapping[str, Source]


def open_shards(
    location: Path | str,
    *,
    tokenizer: Path | str | Vocabulary | None = None,
    context: int | None = None,
    cache_dir: Path | str | None = None,
    cache_limit: int = Cache.limit,
) -> Shards:
    """Opens shards by their indexes alone. Other tools' shards also need `tokenizer` and `context`."""
    place = str(location).rstrip("/") if is_url(location) else str(Path(location).expanduser().resolve())
    cache = Cache(Path(cache_dir or cache_folder("shards")), cache_limit)
    manifest = read_manifest_at(place)
    if manifest.get("format") != SHARDS.name:
        return _open_foreign(place, tokenizer, context, cache)
    SHARDS.checked(Path(place, MANIFEST), manifest)
    if "sources" not in manifest["details"]:
        raise UserError(f"{place} is one source of a shards folder. Name the folder above it.")
    catalog = Catalog.from_json(manifest["details"])
    sources = {}
    for name, summary in catalog.sources.items():
        train, held_out = (_open_split(place, name, split, catalog, cache) for split in (TRAIN, HELD_OUT))
        sources[name] = Source(train, held_out, summary)
    return Shards(place, catalog.context, catalog.vocabulary, sources)


def run_shards(config: "RunConfig") -> Shards:
    """Opens the shards that a run trains on: only its own sources, where other runs share the folder."""
    train, tokenizer = config.train, config.data_dir / "tokenizer"
    shards = open_shards(
        train.shards or config.data_dir / "shards",
        tokenizer=tokenizer,
        context=config.pack.context,
        cache_dir=train.shard_cache,
        cache_limit=train.shard_cache_limit,
    )
    made_with = shards.vocabulary.digest
    if made_with and tokenizer.is_dir() and read_vocabulary(tokenizer).digest != made_with:
        raise UserError(
            f"The shards in {shards.location} were made with another tokenizer than {tokenizer}. "
            "Run `mallam pack`, or set tokenizer.use to theirs."
        )
    if not train.shards and (absent := [name for name in config.sources if name not in shards.sources]):
        warn(f"{shards.location} has no shards of {', '.join(absent)}, so training leaves that out. Run `mallam run`.")
    named = {
        name: source for name, source in shards.sources.items() if source_of(name, config.sources) in config.sources
    }
    return replace(shards, sources=named) if named and not train.shards else shards


def read_manifest_at(place: str) -> dict[str, Any]:
    """The manifest of a folder or URL, as it is stored; empty if there is none."""
    return _parse(f"{place}/{MANIFEST}", read_small(f"{place}/{MANIFEST}") or b"{}")


def _open_split(place: str, source: str, split: str, catalog: Catalog, cache: Cache) -> Split:
    folder = f"{place}/{source}/{split}"
    index = read_small(f"{folder}/{mds.INDEX}")
    if index is None or xxh3_128_hexdigest(index) != catalog.sources[source].indexes[split]:
        raise UserError(
            f"{folder}/{mds.INDEX} is missing, or is not the one that was committed. If `mallam pack` or "
            "`mallam push` was interrupted, run it again; otherwise delete the file and run `mallam pack`."
        )
    return Split(_files(folder, index, cache), catalog.context, catalog.vocabulary, Shard)


def _open_foreign(place: str, tokenizer: Path | str | Vocabulary | None, context: int | None, cache: Cache) -> Shards:
    files = _foreign_sources(place, cache)
    if not files:
        raise UserError(f"{place} holds no finished shards. Run `mallam pack`, or name a folder with an index.json.")
    if tokenizer is None:
        raise UserError(f"{place} does not say which tokenizer made it. Name that tokenizer's folder.")
    vocabulary = tokenizer if isinstance(tokenizer, Vocabulary) else read_vocabulary(Path(tokenizer))
    context = context or len(ForeignShard(next(iter(files.values()))[0], 0, vocabulary).tokens(0))
    sources = {}
    for name, listed in files.items():
        train, empty = (Split(group, context, vocabulary, ForeignShard) for group in (listed, []))
        digest = digest_of([[file.entry["samples"], file.entry["raw_data"]] for file in listed])
        summary = SourceSummary(digest, Counts(len(train), tokens=len(train) * context), {}, {})
        sources[name] = Source(train, empty, summary)
    return Shards(place, context, vocabulary, sources)


def _foreign_sources(place: str, cache: Cache) -> dict[str, list[ShardFile]]:
    """One source, `data`, if the folder has an index; otherwise one for each subfolder that has."""
    folders = {"data": place}
    if not is_url(place):
        if Path(place, ".lease").exists():  # ours, and unfinished
            return {}
        if not Path(place, mds.INDEX).exists():
            folders = {path.parent.name: str(path.parent) for path in sorted(Path(place).glob(f"*/{mds.INDEX}"))}
    indexes = {name: read_small(f"{folder}/{mds.INDEX}") for name, folder in folders.items()}
    found = {name: _files(folders[name], index, cache) for name, index in indexes.items() if index is not None}
    return {name: files for name, files in found.items() if files}


def _files(folder: str, index: bytes, cache: Cache) -> list[ShardFile]:
    place = f"{folder}/{mds.INDEX}"
    stored = _parse(place, index)
    if stored.get("version") != mds.VERSION:
        raise UserError(f"{place} has version {stored.get('version')}; mallam reads MDS version {mds.VERSION}.")
    for entry in stored["shards"]:
        if entry.get("format") != "mds":
            raise UserError(f"{place} lists shards in the '{entry.get('format')}' format; mallam reads 'mds'.")
    return [ShardFile(folder, entry, cache) for entry in stored["shards"] if entry["samples"]]


def _parse(place: str, content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise UserError(f"{place} is damaged ({error}). Restore it, or delete it and run `mallam pack`.") from None
