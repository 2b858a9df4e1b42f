"""Reads the user's chats, redacts and encodes them, and packs them into shards with a loss mask."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import orjson
import pyarrow as pa

from mallam.batching import in_groups
from mallam.config import RunConfig
from mallam.config.data import PackConfig
from mallam.config.release import FinetuneConfig
from mallam.console import Progress, say, warn
from mallam.errors import UserError
from mallam.files import atomic_file, describe, write_text
from mallam.languages import UNKNOWN
from mallam.lease import Lease
from mallam.ledger import Ledger
from mallam.manifest import MANIFEST, Fingerprint, Manifest
from mallam.output import Output
from mallam.readers import BadRow, Entry, Messages, ReadOptions, Skipped, blocks, find_files, to_messages
from mallam.redaction import Redactor
from mallam.shards import Encoded, Encoder
from mallam.shards.catalog import SHARDS
from mallam.shards.encoder import CHAT_TEMPLATE, ChatRefused, map_strings
from mallam.shards.writer import commit_folder, commit_source, held_out_part, train_part

from ..release.models import CHATS, tokenizer_files

SOURCE, DROPPED = "chats", "dropped.jsonl"
_MOST_HELD_OUT = 1000
_ROWS_CHECKED_FIRST = 1000
_WINDOW_TOKENS = 4_000_000  # packed together, which bounds the memory
_TOOL_ROLES = ("observation", "function")
_REMEDIES = {
    "too_long": "Raise finetune.context.",
    "not_in_template": "Change the chats to suit the template, or tune a base whose template takes them.",
}


@dataclass(frozen=True)
class Chat:
    id: str
    ids: list[int]
    mask: list[int]


@dataclass(frozen=True)
class Dropped:
    place: str
    reason: str
    detail: str


def check_first_rows(settings: FinetuneConfig) -> None:
    for entry in islice(_entries(settings), _ROWS_CHECKED_FIRST):
        _read(entry, settings)


def check_one_is_usable(config: RunConfig, tokenizer: Path, context: int) -> None:
    """Reads only up to the first chat that this tokenizer's template takes and that fits."""
    _Packer(config, Encoder(tokenizer, CHAT_TEMPLATE), context).check_one_is_usable()


def pack_chats(lease: Lease, config: RunConfig, base: Path, context: int, fingerprint: Fingerprint) -> None:
    """Fills the leased folder with the base's tokenizer and the shards. Its manifest then records both."""
    folder = lease.folder
    (folder / MANIFEST).unlink(missing_ok=True)
    packer = _Packer(config, _copy_tokenizer(base, folder / "tokenizer"), context)
    with atomic_file(folder / DROPPED) as dropped:
        packer.write_shards(folder / "shards", packer.usable_chats(dropped))
    packer.report(folder)
    paths = [*tokenizer_files(folder / "tokenizer"), folder / "shards" / MANIFEST]
    details = {"ledger": packer.ledger.to_json(), "shortened": packer.shortened, "redactions": packer.redactions}
    lease.check()
    Manifest(CHATS, fingerprint, {str(p.relative_to(folder)): describe(p) for p in paths}, details).write(folder)


def _copy_tokenizer(base: Path, target: Path) -> Encoder:
    for stale in tokenizer_files(target):
        stale.unlink()
    for path in tokenizer_files(base):
        with atomic_file(target / path.name) as file:
            file.write(path.read_bytes())
    if not Encoder(target).has_chat_template:
        say(f"{base} has no chat template, so the tuned model gets mallam's.")
        write_text(target / "chat_template.jinja", CHAT_TEMPLATE)
    return Encoder(target)


