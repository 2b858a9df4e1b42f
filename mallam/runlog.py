"""The logs of a training run: JSON lines under `<run_dir>/train/`, written here and read here.

metrics.jsonl, a row a step. The last row for a step wins (`standing`).
    attempt, step (from 1), time (Unix, at its end), seconds, workers
    loss, grad_norm (null when not finite), lr, weight_decay, skipped (only when the update was not applied)
    tokens (this step's labelled tokens), total_tokens, tokens_per_s, mfu (or null), peak_memory_bytes
    save_s: the part of `seconds` for which saving held training
    samples: [[start, stop], ...], the sample numbers trained. The `order` of the attempt's `start` event
        turns a sample number into a source and an index.

ranks.jsonl, a row a step, apart so that metrics.jsonl stays small at any number of workers.
    attempt, step, time; data_s, compute_s, communication_s, save_s, peak_memory_bytes: lists, by rank
    collectives: {kind: {calls, bytes, seconds}} of rank 0

events.jsonl. Every row has `event`, `time` and `attempt`. An attempt is one group of workers.
    launch    workers, gpus: the attempt asked for its workers
    wait      have, need: there are too few workers
    start     step, workers, steps, global_batch, order, checkpoint, load_s, device, settings,
              ranks: [{host, pid, parameters, optimizer, total_parameters}]. Training goes on after `step`.
    change    step, changes: {key: [old, new]}
    save      step, checkpoint, reason, bytes, seconds, held_s
    heldout   step, loss (weighted by the mix), sources: {name: loss}, seconds,
              best: {step, loss}, only while that earlier step is clearly better
    upturn    step, loss, best, is_last: held-out loss has turned upward, or has ended above its best
    tasks     step, seconds, scores: {task: {scored, accuracy, interval, chance, answer_bits_per_byte}}
    cap       step, last_step, steps: the schedule now ends at `last_step`, to fit the cap
    skip      step, the update was not finite
    rollback  step, to_step, reason, lr_factor, deferred
    profile   file
    fork      step, origin
    damaged   checkpoint, reason
    failure   step, kind (evicted, killed, lost, stalled, crashed), rank, error
    resize    step, before, after
    note      topic, message: a warning for the user
    alive     hours, cost: spent so far. Once a minute while the command runs
    exit      step, outcome (a key of EXIT_STATUS), message, hours, cost
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from .manifest import Format

Row = dict[str, Any]

_FORMAT = Format("log", 1)
METRICS, RANKS, EVENTS = "metrics.jsonl", "ranks.jsonl", "events.jsonl"
EXIT_STATUS = {"done": 0, "stopped": 0, "gave_up": 1, "refused": 2, "budget": 3, "interrupted": 75, "ctrl_c": 130}
"""The command's status for each outcome. Only `interrupted` asks to be started again."""

_BLOCK = 1 << 16


def folder(run_dir: Path) -> Path:
    return run_dir / "train"


def log_event(run_dir: Path, event: str, attempt: int, **fields: Any) -> Row:
    """Append an event durably. The driver and rank 0 both write here, perhaps from different hosts."""
    row = {"event": event, "time": round(time.time(), 3), "attempt": attempt, **fields}
    if event == "launch":
        row["version"] = _FORMAT.version
    folder(run_dir).mkdir(parents=True, exist_ok=True)
    with open(folder(run_dir) / EVENTS, "a+b") as file:
        with contextlib.suppress(OSError):  # some mounts have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        _cut_torn_line(file)
        file.write(_encode(row))
        file.flush()
        os.fsync(file.fileno())
    return row


def sentence(event: Row) -> str | None:
    """The event in words, for the console, notifications, status and the report. None for a routine one."""
    step = event.get("step")
    match event["event"]:
        case "start":
            origin = f"from {event['checkpoint']}" if event["checkpoint"] else "from the beginning"
            return f"Training {origin} to step {event['steps']:,}: {event['workers']} x {event['device']}."
        case "wait":
            return f"Waiting for workers: there are {event['have']}, and train.workers needs {event['need']}."
        case "change":
            changes = ", ".join(f"{key} from {old} to {new}" for key, (old, new) in event["changes"].items())
            return f"Changed after step {step:,}: {changes}."
        case "heldout" if event["loss"] is not None:
            return f"Step {step:,}: loss {event['loss']:.4f} on a sample of held-out text."
        case "upturn":
            return _upturn(event)
        case "tasks":
            return f"Step {step:,}: {task_scores(event) or 'no question fits the context'}."
        case "cap" if event["last_step"] < event["steps"]:
            return (
                f"The cap allows {event['last_step']:,} of the {event['steps']:,} steps, so the rate decays and the "
                "run ends by then. To train further, raise train.max_hours or train.max_cost."
            )
        case "cap":
            return f"The cap now allows all {event['steps']:,} steps."
        case "profile":
            return f"The trace is train/{event['file']}. Open it in Perfetto."
        case "note":
            return str(event["message"])
        case "skip":
            return f"Step {step:,} was not finite, and was not applied."
        case "rollback":
            return f"Rolling back from step {step:,} to {event['to_step']:,}: {event['reason']}."
        case "damaged":
            return f"The checkpoint {event['checkpoint']} is damaged, and was set aside: {event['reason']}."
        case "failure":
            cause = str(event.get("error") or "").strip().rpartition("\n")[2][:500]
            rank = "" if event.get("rank") is None else f" (rank {event['rank']})"
            return f"After step {step:,}, {event['kind']}{rank}" + (f": {cause}" if cause else ".")
        case "resize":
            return f"Going from {event['before']} to {event['after']} workers after step {step:,}."
        case "exit" if event["outcome"] == "done":
            return f"Training is done, at step {step:,}."
        case "exit":
            return f"Training stopped after step {step:,}. {event['message']}"
    return None


