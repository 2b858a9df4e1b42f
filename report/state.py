"""Gives a run's status. It reads the ends of the logs only, so their length costs nothing."""

import time
from collections import Counter
from dataclasses import asdict
from statistics import median
from typing import Any

from mallam import backup, pipeline, runlog
from mallam.config import RunConfig
from mallam.console import human_seconds, say, table
from mallam.errors import UserError
from mallam.folders import DATA_FOLDERS, RUN_FOLDERS
from mallam.inputs import listing_once
from mallam.lease import seems_held
from mallam.manifest import Format

from .diagnosis import STEPS_JUDGED, Verdict, diagnose, last_attempt
from .history import incidents, last_checkpoint, standing_events

_EVALUATION = Format("evaluation", 1)
_ROWS_READ = 2000
_RECENT_STEPS = 50
_INCIDENTS_PRINTED = 5
_LEASED_FOLDERS = DATA_FOLDERS | RUN_FOLDERS | {"finetune": "finetune/train"}


@listing_once()
def status(config: RunConfig) -> dict[str, Any]:
    """What `mallam status --json` prints: `stages`, `training` or None, and `backup` or None."""
    return status_of(backup.view(config))


def status_of(view: backup.View) -> dict[str, Any]:
    config = view.config
    running = view.running if view.parts else seems_held(runlog.folder(config.run_dir))
    stages = _stages_in_backup(view) if view.parts else _stages(config)
    training = _training(config, running, evaluated={"name": "eval", "state": "done", "reason": None} in stages)
    saved = training["checkpoint"]["step"] if training and training["checkpoint"] else 0
    lag = view.backup and {"steps_behind": max(saved - view.backup["step"], 0), "is_source": bool(view.parts)}
    return {
        "stages": stages,
        "training": training,
        "backup": view.backup and lag and view.backup | lag,
    }


def _stages_in_backup(view: backup.View) -> list[dict[str, Any]]:
    """The stages' files are elsewhere, so this says only whether the backup holds their output."""
    parts = dict.fromkeys(pipeline.DATA_STAGES, "data") | {"export": "model"}
    stages, at_work = [], view.running
    last_step = _last_step(runlog.read_events(view.config.run_dir), view.config.train.steps)
    for name in pipeline.stages_of(view.config):
        trained = name == "train" and view.backup and view.backup["step"] >= last_step
        if trained or parts.get(name, name) in view.parts:
            stages.append({"name": name, "state": "done", "reason": None})
        else:
            state, at_work = "running" if at_work else "out of date", False
            stages.append({"name": name, "state": state, "reason": "the backup does not hold its output yet"})
    return stages


def _stages(config: RunConfig) -> list[dict[str, Any]]:
    restored = pipeline.DATA_STAGES if config.sources and backup.has_restored_data(config) else ()
    stages: list[dict[str, Any]] = [{"name": name, "state": "done", "reason": None} for name in restored]
    reasons: dict[str, str | None] = {}
    for name in pipeline.stages_of(config):
        try:
            reasons[name] = pipeline.reason_to_run(config, name, reasons)
            state = "out of date" if reasons[name] else "done"
        except UserError as error:
            reasons[name], state = str(error), "blocked"
        root = config.data_dir if name in pipeline.DATA_STAGES else config.run_dir
        if seems_held(root / _LEASED_FOLDERS[name]):
            state = "running"
        stages.append({"name": name, "state": state, "reason": reasons[name]})
    return stages


def current_verdict(config: RunConfig, events: list[runlog.Row]) -> tuple[Verdict, list[runlog.Row], runlog.Row] | None:
    """With the rank rows that it rests on, and their attempt's start event."""
    rows = last_attempt(runlog.read_ranks(config.run_dir, STEPS_JUDGED))
    starts = [
        event for event in events if event["event"] == "start" and rows and event["attempt"] == rows[0]["attempt"]
    ]
    return (diagnose(rows, starts[-1]), rows, starts[-1]) if starts else None


def _training(config: RunConfig, running: bool, evaluated: bool) -> dict[str, Any] | None:
    events = runlog.read_events(config.run_dir)
    if not events:
        return None
    rows = runlog.standing(runlog.read_tail(runlog.folder(config.run_dir) / runlog.METRICS, _ROWS_READ), events)
    start = _last(events, "start")
    last, recent = rows[-1] if rows else {}, rows[-_RECENT_STEPS:]
    step = (last or start).get("step", 0)
    steps = start.get("steps", config.train.steps) if running else config.train.steps
    measured, scored = (_last(standing_events(events, kind), kind) for kind in ("heldout", "tasks"))
    last_step = _last_step(events, steps)
    spent = next((event for event in reversed(events) if "hours" in event), {})
    checkpoint, verdict = last_checkpoint(events), current_verdict(config, events)
    state = _state(events, running)
    return {
        # A machine may be lost between its last save and its last event.
        "state": "done" if state == "died" and checkpoint and checkpoint["step"] >= last_step else state,
        "message": None if running else _last(events[-1:], "exit").get("message"),
        "step": step,
        "steps": steps,
        "seconds_since_step": round(time.time() - last["time"], 1) if last else None,
        **{key: last.get(key) for key in ("loss", "total_tokens", "workers", "mfu")},
        **_heldout(config, measured, evaluated and not running),
        "best_step": measured.get("best", {}).get("step")
        if config.checkpoint.keep_best and not config.export.step
        else None,
        "tasks": {key: scored[key] for key in ("step", "scores")} if scored else None,
        "last_step": last_step,
        "tokens_per_s": median(row["tokens_per_s"] for row in recent) if recent else None,
        "seconds_left": max(last_step - step, 0) * median(row["seconds"] for row in recent) if recent else None,
        "checkpoint": checkpoint and {key: checkpoint[key] for key in ("checkpoint", "step", "time")},
        "hours": spent.get("hours"),
        "cost": spent.get("cost"),
        "verdict": verdict and asdict(verdict[0]),
        "incidents": [asdict(incident) for incident in incidents(events)],
    }