class _Packer:
    """Encodes and packs the chats, and counts what becomes of them."""

    def __init__(self, config: RunConfig, encoder: Encoder, context: int) -> None:
        self._settings, self._encoder, self._context = config.finetune, encoder, context
        self._redactor = Redactor(config.clean)
        self._held_out: list[Chat] = []
        self._dropped: Counter[str] = Counter()
        self._first_dropped: Dropped | None = None
        self._kept = self.shortened = 0
        self.redactions: Counter[str] = Counter()

    @property
    def ledger(self) -> Ledger:
        return Ledger(self._kept + self._dropped.total(), self._kept, 0, dict(self._dropped))

    def usable_chats(self, dropped_file: BinaryIO) -> Iterator[Chat]:
        with Progress("encoding", unit="chats") as progress:
            for outcome in self._outcomes():
                progress.advance()
                if isinstance(outcome, Dropped):
                    dropped_file.write(orjson.dumps(asdict(outcome)) + b"\n")
                else:
                    yield outcome

    def check_one_is_usable(self) -> None:
        next(outcome for outcome in self._outcomes() if isinstance(outcome, Chat))

    def write_shards(self, folder: Path, chats: Iterable[Chat]) -> None:
        pack, vocabulary = PackConfig(context=self._context), self._encoder.vocabulary
        with Lease(folder) as lease:
            output = Output(folder / SOURCE, SHARDS, Fingerprint(), lease)
            output.parts.clear()  # an interrupted attempt may have had other chats
            sized = ((chat, len(chat.ids)) for chat in self._without_held_out(chats))
            for number, (window, _) in enumerate(in_groups(sized, _WINDOW_TOKENS)):
                output.add(str(number), train_part(output.scratch, number, _encoded(window), vocabulary, pack))
            held_out = {UNKNOWN: _encoded(self._held_out)} if self._held_out else {}
            output.add("held out", held_out_part(output.scratch, held_out, vocabulary, pack))
            commit_source(output)
            commit_folder(lease, [SOURCE], self._context, vocabulary)

    def report(self, folder: Path) -> None:
        say(f"{self._kept:,} of {self.ledger.received:,} chats are used, {len(self._held_out):,} of them held out.")
        if self.redactions:
            say(f"Replaced by placeholders: {_counted(self.redactions)}.")
        if self.shortened:
            warn(f"{self.shortened:,} chats lost their last exchanges to fit. A longer finetune.context keeps them.")
        if first := self._first_dropped:
            example = f"The first is {first.place}: {first.detail}"
            warn(f"Chats left out: {_counted(self._dropped)}. {example}. All are in {folder / DROPPED}")

    def _outcomes(self) -> Iterator[Chat | Dropped]:
        """Raises UserError at the end if every chat was dropped."""
        for entry in _entries(self._settings):
            read = _read(entry, self._settings)
            outcome = read if isinstance(read, Dropped) else self._encode(entry, *read)
            if isinstance(outcome, Dropped):
                self._dropped[outcome.reason] += 1
                self._first_dropped = self._first_dropped or outcome
            else:
                self._kept += 1
            yield outcome
        if not self._kept:
            first = self._first_dropped
            cause = f"{first.place}: {first.detail}" if first else "the files are empty"
            remedy = next((text for reason, text in _REMEDIES.items() if self._dropped[reason]), "Check the files.")
            raise UserError(f"finetune.data holds no chat to tune on ({cause}). {remedy}")

    def _encode(self, entry: Entry, messages: Messages, tools: Any) -> Chat | Dropped:
        """A long chat loses its last exchanges. An answer is never cut, which would teach the model not to stop."""
        ends = [count for count, turn in enumerate(messages, 1) if turn["role"] == "assistant" and turn["weight"]]
        if not ends:
            return Dropped(entry.place, "no_answer", "it has no answer to a prompt that could be trained on")
        counts = [Counter[str]() for _ in messages]
        messages = list(map(self._redacted, messages, counts))
        try:
            for end in reversed(ends):
                if (length := len(self._encoder.chat(messages[:end], tools=tools))) <= self._context:
                    chat = Chat(entry.default_id, *self._encoder.chat_with_mask(messages[:end], tools))
                    self.shortened += end < ends[-1]
                    self.redactions += sum(counts[:end], Counter())
                    return chat
        except ChatRefused as refusal:
            return Dropped(entry.place, "not_in_template", str(refusal).rstrip("."))
        detail = f"its first exchange has {length:,} tokens, and the context is {self._context:,}"
        return Dropped(entry.place, "too_long", detail)

    def _redacted(self, turn: dict[str, Any], counts: Counter[str]) -> Any:
        def redact(text: str) -> str:
            text, found = self._redactor(text)
            counts.update(found)
            return text

        return map_strings(turn, redact)

    def _without_held_out(self, chats: Iterable[Chat]) -> Iterator[Chat]:
        """Those held out are counted off evenly, so a few dozen chats lose none."""
        for count, chat in enumerate(chats, start=1):
            if len(self._held_out) < min(int(count * self._settings.held_out), _MOST_HELD_OUT):
                self._held_out.append(chat)
            else:
                yield chat


