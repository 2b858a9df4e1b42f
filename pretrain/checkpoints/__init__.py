"""Checkpoints: finding them, reading and writing their tensors, and managing the set."""

from typing import TYPE_CHECKING

from mallam.lazy import exports

from .checkpoint import Checkpoint, Damaged, find_checkpoint, list_checkpoints
from .checkpoint import Lineage as Lineage
from .checkpoint import every_folder as every_folder
from .checkpoint import rank_file_name as rank_file_name
from .checkpoint import read_lineage as read_lineage
from .manager import CheckpointManager as CheckpointManager
from .manager import find_origin as find_origin
from .manager import fork as fork
from .manager import is_forked_from as is_forked_from
from .manager import is_rolling_back as is_rolling_back
from .manager import roll_back_to as roll_back_to

if TYPE_CHECKING:
    from .rank_file import Reader

__all__ = ["Checkpoint", "Damaged", "Reader", "find_checkpoint", "list_checkpoints"]
__getattr__ = exports(__name__)
