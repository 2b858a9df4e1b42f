"""The clean stage: documents/ to clean/ in a run, or files to --out. Heavy modules load only when there is work."""

import contextlib
import os
import pickle
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from mallam import manifest
from mallam.config import RunConfig
from mallam.config.data import CleanConfig, Profile
from mallam.config.load import validated
from mallam.errors import UserError, nearest_hint
from mallam.executor import local_executor, open_executor
from mallam.files import atomic_file, describe, digest_of
from mallam.inputs import Input, Paths, Piece, file_inputs, refuse_changed, split_settings, stored_inputs, total_size
from mallam.ledger import DOCUMENTS, Filtered, SourceFolder, committed_sources, readable_sources
from mallam.manifest import MANIFEST, PRUNED, Fingerprint, has_checkpoints, read_manifest
from mallam.readers import find_files, mostly_code
from mallam.rules import changes_to, source_in_run, wanted_fingerprint, with_rules
from mallam.shards.catalog import sources_in_use
from mallam.stage import Job, Runner

from .functions import Function, NamedFunction
from .tally import MIN_DOCUMENTS_TO_COUNT, Tally, print_tallies

if TYPE_CHECKING:
    from mallam.sinks import Result

    from .cleaner import Cleaner
    from .learning import Learnt

_LEARNT = "what clean learnt from all sources"
_LEARNT_FOLDER = ".learnt"


def _learn(runner: Runner, inputs: Sequence[Input], cleaners: Mapping[str, "Cleaner"]) -> "Learnt":
    jobs = (Job(each.name, partial(_sample, cleaners[each.name]), each.pieces()) for each in inputs)
    return cleaners[inputs[0].name].learn(sample for _, sample in runner.map("learning", jobs, total_size(inputs)))


def _clean(
    runner: Runner,
    inputs: Sequence[Input],
    cleaners: Mapping[str, "Cleaner"],
    wanted: Mapping[str, Fingerprint],
    learnt: Mapping[str, "Learnt"],
) -> dict[str, Tally]:
    """Cleans and commits the `wanted` sources that are out of date, and returns their tallies."""
    opened = {name for name in wanted if runner.open(name, _with_learnt(wanted[name], learnt[name].digest))}
    stale, tallies = [each for each in inputs if each.name in opened], {}
    jobs = (
        Job(each.name, partial(_clean_piece, replace(cleaners[each.name], learnt=learnt[each.name])), each.pieces())
        for each in stale
    )
    runner.write("clean", jobs, total_size(stale))
    for name in runner.outputs:
        tallies[name] = Tally.total(Tally(**details["rules"]) for details in runner.details(name))
        runner.commit_source(name, {"rules": tallies[name].to_json()})
    return tallies


def _sample(cleaner: "Cleaner", piece: Piece) -> Any:
    return cleaner.sample(piece.read(full=False).documents)


def _clean_piece(cleaner: "Cleaner", piece: Piece) -> "Result":
    import pyarrow as pa

    from mallam.sinks import Result

    rows = piece.read()
    kept, dropped, tally = cleaner.clean(rows.documents)
    return Result.of(rows.received, kept, pa.concat_tables([dropped, rows.skipped]), rules=tally.to_json())


def _with_learnt(fingerprint: Fingerprint, digest: str | None) -> Fingerprint:
    return replace(fingerprint, inputs={**fingerprint.inputs, _LEARNT: digest}) if digest else fingerprint


def _own_files(settings: CleanConfig, stored: Collection[str] = ()) -> dict[str, str]:
    """Digests of the user's functions, benchmarks and samples, under names that hold no folder."""

    def checksums(path: Path) -> list[str]:
        return [describe(file.path).checksum for file in find_files([path])]

    functions = [NamedFunction.read(reference) for reference in settings.functions]
    digests = {  # version 1 of the rules `stored` a function's digest without its imports
        f"function {number}, {each.label},": each.file_digest if each.file_digest in stored else each.digest
        for number, each in enumerate(functions, 1)
    }
    for number, benchmark in enumerate(settings.benchmarks, 1):
        digests[f"benchmark {number}, {benchmark.path.name},"] = digest_of(
            [checksums(benchmark.path), benchmark.fields]
        )
    return digests | {name: digest_of(checksums(path)) for name, path in settings.files.items()}


