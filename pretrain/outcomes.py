"""How an attempt ends, from the rank that says so to the command's exit status."""

import re
import traceback
from dataclasses import dataclass
from typing import Literal

from mallam.errors import RunError, UserError
from mallam.files import storage_problem
from mallam.runlog import EXIT_STATUS

Kind = Literal[
    # The command ends, with the status in `EXIT_STATUS`.
    "done",
    "stopped",
    "budget",
    "interrupted",
    "ctrl_c",
    "refused",
    "gave_up",
    # Another attempt follows, as planned.
    "rolled_back",
    "resized",
    # Another attempt follows a failure, if the restart policy allows it.
    "evicted",
    "killed",
    "lost",
    "stalled",
    "crashed",
]
_BROKEN_COLLECTIVE = re.compile(r"by peer|Broken pipe|gloo[/\\]transport|NCCL (error|communicator)|Dist\w*Error")


class GaveUp(RunError):
    """Starting the workers again would not help."""


class HeadLost(RunError):
    exit_status = EXIT_STATUS["interrupted"]

    def __init__(self) -> None:
        super().__init__("The Ray head does not answer. Once it is back, the same command resumes.")


class Paused(SystemExit):
    """Training saved and ended early, because it was asked to. Later stages must not run."""

    def __init__(self, outcome: str, message: str) -> None:
        super().__init__(EXIT_STATUS[outcome])
        self.outcome, self.message = outcome, message


@dataclass(frozen=True)
class Outcome:
    kind: Kind
    message: str = ""
    rank: int | None = None
    secondary: bool = False
    """The failure is a broken collective: what the other ranks report when one of them fails."""

    @staticmethod
    def of(error: BaseException, rank: int | None = None) -> "Outcome":
        """Classifies an exception."""
        if isinstance(error, UserError | GaveUp):
            return Outcome("refused" if isinstance(error, UserError) else "gave_up", str(error), rank)
        if isinstance(error, OSError) and (problem := storage_problem(error)):
            return Outcome("gave_up", problem, rank)
        if isinstance(error, RunError):
            return Outcome("crashed", str(error), rank)
        text = "".join(traceback.format_exception(error)).strip()
        return Outcome("crashed", text, rank, secondary=bool(_BROKEN_COLLECTIVE.search(repr(error))))

    @property
    def is_failure(self) -> bool:
        return self.kind in ("evicted", "killed", "lost", "stalled", "crashed")

    def raise_if_final(self) -> None:
        """Raises the exception that ends the command, unless training is done or goes on."""
        if self.kind in ("refused", "gave_up"):
            raise (UserError if self.kind == "refused" else GaveUp)(self.message)
        if self.kind in EXIT_STATUS and self.kind != "done":
            raise Paused(self.kind, self.message)
