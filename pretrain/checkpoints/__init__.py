"""Checkpoints: finding them, reading and writing their tensors, and managing the set."""

from typing import TYPE_CHECKING

from mallam.lazy import exports

from .checkpoint import (
    Checkpoint,
    Damaged,
    Lineage,
    every_folder,
    find_checkpoint,
    list_checkpoints,
    rank_file_name,
    read_lineage,
)
from .manager import CheckpointManager, find_origin, fork, is_forked_from, is_rolling_back, roll_back_to

if TYPE_CHECKING:
    from .rank_file import Reader, TensorSlice

__all__ = [
    "Checkpoint",
    "CheckpointManager",
    "Damaged",
    "Lineage",
    "Reader",
    "TensorSlice",
    "every_folder",
    "find_checkpoint",
    "find_origin",
    "fork",
    "is_forked_from",
    "is_rolling_back",
    "list_checkpoints",
    "rank_file_name",
    "read_lineage",
    "roll_back_to",
]
__getattr__ = exports(__name__, {"Reader": ".rank_file", "TensorSlice": ".rank_file"})