def _fingerprint(
    settings: CleanConfig, name: str, profile: Profile, languages: Sequence[str], inputs: Mapping[str, str]
) -> Fingerprint:
    """`max_loss` is left out: it changes no document, so accepting a loss redoes nothing."""
    apart: dict[str, Any] = dict.fromkeys(("max_loss", "profiles", "functions", "benchmarks", "language_samples"), True)
    shared = settings.model_dump(mode="json", exclude_defaults=True, exclude=apart | {"quality": {"sample"}})
    limits = getattr(settings.profiles, profile).model_dump(mode="json", exclude_defaults=True)
    source = {"profile": profile, "languages": list(languages)}
    return Fingerprint({"clean": shared | {"profiles": {profile: limits}}, "sources": {name: source}}, inputs)


# In a run


def check(config: RunConfig) -> None:
    settings = config.clean
    for name, source in config.sources.items():
        if source.languages:
            settings.check_keep_list(f"sources.{name}.languages", source.languages)
    # The cleaner loads heavy modules, which a stage with nothing to do can spare itself.
    if (_own_files(settings) or settings.patterns or settings.strip) and why_outdated(config):
        from .cleaner import Cleaner

        Cleaner.of(settings)


def _own_files_in_run(config: RunConfig) -> dict[str, str]:
    kept = read_manifest(config.data_dir / "clean", DOCUMENTS) if has_checkpoints(config.run_dir) else None
    return _own_files(config.clean, kept.fingerprint.inputs.values() if kept else ())


def changed_settings(config: RunConfig, name: str) -> list[str]:
    source = source_in_run(config, name)
    fingerprint = _fingerprint(config.clean, name, source.profile, source.languages, _own_files_in_run(config))
    return changes_to(config, "clean", name, fingerprint)


def why_outdated(config: RunConfig) -> str | None:
    sources = committed_sources(config.data_dir / "documents")
    if sources is None or sources.keys() != config.sources.keys():
        return "scrape has not finished"
    fingerprints = _fingerprints(config, sources)
    reason = manifest.why_outdated(config.data_dir / "clean", DOCUMENTS, _stage_fingerprint(fingerprints))
    for name, fingerprint in fingerprints.items():
        reason = reason or _why_source_outdated(config, name, fingerprint)
    if reason is None and _losses(config, _tallies(config)):
        return "a source lost more than clean.max_loss"
    return reason


