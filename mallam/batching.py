"""Groups items by size. The cuts depend on the items alone, so they are the same on every run."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def in_groups(
    sized: Iterable[tuple[Item, int]], most_bytes: int, most_items: int | None = None, *, exceed: bool = True
) -> Iterator[tuple[list[Item], int]]:
    """Yields runs of items, each with its bytes.

    The item that reaches `most_bytes` ends its group or, without `exceed`, starts the next one if it does not fit.
    """
    group: list[Item] = []
    total = 0
    for item, size in sized:
        if group and not exceed and total + size > most_bytes:
            yield group, total
            group, total = [], 0
        group.append(item)
        total += size
        if (exceed and total >= most_bytes) or len(group) == most_items:
            yield group, total
            group, total = [], 0
    if group:
        yield group, total
