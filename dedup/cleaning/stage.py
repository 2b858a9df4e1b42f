"""The clean stage: documents/ to clean/, a folder a source."""

from collections.abc import Iterable, Mapping
from typing import Any

from mallam import manifest
from mallam.config import RunConfig
from mallam.errors import UserError
from mallam.files import content_checksums, digest_of
from mallam.lease import Lease
from mallam.ledger import DOCUMENTS, SourceFolder, commit_sources, committed_sources, readable_sources
from mallam.manifest import MANIFEST, PRUNED, Fingerprint, read_manifest
from mallam.readers import find_files
from mallam.rules import wanted_fingerprint

from .functions import NamedFunction
from .keep_list import check_keep_list
from .tally import Tally, print_tallies


def check(config: RunConfig) -> None:
    for name, source in config.sources.items():
        if source.languages:
            check_keep_list(f"sources.{name}.languages", source.languages, config.clean.language_words)
    _own_files(config)
    settings = config.clean
    # These load heavy modules, which a stage with nothing to do can spare itself.
    if (settings.functions or settings.benchmarks or settings.patterns) and why_outdated(config):
        from .cleaner import Cleaner

        Cleaner.of(settings)


def why_outdated(config: RunConfig) -> str | None:
    sources = committed_sources(config.data_dir / "documents")
    if sources is None or sources.keys() != config.sources.keys():
        return "scrape has not finished"
    folder = config.data_dir / "clean"
    fingerprints = _fingerprints(config, sources)
    reason = manifest.why_outdated(folder, DOCUMENTS, _stage_fingerprint(fingerprints))
    for name, fingerprint in fingerprints.items():
        reason = reason or manifest.why_outdated(folder / name, DOCUMENTS, fingerprint)
    if reason is None and _losses(config, _tallies(config, sources)):
        return "a source lost more than clean.max_loss"
    return reason


def run(config: RunConfig) -> None:
    if why_outdated(config) is None:
        return
    sources, folder = readable_sources(config.data_dir / "documents"), config.data_dir / "clean"
    if sources.keys() != config.sources.keys():
        raise UserError(
            f"{config.data_dir / 'documents'} holds other sources than the run file. Run `mallam scrape` first."
        )
    fingerprints = _fingerprints(config, sources)
    with Lease(folder) as lease:
        stale = {
            name: fingerprint
            for name, fingerprint in fingerprints.items()
            if manifest.why_outdated(folder / name, DOCUMENTS, fingerprint) or (folder / name / PRUNED).exists()
        }
        # From here until the commit, dedup must not take the folder for finished.
        (folder / MANIFEST).unlink(missing_ok=True)
        if stale:
            from .parts import clean_sources

            clean_sources(config, [sources[name] for name in stale], stale, lease)
        print_tallies(tallies := _tallies(config, sources))
        if losses := _losses(config, tallies):
            raise UserError(
                f"{'; '.join(losses)}. That is more than clean.max_loss ({config.clean.max_loss}). "
                f"See why in {folder}/SOURCE/dropped-*.parquet. Then change the source's `profile` or `languages`, "
                "turn a rule off with clean.skip, or accept the loss with --set clean.max_loss=1."
            )
        commit_sources(lease, _stage_fingerprint(fingerprints), sources)


def _tallies(config: RunConfig, sources: Mapping[str, SourceFolder]) -> dict[str, Tally]:
    manifests = {name: read_manifest(config.data_dir / "clean" / name, DOCUMENTS) for name in sources}
    return {name: Tally(**found.details["rules"]) for name, found in manifests.items() if found}


def _losses(config: RunConfig, tallies: Mapping[str, Tally]) -> list[str]:
    losses = {name: tally.excessive_loss(config.clean.max_loss) for name, tally in tallies.items()}
    return [f"'{name}' would lose {loss}" for name, loss in losses.items() if loss]


def _own_files(config: RunConfig) -> dict[str, str]:
    """Digests of the user's functions and benchmarks, under names that hold no folder."""
    functions = [NamedFunction.read(reference) for reference in config.clean.functions]
    digests = {f"function {number}, {each.label},": each.digest for number, each in enumerate(functions, 1)}
    for number, benchmark in enumerate(config.clean.benchmarks, 1):
        paths = [file.path for file in find_files([benchmark.path])]
        checksums = content_checksums(paths, config.data_dir / "clean" / f".benchmark-{number}.json")
        digests[f"benchmark {number}, {benchmark.path.name},"] = digest_of([checksums, benchmark.fields])
    return digests


def _fingerprints(config: RunConfig, sources: Mapping[str, SourceFolder]) -> dict[str, Fingerprint]:
    """`max_loss` is left out: it changes no document, so accepting a loss redoes nothing."""
    unshared = {"max_loss", "profiles", "functions", "benchmarks"}
    shared = config.clean.model_dump(mode="json", exclude_defaults=True, exclude=unshared)
    own_files, fingerprints = _own_files(config), {}
    for name, documents in sources.items():
        source = config.sources[name]
        limits = getattr(config.clean.profiles, source.profile).model_dump(mode="json", exclude_defaults=True)
        settings = {
            "clean": shared | {"profiles": {source.profile: limits}},
            "sources": {name: {"profile": source.profile, "languages": list(source.languages)}},
        }
        fingerprint = Fingerprint(settings, {f"the text of {name}": documents.digest, **own_files})
        fingerprints[name] = wanted_fingerprint(config, "clean", config.data_dir / "clean" / name, fingerprint)
    return fingerprints


def _stage_fingerprint(fingerprints: Mapping[str, Fingerprint]) -> Fingerprint:
    """The sources' fingerprints as one, so that a change is reported under the key that the user wrote."""
    settings = [fingerprint.settings for fingerprint in fingerprints.values()]
    clean = _union(each["clean"] for each in settings) | {
        "profiles": _union(each["clean"]["profiles"] for each in settings)
    }
    sources = _union(each["sources"] for each in settings)
    inputs = _union(fingerprint.inputs for fingerprint in fingerprints.values())
    return Fingerprint({"clean": clean, "sources": sources, "the order of sources": list(sources)}, inputs)


def _union(mappings: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for mapping in mappings for key, value in mapping.items()}
