"""The one reader of users' files: `find_files` lists them, and `blocks` cuts them up for workers. Not public."""

from typing import TYPE_CHECKING

from ..config.sources import ReadOptions as ReadOptions
from ..lazy import exports
from .files import BadRow as BadRow
from .files import InputFile as InputFile
from .files import Skipped as Skipped
from .files import find_files as find_files
from .files import mostly_code as mostly_code
from .files import open_bytes as open_bytes
from .files import plain_bytes as plain_bytes
from .files import source_name as source_name

if TYPE_CHECKING:
    from .block import Block as Block
    from .block import Rows as Rows
    from .cutting import blocks as blocks
    from .rows import Entry as Entry
    from .rows import Messages as Messages
    from .rows import to_messages as to_messages

__getattr__ = exports(__name__)