def _entries(settings: FinetuneConfig) -> Iterator[Entry]:
    options = ReadOptions(skip_bad_rows=settings.skip_bad_rows)
    for block in blocks(find_files(settings.data, portable=True), "chats", options):
        yield from block.entries()


def _read(entry: Entry, settings: FinetuneConfig) -> tuple[Messages, Any] | Dropped:
    """A row's turns, and the tools that it offers."""
    try:
        record = entry.record()
        fields = record if isinstance(record, dict) else {}
        if (messages := to_messages(record, settings.prompt_field, settings.answer_field)) is None:
            names = ", ".join(repr(str(key)[:40]) for key in list(fields)[:12]) or "none"
            raise BadRow(
                f"it has neither 'messages' nor a prompt and an answer (its fields: {names}); "
                "finetune.prompt_field and finetune.answer_field name unusual ones"
            )
        return _normalised(messages), _parsed(fields.get("tools") or fields.get("functions") or None) or None
    except BadRow as problem:
        if settings.skip_bad_rows or isinstance(problem, Skipped):
            return Dropped(entry.place, "bad_row", str(problem))
        raise UserError(f"{entry.place}: {problem}. Fix it, or set finetune.skip_bad_rows: true.") from None


def _normalised(messages: Messages) -> Messages:
    """Turns as chat templates take them. An answer that is empty, or that follows no prompt, gets weight 0."""
    turns, prompted = [], False
    for turn in map(dict, messages):
        if turn["role"] == "function_call":  # ShareGPT's form
            turn |= {"role": "assistant", "content": "", "tool_calls": turn["content"]}
        elif turn["role"] in _TOOL_ROLES:
            turn["role"] = "tool"
        if calls := _parsed(turn.pop("tool_calls", None) or turn.pop("function_call", None)):
            turn["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        if turn.setdefault("weight", 1) not in (0, 1):
            raise BadRow(f"a turn has weight {turn['weight']!r}, not 0 or 1")
        if turn["role"] != "assistant":
            prompted = prompted or bool(turn["content"].strip())
        elif not (prompted and (calls or turn["content"].strip())):
            turn["weight"] = 0
        turns.append(turn)
    return turns


def _tool_call(call: Any) -> dict[str, Any]:
    """OpenAI's files hold the arguments as JSON text, and templates want them as a mapping."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise BadRow("a tool call has no 'name'")
    function = {"name": function["name"], "arguments": _parsed(function.get("arguments") or {})}
    return {"type": "function", "function": function, **({"id": call["id"]} if "id" in call else {})}


def _parsed(value: Any) -> Any:
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        raise BadRow(f"a tool or tool call is not JSON: {value[:40]!r}") from None


def _encoded(chats: Sequence[Chat]) -> Encoded:
    encoded = Encoded.of([chat.ids for chat in chats], [chat.mask for chat in chats])
    return replace(encoded, ids=pa.array([chat.id for chat in chats]))


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
