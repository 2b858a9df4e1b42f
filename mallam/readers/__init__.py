"""Users' files, in whatever form they come, as blocks that any worker can turn into documents. Not public."""

from typing import TYPE_CHECKING

from ..config.sources import ReadOptions as ReadOptions
from ..lazy import exports
from .finding import InputFile as InputFile
from .finding import find_files as find_files
from .finding import source_name as source_name

if TYPE_CHECKING:
    from .block import Block as Block
    from .block import Rows as Rows
    from .planning import blocks as blocks

__getattr__ = exports(__name__, {"Block": ".block", "Rows": ".block", "blocks": ".planning"})
