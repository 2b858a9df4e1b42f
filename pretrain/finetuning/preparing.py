"""Packs the chats into shards of their own, with the base model's tokenizer beside them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

import orjson
import pyarrow as pa

from mallam.config.data import PackConfig
from mallam.config.release import FinetuneConfig
from mallam.console import Progress, say, warn
from mallam.errors import UserError
from mallam.files import atomic_file, describe
from mallam.language_codes import UNKNOWN
from mallam.lease import Lease
from mallam.ledger import Ledger
from mallam.manifest import MANIFEST, Fingerprint, Manifest
from mallam.output import Output
from mallam.shards import Encoded, Encoder
from mallam.shards.catalog import SHARDS
from mallam.shards.folder import commit_folder, commit_source, held_out_part, train_part

from ..release.places import CHATS, tokenizer_files
from .chats import Chat, Dropped, encode_chat, entries, read_messages
from .tuning_run import SOURCE

DROPPED = "dropped.jsonl"
MOST_HELD_OUT = 1000
# Chats are packed together this many tokens at a time, which bounds the memory.
_WINDOW_TOKENS = 4_000_000


@dataclass
class _Tally:
    kept: int = 0
    shortened: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    first_dropped: Dropped | None = None
    held_out: list[Chat] = field(default_factory=list)

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.kept + self.dropped.total(), self.kept, 0, dict(self.dropped))


def prepare(lease: Lease, settings: FinetuneConfig, base: Path, context: int, fingerprint: Fingerprint) -> None:
    """Fills the leased folder, whose manifest then says what the tuning starts from."""
    folder, tally = lease.folder, _Tally()
    (folder / MANIFEST).unlink(missing_ok=True)
    copies = _copy_tokenizer(base, folder / "tokenizer")
    encoder = Encoder(folder / "tokenizer")
    with atomic_file(folder / DROPPED) as dropped:
        chats = _usable_chats(settings, encoder, context, tally, dropped)
        _write_shards(folder / "shards", _windows(chats, settings.held_out, tally), tally, encoder, context)
    _tell(tally, folder)
    files = {str(path.relative_to(folder)): describe(path) for path in [*copies, folder / "shards" / MANIFEST]}
    lease.check()
    Manifest(CHATS, fingerprint, files, {"ledger": tally.ledger.to_json(), "shortened": tally.shortened}).write(folder)


def _copy_tokenizer(base: Path, target: Path) -> list[Path]:
    for stale in tokenizer_files(target):
        stale.unlink()
    for path in tokenizer_files(base):
        with atomic_file(target / path.name) as file:
            file.write(path.read_bytes())
    return tokenizer_files(target)


def _usable_chats(
    settings: FinetuneConfig, encoder: Encoder, context: int, tally: _Tally, dropped: BinaryIO
) -> Iterator[Chat]:
    with Progress("encoding", unit="chats") as progress:
        for entry in entries(settings):
            messages = read_messages(entry, settings)
            outcome = messages if isinstance(messages, Dropped) else encode_chat(entry, messages, encoder, context)
            progress.advance()
            if isinstance(outcome, Dropped):
                tally.dropped[outcome.reason] += 1
                tally.first_dropped = tally.first_dropped or outcome
                dropped.write(orjson.dumps(asdict(outcome)) + b"\n")
            else:
                tally.kept, tally.shortened = tally.kept + 1, tally.shortened + outcome.shortened
                yield outcome
    if not tally.kept:
        first = tally.first_dropped
        cause = f"{first.place}: {first.detail}" if first else "the files are empty"
        remedy = "Raise finetune.context." if tally.dropped["too_long"] else "Check the files."
        raise UserError(f"finetune.data holds no chat to tune on ({cause}). {remedy}")


def _windows(chats: Iterable[Chat], share_held_out: float, tally: _Tally) -> Iterator[list[Chat]]:
    """The chats to train on. Those held out are counted off evenly, so a few dozen chats lose none."""
    window: list[Chat] = []
    tokens = 0
    for count, chat in enumerate(chats, start=1):
        if len(tally.held_out) < min(int(count * share_held_out), MOST_HELD_OUT):
            tally.held_out.append(chat)
            continue
        window.append(chat)
        if (tokens := tokens + len(chat.ids)) >= _WINDOW_TOKENS:
            yield window
            window, tokens = [], 0
    if window:
        yield window


def _write_shards(folder: Path, windows: Iterable[list[Chat]], tally: _Tally, encoder: Encoder, context: int) -> None:
    pack, vocabulary = PackConfig(context=context), encoder.vocabulary
    with Lease(folder) as lease:
        output = Output(folder / SOURCE, SHARDS, Fingerprint(), lease)
        output.parts.clear()  # an interrupted attempt may have had other chats
        for number, window in enumerate(windows):
            output.add(str(number), train_part(output.scratch, number, _encoded(window), vocabulary, pack))
        held_out = {UNKNOWN: _encoded(tally.held_out)} if tally.held_out else {}
        output.add("held out", held_out_part(output.scratch, held_out, vocabulary, pack))
        commit_source(output)
        commit_folder(lease, [SOURCE], context, vocabulary)


def _encoded(chats: Sequence[Chat]) -> Encoded:
    encoded = Encoded.of([chat.ids for chat in chats], [chat.mask for chat in chats])
    return replace(encoded, ids=pa.array([chat.id for chat in chats]))


def _tell(tally: _Tally, folder: Path) -> None:
    say(f"{tally.kept:,} of {tally.ledger.received:,} chats are used, {len(tally.held_out):,} of them held out.")
    if tally.shortened:
        warn(f"{tally.shortened:,} chats lost their last exchanges to fit. A longer finetune.context keeps them.")
    if first := tally.first_dropped:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in tally.dropped.most_common())
        warn(f"Chats left out: {reasons}. The first is {first.place}: {first.detail}. All are in {folder / DROPPED}")
