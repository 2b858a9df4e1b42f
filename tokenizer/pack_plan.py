"""Which sources must be packed, and whether that is allowed.

Shards that a run depends on are never changed. Documents that such a source gains are packed beside it, as the
additions SOURCE+1, SOURCE+2 and so on.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from mallam import manifest
from mallam.config.data import PackConfig
from mallam.errors import UserError
from mallam.files import digest_of
from mallam.manifest import RULES, Fingerprint
from mallam.shards.catalog import (
    HELD_OUT,
    SHARDS,
    TRAIN,
    Claim,
    SourceSummary,
    addition_name,
    read_catalog,
    standing_claims,
)

from . import existing

TEXT, _TOKENIZER, _EARLIER = "its text", "the tokenizer", "its earlier shards"


class Target(NamedTuple):
    """A subfolder of the shards: a source, or an addition to one."""

    source: str
    fingerprint: Fingerprint
    earlier: tuple[str, ...]
    """The subfolders that hold the source's other documents."""


@dataclass(frozen=True)
class Plan:
    folder: Path
    pack: PackConfig
    tokenizer: Path
    sources: Mapping[str, str]
    """The digest of each source's documents."""
    versioned: Callable[[Path, Fingerprint], Fingerprint]
    """Adds the version of the rules to a subfolder's fingerprint."""

    def targets(self) -> dict[str, Target]:
        """Each source's subfolders in use, and a last one for its present documents unless those have them."""
        used, targets = self.in_use(), {}
        for source, digest in self.sources.items():
            earlier: list[str] = []
            for name in map(partial(addition_name, source), itertools.count()):
                if earlier and name in self.sources:
                    raise UserError(f"Text added to '{source}' is packed as '{name}'. Rename the source of that name.")
                made = self._made(name) if name in used else None
                inputs = {_TOKENIZER: self.tokenizer_digest, TEXT: made.inputs.get(TEXT, "") if made else digest}
                if earlier:
                    inputs[_EARLIER] = digest_of([used[each].sources[each] for each in earlier])
                targets[name] = Target(source, self._wanted(name, inputs, made), tuple(earlier))
                if inputs[TEXT] == digest and (not made or addition_name(source, len(earlier) + 1) not in used):
                    break
                earlier.append(name)
        return targets

    def stale(self) -> dict[str, str]:
        """The subfolders to pack, each with the reason."""
        targets = self.targets().items()
        reasons = {name: manifest.why_outdated(self.folder / name, SHARDS, each.fingerprint) for name, each in targets}
        return {name: reason for name, reason in reasons.items() if reason}

    def listed(self) -> list[str]:
        """The folder's sources. One that a run depends on stays, even if this config does not name it."""
        filled = [name for name, target in self.targets().items() if not target.earlier or self._has_documents(name)]
        return list(dict.fromkeys([*filled, *self.in_use()]))

    def why_outdated(self) -> str | None:
        catalog = read_catalog(self.folder)
        if catalog is None:
            return "it has not finished" if self.folder.is_dir() else "it has not run"
        if stale := self.stale():
            name = next(iter(stale))
            source, more = self.targets()[name].source, f"; and {len(stale) - 1} more sources" * (len(stale) > 1)
            if name in catalog.sources:
                return f"{name}: {stale[name]}{more}"
            return f"{name} is new{more}" if name == source else f"{source}: {TEXT} changed{more}"
        if {name: self.summary(name) for name in self.listed()} != catalog.sources:
            return "its list of sources changed"
        return None if (self.folder / "index.json").is_file() else "its index is missing"

    def in_use(self) -> dict[str, Claim]:
        """For each subfolder whose present shards a run depends on, one such run."""
        used = {}
        for claim in standing_claims(self.folder):
            for name, digest in claim.sources.items():
                if (made := self.summary(name)) and made.digest == digest:
                    used[name] = claim
        return used

    def refuse_overwriting(self) -> None:
        """Spares others' files, and shards in use. Repairing a damaged shard is allowed: it makes the same bytes."""
        if not (self.folder / ".lease").exists() and read_catalog(self.folder) is None:
            inner = (f"{name}/{split}" for name in self.sources for split in (TRAIN, HELD_OUT))
            for path in (self.folder / name for name in ("index.json", *inner) if (self.folder / name).exists()):
                raise UserError(f"{path} would be overwritten, and mallam did not write it. Choose another folder.")
        for name, claim in self.in_use().items():
            made = self._made(name)
            inputs = {**made.inputs, _TOKENIZER: self.tokenizer_digest} if self.sources else made.inputs
            if changes := self._wanted(name, inputs, made).changes_since(made):
                raise refusal(self.folder / name, "; ".join(changes), claim)

    def summary(self, name: str) -> SourceSummary | None:
        made = manifest.read_manifest(self.folder / name, SHARDS)
        return SourceSummary.of(made) if made else None

    def _has_documents(self, name: str) -> bool:
        return bool((made := self.summary(name)) and (made.train.documents or made.held_out))

    def _wanted(self, name: str, inputs: Mapping[str, str], in_use: Fingerprint | None) -> Fingerprint:
        """Shards in use stay under the rules of the release that made them."""
        wanted = self.versioned(self.folder / name, Fingerprint(self._settings, inputs))
        if in_use is None:
            return wanted
        rules = {key: value for key, value in in_use.settings.items() if key == RULES}
        return replace(wanted, settings={"pack": wanted.settings["pack"], **rules})

    def _made(self, name: str) -> Fingerprint:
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
        return existing.tokenizer_digest(self.tokenizer)


def refusal(folder: Path, cause: str, claim: Claim, other_way: str = "") -> UserError:
    return UserError(
        f"The shards in {folder} would be overwritten ({cause}), but the run in {claim.run_dir} depends on them. To go "
        f"on with that run, undo the change{other_way}. For a new model, set another run_dir and data_dir. To give "
        f"that run up, {claim.remedy}."
    )
