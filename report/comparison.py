"""The page of `mallam compare`: its verdicts and tables, and the runs' curves on top of each other."""

import math
from itertools import accumulate
from pathlib import Path
from typing import Any

from mallam import runlog
from mallam.errors import UserError
from mallam.files import write_text
from mallam.shards import read_catalog

from . import charts
from .history import standing_events
from .page import COMPARISON_TITLE, is_page, templates


def check_target(out: Path) -> None:
    if out.exists() and not is_page(out, COMPARISON_TITLE):
        raise UserError(f"{out} exists and is not a comparison of mallam's. Move it, or name another file with --out.")


def write(result: dict[str, Any], out: Path) -> None:
    check_target(out)
    models = [(at, model) for at, row in enumerate(result["variants"]) for model in row["models"] if model["run_dir"]]
    priced = all(model["price_per_gpu_hour"] for _, model in models)
    axes = {"tokens": "tokens", "cost": "cost" if priced else "worker-hours"}
    curves = [(at, kind, rows) for at, model in models for kind, rows in _curves(model, priced).items() if rows]
    overlays = {
        title: charts.overlay(
            [(f"variant-{at % 8} {kind}", [(r[key], r["bits"]) for r in rows]) for at, kind, rows in curves]
        )
        for key, title in axes.items()
        if curves
    }
    page = templates().get_template("comparison.html").render(result, title=COMPARISON_TITLE, overlays=overlays)
    write_text(out, page)


def _curves(model: dict[str, Any], priced: bool) -> dict[str, list[runlog.Row]]:
    """Losses in bits per byte, by the run's mean bytes per token, so that different tokenizers share a scale."""
    run_dir, catalog = Path(model["run_dir"]), read_catalog(Path(model["data_dir"], "shards"))
    counts = [source.train for source in catalog.sources.values()] if catalog else []
    if not (size := sum(count.text_bytes for count in counts)):
        return {}
    scale, events = sum(count.tokens for count in counts) / size / math.log(2), runlog.read_events(run_dir)
    rows = [
        row for row in runlog.standing(runlog.read_metrics(run_dir), events) if row["step"] <= model["steps_trained"]
    ]
    rate = (model["price_per_gpu_hour"] if priced else 1) / 3600
    costs = accumulate(row["seconds"] * row["workers"] * rate for row in rows)
    places = {row["step"]: {"tokens": row["total_tokens"], "cost": cost} for row, cost in zip(rows, costs, strict=True)}
    return {
        kind: [places[r["step"]] | {"bits": r["loss"] * scale} for r in losses if r["step"] in places and r["loss"]]
        for kind, losses in (("training", rows), ("measured", standing_events(events, "heldout")))
    }
