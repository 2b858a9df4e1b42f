"""What a tokenizer folder records, and when it may be replaced. Nothing heavy is imported here."""

from pathlib import Path
from typing import Any

from mallam.config.data import TokenizerConfig
from mallam.errors import UserError
from mallam.files import describe, digest_of, read_json
from mallam.manifest import MANIFEST, Format
from mallam.shards.claims import standing_claims

from .. import existing

TOKENIZER = Format("tokenizer", 1)
COMPARISON = Format("tokenizer comparison", 1)
COMPARISON_FILE = "comparison.json"
"""Beside the manifest but not in it: a new comparison is no new tokenizer."""


def recorded_settings(settings: TokenizerConfig) -> dict[str, Any]:
    """What decides the tokenizer, apart from the text."""
    if settings.use is None:
        changed = settings.model_dump(mode="json", exclude_defaults=True, exclude={"compare"})
        return {"tokenizer": {"kind": settings.kind, "vocab_size": settings.vocab_size, **changed}}
    if not isinstance(path := settings.use, Path):
        return {"tokenizer": {"use": settings.use}}
    files = [(path if path.is_dir() else path.parent) / name for name in (*existing.FILES, "tokenizer.model")]
    return {"tokenizer": {"use": f"files {digest_of([describe(f).checksum for f in files if f.is_file()])[:12]}"}}


def label(name: Path | str) -> str:
    """What a stored comparison calls a tokenizer: never by a whole path of this machine."""
    return "/".join(Path(name).parts[1:][-2:]) if isinstance(name, Path) else name


def compared_with(folder: Path) -> list[str] | None:
    path = folder / COMPARISON_FILE
    return list(COMPARISON.read(path)["compared_with"]) if path.exists() else None


def refuse_newer(folder: Path) -> None:
    """Another program's folder may hold a manifest.json too."""
    recorded = read_json(path) if (path := folder / MANIFEST).is_file() else None
    if isinstance(recorded, dict) and recorded.get("format") == TOKENIZER.name:
        TOKENIZER.checked(path, recorded)


def refuse_replacing(folder: Path, reason: str) -> None:
    if (folder / "tokenizer.json").exists() and not any((folder / n).exists() for n in (MANIFEST, ".lease")):
        raise UserError(
            f"{folder} holds a tokenizer that mallam did not make. Move it, and name it in tokenizer.use if it is "
            "to be used; or choose another folder."
        )
    claims = standing_claims(folder.parent / "shards") if folder.name == "tokenizer" else []
    if claims and (folder / MANIFEST).exists():
        raise UserError(
            f"The tokenizer in {folder} would be replaced ({reason}), but the run in {claims[0].run_dir} depends on "
            "it. To go on with that run, undo the change. For a new model, set another run_dir and data_dir. To "
            f"give that run up, {claims[0].remedy}."
        )
