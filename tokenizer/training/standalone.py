"""A tokenizer from files, with no run file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mallam.config.data import HeldOutConfig, TokenizerConfig
from mallam.config.load import validated
from mallam.console import warn
from mallam.executor import local_executor
from mallam.manifest import MANIFEST, Fingerprint, why_outdated
from mallam.readers import ReadOptions

from ..user_files import corpus_of_files, digests_of, files_by_source, output_folder
from .folder import TOKENIZER, recorded_settings, refuse_replacing
from .making import Maker


def train_tokenizer(
    files: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    retrain: bool = False,
    text_field: str | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    workers: int | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Writes a tokenizer into the folder `out`, and returns its comparison on held-out text.

    `settings` are keys of the `tokenizer` section. A tokenizer that `out` holds for the same files and
    settings is kept, and only measured.
    """
    config, folder = validated(TokenizerConfig, settings), output_folder(out)
    options, sources = (
        validated(ReadOptions, {"text_field": text_field, "encoding": encoding, "skip_bad_rows": skip_bad_rows}),
        files_by_source(files, [folder]),
    )
    fingerprint = Fingerprint(recorded_settings(config), digests_of(sources, options, folder))
    if reason := "--retrain" if retrain else why_outdated(folder, TOKENIZER, fingerprint):
        refuse_replacing(folder, reason)
        if not retrain and (folder / MANIFEST).exists():
            warn(f"Replacing the tokenizer in {out} ({reason}). Shards made with it must be packed again.")
    with local_executor(workers) as executor:
        maker = Maker(corpus_of_files(sources, options), config, HeldOutConfig(), executor)
        return maker.run(folder, fingerprint if reason else None)
