"""Reads what a shards folder holds, and records which runs depend on it. Nothing heavy is imported here."""

import os
from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..console import warn
from ..errors import UserError
from ..files import describe, digest_of, read_json, write_json
from ..lease import seems_held
from ..manifest import MANIFEST, Format, Manifest, has_checkpoints, read_manifest

if TYPE_CHECKING:
    from .reader import Shards

SHARDS = Format("shards", 1)
TRAIN, HELD_OUT = "train", "heldout"
HELD_OUT_TEXTS = f"{HELD_OUT}/documents.parquet"
SIDE_TABLE_SUFFIX = ".documents.parquet"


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
    """Identifies the training shards, through the hashes in their index."""
    train: Counts
    held_out: Mapping[str, Counts]
    """By language, in the order in which their samples lie in the split."""
    indexes: Mapping[str, str]
    """The checksum of each split's index.json."""
    repeated_tokens: int = 0
    """Of the training tokens, those in the further copies that `pack.repeat_quality` wrote."""

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        indexes = {split: manifest.files[f"{split}/index.json"].checksum for split in (TRAIN, HELD_OUT)}
        return cls.from_json({**manifest.details, "digest": indexes[TRAIN], "indexes": indexes})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        held_out = {language: Counts(**counts) for language, counts in stored["held_out"].items()}
        train, repeated = Counts(**stored["train"]), stored.get("repeated_tokens", 0)
        return cls(stored["digest"], train, held_out, stored["indexes"], repeated)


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
        """Each source's count, its additions included."""
        counts: dict[str, Counts] = {}
        for name, summary in self.sources.items():
            source = source_of(name, self.sources)
            counts[source] = counts.get(source, Counts()) + summary.train
        return counts


def addition_name(source: str, number: int) -> str:
    """Names the source made of the documents that `source` gained while in use: news+1, news+2."""
    return f"{source}+{number}" if number else source


def source_of(name: str, sources: Container[str]) -> str:
    """Returns the one of `sources` that `name` is an addition to, or else `name`."""
    source, _, number = name.rpartition("+")
    return source if number.isdigit() and source in sources else name


def read_catalog(folder: Path) -> Catalog | None:
    """Reads the counts of a committed shards folder from one small file."""
    manifest = read_manifest(folder, SHARDS)
    return Catalog.from_json(manifest.details) if manifest and "sources" in manifest.details else None


def read_vocabulary(folder: Path) -> Vocabulary:
    path, settings_path = folder / "tokenizer.json", folder / "tokenizer_config.json"
    for needed in (path, settings_path):
        if not needed.is_file():
            raise UserError(f"{needed} is missing. Run `mallam tokenizer`, or name a folder that holds a tokenizer.")
    ids, settings = _token_ids(read_json(path)), read_json(settings_path)
    pad, begin, end = (ids.get(_spelling(settings.get(f"{role}_token"))) for role in ("pad", "bos", "eos"))
    if end is None:
        raise UserError(f"{settings_path} names no eos_token of the vocabulary, and documents must end with one.")
    return Vocabulary(max(ids.values()) + 1, end if pad is None else pad, begin, end, describe(path).checksum)


def _token_ids(tokenizer: dict[str, Any]) -> dict[str | None, int]:
    pieces = tokenizer["model"]["vocab"]
    ids = pieces if isinstance(pieces, dict) else {piece: at for at, (piece, _score) in enumerate(pieces)}
    return {**ids, **{token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}}


def _spelling(token: str | dict[str, str] | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token


_CLAIM_FORMAT = Format("claim", 1)
_CLAIMS_FOLDER = ".claims"


@dataclass(frozen=True)
class Claim:
    path: Path
    run_dir: Path
    sources: Mapping[str, str]
    """The digest of each source that the run has read."""

    @property
    def is_active(self) -> bool:
        """A run that cannot be seen from here may have been moved, or live on another volume."""
        return not self.run_dir.is_dir() or has_checkpoints(self.run_dir) or seems_held(self.run_dir / "train")

    @property
    def remedy(self) -> str:
        return f"delete {self.run_dir / 'train' if self.run_dir.is_dir() else self.path}"


def claim_shards(shards: "Shards", run_dir: Path) -> None:
    """Keeps the shards as they are while this run trains, and for as long as it has a checkpoint."""
    folder = Path(shards.location)
    if not (folder / MANIFEST).is_file():  # remote, or someone else's: `pack` never writes there
        return
    # Relative, so that the claim holds when the two folders are copied or mounted elsewhere together.
    run = os.path.relpath(run_dir.resolve(), folder)
    path = folder / _CLAIMS_FOLDER / f"{digest_of(run)}.json"
    sources = dict(_read(path).sources) if path.exists() else {}
    sources |= {name: source.summary.digest for name, source in shards.sources.items()}
    try:
        write_json(path, _CLAIM_FORMAT.stamped({"run": run, "sources": sources}))
    except OSError as error:
        warn(f"Cannot mark {folder} as in use ({error.strerror}), so `mallam pack` will not know about this run.")


def standing_claims(folder: Path) -> list[Claim]:
    return [claim for path in sorted((folder / _CLAIMS_FOLDER).glob("*.json")) if (claim := _read(path)).is_active]


def sources_in_use(data_dir: Path) -> set[str]:
    """The sources that some run trains on."""
    return {name for claim in standing_claims(data_dir / "shards") for name in claim.sources}


def refuse_changing(folder: Path, digests: Mapping[str, str]) -> None:
    """Raises if committing these sources would change one that a run depends on."""
    catalog = read_catalog(folder)
    for claim in standing_claims(folder):
        for name, source in catalog.sources.items() if catalog else ():
            if claim.sources.get(name) == source.digest != digests.get(name):
                raise UserError(
                    f"The shards in {folder / name} would be {'changed' if name in digests else 'left out'}, but the "
                    f"run in {claim.run_dir} depends on them. Write to another folder or, to give that run up, "
                    f"{claim.remedy}."
                )


def _read(path: Path) -> Claim:
    stored = _CLAIM_FORMAT.read(path)
    return Claim(path, (path.parent.parent.resolve() / stored["run"]).resolve(), stored["sources"])
