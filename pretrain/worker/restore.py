"""Loading the newest sound checkpoint, each rank its own slices."""

from collections.abc import Callable, Iterator

import numpy as np

from ..checkpoints import Checkpoint, CheckpointManager, Damaged, Reader
from ..checkpoints.rank_file import Values
from ..engine import Engine
from ..launch.vitals import Vitals
from .team import Team


def restore(
    engine: Engine,
    manager: CheckpointManager | None,
    team: Team,
    vitals: Vitals,
    patience_s: float,
    refuse_changes: Callable[[Checkpoint], None],
) -> Checkpoint | None:
    """The checkpoint that was loaded, or None for a new run."""
    candidates: Iterator[Checkpoint] = manager.candidates() if manager else iter(())
    while checkpoint := team.from_leader(lambda: next(candidates, None)):
        refuse_changes(checkpoint)  # its manifest came with it from rank 0
        damage = [reason for reason in team.gather(_load(engine, Reader(checkpoint, patience_s), vitals)) if reason]
        if not damage:
            return checkpoint
        if manager:
            manager.set_aside(checkpoint, damage[0])
    return None


def _load(engine: Engine, reader: Reader, vitals: Vitals) -> str | None:
    """What is damaged, if anything. A rank that meets damage carries on, or the others would hang."""
    reasons: list[str] = []

    def read(name: str, start: int, stop: int) -> Values:
        vitals.tick()
        try:
            if not reasons:
                return reader.read(name, start, stop)
        except Damaged as damage:
            reasons.append(damage.reason)
        return np.zeros(stop - start, np.float32)

    engine.load_state(read)
    return reasons[0] if reasons else None
