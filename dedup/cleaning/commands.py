"""`mallam clean`."""

from typing import Annotated

import typer

from mallam import options
from mallam.console import say
from mallam.errors import UserError


def clean(
    files: options.FilesArgument = None,
    out: options.OutOption = None,
    profile: Annotated[
        str | None,
        typer.Option(help="The kind of text; by default prose, or code for source files.", metavar="prose|forum|code"),
    ] = None,
    language: Annotated[
        list[str] | None,
        typer.Option("--language", "--languages", help="Keep only these, such as ms,en.", metavar="CODES"),
    ] = None,
    language_sample: Annotated[
        list[str] | None, typer.Option(help="Teach a language by some 100 kB of its text.", metavar="CODE=FILE")
    ] = None,
    good_sample: Annotated[
        str | None, typer.Option(help="Good text, which sharpens the quality score.", metavar="FILE")
    ] = None,
    strip: Annotated[
        list[str] | None, typer.Option(help="Remove what this regular expression matches.", metavar="PATTERN")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(help="Rules or repairs to turn off.", metavar="RULES")] = None,
    redact: Annotated[
        list[str] | None,
        typer.Option(help="Replace only these (by default email,phone,mykad), or none.", metavar="KINDS"),
    ] = None,
    benchmark: Annotated[
        list[str] | None, typer.Option(help="Drop documents that hold this file's questions.", metavar="FILE")
    ] = None,
    function: Annotated[
        list[str] | None, typer.Option(help="Your own filter or transform.", metavar="FILE.py:FUNCTION")
    ] = None,
    max_loss: Annotated[
        float | None, typer.Option(help="Stop if more than this share is dropped; by default 0.5.")
    ] = None,
    format: options.FormatOption = None,
    text_field: options.TextFieldOption = None,
    encoding: options.EncodingOption = None,
    skip_bad_rows: options.SkipBadRowsOption = False,
    workers: options.WorkersOption = None,
    config: options.ConfigOption = None,
    set_: options.SetOption = None,
) -> None:
    """Repair text, label its language, and drop notices, boilerplate and junk.

    With --out kept.jsonl, each dropped document and its reason are written to kept.dropped.jsonl.
    """
    settings = options.given(
        skip=_split(skip), redact=_split(redact), benchmarks=benchmark, functions=function, max_loss=max_loss
    )
    settings |= options.given(strip=strip or None, language_samples=_samples(language_sample))
    if good_sample:
        settings["quality"] = {"sample": good_sample}
    if redact == ["none"]:
        settings["redact"] = []
    of_source = options.given(format=format, text_field=text_field, encoding=encoding, skip_bad_rows=skip_bad_rows)
    of_source |= options.given(profile=profile, languages=_split(language))
    if options.stands_alone(files, out, config, set_):
        from . import stage
        from .tally import Tally, print_tallies

        assert files and out
        result = stage.clean(files, out, **settings, **of_source, workers=workers)
        print_tallies(result.rules)
        if unread := result.received - Tally.total(result.rules.values()).documents.total():
            say(f"{unread:,} more rows were empty, not text, or bad and skipped.")
        say(f"Kept {result.kept:,} of {result.received:,} in {result.out}. The rest are in {result.dropped_out}.")
    else:
        from mallam.pipeline import run_stage

        overrides = [*(set_ or ()), *options.as_overrides("clean", settings, of_source, workers)]
        run_stage("clean", options.run_config(config, overrides))


def _split(values: list[str] | None) -> list[str] | None:
    """An option may be repeated, or hold several values between commas."""
    return [name for value in values or () for name in value.replace(",", " ").split()] or None


def _samples(values: list[str] | None) -> dict[str, str] | None:
    samples = {}
    for value in values or ():
        code, _, path = value.partition("=")
        if not code or not path or code in samples:
            raise UserError(
                f"--language-sample {value}: give each language once, as CODE=FILE, such as min=minang.txt."
            )
        samples[code] = path
    return samples or None
