"""`mallam push` and `mallam prune`."""

from typing import Annotated

import typer

from mallam import options
from mallam.console import human_bytes, say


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
