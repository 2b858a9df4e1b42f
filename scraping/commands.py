"""`mallam scrape`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mallam import options
from mallam.errors import UserError

_Inputs = Annotated[
    list[str] | None, typer.Argument(help="Files, folders, globs or addresses.", metavar="FILE_OR_URL...")
]


def scrape(
    inputs: _Inputs = None,
    config: options.ConfigOption = None,
    set_: options.SetOption = None,
    out: options.OutOption = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Fetch what is new or changed since the crawl.")] = False,
    contact: Annotated[str | None, typer.Option(help="Your e-mail address, for the User-Agent.")] = None,
    proxy: Annotated[bool, typer.Option("--proxy", help="Fetch through the proxy in HTTPS_PROXY.")] = False,
    max_pages: Annotated[int | None, typer.Option(help="The most pages to fetch from each site.")] = None,
    max_depth: Annotated[int | None, typer.Option(help="The most links from a start; 0 takes that page only.")] = None,
    rate: Annotated[float | None, typer.Option(help="Requests a second to one host; by default 1.")] = None,
    format: options.FormatOption = None,
    text_field: options.TextFieldOption = None,
    encoding: options.EncodingOption = None,
    skip_bad_rows: options.SkipBadRowsOption = False,
    workers: options.WorkersOption = None,
) -> None:
    """Turn sites, datasets and files into documents.

    With -c alone it scrapes the run's sources. With files or addresses it writes --out, or else shows what would
    be kept of each. Without -c, --set takes any key of a source, such as --set select.text=div.story.
    """
    settings = options.given(max_pages=max_pages, max_depth=max_depth, rate=rate)
    settings |= options.given(format=format, text_field=text_field, encoding=encoding, skip_bad_rows=skip_bad_rows)
    crawl = options.given(contact=contact, proxy=proxy)
    if config is None and inputs:
        _alone(inputs, out, settings | _overrides(set_), crawl, refresh, workers)
    elif config is None:
        raise UserError("Give -c run.yaml, or the files or addresses to read and --out PATH.")
    elif out or settings or crawl or workers:
        raise UserError("With -c, settings belong in the run file or in --set, such as --set crawl.rate=2.")
    elif inputs:
        from .preview import preview_in_run

        preview_in_run(inputs, options.run_config(config, set_))
    else:
        from mallam import pipeline

        pipeline.run_stage("scrape", options.run_config(config, set_), refresh=refresh)


def _overrides(overrides: list[str] | None) -> dict[str, Any]:
    from mallam.config.load import with_overrides

    return with_overrides({}, overrides or ())


def _alone(
    inputs: list[str],
    out: Path | None,
    settings: dict[str, Any],
    crawl: dict[str, Any],
    refresh: bool,
    workers: int | None,
) -> None:
    from mallam.config.load import validated
    from mallam.config.sources import CrawlConfig
    from mallam.ledger import print_ledgers

    if out is None:
        from .preview import preview

        preview(inputs, settings, validated(CrawlConfig, crawl))
    else:
        from . import stage

        ledger = stage.scrape(inputs, out, refresh=refresh, workers=workers, **crawl, **settings)
        print_ledgers({str(out): ledger})