def run(config: RunConfig) -> None:
    if why_outdated(config) is None:
        return
    from mallam.sinks import FolderSink

    from .cleaner import Cleaner

    sources, folder = readable_sources(config.data_dir / "documents"), config.data_dir / "clean"
    if sources.keys() != config.sources.keys():
        raise UserError(
            f"{config.data_dir / 'documents'} holds other sources than the run file. Run `mallam scrape` first."
        )
    inputs, common = stored_inputs(sources), Cleaner.of(config.clean)
    cleaners = {
        name: replace(common, profile=source_in_run(config, name).profile, languages=source.languages)
        for name, source in config.sources.items()
    }
    fingerprints = _fingerprints(config, sources)
    # What is learnt from new text must not alter the sources that a run in progress trains on.
    in_progress = has_checkpoints(config.run_dir) or bool(sources_in_use(config.data_dir))
    wanted = {
        name: fingerprint
        for name, fingerprint in fingerprints.items()
        if not in_progress or _why_source_outdated(config, name, fingerprint) or (folder / name / PRUNED).exists()
    }
    with Runner(FolderSink(folder), open_executor(config, common.suits_threads(total_size(inputs) or 0))) as runner:
        learnt = _earlier_learnt(folder, wanted) if in_progress else {}
        if learnt.keys() != wanted.keys():
            learnt = dict.fromkeys(wanted, _saved(_learn(runner, inputs, cleaners), folder)) | learnt
        _clean(runner, inputs, cleaners, wanted, learnt)
        print_tallies(tallies := _tallies(config))
        if losses := _losses(config, tallies):
            (folder / MANIFEST).unlink(missing_ok=True)
            raise UserError(
                f"{'; '.join(losses)}. That is more than clean.max_loss ({config.clean.max_loss}). "
                f"See why in {folder}/SOURCE/dropped-*.parquet. Then change the source's `profile` or `languages`, "
                "turn a rule off with clean.skip, or accept the loss with --set clean.max_loss=1."
            )
        runner.commit(sources, _stage_fingerprint(fingerprints))
        used = {_with_stored_learnt(Fingerprint(), folder / name).inputs.get(_LEARNT) for name in sources}
        for unused in [path for path in folder.glob(f"{_LEARNT_FOLDER}/*") if path.name not in used]:
            unused.unlink()


def _saved(learnt: "Learnt", folder: Path) -> "Learnt":
    with atomic_file(folder / _LEARNT_FOLDER / learnt.digest) as file:
        pickle.dump(learnt, file)
    return learnt


def _earlier_learnt(folder: Path, wanted: Mapping[str, Fingerprint]) -> dict[str, "Learnt"]:
    """What each source was last cleaned with, where nothing but its text has changed since."""
    found = {}
    for name, fingerprint in wanted.items():
        stored = read_manifest(folder / name, DOCUMENTS)
        if stored is None or (digest := stored.fingerprint.inputs.get(_LEARNT)) is None:
            continue
        if set(_with_learnt(fingerprint, digest).changes_since(stored.fingerprint)) <= {f"the text of {name} changed"}:
            with contextlib.suppress(Exception):  # only a cache: lost, damaged, or of another release
                if (learnt := pickle.loads((folder / _LEARNT_FOLDER / digest).read_bytes())).digest == digest:
                    found[name] = learnt
    return found


def _why_source_outdated(config: RunConfig, name: str, fingerprint: Fingerprint) -> str | None:
    folder = config.data_dir / "clean" / name
    return manifest.why_outdated(folder, DOCUMENTS, _with_stored_learnt(fingerprint, folder))


def _with_stored_learnt(fingerprint: Fingerprint, folder: Path) -> Fingerprint:
    """What is learnt is known only after a pass over all the text, so the stored digest stands in for it."""
    stored = read_manifest(folder, DOCUMENTS)
    return _with_learnt(fingerprint, stored.fingerprint.inputs.get(_LEARNT) if stored else None)


def _tallies(config: RunConfig) -> dict[str, Tally]:
    manifests = {name: read_manifest(config.data_dir / "clean" / name, DOCUMENTS) for name in config.sources}
    return {name: Tally(**found.details["rules"]) for name, found in manifests.items() if found}


def _losses(config: RunConfig, tallies: Mapping[str, Tally]) -> list[str]:
    losses = {name: tally.excessive_loss(config.clean.max_loss) for name, tally in tallies.items()}
    return [f"'{name}' would lose {loss}" for name, loss in losses.items() if loss]


def _fingerprints(config: RunConfig, sources: Mapping[str, SourceFolder]) -> dict[str, Fingerprint]:
    """Each source's, without what is learnt."""
    own_files, fingerprints = _own_files_in_run(config), {}
    for name, documents in sources.items():
        source, folder = source_in_run(config, name), config.data_dir / "clean" / name
        inputs = {f"the text of {name}": documents.digest, **own_files}
        fingerprint = _fingerprint(config.clean, name, source.profile, source.languages, inputs)
        fingerprint = wanted_fingerprint(config, "clean", folder, _with_stored_learnt(fingerprint, folder))
        fingerprints[name] = replace(fingerprint, inputs=inputs)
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


