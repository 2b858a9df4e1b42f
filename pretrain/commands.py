"""`mallam train`, `stop` and `drill`."""

import re
import time
from typing import Annotated

import typer

from mallam.console import say
from mallam.errors import UserError
from mallam.options import ConfigOption, SetOption, run_config

from . import stage


def train(
    config: ConfigOption = None,
    overrides: SetOption = None,
    rollback_to: Annotated[
        int | None,
        typer.Option(min=0, metavar="STEP", help="Go back to this checkpoint, and lower the rate for a while."),
    ] = None,
    origin: Annotated[
        str | None, typer.Option("--from", metavar="RUN:STEP", help="Start a new run from another's checkpoint.")
    ] = None,
    profile: Annotated[
        str | None, typer.Option(metavar="A:B", help="Write a trace of steps A to B, of all ranks, for Perfetto.")
    ] = None,
) -> None:
    """Train the model. The same command resumes."""
    settings = run_config(config, overrides)
    steps = None if profile is None else _step_range(profile, settings.train.steps)
    stage.train(settings, rollback_to, origin, steps)


def _step_range(text: str, steps: int) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+):(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= steps:
        raise UserError(f"--profile {text}: give a first and a last step from 1 to {steps}, such as 3:5.")
    return int(match[1]), int(match[2])


def stop(
    config: ConfigOption = None,
    overrides: SetOption = None,
    wait: Annotated[bool, typer.Option(help="Return only once the run has saved and ended.")] = True,
) -> None:
    """Ask a live run or sweep to save and exit, from any machine that mounts it."""
    from mallam import runlog
    from mallam.files import write_text
    from mallam.lease import seems_held

    from .launch.monitor import STOP

    base = run_config(config, overrides).run_dir
    leased = (runlog.folder(base), runlog.folder(base / "finetune"), base / "sweep")
    live = [folder for folder in leased if seems_held(folder)]
    if not live:
        say(f"Nothing is training in {base}.")
    for folder in live:
        write_text(folder / STOP, "")
        say(f"Asked {folder} to save and stop.")
    while wait and any(map(seems_held, live)):
        time.sleep(0.2)


def drill(
    config: ConfigOption = None,
    overrides: SetOption = None,
    preflight: Annotated[
        bool, typer.Option("--preflight", help="Instead, try the full-size model for 20 steps and time it.")
    ] = False,
    fault: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this fault; may be repeated.")] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Keep the scratch folder even if all is well.")] = False,
) -> None:
    """Prove on a small copy of the run that it survives each kind of failure."""
    settings = run_config(config, overrides)
    if preflight:
        from .drill.preflight import run_preflight

        run_preflight(settings, keep)
    else:
        from .drill.runner import run_drill

        run_drill(settings, fault or [], keep)
