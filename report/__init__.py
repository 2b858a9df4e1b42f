"""Status, report, trace and query. Everything here reads the run folder and changes no stage's output."""

from typing import TYPE_CHECKING

from mallam.lazy import exports

if TYPE_CHECKING:
    from .page import write_report
    from .state import status
    from .tables import connect

__all__ = ["connect", "status", "write_report"]
__getattr__ = exports(__name__)
