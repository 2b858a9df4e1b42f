"""Frees the documents between stages. Their manifests stay, so nothing goes out of date."""

import shutil
from pathlib import Path

from mallam import pipeline
from mallam.config import RunConfig
from mallam.errors import UserError
from mallam.lease import Lease
from mallam.ledger import committed_sources
from mallam.manifest import MANIFEST, mark_pruned
from mallam.shards.catalog import read_catalog, source_of


def prune(config: RunConfig, *, everything: bool = False, dry_run: bool = False) -> dict[str, int]:
    """The bytes freed in each folder. Only with `everything` do dedup's documents and the dropped ones go."""
    for name, reason in pipeline.outdated(config, pipeline.DATA_STAGES).items():
        if reason:
            raise UserError(f"{name} is out of date ({reason}) and needs these files. Run `mallam run --until pack`.")
    folders = ["documents", "clean", "dedup"] if everything else ["documents", "clean"]
    freed = {name: _prune_documents(config.data_dir / name, everything, dry_run) for name in folders}
    if everything:
        freed["dedup"] += _remove_signatures(config.data_dir / "dedup", dry_run)
    return freed | {"shards": _remove_unlisted(config.data_dir / "shards", dry_run)}


def _prune_documents(folder: Path, dropped_too: bool, dry_run: bool) -> int:
    with Lease(folder) as lease:
        sources = (committed_sources(folder) or {}).values()
        listed = [path for s in sources for path in (*s.parts, *(s.dropped_parts if dropped_too else ()))]
        sizes = {path: path.stat().st_size for path in listed if path.exists()}
        if sizes and not dry_run:
            for marked in (folder, *(source.folder for source in sources)):
                mark_pruned(marked)
            lease.check()
            for path in sizes:
                path.unlink()
    return sum(sizes.values())


def _remove_signatures(folder: Path, dry_run: bool) -> int:
    with Lease(folder):
        return _remove([folder / ".signatures"], dry_run)


def _remove_unlisted(folder: Path, dry_run: bool) -> int:
    """The shards of sources that were taken out of the config, and that no run depends on."""
    with Lease(folder):
        catalog = read_catalog(folder)
        assert catalog is not None
        sources = [path.parent for path in folder.glob(f"*/{MANIFEST}")]
        return _remove(
            [source for source in sources if source_of(source.name, catalog.sources) not in catalog.sources], dry_run
        )


def _remove(folders: list[Path], dry_run: bool) -> int:
    size = sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())
    for folder in folders:
        if folder.exists() and not dry_run:
            shutil.rmtree(folder)
    return size
