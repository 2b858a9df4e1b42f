"""Names the cluster's bottleneck, in a sentence, from the ranks' timings."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from mallam.runlog import Row

PHASES = ("data_s", "compute_s", "communication_s", "save_s")
STEPS_JUDGED = 200
_WARM_UP_STEPS = 3
_LEAST_STEPS = 5
_SLOW_RATIO = 1.5
_SLOW_IN_SHARE_OF_STEPS = 0.8
_COSTLY_SHARE = 0.2
_COMMUNICATION_SHARE = 1 / 3


@dataclass(frozen=True)
class Verdict:
    cause: str | None
    """slow_rank, loader, saving or communication; None if nothing stands out."""
    sentence: str
    advice: str = ""


def last_attempt(rank_rows: Sequence[Row]) -> list[Row]:
    newest = max((row["attempt"] for row in rank_rows), default=0)
    return [row for row in rank_rows if row["attempt"] == newest]


def step_seconds(row: Row) -> float:
    return max(max(map(sum, zip(*(row[phase] for phase in PHASES), strict=True))), 1e-9)


def diagnose(rank_rows: Sequence[Row], start: Row) -> Verdict:
    """`rank_rows` are of one attempt, and `start` is its start event."""
    rows = [row for row in rank_rows if row["step"] > start["step"] + _WARM_UP_STEPS]
    if len(rows) < _LEAST_STEPS:
        return Verdict(None, "There are too few steps to judge yet.")
    # The loader reads many batches at once, so a short run may do all its waiting in the first step.
    found = (
        _slow_loader(rows)
        or _slow_loader(rank_rows)
        or _slow_rank(rows, start)
        or _slow_saves(rows)
        or _slow_network(rows, start)
    )
    return found or Verdict(None, "No rank lags, and neither the loader nor saving holds training back.")


def _share(rows: Sequence[Row], phase: str) -> float:
    """The slowest rank holds all the others."""
    return float(sum(max(row[phase]) for row in rows)) / sum(map(step_seconds, rows))


def _slow_loader(rows: Sequence[Row]) -> Verdict | None:
    if (share := _share(rows, "data_s")) < _COSTLY_SHARE:
        return None
    return Verdict(
        "loader",
        f"The loader is the bottleneck: training waits for data {share:.0%} of the time.",
        "Move the shards to faster storage; for a bucket, raise train.shard_cache_limit or set train.shuffle_window.",
    )


def _own_seconds(row: Row) -> list[float]:
    """What each rank did not spend waiting. A straggler waits least, wherever it loses its time."""
    waits = zip(row["data_s"], row["communication_s"], row["save_s"], strict=True)
    whole = step_seconds(row)
    return [max(whole - sum(waited), 1e-9) for waited in waits]


def _slow_rank(rows: Sequence[Row], start: Row) -> Verdict | None:
    own = [_own_seconds(row) for row in rows]
    count = len(own[0])
    if count < 2:
        return None
    rank = max(range(count), key=lambda rank: median(seconds[rank] for seconds in own))
    others = [median(seconds[:rank] + seconds[rank + 1 :]) for seconds in own]
    ratios = [seconds[rank] / usual for seconds, usual in zip(own, others, strict=True)]
    # Where the workers do not divide the batch, some rightly have one more sequence than the rest.
    fewest = start["global_batch"] // count
    allowed = _SLOW_RATIO * (1 + bool(start["global_batch"] % count) / max(fewest, 1))
    lost = sum(seconds[rank] for seconds in own) - sum(others)
    persistent = sum(ratio >= allowed for ratio in ratios) >= _SLOW_IN_SHARE_OF_STEPS * len(rows)
    if not persistent or lost < _COSTLY_SHARE * sum(map(step_seconds, rows)):
        return None
    return Verdict(
        "slow_rank",
        f"Rank {rank} is {median(ratios):.1f} times slower than the others, which wait for it.",
        f"Look on {start['ranks'][rank]['host']} for a throttled GPU or a busy neighbour, or drain that node.",
    )


def _slow_saves(rows: Sequence[Row]) -> Verdict | None:
    saves = sum(max(row["save_s"]) > step_seconds(row) / 2 for row in rows)
    if (share := _share(rows, "save_s")) < _COSTLY_SHARE or saves < 2:
        return None
    return Verdict(
        "saving",
        f"Saving is the bottleneck: it holds training {share:.0%} of the time.",
        "Raise checkpoint.every_steps, or use faster storage: a save waits for the one before it.",
    )


def _slow_network(rows: Sequence[Row], start: Row) -> Verdict | None:
    """On CPUs the collectives run on the same cores as the model, so their share says nothing of a network."""
    share = sum(min(row["communication_s"]) for row in rows) / sum(map(step_seconds, rows))
    if "cpu" in str(start["device"]).lower() or share < _COMMUNICATION_SHARE:
        return None
    return Verdict(
        "communication",
        f"Communication is the bottleneck: every rank waits for it at least {share:.0%} of the time.",
        "Run `mallam drill --preflight` to see the link and whether NCCL uses RDMA. `mallam plan --link GBPS` names "
        "the cheapest setting that fits: hpZ, or train.zero_stage: 1.",
    )
