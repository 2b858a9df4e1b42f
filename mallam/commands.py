"""`mallam run`."""

import contextlib
from typing import Annotated

import typer

from .console import say, table
from .options import ConfigOption, SetOption, run_config


def run(
    config: ConfigOption = None,
    set_: SetOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the stages that would run, and why.")] = False,
    until: Annotated[str | None, typer.Option(help="The last stage to run.", metavar="STAGE")] = None,
) -> None:
    """Run every stage that is out of date, in order. The same command resumes after any interruption."""
    from . import backup, pipeline

    settings = run_config(config, set_)
    if dry_run:
        reasons = pipeline.outdated(settings, pipeline.checked_stages(settings, until))
        if stale := [(name, reason) for name, reason in reasons.items() if reason]:
            table(["stage", "would run"], stale)
        else:
            say("Everything is up to date.")
        return
    with contextlib.nullcontext() if until else backup.ending(settings), backup.session(settings):
        ran = pipeline.run(settings, until)
        if ran or (settings.backup and not until and not (settings.run_dir / "report.html").exists()):
            say(f"The report is {pipeline.write_report(settings)}")
        else:
            say("Everything is up to date.")
