"""From the user's files to chats that fit a sequence, each with a mask over the assistant's turns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mallam.config.release import FinetuneConfig
from mallam.errors import UserError
from mallam.readers import ReadOptions, blocks, find_files
from mallam.readers.block import Entry, NotText
from mallam.readers.chats import Messages, to_messages
from mallam.readers.streams import BadRow

if TYPE_CHECKING:
    from mallam.shards import Encoder


@dataclass(frozen=True)
class Chat:
    id: str
    ids: list[int]
    mask: list[int]
    shortened: bool


@dataclass(frozen=True)
class Dropped:
    place: str
    reason: str
    detail: str


def entries(settings: FinetuneConfig) -> Iterator[Entry]:
    options = ReadOptions(skip_bad_rows=settings.skip_bad_rows)
    for block in blocks(find_files(settings.data, portable=True), "chats", options):
        yield from block.entries()


def read_messages(entry: Entry, settings: FinetuneConfig) -> Messages | Dropped:
    try:
        return _messages(entry, settings)
    except BadRow as problem:
        if settings.skip_bad_rows or isinstance(problem, NotText):
            return Dropped(entry.place, "bad_row", str(problem))
        raise UserError(f"{entry.place}: {problem}. Mend it, or set finetune.skip_bad_rows: true.") from None


def encode_chat(entry: Entry, messages: Messages, encoder: "Encoder", context: int) -> Chat | Dropped:
    """A long chat loses its last exchanges. An answer is never cut, which would teach the model not to stop."""
    ends = answer_ends(messages)
    if not ends:
        return Dropped(entry.place, "no_answer", "it has no prompt that the assistant answers")
    for end in reversed(ends):
        if (length := len(encoder.chat(messages[:end]))) <= context:
            return Chat(entry.default_id, *encoder.chat_with_mask(messages[:end]), shortened=end < ends[-1])
    return Dropped(entry.place, "too_long", f"its first exchange has {length:,} tokens, and the context is {context:,}")


def answer_ends(messages: Messages) -> list[int]:
    """The places at which the chat could end: after each answer, up to the first empty turn."""
    ends = []
    for count, turn in enumerate(messages, start=1):
        if not turn["content"].strip() and turn["role"] != "system":
            break
        if turn["role"] == "assistant" and count > 1:
            ends.append(count)
    return ends


def _messages(entry: Entry, settings: FinetuneConfig) -> Messages:
    record = entry.record()
    messages = to_messages(record, settings.prompt_field, settings.answer_field)
    if messages is None:
        fields = ", ".join(repr(str(key)[:40]) for key in list(record)[:12]) if isinstance(record, dict) else ""
        raise BadRow(
            f"it has neither 'messages' nor a prompt and an answer (its fields: {fields or 'none'}); "
            "finetune.prompt_field and finetune.answer_field name unusual ones"
        )
    return messages
