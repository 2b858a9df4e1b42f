"""The geometry of the report's charts. The templates turn it into SVG, so the page needs no script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from mallam.runlog import Row

from .diagnosis import PHASES, step_seconds
from .history import Incident

Point = tuple[float, float]
_MARKED = ("eviction", "failure", "resize", "rollback", "upturn", "cap")
_MOST_BRANCHES = 300
_TIMELINE_STEPS = 12
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 16, 26


def short_number(value: float) -> str:
    """1.2M, 0.25 or 3e-4."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}" if not 0 < abs(value) < 1e-3 else f"{value:.1e}".replace(".0e", "e").replace("e-0", "e-")


def ticks(low: float, high: float, count: int = 5) -> list[float]:
    """Round values between the two."""
    rough = (high - low) / count
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [number * step for number in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def labels(self, count: int, whole: bool = False) -> list[tuple[float, str]]:
        values = ticks(self.low, self.high, count)
        return [(self(value), short_number(value)) for value in values if not whole or value == int(value)]


def _points(rows: Sequence[Row], key: str) -> list[Point]:
    return [(row["step"], row[key]) for row in rows if row.get(key) is not None]


def thinned(points: Sequence[Point], count: int) -> list[tuple[float, float, float, float]]:
    """(x, least, mean, greatest) of at most `count` stretches: a spike of one step still shows."""
    size = max(math.ceil(len(points) / count), 1)
    stretches = (list(zip(*points[at : at + size], strict=True)) for at in range(0, len(points), size))
    return [(fmean(xs), min(ys), fmean(ys), max(ys)) for xs, ys in stretches]


def line_chart(
    key: str,
    rows: Sequence[Row],
    branches: Sequence[Sequence[Row]],
    incidents: Sequence[Incident],
    dots: Sequence[Point] = (),
    size: tuple[int, int] = (480, 200),
) -> dict[str, Any] | None:
    """One metric by step. The scale is that of the steps that stand; an abandoned spike runs off its top."""
    if not (points := _points(rows, key)):
        return None
    values = [value for _, value in (*points, *dots)]
    low, high = (min(values) if key == "loss" else 0.0), max(values)
    margin = (high - low) * 0.06 or abs(high) * 0.1 or 1.0
    last = max(row["step"] for stretch in (rows, *branches) for row in stretch[-1:])
    x = _Axis(points[0][0] - 1, last, _LEFT, size[0] - _RIGHT)
    y = _Axis(low - margin * (key == "loss"), high + margin, size[1] - _BOTTOM, _TOP)

    def path(pairs: Sequence[Point]) -> str:
        return " ".join(f"{x(step)},{y(value)}" for step, value in pairs)

    bins = thinned(points, size[0] // 2)
    longest = sorted(branches, key=len)[-_MOST_BRANCHES:]
    marks = {(x(i.step), i.kind): i for i in incidents if i.kind in _MARKED and i.step is not None}
    return {
        "width": size[0],
        "height": size[1],
        "box": (x.start, y.end, x.end, y.start),
        "x_labels": x.labels(size[0] // 90, whole=True),
        "y_labels": y.labels(size[1] // 45),
        "line": path([(step, mean) for step, _, mean, _ in bins]),
        "band": path([(b[0], b[3]) for b in bins] + [(b[0], b[1]) for b in reversed(bins)]),
        "branches": [path([(b[0], b[3]) for b in thinned(_points(branch, key), 40)]) for branch in longest],
        "dots": [(x(step), y(value), step, value) for step, value in dots[:: len(dots) // 100 + 1]],
        "marks": [(at, incident) for (at, _), incident in marks.items()],
    }


def overlay(curves: Sequence[tuple[str, Sequence[Point]]], size: tuple[int, int] = (480, 280)) -> dict[str, Any]:
    """Several curves on one scale, each with its CSS class. Their steep first tenth runs off the top."""
    means = [(kind, [(at, mean) for at, _, mean, _ in thinned(points, size[0] // 4)]) for kind, points in curves]
    later = [value for _, points in means for _, value in points[len(points) // 10 :]]
    margin = (max(later) - min(later)) * 0.06 or 1.0
    x = _Axis(0, max(points[-1][0] for _, points in means) or 1, _LEFT, size[0] - _RIGHT)
    y = _Axis(min(later) - margin, max(later) + margin, size[1] - _BOTTOM, _TOP)
    return {
        "width": size[0],
        "height": size[1],
        "box": (x.start, y.end, x.end, y.start),
        "x_labels": x.labels(size[0] // 90),
        "y_labels": y.labels(size[1] // 45),
        "curves": [(kind, " ".join(f"{x(at)},{y(value)}" for at, value in points)) for kind, points in means],
    }


def timeline(rank_rows: Sequence[Row], width: int = 980) -> dict[str, Any]:
    """A lane a rank over a few steps, chosen to end with the last save if there was one."""
    saved = [at for at, row in enumerate(rank_rows) if max(row["save_s"]) > 0.05 * step_seconds(row)]
    end = min(max(saved[-1] + 3, _TIMELINE_STEPS), len(rank_rows)) if saved else len(rank_rows)
    rows = rank_rows[max(end - _TIMELINE_STEPS, 0) : end]
    ranks = len(rows[0]["data_s"])
    lane = max(min(360 // ranks, 26), 6)
    x = _Axis(0, sum(map(step_seconds, rows)), _LEFT, width - _RIGHT)
    blocks, steps, began = [], [], 0.0
    for row in rows:
        steps.append((x(began), row["step"]))
        for rank in range(ranks):
            at = began
            for phase in PHASES:
                if (length := round(x(at + row[phase][rank]) - x(at), 1)) > 0:
                    blocks.append((phase.removesuffix("_s"), x(at), _TOP + rank * lane, length))
                at += row[phase][rank]
        began += step_seconds(row)
    return {
        "width": width,
        "height": _TOP + ranks * lane + _BOTTOM,
        "lane": lane - (2 if lane > 8 else 1),
        "ranks": [(_TOP + (rank + 0.5) * lane, rank) for rank in range(0, ranks, -(-13 // lane))],
        "blocks": blocks,
        "steps": steps,
        "x_labels": x.labels(8),
    }
