"""Committing a shards folder: windows into a source, and sources into the whole, by merging their indexes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from ..config.data import PackConfig
from ..files import atomic_file, describe, read_json
from ..lease import Lease
from ..manifest import MANIFEST, Fingerprint, Manifest, read_manifest
from ..output import Output, Part
from . import mds
from .catalog import HELD_OUT, SHARDS, TRAIN, Catalog, Counts, SourceSummary, Vocabulary
from .claims import refuse_changing
from .writer import Encoded, write_window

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
    """Each language is packed apart, so that its loss can be told. `more` names files that go with them."""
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
    """The leased folder becomes these committed sources. Its own index lists all their training shards."""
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
