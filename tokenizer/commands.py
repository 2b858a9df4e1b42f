"""`mallam tokenizer`, `pack`, `push` and `prune`."""

from typing import Annotated

import typer

from mallam import options
from mallam.console import human_bytes, say
from mallam.errors import UserError


def tokenizer(
    files: options.FilesArgument = None,
    out: options.OutOption = None,
    config: options.ConfigOption = None,
    set_: options.SetOption = None,
    retrain: Annotated[bool, typer.Option("--retrain", help="Train anew, on the text as it is now.")] = False,
    vocab_size: Annotated[str | None, typer.Option(help="Tokens in the vocabulary.  [default: 32000]")] = None,
    kind: Annotated[str | None, typer.Option(help="byte_level (the default) or sentencepiece.")] = None,
    sample_size: Annotated[str | None, typer.Option(help="The most text to train on.  [default: 200MB]")] = None,
    temperature: Annotated[float | None, typer.Option(help="Above 1, small languages count for more.")] = None,
    seed: Annotated[int | None, typer.Option(help="Decides the sample.")] = None,
    use: Annotated[str | None, typer.Option(help="An existing tokenizer to take: a folder or a Hub name.")] = None,
    add_tokens: Annotated[str | None, typer.Option(help="Tokens to add to that one, learnt from the text.")] = None,
    compare: Annotated[
        list[str] | None, typer.Option(help="Another tokenizer to measure: a folder, a file or a Hub name.")
    ] = None,
    format: options.FormatOption = None,
    text_field: options.TextFieldOption = None,
    encoding: options.EncodingOption = None,
    skip_bad_rows: options.SkipBadRowsOption = False,
    workers: options.WorkersOption = None,
) -> None:
    """Train a BPE tokenizer or extend one, and measure it on held-out text."""
    settings = options.given(
        vocab_size=vocab_size, kind=kind, sample_size=sample_size, temperature=temperature, seed=seed, compare=compare
    )
    settings |= options.given(use=use, add_tokens=add_tokens)
    reading = options.given(format=format, text_field=text_field, encoding=encoding, skip_bad_rows=skip_bad_rows)
    if options.stands_alone(files, out, config, set_):
        from .training import train_tokenizer

        assert files and out
        train_tokenizer(files, out, retrain=retrain, workers=workers, **settings, **reading)
    else:
        from mallam import pipeline

        overrides = [*(set_ or ()), *options.as_overrides("tokenizer", settings, reading, workers)]
        pipeline.run_stage("tokenizer", options.run_config(config, overrides), retrain=retrain)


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
    format: options.FormatOption = None,
    text_field: options.TextFieldOption = None,
    encoding: options.EncodingOption = None,
    skip_bad_rows: options.SkipBadRowsOption = False,
    workers: options.WorkersOption = None,
) -> None:
    """Encode documents and pack them into MDS shards."""
    settings = options.given(context=context, method=method, shard_size=shard_size, compression=compression)
    settings |= {} if held_out is None else {"held_out": {"fraction": held_out}}
    alone = options.given(
        tokenizer=tokenizer, format=format, text_field=text_field, encoding=encoding, skip_bad_rows=skip_bad_rows
    )
    if options.stands_alone(files, out, config, set_):
        if tokenizer is None:
            raise UserError("Name a tokenizer with --tokenizer DIR. `mallam tokenizer FILE... --out DIR` makes one.")
        from . import pack_stage

        assert files and out
        pack_stage.pack(files, out, workers=workers, **settings, **alone)
    else:
        from mallam import pipeline

        overrides = [*(set_ or ()), *options.as_overrides("pack", settings, alone, workers)]
        pipeline.run_stage("pack", options.run_config(config, overrides))  # calls `run` in pack_stage.py


def push(
    destination: Annotated[
        str, typer.Argument(help="A folder, or an s3://, gs://, azure:// or hf://datasets/OWNER/NAME URL.")
    ],
    config: options.ConfigOption = None,
    set_: options.SetOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace other shards that are there.")] = False,
    public: Annotated[bool, typer.Option("--public", help="Push to a public dataset on the Hub.")] = False,
) -> None:
    """Copy the tokenizer and shards to a volume, a bucket or the Hub. Run it again to resume."""
    from . import pushing

    settings = options.run_config(config, set_)
    pushing.refuse_stored_keys(settings)
    pushing.push(settings.data_dir, destination, overwrite=overwrite, public=public)


def prune(
    config: options.ConfigOption = None,
    set_: options.SetOption = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also free dedup's documents and the dropped ones, which `query` reads.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say how much would be freed.")] = False,
) -> None:
    """Free intermediate files. Nothing goes out of date, and they are made again if a stage needs them."""
    from . import pruning

    freed = pruning.prune(options.run_config(config, set_), everything=everything, dry_run=dry_run)
    for folder, size in freed.items():
        if size:
            say(f"{folder}/: {human_bytes(size)}")
    say(f"{'Would free' if dry_run else 'Freed'} {human_bytes(sum(freed.values()))}.")
