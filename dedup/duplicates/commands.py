"""`mallam dedup`."""

from typing import Annotated, Any

import typer

from mallam import options
from mallam.console import human_bytes, say


def dedup(
    files: options.FilesArgument = None,
    out: options.OutOption = None,
    threshold: Annotated[
        float | None, typer.Option(help="The similarity, from 0.1 to 1, at which a document goes; by default 0.95.")
    ] = None,
    ngram: Annotated[int | None, typer.Option(help="Words in an n-gram; by default 5.")] = None,
    scope: Annotated[
        str | None, typer.Option(help="Compare across all FILEs, as by default, or within each.", metavar="all|source")
    ] = None,
    exact_only: Annotated[bool, typer.Option("--exact-only", help="Remove only byte-for-byte copies.")] = False,
    bucket_size: Annotated[
        int | None, typer.Option(help="Look-alikes that are all compared with each other; by default 128.")
    ] = None,
    format: options.FormatOption = None,
    text_field: options.TextFieldOption = None,
    encoding: options.EncodingOption = None,
    skip_bad_rows: options.SkipBadRowsOption = False,
    workers: options.WorkersOption = None,
    config: options.ConfigOption = None,
    set_: options.SetOption = None,
) -> None:
    """Remove exact and near duplicates. Of two alike, the earlier is kept.

    With --out kept.jsonl, each removal and the document that it repeats are written to kept.dropped.jsonl.
    """
    settings = options.given(threshold=threshold, ngram=ngram, scope=scope, bucket_size=bucket_size)
    settings |= {"near": False} if exact_only else {}
    reading = options.given(format=format, text_field=text_field, encoding=encoding, skip_bad_rows=skip_bad_rows)
    if options.stands_alone(files, out, config, set_):
        _dedup_files(files, out, **settings, **reading, workers=workers)
    else:
        from mallam.pipeline import run_stage

        overrides = [*(set_ or ()), *options.as_overrides("dedup", settings, reading, workers)]
        run_stage("dedup", options.run_config(config, overrides))


def _dedup_files(files: Any, out: Any, **flags: Any) -> None:
    from mallam.ledger import print_ledgers

    from . import stage

    result = stage.dedup(files, out, **flags)
    print_ledgers(result.sources)
    say(f"Compared {result.pairs_compared:,} pairs, for which {human_bytes(result.bytes_read_again)} was read again.")
    say(f"Kept {result.kept:,} of {result.received:,} in {result.out}. The removals are in {result.dropped_out}.")
