"""What a shards folder holds, as its manifest records it. Nothing heavy is imported here."""

from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ..manifest import Format, Manifest, read_manifest

SHARDS = Format("shards", 1)
TRAIN, HELD_OUT = "train", "heldout"
HELD_OUT_TEXTS = f"{HELD_OUT}/documents.parquet"


@dataclass(frozen=True)
class Vocabulary:
    size: int
    pad_id: int = 0
    begin_id: int | None = 1
    end_id: int = 2
    digest: str = ""
    """The checksum of tokenizer.json."""


@dataclass(frozen=True)
class Counts:
    samples: int = 0
    documents: int = 0
    tokens: int = 0
    """With each document's begin and end tokens, without padding."""
    text_bytes: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(asdict(self).values(), asdict(other).values(), strict=True)))


@dataclass(frozen=True)
class SourceSummary:
    digest: str
    """Of the training shards, through the hashes in their index."""
    train: Counts
    held_out: Mapping[str, Counts]
    """By language, in the order in which their samples stand in the split."""
    indexes: Mapping[str, str]
    """The checksum of each split's index.json."""

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        indexes = {split: manifest.files[f"{split}/index.json"].checksum for split in (TRAIN, HELD_OUT)}
        return cls.from_json({**manifest.details, "digest": indexes[TRAIN], "indexes": indexes})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        held_out = {language: Counts(**counts) for language, counts in stored["held_out"].items()}
        return cls(stored["digest"], Counts(**stored["train"]), held_out, stored["indexes"])


@dataclass(frozen=True)
class Catalog:
    context: int
    vocabulary: Vocabulary
    sources: Mapping[str, SourceSummary]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        sources = {name: SourceSummary.from_json(source) for name, source in stored["sources"].items()}
        return cls(stored["context"], Vocabulary(**stored["vocabulary"]), sources)

    def train_counts(self) -> dict[str, Counts]:
        """Each source's, its additions included."""
        counts: dict[str, Counts] = {}
        for name, summary in self.sources.items():
            source = source_of(name, self.sources)
            counts[source] = counts.get(source, Counts()) + summary.train
        return counts


def addition_name(source: str, number: int) -> str:
    """The shards of the documents that a source gained while in use are a source of their own: news+1, news+2."""
    return f"{source}+{number}" if number else source


def source_of(name: str, sources: Container[str]) -> str:
    """The one of `sources` that `name` is an addition to, or else `name`."""
    source, _, number = name.rpartition("+")
    return source if number.isdigit() and source in sources else name


def read_catalog(folder: Path) -> Catalog | None:
    """The counts of a committed shards folder, at the cost of one small file."""
    manifest = read_manifest(folder, SHARDS)
    return Catalog.from_json(manifest.details) if manifest and "sources" in manifest.details else None
