"""The tokenizer stage: makes a tokenizer folder and measures it, in a run or alone. Heavy modules load late."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from mallam import manifest
from mallam.config import RunConfig
from mallam.config.data import HeldOutConfig, TokenizerConfig
from mallam.console import human_bytes, say, warn
from mallam.errors import UserError
from mallam.executor import Executor, local_executor, open_executor
from mallam.files import describe, digest_of, write_json
from mallam.inputs import Input, Paths, content_digests, file_inputs, output_folder, split_settings, stored_inputs
from mallam.ledger import committed_sources, readable_sources
from mallam.manifest import MANIFEST, Fingerprint, has_checkpoints
from mallam.output import Part
from mallam.shards.catalog import read_vocabulary, standing_claims
from mallam.stage import Runner, Sink

from . import existing
from .existing import COMPARISON, COMPARISON_FILE, TOKENIZER, label

_OF_THE_SAMPLE = ("sample_size", "temperature", "seed")


def _make(
    folder: Path,
    fingerprint: Fingerprint | None,
    inputs: Sequence[Input],
    settings: TokenizerConfig,
    split: tuple[HeldOutConfig, Path | None],
    executor: AbstractContextManager[Executor],
) -> list[dict[str, Any]]:
    """Makes the tokenizer, unless there is no fingerprint to make it for, and returns its comparison.

    `split` is what `held_out.candidates` needs to leave out the documents that `pack` will hold out.
    """
    from . import comparison, held_out, sampling

    others = {label(name): comparison.load(name) for name in settings.compare}  # fails before the long work
    if fingerprint is not None and settings.use and settings.add_tokens:
        others = {comparison.BASE: comparison.load(settings.use), **others}
    with Runner(Sink(folder, TOKENIZER), executor) as runner:
        if fingerprint is not None:
            runner.open("", fingerprint)
        output, names, details = runner.outputs.get(""), list(existing.FILES), {}
        if output and settings.use:
            names = _fetch_base(settings, output.scratch)
        chosen = held_out.choose(runner, [held_out.candidates(each, *split) for each in inputs], languages=True)
        if output and not settings.is_taken_whole:
            details = _train(sampling.draw_sample(runner, inputs, chosen, settings), settings, output.scratch)
        if output:
            output.add("tokenizer", Part.of(output.scratch, names))
            (folder / COMPARISON_FILE).unlink(missing_ok=True)
            runner.commit_source("", details)
        unseen: dict[str, list[str]] = {}
        for document in (row for each in chosen.values() if each.documents for row in each.documents.to_pylist()):
            unseen.setdefault(document["lang"], []).append(document["text"])
        rows = comparison.measure({comparison.OURS: comparison.load(folder / "tokenizer.json"), **others}, unseen)
        runner.lease.check()
        write_json(folder / COMPARISON_FILE, COMPARISON.stamped({"compared_with": list(others), "rows": rows}))
    comparison.show(rows)
    if comparison.BASE in others:
        comparison.show_split_limits(rows, folder, unseen)
    return rows


def _fetch_base(settings: TokenizerConfig, folder: Path, for_training: bool = True) -> list[str]:
    """Fetches the tokenizer that `use` names, and refuses one that the other settings do not fit."""
    from .extension import read_extensible

    assert settings.use
    names = existing.fetch(settings.use, folder, for_training)
    if problem := _size_conflict(settings, folder):
        raise UserError(problem)
    if settings.add_tokens:
        read_extensible(folder)
    changed = settings.model_dump(exclude_defaults=True)
    unused = [key for key in ("kind", *_OF_THE_SAMPLE * settings.is_taken_whole) if key in changed]
    if unused and for_training:
        warn(f"With tokenizer.use, these keys have no effect: {', '.join(unused)}.")
    return names


def _size_conflict(settings: TokenizerConfig, folder: Path) -> str | None:
    """`folder` holds the tokenizer that `use` names."""
    if "vocab_size" not in settings.model_fields_set or (size := read_vocabulary(folder).size) == settings.vocab_size:
        return None
    return (
        f"tokenizer.vocab_size is {settings.vocab_size}, but tokenizer.use takes an existing tokenizer, which has "
        f"{size} tokens. Remove vocab_size or set it to {size}; or remove `use` to train a new tokenizer."
    )


def _train(sample: Mapping[str, list[str]], settings: TokenizerConfig, folder: Path) -> dict[str, Any]:
    """Trains a new tokenizer into the folder, or extends the one that is there. Returns the manifest's details."""
    from . import bpe, extension

    sizes = {language: sum(len(text.encode()) for text in texts) for language, texts in sample.items()}
    asked, texts = settings.add_tokens or settings.vocab_size, [text for texts in sample.values() for text in texts]
    say(f"Learning {asked:,} tokens from a sample of {human_bytes(sum(sizes.values()))}.")
    if settings.add_tokens:
        learnt = extension.extend(folder, texts, asked)
    else:
        of_bytes = settings.kind == "byte_level"
        tokenizer = (
            bpe.train_byte_level(texts, asked, settings.split) if of_bytes else bpe.train_sentencepiece(texts, asked)
        )
        bpe.save(tokenizer, folder)
        learnt = tokenizer.get_vocab_size()
    if learnt < asked:
        warn(f"The text is enough for only {learnt:,} of the {asked:,} tokens, so the vocabulary is smaller.")
    added = {"added_tokens": learnt} if settings.add_tokens else {}
    return {"vocab_size": read_vocabulary(folder).size, "sample_bytes": sizes, **added}


