"""Opening a shards folder, here or remote, written by us or by others."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from ..console import warn
from ..errors import UserError
from ..files import digest_of
from ..manifest import MANIFEST
from . import mds, remote
from .cache import Cache, default_folder
from .catalog import HELD_OUT, SHARDS, TRAIN, Catalog, Counts, SourceSummary, Vocabulary, source_of
from .shard import ForeignShard, Shard
from .split import Split
from .storage import ShardFile, read_small
from .vocabulary import read_vocabulary

if TYPE_CHECKING:
    from ..config import RunConfig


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
    """Reads only the indexes. `tokenizer` and `context` are for shards of others, which do not record them."""
    place = str(location).rstrip("/") if remote.is_remote(location) else str(Path(location).expanduser().resolve())
    cache = Cache(Path(cache_dir or default_folder()), cache_limit)
    manifest = _parse(f"{place}/{MANIFEST}", read_small(f"{place}/{MANIFEST}") or b"{}")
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
    """The shards that a run trains on: of its own sources, where other runs share the folder."""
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


def _open_split(place: str, source: str, split: str, catalog: Catalog, cache: Cache) -> Split:
    folder = f"{place}/{source}/{split}"
    index = read_small(f"{folder}/{mds.INDEX}")
    if index is None or xxhash.xxh3_128_hexdigest(index) != catalog.sources[source].indexes[split]:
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
    if not remote.is_remote(place):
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