def evaluation(config: RunConfig) -> dict[str, Any] | None:
    """eval/results.json. `own` is the eval stage's score of the run's model on held-out text, or None."""
    if not (path := config.run_dir / "eval" / "results.json").exists():
        return None
    stored = _EVALUATION.read(path)
    wanted = (stored["current"], stored.get("windows"), "held-out")
    own = (each for each in stored["heldout"] if (each["model"]["id"], each.get("windows"), each["text"]) == wanted)
    return stored | {"own": next(own, None)}


def _heldout(config: RunConfig, measured: runlog.Row, evaluated: bool) -> dict[str, Any]:
    """The run's one held-out figure: eval's while that is up to date, and else training's latest on its sample."""
    if evaluated and (score := (evaluation(config) or {}).get("own")):
        return {"heldout_loss": score["total"]["loss"], "heldout_step": score["model"]["step"], "heldout_by": "eval"}
    return {"heldout_loss": measured.get("loss"), "heldout_step": measured.get("step"), "heldout_by": "training"}


def _last(events: list[runlog.Row], kind: str) -> runlog.Row:
    return next((event for event in reversed(events) if event["event"] == kind), {})


def _last_step(events: list[runlog.Row], steps: int) -> int:
    """Where the run ends, which a cap may have moved."""
    cap = _last(standing_events(events, "cap"), "cap")
    return min(steps, int(cap["last_step"])) if cap and cap["last_step"] < cap["steps"] else steps


def _state(events: list[runlog.Row], running: bool) -> str:
    phases = {"wait": "waiting for workers", "launch": "starting", "failure": "restarting", "start": "training"}
    last = next((event for event in reversed(events) if event["event"] in (*phases, "exit")), events[-1])
    if last["event"] == "exit":
        return "starting" if running else str(last["outcome"])
    return phases.get(last["event"], "starting") if running else "died"


def print_status(state: dict[str, Any]) -> None:
    table(["stage", "state", "why"], [tuple(stage.values()) for stage in state["stages"]])
    training, lines = state["training"], {"backup": _backup_line(state["backup"])} if state["backup"] else {}
    if lines := lines | (_training_lines(training) if training else {}):
        say()
    for label, text in lines.items():
        if text:
            say(f"{label:<11} {text}")
    for incident in training["incidents"][-_INCIDENTS_PRINTED:] if training else ():
        say(f"{'':<11} {_ago(incident['time'])}: {incident['text']}")


def _ago(moment: float) -> str:
    return f"{human_seconds(max(time.time() - moment, 0))} ago"


def _backup_line(held: dict[str, Any]) -> str:
    what = f"holds step {held['step']:,}" if held["step"] else "holds no checkpoint"
    lag = f", {held['steps_behind']:,} steps behind the last save" if held["steps_behind"] else ""
    written = f"; last written {_ago(held['time'])}" if held["time"] else ""
    source = " All that is shown was read from it." if held["is_source"] else ""
    return f"{held['url']} {what}{lag}{written}.{source}" + (
        f" It is failing: {held['problem']}" if held["problem"] else ""
    )


def _training_lines(run: dict[str, Any]) -> dict[str, str]:
    def phrases(**forms: str) -> str:
        return ", ".join(form.format(run[key]) for key, form in forms.items() if run[key] is not None)

    died = "It ended without logging why. The same command resumes it." if run["state"] == "died" else ""
    left = run["seconds_left"] and f"; {human_seconds(run['seconds_left'])} left"
    capped = f", and the cap allows {run['last_step']:,}" if run["last_step"] < run["steps"] else ""
    basis = "as eval scored it" if run["heldout_by"] == "eval" else "on a sample, until eval scores the whole"
    saved, verdict, tasks = run["checkpoint"], run["verdict"], run["tasks"]
    counts = Counter(incident["kind"] for incident in run["incidents"])
    return {
        "training": f"{run['state']}. {run['message'] or died}".strip(),
        "step": f"{run['step']:,} of {run['steps']:,}{capped}{left or ''}",
        "last step": "" if run["seconds_since_step"] is None else _ago(time.time() - run["seconds_since_step"]),
        "loss": phrases(loss="{:.4f}"),
        "held out": phrases(heldout_loss="{:.4f}", heldout_step=f"at step {{:,}}, {basis}"),
        "best": phrases(best_step="step {:,} is kept, and is the model while held-out loss stays above its own"),
        "tasks": tasks and f"{runlog.task_scores(tasks)}, at step {tasks['step']:,}",
        "speed": phrases(tokens_per_s="{:,.0f} tokens/s", workers="{} workers", mfu="MFU {:.0%}"),
        "checkpoint": f"{saved['checkpoint']}, {_ago(saved['time'])}" if saved else "none yet",
        "spent": phrases(hours="{:.2f} hours", cost="cost {:,.2f}"),
        "cluster": f"{verdict['sentence']} {verdict['advice']}".strip() if verdict else "",
        "incidents": ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none",
    }