# Alone


@dataclass(frozen=True)
class CleanResult(Filtered):
    rules: Mapping[str, Tally]
    """For each source, `outcomes` and `changes` by script and rule, and the kept documents' `languages`."""


def clean(
    files: Paths,
    out: str | os.PathLike[str],
    *,
    profile: Profile | None = None,
    languages: str | Sequence[str] = (),
    functions: Sequence["str | Function"] = (),
    workers: int | None = None,
    **settings: Any,
) -> CleanResult:
    """Writes to `out` the documents that pass the rules, repaired and with their `lang`.

    The suffix of `out` picks JSONL (plain, .gz or .zst) or Parquet. `settings` are the keys of a run file's `clean`
    section and those that say how to read files. `functions` may also hold the functions themselves. Bad input raises
    `UserError`. After a kill, the same call goes on from the last finished piece.
    """
    from mallam.sinks import FileSink

    options, config = split_settings(settings, CleanConfig)
    inputs = file_inputs(files, options)
    sink = FileSink(out, found := [file for each in inputs for file in each.files])
    common = _cleaner(config, profile, languages, functions)
    cleaners = {each.name: replace(common, profile=profile or _likely_profile(each)) for each in inputs}
    # A function object has no digest, so its results are never reused.
    code = [each.digest if isinstance(each, NamedFunction) else secrets.token_hex() for each in common.functions]
    own_files, wanted = _own_files(config) | {"functions": digest_of(code)}, {}
    for each in inputs:
        digests = {"its files": each.digest, **own_files}
        fingerprint = _fingerprint(config, each.name, cleaners[each.name].profile, common.languages, digests)
        wanted[each.name] = with_rules("clean", fingerprint)
    threads = common.suits_threads(sum(file.path.stat().st_size for file in found))
    with Runner(sink, local_executor(workers, threads)) as runner:
        tallies = _clean(runner, inputs, cleaners, wanted, dict.fromkeys(wanted, _learn(runner, inputs, cleaners)))
        refuse_changed(inputs)
        if loss := _loss_alone(tallies, config.max_loss):
            raise UserError(
                f"{loss}. That is more than max_loss ({config.max_loss}), so {out} was not written. "
                f"See why in {sink.publish_drops(runner.lease)}. Then change --profile or --language, turn a rule off "
                "with --skip, or accept the loss with --max-loss 1."
            )
        runner.commit(wanted)
    return CleanResult(sink.out, sink.dropped_out, {name: runner.ledger(name) for name in wanted}, tallies)


def _cleaner(
    config: CleanConfig, profile: str | None, languages: str | Sequence[str], functions: Sequence["str | Function"]
) -> "Cleaner":
    from .cleaner import Cleaner

    if profile is not None and profile not in get_args(Profile):
        raise UserError(f"There is no profile '{profile}'. {nearest_hint(profile, get_args(Profile))}")
    keep = [languages] if isinstance(languages, str) else list(languages)
    config.check_keep_list("The list of languages", keep)
    named = [
        validated(CleanConfig, {"functions": each}).functions[0] if isinstance(each, str) else each
        for each in functions
    ]
    return replace(Cleaner.of(config, named), languages=keep)


def _likely_profile(source: Input) -> Profile:
    return "code" if mostly_code(source.files) else "prose"


def _loss_alone(tallies: Mapping[str, Tally], max_loss: float) -> str | None:
    """A file of a few documents, such as one page among many, is judged only as a part of the whole."""
    judged = {
        f"'{name}'": tally for name, tally in tallies.items() if tally.documents.total() >= MIN_DOCUMENTS_TO_COUNT
    }
    for name, tally in (judged | {"The input": Tally.total(tallies.values())}).items():
        if loss := tally.excessive_loss(max_loss):
            return f"{name} would lose {loss}"
    return None
