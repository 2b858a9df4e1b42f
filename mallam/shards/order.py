"""The data order: computes the source and index of any sample number, with no table and no state.

Runs resume through these functions: what they return must never change within a version of the order.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

from ..errors import UserError
from ..manifest import Format
from .placement import Ints

Keys = npt.NDArray[np.uint64]

_ROUNDS = 6
_GOLDEN = 0x9E3779B97F4A7C15


def _scramble(values: Keys) -> Keys:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    values ^= values >> 31
    return values


def derive(keys: Keys, numbers: Ints) -> Keys:
    """Derives an unrelated key for each pair of key and number."""
    return _scramble(keys + (numbers.astype(np.uint64) + 1) * _GOLDEN)


def permute(positions: Ints, sizes: Ints, keys: Keys) -> Ints:
    """Returns where each position goes in the keyed permutation of range(size).

    A Feistel network permutes the smallest square that holds the range; a value that lands outside
    the range is sent through again.
    """
    limits, values = sizes.astype(np.uint64), positions.astype(np.uint64)
    sides = np.maximum(np.sqrt(sizes - 1).astype(np.uint64) + 1, 4)
    values = _feistel(values, sides, keys)
    while len(outside := np.flatnonzero(values >= limits)):
        values[outside] = _feistel(values[outside], sides[outside], keys[outside])
    return values.astype(np.int64)


def _feistel(values: Keys, sides: Keys, keys: Keys) -> Keys:
    left, right = np.divmod(values, sides)
    for number in range(_ROUNDS):
        noise = _scramble(right + keys + (number << 32)) >> 1
        left, right = right, (left + noise) % sides
    joined: Keys = left * sides + right
    return joined


def interleave(positions: Ints, weights: Sequence[int]) -> tuple[Ints, Ints]:
    """Returns whose turn each position is, and how many turns that member had before.

    The members are halved again and again, and each half gets its share of every prefix, rounded. So
    proportions are exact after each sum(weights) positions, and off by under log2(members) in between.
    """
    total = sum(weights)
    edges = np.array([0, *accumulate(weights)], np.int64 if total < 2**31 else object)
    low, high = np.zeros_like(positions), np.full_like(positions, len(weights))
    for _ in range((len(weights) - 1).bit_length()):
        middle = (low + high) // 2
        share, whole = edges[middle] - edges[low], edges[high] - edges[low]
        rest = positions % whole * share
        before = (positions // whole * share + rest // whole).astype(np.int64)
        first_half = (rest % whole + share >= whole).astype(bool)
        positions = np.where(first_half, before, positions - before)
        low, high = np.where(first_half, low, middle), np.where(first_half, middle, high)
    return low, positions


def turns_taken(positions: int, weights: Sequence[int]) -> list[int]:
    """Counts how many of the first `positions` turns of `interleave` go to each member."""
    if len(weights) == 1:
        return [positions]
    first, second = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    taken = positions * sum(first) // sum(weights)
    return turns_taken(taken, first) + turns_taken(positions - taken, second)


_FORMAT = Format("data order", 1)


@dataclass(frozen=True)
class Phase:
    """From sample `start` on, sources take turns in proportion to these whole numbers."""

    start: int
    weights: Mapping[str, int]


@dataclass(frozen=True)
class DataOrder:
    """Each source is an endless stream, shuffled afresh every epoch; the phases say whose turn it is.

    A source goes on from where it stood when a phase began, so a change of mix repeats and skips nothing.
    """

    shard_sizes: Mapping[str, Sequence[int]]
    phases: Sequence[Phase]
    seed: int = 0
    window: int | None = None
    digests: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def names(self) -> list[str]:
        """The sources that `locate` numbers."""
        return sorted(self.shard_sizes)

    def __getitem__(self, sample: int) -> tuple[str, int]:
        source, index = self.locate([sample])
        return self.names[source[0]], int(index[0])

    def locate(self, samples: npt.ArrayLike) -> tuple[Ints, Ints]:
        """For each sample number: its source's position in `names`, and its index in that source."""
        source, turn = self._turns(np.asarray(samples, np.int64))
        sizes = self._sizes[source]
        epoch, position = np.divmod(turn, sizes)
        keys = derive(self._keys[source], epoch)
        if self.window is None:
            return source, permute(position, sizes, keys)
        for key in np.unique(keys):
            chosen = keys == key
            name = self.names[source[chosen][0]]
            position[chosen] = _within_windows(position[chosen], self.shard_sizes[name], self.window, key)
        return source, position

    def drawn(self, samples: int) -> dict[str, int]:
        """Counts how many of the first `samples` samples come from each source."""
        counts: dict[str, int] = {}
        for phase, stop in zip(self.phases, [*self._starts[1:], samples], strict=True):
            names = sorted(phase.weights)
            length = max(0, min(stop, samples) - phase.start)
            for name, taken in zip(names, turns_taken(length, [phase.weights[n] for n in names]), strict=True):
                counts[name] = counts.get(name, 0) + taken
        return counts

    def epochs(self, samples: int) -> dict[str, float]:
        """How many times over each source has been read after `samples` samples."""
        drawn = self.drawn(samples)
        return {name: drawn.get(name, 0) / sum(sizes) for name, sizes in self.shard_sizes.items()}

    def to_dict(self) -> dict[str, Any]:
        """The settings of this order, for a checkpoint. The position in it is just a sample number."""
        return {
            "version": _FORMAT.version,
            "seed": self.seed,
            "window": self.window,
            "digests": dict(self.digests),
            "phases": [{"start": phase.start, "weights": dict(phase.weights)} for phase in self.phases],
        }

    def resumed(self, saved: Mapping[str, Any], sample: int) -> "DataOrder":
        """Returns an order that follows the saved one before `sample`, and this one from there on."""
        self._check_continues(saved)
        past = [Phase(**phase) for phase in saved["phases"] if phase["start"] < sample]
        now = bisect_right(self._starts, sample) - 1
        if not past or self._starts[now] == sample or past[-1].weights != self.phases[now].weights:
            past.append(Phase(sample, self.phases[now].weights))
        return replace(self, phases=[*past, *self.phases[now + 1 :]], digests={**saved["digests"], **self.digests})

    def _check_continues(self, saved: Mapping[str, Any]) -> None:
        _FORMAT.refuse_newer("The checkpoint", saved["version"])
        for key, old, new in (
            ("seed", saved["seed"], self.seed),
            ("train.shuffle_window", saved["window"], self.window),
        ):
            if old != new:
                raise UserError(
                    f"{key} was {old} when this run began and is now {new}, which would repeat some samples "
                    "and skip others. Set it back, or train in another run_dir."
                )
        for name, digest in self.digests.items():
            if saved["digests"].get(name, digest) != digest:
                raise UserError(
                    f"The shards of source '{name}' are not the ones that this run was trained on. Put those "
                    "back, give the changed source a new name, or train in another run_dir."
                )

    def _turns(self, samples: Ints) -> tuple[Ints, Ints]:
        """Returns each sample's source, and how many samples that source gave before it."""
        if len(samples) and samples.min() < 0:
            raise IndexError(f"Sample numbers start at 0; got {samples.min()}.")
        source, turn = np.empty_like(samples), np.empty_like(samples)
        phase_of = np.searchsorted(self._starts, samples, side="right") - 1
        for number in set(phase_of.tolist()):
            chosen, (positions, weights, before) = phase_of == number, self._tables[number]
            member, taken = interleave(samples[chosen] - self._starts[number], weights)
            source[chosen], turn[chosen] = positions[member], before[member] + taken
        if len(samples) and source.min() < 0:
            raise IndexError(f"Sample {samples[source.argmin()]} came from a source that has been removed.")
        return source, turn

    @cached_property
    def _starts(self) -> list[int]:
        starts = [phase.start for phase in self.phases]
        if starts[:1] != [0] or any(a >= b for a, b in pairwise(starts)):
            raise ValueError(f"Phases must start at 0 and rise; got {starts}.")
        return starts

    @cached_property
    def _tables(self) -> list[tuple[Ints, list[int], Ints]]:
        position, tables = {name: at for at, name in enumerate(self.names)}, []
        for phase in self.phases:
            names, drawn = sorted(phase.weights), self.drawn(phase.start)
            positions = np.array([position.get(name, -1) for name in names])
            tables.append((positions, [phase.weights[n] for n in names], np.array([drawn[n] for n in names])))
        return tables

    @cached_property
    def _sizes(self) -> Ints:
        return np.array([sum(self.shard_sizes[name]) for name in self.names], np.int64)

    @cached_property
    def _keys(self) -> npt.NDArray[np.uint64]:
        # By name, so that a new source leaves the shuffle of the others as it was.
        return np.array([xxhash.xxh3_64_intdigest(f"{self.seed}/{n}".encode()) for n in self.names], np.uint64)


def _within_windows(positions: Ints, shard_sizes: Sequence[int], window: int, key: np.uint64) -> Ints:
    """Shuffles the shards, then the samples of every `window` of them, so that few are needed at a time."""
    count, firsts = len(shard_sizes), np.array([0, *accumulate(shard_sizes)])
    shards = permute(np.arange(count), np.full(count, count), np.full(count, key))
    edges = np.concatenate([[0], np.cumsum(np.diff(firsts)[shards])])
    window_edges = np.append(edges[:-1:window], edges[-1])
    number = np.searchsorted(window_edges, positions, side="right") - 1
    start, keys = window_edges[number], derive(np.full(len(positions), key), number)
    shuffled = start + permute(positions - start, window_edges[number + 1] - start, keys)
    slot = np.searchsorted(edges, shuffled, side="right") - 1
    indices: Ints = firsts[shards[slot]] + shuffled - edges[slot]
    return indices
