"""mallam status, report, trace and query."""

import json
import math
import sys
import time
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import typer

from mallam.console import say, table, warn
from mallam.errors import UserError
from mallam.options import ConfigOption, SetOption, run_config

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON for a program to read.")]
_SECONDS_BETWEEN_LOOKS = 5
_CELL_CHARACTERS = 100

_TABLES = "documents, clean, dedup, drops, duplicates, removed_lines, metrics, events"


def _as_json(value: object) -> object:
    """JSON has no NaN and no key but text, and a decimal is a number."""
    if isinstance(value, dict):
        return {str(key): _as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(inner) for inner in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value


def _distinct(names: list[str]) -> list[str]:
    """A join can give two columns one name, and an object would keep only the last."""
    return [f"{name}_{names[:at].count(name)}" if name in names[:at] else name for at, name in enumerate(names)]


def _print_json(value: object) -> None:
    print(json.dumps(_as_json(value), default=str), flush=True)  # all ASCII, so no text can command the terminal


def _short(value: object) -> object:
    if isinstance(value, int | float | None) or len(text := str(value)) <= _CELL_CHARACTERS:
        return value
    return text[: _CELL_CHARACTERS - 1] + "…"


def status(
    config: ConfigOption = None,
    set_: SetOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="Look again every five seconds, until Ctrl-C.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show each stage's state and the training's health."""
    from . import state

    settings = run_config(config, set_)
    while True:
        now = state.status(settings)
        if watch and not as_json:
            print("\x1b[H\x1b[2J" if sys.stdout.isatty() else "\n", end="")
        (_print_json if as_json else state.print_status)(now)
        if not watch:
            return
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def report(
    config: ConfigOption = None,
    set_: SetOption = None,
    out: Annotated[Path | None, typer.Option(help="By default report.html in the run folder.")] = None,
) -> None:
    """Write the run's report: one HTML file that needs no network."""
    from .page import write_report

    say(f"The report is {write_report(run_config(config, set_), out)}")


def trace(
    config: ConfigOption = None,
    set_: SetOption = None,
    step: Annotated[int | None, typer.Option(help="List the documents in this step's batch.")] = None,
    attempt: Annotated[int | None, typer.Option(help="With --step: as this attempt trained it.")] = None,
    url: Annotated[str | None, typer.Option(help="Tell what became of this page.")] = None,
    id_: Annotated[str | None, typer.Option("--id", help="Tell what became of this document.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Find a step's documents, or a document's fate."""
    if sum(given is not None for given in (step, url, id_)) != 1:
        raise UserError("Give one of --step N, --url URL and --id ID.")
    from .provenance import document_fates, fate_in_words, step_documents

    settings = run_config(config, set_)
    if step is not None:
        found = step_documents(settings, step, attempt)
    else:
        found = document_fates(settings, "id" if url is None else "url", url or id_ or "")
    if as_json:
        _print_json(found)
    elif step is None:
        say("\n".join(fate_in_words(fate).replace("\n", "\\n") for fate in found))
    else:
        names = ["sequence", "source", "tokens", "id", "url"]
        table([*names, "text"], [[*(row[name] for name in names), (row["text"] or "")[:60]] for row in found])
    if shared := [row["id"] for row in found if step is not None and row["shared_id"]]:
        warn(f"Several documents of one source have the id {shared[0]}. Shards know only ids, so cannot tell which.")


def query(
    sql: Annotated[str, typer.Argument(help=f"Over {_TABLES}.")],
    config: ConfigOption = None,
    set_: SetOption = None,
    rows: Annotated[int, typer.Option(min=1, help="The most rows that the table shows; --json gives all.")] = 100,
    as_json: JsonOption = False,
) -> None:
    """Run SQL with DuckDB, on all cores and beyond memory."""
    import duckdb

    from .tables import connect, pruned_stages

    settings = run_config(config, set_)
    if pruned := pruned_stages(settings.data_dir):
        warn(f"The documents of {', '.join(pruned)} were pruned, so their tables are empty.")
    try:
        with connect(settings) as connection:
            names = _distinct([column[0] for column in connection.execute(sql).description or ()])
            while as_json and names and (batch := connection.fetchmany(1000)):
                for row in batch:
                    _print_json(dict(zip(names, row, strict=True)))
            shown = [] if as_json or not names else connection.fetchmany(rows + 1)
    except duckdb.Error as error:
        raise UserError(f"{error}\nThe tables: {_TABLES}.") from None
    if names and not as_json:
        table(names, [[_short(value) for value in row] for row in shown[:rows]])
    if len(shown) > rows:
        warn(f"Only the first {rows} rows are shown. Raise --rows, or use --json.")
