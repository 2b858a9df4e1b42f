"""`mallam pack`."""

from typing import Annotated

import typer

from mallam import options
from mallam.errors import UserError


def pack(
    files: options.FilesArgument = None,
    out: options.OutOption = None,
    config: options.ConfigOption = None,
    set_: options.SetOption = None,
    tokenizer: Annotated[str | None, typer.Option(help="A tokenizer's folder or Hub name.")] = None,
    context: Annotated[int | None, typer.Option(help="Tokens in a sample.  [default: 4096]")] = None,
    method: Annotated[str | None, typer.Option(help="best_fit (the default) or concatenate.")] = None,
    shard_size: Annotated[str | None, typer.Option(help="The most that a shard holds.  [default: 64MiB]")] = None,
    compression: Annotated[str | None, typer.Option(help="zstd, to compress the shards.")] = None,
    held_out: Annotated[float | None, typer.Option(help="The share of documents to hold out, such as 0.01.")] = None,
    text_field: options.TextFieldOption = None,
    encoding: options.EncodingOption = None,
    skip_bad_rows: options.SkipBadRowsOption = False,
    workers: options.WorkersOption = None,
) -> None:
    """Encode documents and pack them into MDS shards."""
    settings = options.given(context=context, method=method, shard_size=shard_size, compression=compression)
    settings |= {} if held_out is None else {"held_out": {"fraction": held_out}}
    alone = options.given(tokenizer=tokenizer, text_field=text_field, encoding=encoding, skip_bad_rows=skip_bad_rows)
    if options.stands_alone(files, out, config, set_):
        if tokenizer is None:
            raise UserError("Name a tokenizer with --tokenizer DIR. `mallam tokenizer FILE... --out DIR` makes one.")
        from . import standalone

        assert files and out
        standalone.pack(files, out, workers=workers, **settings, **alone)
    else:
        from mallam import pipeline

        overrides = [*(set_ or ()), *options.as_overrides("pack", settings, alone, workers)]
        pipeline.run_stage("pack", options.run_config(config, overrides))
