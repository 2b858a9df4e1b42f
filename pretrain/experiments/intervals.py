"""Confidence intervals for a difference in bits per byte, over documents and over seeds. Pure."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Difference(NamedTuple):
    value: float
    margin: float
    """Half the width of the interval; infinite if there are too few documents."""
    covers_seeds: bool

    @property
    def is_real(self) -> bool:
        return abs(self.value) > self.margin


def difference(first: Floats, second: Floats, sizes: Floats, error_rate: float = 0.05) -> Difference:
    """The mean bits per byte of `first` less that of `second`.

    Each has a row for each seed and a column for each document, in bits; `sizes` are the documents' bytes. Two errors
    add up: another sample of documents would give another difference, and so would other seeds.
    """
    gaps, count = first.mean(axis=0) - second.mean(axis=0), len(sizes)
    value, seed_freedom = float(gaps.sum() / sizes.sum()), len(first) + len(second) - 2
    if count < 2:
        return Difference(value, math.inf, seed_freedom > 0)
    # The variance of a ratio of sums, by the delta method. A few long documents count as few.
    squares = (gaps - value * sizes) ** 2
    variances = [float(squares.sum() * count / (count - 1) / sizes.sum() ** 2)]
    freedoms = [max(1.0, float(sizes.sum() ** 2 / (sizes**2).sum()) - 1)]
    if seed_freedom:
        scatter = sum(np.var(side.sum(axis=1) / sizes.sum()) * len(side) for side in (first, second))
        variances.append(float(scatter) / seed_freedom * (1 / len(first) + 1 / len(second)))
        freedoms.append(seed_freedom)
    # Each error keeps its own t quantile. Pooled degrees of freedom would trust two seeds that happen to agree.
    margin = math.hypot(*(t_quantile(f, error_rate) * math.sqrt(v) for v, f in zip(variances, freedoms, strict=True)))
    return Difference(value, margin, seed_freedom > 0)


def t_quantile(freedom: float, error_rate: float) -> float:
    """The value that Student's |t| exceeds with this probability."""
    # With t = sqrt(freedom) * tan(angle), the density is proportional to cos(angle) ** (freedom - 1).
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp((1 - error_rate) * mass[-1], mass, edges[1:]))
