"""Writes report.html: one file, with no script and no request."""

import os
import re
import time
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from mallam import backup, runlog
from mallam.config import RunConfig
from mallam.console import human_bytes, human_seconds, printable
from mallam.errors import UserError
from mallam.files import write_text
from mallam.manifest import Format

from . import charts, history
from .corpus import corpus
from .state import current_verdict, evaluation, status_of

REPORT, COMPARISON_TITLE = "report.html", "a mallam comparison"
_MOST_INCIDENTS = 200
_COMPARISON = Format("tokenizer comparison", 1)


def write_report(config: RunConfig, out: Path | None = None) -> Path:
    """Writes the run's report, by default to report.html in its folder, and returns the path."""
    out = Path(out or config.run_dir / REPORT)
    if out.exists() and not is_page(out, "a mallam run"):
        raise UserError(f"{out} exists and is not a report of mallam's. Move it, or name another file with --out.")
    view = backup.view(config)
    config = view.config
    events, compared = runlog.read_events(config.run_dir), config.data_dir / "tokenizer" / "comparison.json"
    values = {
        "name": config.run_dir.name,
        "written": time.time(),
        "status": status_of(view),
        "corpus": corpus(config),
        "tokenizer": _COMPARISON.read(compared) if compared.exists() else None,
        "training": _training(config, events),
        "comparison": _comparison(config.run_dir),
        "cluster": _cluster(config, events),
        "evaluation": evaluation(config),
    }
    write_text(out, templates().get_template("report.html").render(values))
    return out


def is_page(path: Path, title: str) -> bool:
    """Whether the file is empty or a page of ours with this title, and so may be replaced."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(4096)
    return not head or (head.lstrip().startswith(b"<!doctype html>") and f": {title}</title>".encode() in head)


def _comparison(run_dir: Path) -> str:
    """Returns the main section, already escaped, of the newest page that `compare` or `sweep` left in the run."""
    pages = [run_dir / "compare.html", run_dir / "sweep" / "compare.html"]
    newest = max((page for page in pages if is_page(page, COMPARISON_TITLE)), key=os.path.getmtime, default=None)
    found = newest and re.search(r'<section id="comparison">.*?</section>', newest.read_text("utf-8"), re.DOTALL)
    return found[0] if found else ""


def _training(config: RunConfig, events: list[runlog.Row]) -> dict[str, Any] | None:
    rows = runlog.read_metrics(config.run_dir)
    if not rows:
        return None
    standing, branches = runlog.standing(rows, events), history.abandoned_branches(rows, events)
    incidents = history.incidents(events)
    held_out = [(e["step"], e["loss"]) for e in history.standing_events(events, "heldout") if e["loss"] is not None]
    shares = history.time_shares(rows, events)
    return {
        "first_loss": next((row["loss"] for row in standing if row["loss"] is not None), None),
        "loss": charts.line_chart("loss", standing, branches, incidents, held_out, (980, 300)),
        "lr": charts.line_chart("lr", standing, branches, incidents),
        "grad_norm": charts.line_chart("grad_norm", standing, branches, incidents),
        "tasks": history.standing_events(events, "tasks"),
        "incidents": incidents[-_MOST_INCIDENTS:],
        "incident_count": len(incidents),
        "shares": shares,
        "seconds": sum(share.seconds for share in shares.values()),
        "price": config.train.price_per_gpu_hour,
    }


def _cluster(config: RunConfig, events: list[runlog.Row]) -> dict[str, Any] | None:
    if (found := current_verdict(config, events)) is None:
        return None
    verdict, rows, start = found
    kinds: dict[str, list[runlog.Row]] = defaultdict(list)
    for row in rows:
        for kind, counts in row["collectives"].items():
            kinds[kind].append(counts)
    collectives = {
        kind: {key: sum(step[key] for step in steps) / len(rows) for key in ("calls", "bytes", "seconds")}
        for kind, steps in kinds.items()
    }
    ranks = [
        rank | {key: fmean(row[key][at] for row in rows) for key in ("compute_s", "peak_memory_bytes")}
        for at, rank in enumerate(start["ranks"])
    ]
    return {
        "verdict": verdict,
        "timeline": charts.timeline(rows),
        "collectives": collectives,
        "ranks": ranks,
        "device": start["device"],
        "steps": len(rows),
    }


def direction(text: str) -> str:
    """By most of the letters: a browser goes by the first, and Jawi often opens with a Latin name."""
    kinds = Counter(map(unicodedata.bidirectional, text))
    return "rtl" if kinds["R"] + kinds["AL"] > kinds["L"] else "ltr"


def _shown(value: Any) -> Any:
    if value is None:
        return "–"
    return printable(value) if type(value) is str else value


def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats = {
        "whole": "{:,.0f}".format,
        "short": charts.short_number,
        "decimal": "{:,.2f}".format,
        "precise": "{:.3f}".format,
        "percent": "{:.1%}".format,
        "bytes": human_bytes,
        "duration": human_seconds,
        "moment": lambda seconds: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds)),
        "direction": direction,
    }
    for name, format in formats.items():
        environment.filters[name] = lambda value, format=format: None if value is None else format(value)
    return environment
