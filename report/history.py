"""Works out a run's incidents, and where its time went, from its log rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from mallam.runlog import Row, sentence, standing

SHARES = ("useful", "replayed", "saving", "evaluating", "starting", "waiting")


@dataclass(frozen=True)
class Incident:
    time: float
    step: int | None
    kind: str
    """eviction, failure, resize, rollback, skip, damaged, change, upturn or cap."""
    text: str


def incidents(events: Sequence[Row]) -> list[Incident]:
    return [
        Incident(e["time"], e.get("step"), "eviction" if e.get("kind") == "evicted" else e["event"], sentence(e) or "")
        for e in events
        if e["event"] in ("failure", "resize", "rollback", "skip", "damaged", "change", "upturn", "cap")
    ]


def last_checkpoint(events: Sequence[Row]) -> Row | None:
    """The newest save that no restart, rollback or damage has made unusable."""
    saves: list[Row] = []
    for event in events:
        if event["event"] == "save":
            saves.append(event)
        elif event["event"] == "damaged":
            saves = [save for save in saves if save["checkpoint"] != event["checkpoint"]]
        elif event["event"] in ("start", "rollback"):
            saves = [save for save in saves if save["step"] <= event.get("to_step", event["step"])]
            if event.get("checkpoint") and not (saves and saves[-1]["step"] == event["step"]):
                saves.append(event)
    return saves[-1] if saves else None


def standing_events(events: Sequence[Row], kind: str) -> list[Row]:
    """The events of a kind, such as held-out losses, that are not of a branch since abandoned."""
    kept: list[Row] = []
    for event in events:
        if event["event"] == kind:
            kept.append(event)
        elif event["event"] in ("start", "rollback"):
            kept = [earlier for earlier in kept if earlier["step"] <= event.get("to_step", event["step"])]
    return kept


def abandoned_branches(rows: Sequence[Row], events: Sequence[Row]) -> list[list[Row]]:
    """The unbroken stretches of steps that were trained and are not in the model."""
    stands = {id(row) for row in standing(rows, events)}
    branches: list[list[Row]] = []
    for row in (row for row in rows if id(row) not in stands):
        last = branches[-1][-1] if branches else None
        if last is None or (last["attempt"], last["step"] + 1) != (row["attempt"], row["step"]):
            branches.append([])
        branches[-1].append(row)
    return branches


@dataclass(frozen=True)
class Share:
    seconds: float = 0.0
    worker_seconds: float = 0.0

    def plus(self, seconds: float, workers: int) -> "Share":
        return Share(self.seconds + seconds, self.worker_seconds + seconds * workers)


def _held(event: Row, before: int) -> int:
    return int(event["have"] if event["event"] == "wait" else event.get("workers", before))


def time_shares(rows: Sequence[Row], events: Sequence[Row]) -> dict[str, Share]:
    """The run's time by SHARES. The pause after a deliberate stop does not count."""
    shares = dict.fromkeys(SHARES, Share())
    stands = {id(row) for row in standing(rows, events)}
    for row in rows:
        kind = "useful" if id(row) in stands else "replayed"
        shares[kind] = shares[kind].plus(row["seconds"] - row["save_s"], row["workers"])
        shares["saving"] = shares["saving"].plus(row["save_s"], row["workers"])
    workers, launched, whole = 0, None, Share()
    moments = sorted([*events, *({"event": "step", "time": row["time"]} for row in rows[-1:])], key=lambda e: e["time"])
    for event, following in pairwise(moments):
        workers = _held(event, workers)
        paid = min(workers, _held(following, workers))  # as the run's cost is counted across a restart
        launched = {"launch": True, "start": False, "failure": False, "exit": False}.get(event["event"], launched)
        if event["event"] in ("heldout", "tasks"):
            shares["evaluating"] = shares["evaluating"].plus(event["seconds"], workers)
        if event["event"] != "exit" or event["outcome"] == "interrupted":
            whole = whole.plus(following["time"] - event["time"], paid)
            shares["starting"] = shares["starting"].plus((following["time"] - event["time"]) * bool(launched), workers)
    shares["waiting"] = Share(
        max(0.0, whole.seconds - sum(share.seconds for share in shares.values())),
        max(0.0, whole.worker_seconds - sum(share.worker_seconds for share in shares.values())),
    )
    return shares
