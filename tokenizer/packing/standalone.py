"""Shards from files, with no run file."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mallam.config.data import PackConfig
from mallam.config.load import validated
from mallam.console import warn
from mallam.errors import UserError
from mallam.executor import local_executor
from mallam.manifest import MANIFEST
from mallam.readers import InputFile, ReadOptions
from mallam.shards.catalog import Catalog, read_catalog

from .. import existing
from ..user_files import corpus_of_files, digests_of, files_by_source, output_folder
from .making import make
from .plan import Plan


def pack(
    files: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    tokenizer: str | Path,
    text_field: str | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    workers: int | None = None,
    **settings: Any,
) -> Catalog:
    """Writes MDS shards into the folder `out`, a source for each file, folder or glob, and returns the counts.

    `settings` are keys of the `pack` section. Nothing is held out unless they include `held_out`.
    """
    config, folder = validated(PackConfig, {"held_out": {"fraction": 0}, **settings}), output_folder(out)
    options = validated(ReadOptions, {"text_field": text_field, "encoding": encoding, "skip_bad_rows": skip_bad_rows})
    ready = Path(tokenizer).expanduser().resolve()
    sources, before = files_by_source(files, [folder, ready]), read_catalog(folder)
    _refuse_writing_among(sources, folder)
    with tempfile.TemporaryDirectory() as scratch, local_executor(workers) as executor:
        if not existing.is_ready(ready):
            existing.fetch(str(tokenizer), ready := Path(scratch))
        elif not (ready / MANIFEST).exists():  # ours was checked when it was made
            existing.check_usable(str(tokenizer), ready)
        plan = Plan(folder, config, ready, digests_of(sources, options, folder))
        catalog = make(plan, corpus_of_files(sources, options), executor)
    if before and (left_out := [name for name in before.sources if name not in catalog.sources]):
        warn(f"{out} no longer lists {', '.join(left_out)}. To add a source, name the earlier files with the new one.")
    return catalog


def _refuse_writing_among(sources: Mapping[str, Sequence[InputFile]], folder: Path) -> None:
    for name, files in sources.items():
        if any(file.path.resolve().is_relative_to(folder / name) for file in files):
            raise UserError(
                f"The shards of {name} would go into {folder / name}, among its text. Choose another --out."
            )
