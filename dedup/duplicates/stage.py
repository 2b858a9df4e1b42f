"""The dedup stage of a run: clean/ to dedup/."""

from collections.abc import Mapping
from typing import Any

from mallam import manifest
from mallam.config import RunConfig
from mallam.files import digest_of
from mallam.ledger import DOCUMENTS, SourceFolder, committed_sources, readable_sources
from mallam.manifest import Fingerprint
from mallam.rules import wanted_fingerprint


def check(config: RunConfig) -> None:
    """The config's types say all that can be known before the documents exist."""


def why_outdated(config: RunConfig) -> str | None:
    sources = committed_sources(config.data_dir / "clean")
    if sources is None:
        return "clean has not finished"
    folder = config.data_dir / "dedup"
    reason = manifest.why_outdated(folder, DOCUMENTS, _whole_fingerprint(config, sources))
    for name, fingerprint in _source_fingerprints(config, sources).items():
        reason = reason or manifest.why_outdated(folder / name, DOCUMENTS, fingerprint)
    return reason


def run(config: RunConfig) -> None:
    if why_outdated(config) is None:
        return
    from .parts import dedup_sources

    sources = readable_sources(config.data_dir / "clean")
    dedup_sources(config, sources, _source_fingerprints(config, sources), _whole_fingerprint(config, sources))


def _settings(config: RunConfig) -> dict[str, Any]:
    return {"dedup": config.dedup.model_dump(mode="json")}


def _whole_fingerprint(config: RunConfig, sources: Mapping[str, SourceFolder]) -> Fingerprint:
    inputs = {f"clean/{name}": source.digest for name, source in sources.items()}
    return Fingerprint(_settings(config), {**inputs, "the order of the sources": digest_of(list(sources))})


def _source_fingerprints(config: RunConfig, sources: Mapping[str, SourceFolder]) -> dict[str, Fingerprint]:
    """A source's fate depends on the sources before it, and never on those after it."""
    fingerprints, earlier = {}, ""
    for name, source in sources.items():
        inputs = {f"clean/{name}": source.digest, "the earlier sources": earlier}
        folder = config.data_dir / "dedup" / name
        fingerprints[name] = wanted_fingerprint(config, "dedup", folder, Fingerprint(_settings(config), inputs))
        if config.dedup.scope == "all":
            earlier = digest_of(inputs)
    return fingerprints