def task_scores(event: Row) -> str:
    def phrase(name: str, score: Row) -> str:
        bits = f", right answer {bits:.3f} bits/byte" if (bits := score["answer_bits_per_byte"]) else ""
        return f"{name} {score['accuracy']:.1%} (chance {score['chance']:.0%}{bits})"

    return ", ".join(phrase(name, score) for name, score in event["scores"].items())


def _upturn(event: Row) -> str:
    best = event["best"]
    rise = f"from {best['loss']:.4f} at step {best['step']:,} to {event['loss']:.4f} at step {event['step']:,}"
    if not event["is_last"]:
        return f"Held-out loss has risen {rise}. It may fall again as the rate decays; the best checkpoint is kept."
    return (
        f"Held-out loss rose {rise}, so step {best['step']:,} is the model, unless export.step names another. "
        "More text, fewer steps or more train.weight_decay would probably give a better one."
    )


class StepLog:
    """Rank 0's writer of metrics.jsonl and ranks.jsonl."""

    def __init__(self, run_dir: Path) -> None:
        folder(run_dir).mkdir(parents=True, exist_ok=True)
        self._files = [(folder(run_dir) / name).open("a+b") for name in (METRICS, RANKS)]
        for file in self._files:
            _cut_torn_line(file)

    def write(self, metrics: Row, ranks: Row) -> None:
        for file, row in zip(self._files, (metrics, ranks), strict=True):
            file.write(_encode(row))
            file.flush()

    def sync(self) -> None:
        """Called before a checkpoint commits, so that every saved step is on record."""
        for file in self._files:
            os.fsync(file.fileno())

    def close(self) -> None:
        for file in self._files:
            file.close()


class Follower:
    """Reads a log as it grows."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path, self.offset = path, offset

    def news(self) -> list[Row]:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                data = file.read()
        except FileNotFoundError:
            return []
        self.offset += data.rfind(b"\n") + 1
        return list(parse(data.split(b"\n")[:-1]))


def read_events(run_dir: Path) -> list[Row]:
    path = folder(run_dir) / EVENTS
    events = list(parse(_whole_lines(path)))
    _FORMAT.refuse_newer(path, max((event.get("version", 0) for event in events), default=0))
    return events


def read_metrics(run_dir: Path) -> list[Row]:
    """Every row ever written, replayed and abandoned steps included."""
    return list(parse(_whole_lines(folder(run_dir) / METRICS)))


def read_ranks(run_dir: Path, last: int) -> list[Row]:
    """The last rows of ranks.jsonl, without reading the rest: at 80 ranks it grows by 2 kB a step."""
    return read_tail(folder(run_dir) / RANKS, last)


def read_tail(path: Path, last: int) -> list[Row]:
    if not path.exists() or last < 1:
        return []
    with path.open("rb") as file:
        start, data = file.seek(0, os.SEEK_END), b""
        while start and data.count(b"\n") <= last:
            size = min(start, max(_BLOCK, len(data)))
            start = file.seek(start - size)
            data = file.read(size) + data
    return list(parse(data.split(b"\n")[:-1][-last:]))


def standing(rows: Iterable[Row], events: Iterable[Row] = ()) -> list[Row]:
    """The rows of the steps that the model now holds, in order. With events, also right after a restart."""
    kept: list[Row] = []
    for row in rows:
        if kept and row["attempt"] < kept[-1]["attempt"]:
            continue  # a worker left over from an earlier attempt
        while kept and kept[-1]["step"] >= row["step"]:
            kept.pop()
        kept.append(row)
    for event in events:
        back_to = {"start": event.get("step"), "rollback": event.get("to_step")}.get(event["event"])
        while kept and back_to is not None and kept[-1]["step"] > back_to and _follows(event, kept[-1]):
            kept.pop()
    return kept


def _follows(event: Row, row: Row) -> bool:
    same_attempt_ended = event["attempt"] == row["attempt"] and event["event"] == "rollback"
    return bool(event["attempt"] > row["attempt"] or same_attempt_ended)


def sample_numbers(row: Row) -> list[int]:
    return [number for start, stop in row["samples"] for number in range(start, stop)]


def parse(lines: Iterable[bytes]) -> Iterator[Row]:
    """A host that dies can leave a line of zeros on a shared volume: such a line is passed over."""
    for line in lines:
        try:
            yield orjson.loads(line)
        except orjson.JSONDecodeError:
            continue


def _whole_lines(path: Path) -> list[bytes]:
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def _encode(row: Row) -> bytes:
    return orjson.dumps(row, default=str, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)


def _cut_torn_line(file: BinaryIO) -> None:
    """Drop what a killed writer left of its last line, so that any JSONL reader can open the log."""
    end = size = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - _BLOCK))
        newline = file.read(end - start).rfind(b"\n")
        end = start + newline + 1
        if newline >= 0:
            break
    if end < size:
        file.truncate(end)
    file.seek(0, os.SEEK_END)
