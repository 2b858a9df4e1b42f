"""The driver's decisions: what to run next on which pods, and what an exit status means."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from mallam.config import RunConfig
from mallam.pipeline import DATA_STAGES
from mallam.runlog import EXIT_STATUS

from . import names

_TRAINING_STAGES = ("train", "finetune")
MOST_RESTARTS = 10


@dataclass(frozen=True)
class Phase:
    """Stages that one command runs, on the same pods."""

    stages: tuple[str, ...]
    command: tuple[str, ...]
    on_ray: bool = False
    wants: dict[str, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "data" if self.makes_data else self.stages[0]

    @property
    def makes_data(self) -> bool:
        return self.stages[0] in DATA_STAGES

    @property
    def trains(self) -> bool:
        return self.stages[0] in _TRAINING_STAGES


class PhaseResult(Enum):
    DONE = auto()
    AGAIN = auto()
    """The head was lost or the config changed: the driver starts the phase again by itself."""
    STOPPED = auto()
    USER_ERROR = auto()
    BUDGET_CAP = auto()
    GAVE_UP = auto()
    STUCK = auto()
    """Restarted again and again with nothing to show for it."""
    CRASHED = auto()
    """Left to the Job, which tries a new pod a few times."""


@dataclass(frozen=True)
class Failures:
    """What has gone wrong since the run last got further."""

    place: object = None
    restarts: int = 0
    give_ups: int = 0

    def after(self, result: PhaseResult, place: object) -> "Failures":
        """A `place` that differs from the last one clears the count."""
        since = self if place == self.place else Failures(place)
        if result is PhaseResult.AGAIN:
            return replace(since, restarts=since.restarts + 1)
        return replace(since, give_ups=since.give_ups + 1)


def phases(config: RunConfig, stages: list[str], data_pods: int) -> list[Phase]:
    """Only training wants GPUs."""
    found = []
    if data := tuple(stage for stage in stages if stage in DATA_STAGES):
        on_ray = config.executor.kind == "ray"
        wants = {names.DATA_WORKER: data_pods} if on_ray else {}
        found.append(Phase(data, ("run", f"--until={data[-1]}"), on_ray, wants))
    ranks = config.train.workers.max or config.train.workers.min
    for stage in stages[len(data) :]:
        trains = stage in _TRAINING_STAGES
        found.append(Phase((stage,), (stage,), trains, {names.WORKER: ranks} if trains else {}))
    return found


def result_of(phase: Phase, status: int, logged: str | None) -> PhaseResult:
    """`logged` is the outcome that training wrote to its log as it ended, if it got that far."""
    if status == 0:
        return PhaseResult.DONE
    if status == names.EXIT_USER_ERROR:
        return PhaseResult.USER_ERROR
    # Training has had its own retries. Another stage may have met a passing fault of the network or the disk.
    of_training = {
        # Ray and Python also end a process with this status.
        EXIT_STATUS["gave_up"]: PhaseResult.GAVE_UP if logged == "gave_up" else PhaseResult.CRASHED,
        EXIT_STATUS["budget"]: PhaseResult.BUDGET_CAP,
        EXIT_STATUS["interrupted"]: PhaseResult.AGAIN,
    }
    return of_training.get(status, PhaseResult.CRASHED) if phase.trains else PhaseResult.CRASHED


ENDINGS = {
    PhaseResult.DONE: (0, "RunFinished", "Every stage is done."),
    PhaseResult.STOPPED: (0, "RunStopped", "{phase} was stopped on request."),
    PhaseResult.USER_ERROR: (names.EXIT_USER_ERROR, "UserError", "{phase} refused its input or config."),
    PhaseResult.BUDGET_CAP: (names.EXIT_GAVE_UP, "BudgetCap", "{phase} saved and stopped at the budget cap."),
    PhaseResult.GAVE_UP: (names.EXIT_GAVE_UP, "GaveUp", "{phase} gave up. The pod's log says why."),
    PhaseResult.STUCK: (
        names.EXIT_GAVE_UP,
        "GaveUp",
        f"{{phase}} was restarted {MOST_RESTARTS} times with no new checkpoint. Look at the head's pod and its memory.",
    ),
    PhaseResult.CRASHED: (1, "StageFailed", "{phase} failed. The Job tries it again a few times."),
}
"""The driver's exit status, and its last Event."""
