"""Which sources must be packed, and whether that is allowed. Nothing heavy is imported here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mallam import manifest
from mallam.config.data import PackConfig
from mallam.errors import UserError
from mallam.files import describe, digest_of
from mallam.shards.catalog import SHARDS, SourceSummary, read_catalog
from mallam.shards.claims import Claim, standing_claims

from .. import existing
from ..training.folder import refuse_newer

_DOCUMENTS = "its text"


@dataclass(frozen=True)
class Plan:
    folder: Path
    pack: PackConfig
    tokenizer: Path
    sources: Mapping[str, str]
    """The digest of each source's documents."""

    def fingerprint(self, name: str) -> manifest.Fingerprint:
        inputs = {"the tokenizer": self.tokenizer_digest, _DOCUMENTS: self.sources[name]}
        return manifest.Fingerprint(self._settings, inputs)

    def stale(self) -> dict[str, str]:
        """The sources to pack, each with the reason."""
        used, reasons = self.in_use(), {}
        for name in self.sources:
            wanted = self.fingerprint(name)
            if self.pack.keep_in_use and name in used:
                wanted = replace(wanted, inputs={**wanted.inputs, _DOCUMENTS: self._made(name).inputs[_DOCUMENTS]})
            reasons[name] = manifest.why_outdated(self.folder / name, SHARDS, wanted)
        return {name: reason for name, reason in reasons.items() if reason}

    def listed(self) -> list[str]:
        """The folder's sources. One that a run depends on stays, even if this config does not name it."""
        return list(dict.fromkeys([*self.sources, *self.in_use()]))

    def why_outdated(self) -> str | None:
        catalog = read_catalog(self.folder)
        if catalog is None:
            return "it has not finished" if self.folder.is_dir() else "it has not run"
        if stale := self.stale():
            name = next(iter(stale))
            more = f"; and {len(stale) - 1} more sources" if len(stale) > 1 else ""
            return (f"{name}: {stale[name]}" if name in catalog.sources else f"{name} is new") + more
        if {name: self.summary(name) for name in self.listed()} != catalog.sources:
            return "its list of sources changed"
        return None if (self.folder / "index.json").is_file() else "its index is missing"

    def in_use(self) -> dict[str, Claim]:
        """For each source whose present shards a run depends on, one such run."""
        used = {}
        for claim in standing_claims(self.folder):
            for name, digest in claim.sources.items():
                if (made := self.summary(name)) and made.digest == digest:
                    used[name] = claim
        return used

    def refuse_overwriting(self) -> None:
        """Mending a damaged shard is allowed, since it makes the same bytes."""
        if (self.folder / "index.json").exists() and not self._is_ours():
            raise UserError(f"{self.folder} holds shards that mallam did not write. Choose another folder.")
        stale = self.stale()
        for name, claim in self.in_use().items():
            made = self._made(name)
            wanted = self.fingerprint(name) if name in stale else replace(made, settings=self._settings)
            if self.sources:
                wanted = replace(wanted, inputs={**wanted.inputs, "the tokenizer": self.tokenizer_digest})
            if changes := wanted.changes_since(made):
                raise UserError(_refusal(self.folder / name, changes, claim))

    def _is_ours(self) -> bool:
        return (self.folder / ".lease").exists() or read_catalog(self.folder) is not None

    def summary(self, name: str) -> SourceSummary | None:
        made = manifest.read_manifest(self.folder / name, SHARDS)
        return SourceSummary.of(made) if made else None

    def _made(self, name: str) -> manifest.Fingerprint:
        made = manifest.read_manifest(self.folder / name, SHARDS)
        assert made is not None
        return made.fingerprint

    @cached_property
    def _settings(self) -> dict[str, Any]:
        changed = self.pack.model_dump(mode="json", exclude_defaults=True, exclude={"keep_in_use"})
        if not changed.get("held_out"):
            changed.pop("held_out", None)
        return {"pack": {"context": self.pack.context, "method": self.pack.method, **changed}}

    @cached_property
    def tokenizer_digest(self) -> str:
        refuse_newer(self.tokenizer)
        paths = [self.tokenizer / name for name in existing.FILES]
        return digest_of([describe(path).checksum for path in paths if path.is_file()])


def _refusal(folder: Path, changes: list[str], claim: Claim) -> str:
    keep = ", or set pack.keep_in_use=true to keep these shards and pack only the other sources"
    return (
        f"The shards in {folder} would be overwritten ({'; '.join(changes)}), but the run in {claim.run_dir} depends "
        f"on them. To go on with that run, undo the change{keep * (changes == [f'{_DOCUMENTS} changed'])}. For a new "
        f"model, set another run_dir and data_dir. To give that run up, {claim.remedy}."
    )
