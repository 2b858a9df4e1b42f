"""The export stage: a checkpoint in, model/ and its card out."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from mallam import manifest
from mallam.config import RunConfig
from mallam.console import human_bytes, say, warn
from mallam.errors import UserError
from mallam.files import content_checksums, describe, digest_of, expand_home, read_json, remove_partials, write_json
from mallam.hub_names import downloaded_name
from mallam.lease import Lease
from mallam.manifest import Fingerprint
from mallam.output import Output
from mallam.shards import read_catalog

from ..checkpoints import Checkpoint, find_checkpoint
from . import card
from .models import (
    EXPORT,
    MODEL,
    better_step,
    checkpoint_id,
    chosen_checkpoint,
    final_checkpoint,
    model_name,
    read_chats_manifest,
    read_export,
    tokenizer_files,
    tokenizer_of,
    weight_paths,
)

GGUF, MODELFILE, _GGUF_RECORD = "model.gguf", "Modelfile", ".gguf.json"


def check(config: RunConfig) -> None:
    _refuse_foreign_folder(config.run_dir / MODEL)
    if config.export.instruct_twin and why_outdated(config):
        from .twin import Twin

        Twin(config)  # for its errors


def why_outdated(config: RunConfig) -> str | None:
    folder = config.run_dir / MODEL
    if (checkpoint := chosen_checkpoint(config)) is None:
        # A model whose checkpoints were deleted to free space is still the run's model.
        kept = read_export(folder) if config.export.step is None else None
        return None if kept and better_step(config) in (None, kept.details["step"]) else "it has not run"
    return (
        manifest.why_outdated(folder, EXPORT, _fingerprint(config, checkpoint))
        or _damage(folder, lambda paths: content_checksums(paths, config.run_dir / ".model.json"))
        or card.why_outdated(config, checkpoint, folder)
        or _why_gguf_outdated(folder)
    )


def run(config: RunConfig) -> None:
    if why_outdated(config):
        export(config)


def export(
    config: RunConfig,
    *,
    step: int | None = None,
    checkpoint: str | Path | None = None,
    out: str | Path | None = None,
    gguf: Literal[16, 8] | None = None,
) -> Path:
    """Writes a model that stock transformers loads, and returns its folder.

    By default the final checkpoint becomes `model/`. One named by `step`, or by its `checkpoint` folder, becomes
    `model-step-N/`. When only the scores or the card's settings have changed, only the card is written. `gguf` adds
    a GGUF file with weights of that many bits, which later exports keep up to date.
    """
    if step is not None and checkpoint is not None:
        raise UserError("Give --step or --checkpoint, not both.")
    if checkpoint is not None:
        chosen = Checkpoint.open(expand_home(checkpoint))
    else:
        chosen = find_checkpoint(config.run_dir, step) if step else final_checkpoint(config)
    usual = MODEL if step is None and checkpoint is None else f"{MODEL}-step-{chosen.step}"
    folder = expand_home(out).resolve() if out else config.run_dir / usual
    tokenizer_dir = tokenizer_of(config, chosen)
    _refuse_foreign_folder(folder)
    if folder == config.model.init_from:
        raise UserError(f"{folder} is the model that this run continues. Export to another folder.")
    gguf = gguf or _gguf_record(folder).get("bits")
    if gguf:
        _check_gguf(config, chosen, folder)
    with Lease(folder) as lease:
        outdated = manifest.why_outdated(folder, EXPORT, _fingerprint(config, chosen))
        if not outdated and (outdated := _damage(folder, lambda paths: [describe(path).checksum for path in paths])):
            warn(f"{outdated}, so the model is exported again.")
        if outdated:
            _write_weights(config, chosen, tokenizer_dir, lease)
        if card.why_outdated(config, chosen, folder):
            lease.check()
            card.write(config, chosen, folder)
        if gguf:
            lease.check()
            _write_gguf(config, folder, gguf)
    return folder


def gguf_files(folder: Path) -> list[str]:
    return [GGUF, MODELFILE] if _gguf_record(folder) else []


def _gguf_record(folder: Path) -> dict[str, Any]:
    """What model.gguf was made from, if mallam wrote it and it is still there."""
    return read_json(folder / _GGUF_RECORD) if (folder / _GGUF_RECORD).exists() and (folder / GGUF).exists() else {}


def _why_gguf_outdated(folder: Path) -> str | None:
    record, written = _gguf_record(folder), read_export(folder)
    return f"{GGUF} is of other weights" if record and written and record["model"] != written.digest else None


def _check_gguf(config: RunConfig, checkpoint: Checkpoint, folder: Path) -> None:
    from mallam.shards import held_out_documents, run_shards

    from .gguf_file import check_architecture
    from .gguf_tokenizer import GgufTokenizer

    if (folder / GGUF).exists() and not _gguf_record(folder):
        raise UserError(f"{folder} holds {GGUF}, which mallam did not export. Move it.")
    check_architecture(checkpoint.model_config)
    shards = run_shards(config) if read_catalog(config.data_dir / "shards") else None
    held_out = [held_out_documents(shards, name)["text"].to_pylist() for name in shards.sources] if shards else []
    GgufTokenizer(config.data_dir / "tokenizer").check([text for texts in held_out for text in texts])


def _write_gguf(config: RunConfig, folder: Path, bits: int) -> None:
    from .gguf_file import modelfile, write_gguf

    written, path = read_export(folder), folder / GGUF
    assert written is not None
    last = read_json(folder / _GGUF_RECORD) if (folder / _GGUF_RECORD).exists() else {}
    made_from = {"model": written.digest, "bits": bits}
    if path.exists() and made_from.items() <= last.items() and describe(path).checksum == last["checksum"]:
        return
    # Recorded first as out of date, so that a kill leaves no file that looks like the user's.
    write_json(folder / _GGUF_RECORD, last | {"model": None, "bits": bits})
    remove_partials(path)
    context = write_gguf(folder, path, config.export.name or config.run_dir.name, bits)
    say(f"Wrote {path} ({human_bytes(path.stat().st_size)})")
    text = modelfile(folder, GGUF, context, written.details["tuned"])
    recipe = card.write_unless_edited(folder / MODELFILE, text, last.get("modelfile"))
    write_json(folder / _GGUF_RECORD, made_from | {"checksum": describe(path).checksum, "modelfile": recipe})


def _write_weights(config: RunConfig, checkpoint: Checkpoint, tokenizer_dir: Path, lease: Lease) -> None:
    from .twin import Twin
    from .weights import write_model

    settings, twin = config.export, Twin(config) if config.export.instruct_twin else None
    tuned = bool(twin or read_chats_manifest(config.run_dir))
    precision = checkpoint.manifest["precision"] if settings.precision == "auto" else settings.precision
    if old := read_export(lease.folder):
        needed = [path.name for path in tokenizer_files(tokenizer_dir)] + ["model.safetensors"]
        if added := [name for name in needed if name not in old.files and (lease.folder / name).exists()]:
            raise UserError(f"{lease.folder} holds {added[0]}, which mallam did not export. Move it.")
    output = Output(lease.folder, EXPORT, _fingerprint(config, checkpoint), lease)
    write_model(output, checkpoint, tokenizer_dir, precision, settings.shard_size, twin)
    details = {"step": checkpoint.step, "checkpoint": checkpoint_id(checkpoint), "precision": precision, "tuned": tuned}
    details |= {"twin": model_name(settings.instruct_twin)} if settings.instruct_twin else {}
    written = output.commit(details | {"run": os.path.relpath(config.run_dir, lease.folder)})
    size = human_bytes(sum(entry.size for entry in written.files.values()))
    say(f"Exported step {checkpoint.step:,} to {lease.folder} ({size}), and checked it with stock transformers.")


def _damage(folder: Path, checksums: Callable[[list[Path]], list[str]]) -> str | None:
    written = read_export(folder)
    assert written is not None
    paths = weight_paths(folder, written)
    for path, checksum in zip(paths, checksums(paths), strict=True):
        if checksum != written.files[path.name].checksum:
            return f"{path} is damaged"
    return None


def _refuse_foreign_folder(folder: Path) -> None:
    if folder.is_dir() and not manifest.read_manifest(folder, EXPORT) and not (folder / ".work").is_dir():
        others = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
        if others:
            raise UserError(f"{folder} holds {others[0]}, which mallam did not export. Move it, or use another folder.")


def _fingerprint(config: RunConfig, checkpoint: Checkpoint) -> Fingerprint:
    settings = config.export.model_dump(mode="json", include={"precision", "shard_size"}, exclude_defaults=True)
    tokenizer = {path.name: describe(path).checksum for path in tokenizer_files(config.data_dir / "tokenizer")}
    inputs = {"the checkpoint": checkpoint_id(checkpoint), **tokenizer}
    if twin := config.export.instruct_twin:  # one from the Hub need not be on this machine yet
        files = sorted(path for path in twin.glob("*") if path.suffix in (".safetensors", ".bin", ".json", ".jinja"))
        inputs["the twin"] = downloaded_name(twin) or digest_of(content_checksums(files, config.run_dir / ".twin.json"))
    return Fingerprint({"export": settings}, inputs)
