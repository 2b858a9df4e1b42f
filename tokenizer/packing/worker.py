"""One task of packing: a window of a source, or its held-out documents."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from mallam.config.data import PackConfig
from mallam.documents import write_parquet
from mallam.output import Part
from mallam.shards import Encoded
from mallam.shards.catalog import HELD_OUT_TEXTS
from mallam.shards.folder import held_out_part, train_part

from ..held_out import without_held_out
from ..windows import Window
from .encoding import TableEncoder, encoder_for

Task: TypeAlias = "tuple[Window, int] | pa.Table"
"""A window with its source's held-out limit, or the held-out documents."""


@dataclass
class Notes:
    """What a task tells the stage, in its part's details."""

    skipped: int = 0
    fast: bool = False
    """Whether gigatoken encoded any of it."""
    doubt: str | None = None
    """Why gigatoken should not."""


@dataclass(frozen=True)
class Packer:
    pack: PackConfig
    tokenizer: Path
    tokenizer_digest: str
    allow_fast: bool = True

    def __call__(self, task: Task, scratch: Path) -> Part:
        notes = Notes()
        if isinstance(task, tuple):
            part = self._window(task[0], task[1], scratch, notes)
        else:
            part = self._held_out(task, scratch, notes)
        return replace(part, details={**part.details, **asdict(notes)})

    def _window(self, window: Window, limit: int, scratch: Path, notes: Notes) -> Part:
        pieces = []
        for table, skipped in window.tables():
            pieces.append(self._encode(without_held_out(table, limit, self.pack.held_out), notes))
            notes.skipped += skipped
        documents = Encoded.joined(pieces)
        pieces.clear()
        return train_part(scratch, window.number, documents, self._encoder.reference.vocabulary, self.pack)

    def _held_out(self, table: pa.Table, scratch: Path, notes: Notes) -> Part:
        languages = {name: self._encode(rows, notes) for name, rows in _by_language(table).items()}
        (scratch / HELD_OUT_TEXTS).parent.mkdir(exist_ok=True)
        write_parquet(table.select(["id", "lang", "text"]), scratch / HELD_OUT_TEXTS)
        return held_out_part(scratch, languages, self._encoder.reference.vocabulary, self.pack, [HELD_OUT_TEXTS])

    def _encode(self, table: pa.Table, notes: Notes) -> Encoded:
        notes.doubt = notes.doubt or self._encoder.doubt(table)
        fast = self.allow_fast and not notes.doubt
        notes.fast |= fast
        return self._encoder.encode(table, fast)

    @property
    def _encoder(self) -> TableEncoder:
        return encoder_for(self.tokenizer, self.tokenizer_digest)


def _by_language(table: pa.Table) -> dict[str, pa.Table]:
    return {name: table.filter(pc.equal(table["lang"], name)) for name in sorted(set(table["lang"].to_pylist()))}