def _recorded_settings(settings: TokenizerConfig, copied: str | None = None) -> dict[str, Any]:
    """What decides the tokenizer, apart from the text. `copied` stands for a `use` folder that has gone."""
    changed = settings.model_dump(mode="json", exclude_defaults=True, exclude={"compare"})
    if (use := settings.use) is None:
        return {"tokenizer": {"kind": settings.kind, "vocab_size": settings.vocab_size, **changed}}
    if not isinstance(use, Path):
        name = label(use)
    elif copied and not use.exists():
        name = copied
    else:
        files = [(use if use.is_dir() else use.parent) / name for name in (*existing.FILES, "tokenizer.model")]
        name = f"files {digest_of([describe(file).checksum for file in files if file.is_file()])[:12]}"
    added = {key: changed[key] for key in ("add_tokens", *_OF_THE_SAMPLE) if key in changed and settings.add_tokens}
    return {"tokenizer": {"use": name, **added}}


def _refuse_replacing(folder: Path, reason: str) -> None:
    """Spares files that mallam did not make, and a tokenizer that a run depends on."""
    if not (folder / ".work").exists() and manifest.read_manifest(folder, TOKENIZER) is None:
        for path in (folder / name for name in (*existing.FILES, COMPARISON_FILE) if (folder / name).exists()):
            raise UserError(
                f"{path} would be overwritten, and mallam did not make it. Choose another folder, or move the "
                "tokenizer and name it in tokenizer.use."
            )
    claims = standing_claims(folder.parent / "shards") if folder.name == "tokenizer" else []
    if claims and (folder / MANIFEST).exists():
        remedy = "restore that file from a copy" if reason.endswith(("is damaged", "is missing")) else "undo the change"
        raise UserError(
            f"The tokenizer in {folder} would be replaced ({reason}), but the run in {claims[0].run_dir} depends on "
            f"it. To go on with that run, {remedy}. For a new model, set another run_dir and data_dir. To give that "
            f"run up, {claims[0].remedy}."
        )


# In a run


def check(config: RunConfig) -> None:
    settings, folder = config.tokenizer, config.data_dir / "tokenizer"
    if reason := _why_remake(config):
        _refuse_replacing(folder, reason)
    if settings.use and reason:
        existing.locate(settings.use)
        if settings.add_tokens or "vocab_size" in settings.model_fields_set:
            with tempfile.TemporaryDirectory() as scratch:  # refused now, not after hours of earlier stages
                _fetch_base(settings, Path(scratch), for_training=False)
    elif settings.use and (problem := _size_conflict(settings, folder)):
        if not has_checkpoints(config.run_dir):
            raise UserError(problem)
        warn(f"{problem} This run goes on with the tokenizer that it has.")
    if why_outdated(config):
        for name in settings.compare:
            existing.locate(name)


def why_outdated(config: RunConfig) -> str | None:
    if reason := _why_remake(config):
        return reason
    path, wanted = config.data_dir / "tokenizer" / COMPARISON_FILE, set(map(label, config.tokenizer.compare))
    is_compared = path.exists() and wanted <= set(COMPARISON.read(path)["compared_with"])
    return None if is_compared else "its comparison is to be made"


def run(config: RunConfig, retrain: bool = False) -> None:
    folder, dedup = config.data_dir / "tokenizer", config.data_dir / "dedup"
    reason = "--retrain" if retrain else _why_remake(config)
    if not reason and not why_outdated(config):
        return
    if reason:
        _refuse_replacing(folder, reason)
    inputs = (
        []
        if config.tokenizer.is_taken_whole and not committed_sources(dedup)
        else stored_inputs(readable_sources(dedup))
    )
    fingerprint = Fingerprint(_recorded_settings(config.tokenizer), {each.name: each.digest for each in inputs})
    split = config.pack.held_out, config.data_dir
    _make(folder, fingerprint if reason else None, inputs, config.tokenizer, split, open_executor(config))


def _why_remake(config: RunConfig) -> str | None:
    """Only the settings count: a tokenizer stays when its text changes, or when the folder that it came from goes."""
    folder = config.data_dir / "tokenizer"
    made = manifest.read_manifest(folder, TOKENIZER)
    copied = made.fingerprint.settings["tokenizer"].get("use") if made else None
    fingerprint = Fingerprint(_recorded_settings(config.tokenizer, copied), made.fingerprint.inputs if made else {})
    return manifest.why_outdated(folder, TOKENIZER, fingerprint)


# Alone


def train_tokenizer(
    files: Paths, out: str | os.PathLike[str], *, retrain: bool = False, workers: int | None = None, **settings: Any
) -> list[dict[str, Any]]:
    """Writes a tokenizer into the folder `out`, and returns its comparison on held-out text.

    `settings` are the keys of the `tokenizer` section and those that say how to read files. A tokenizer that `out`
    holds for the same files and settings is kept, and only measured.
    """
    (options, config), folder = split_settings(settings, TokenizerConfig), output_folder(out)
    inputs = file_inputs(files, options, [folder])
    fingerprint = Fingerprint(_recorded_settings(config), content_digests(inputs, folder / ".inputs.json"))
    if reason := "--retrain" if retrain else manifest.why_outdated(folder, TOKENIZER, fingerprint):
        _refuse_replacing(folder, reason)
        if not retrain and (folder / MANIFEST).exists():
            warn(f"Replacing the tokenizer in {out} ({reason}). Shards made with it must be packed again.")
    return _make(
        folder, fingerprint if reason else None, inputs, config, (HeldOutConfig(), None), local_executor(workers)
    )
