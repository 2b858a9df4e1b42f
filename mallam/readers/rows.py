"""Gives a row its meaning: which fields are its text, its id and its URL, or the turns of a chat."""

import base64
import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from ..config.sources import ReadOptions
from ..console import without_surrogates
from ..documents import chat_text
from .files import BadRow, checked

Messages = list[dict[str, Any]]
TextField = str | tuple[str, ...] | None

MAX_NESTING = 200
CHOOSE = "choose with --text-field or `text_field`"
USUAL_TEXT_NAMES = (
    *("content", "contents", "body", "article", "document", "raw_content"),
    *("teks", "kandungan", "konten", "isi"),
)
TURN_FIELDS = ("messages", "conversations", "conversation", "chat")
_PROMPTS = ("instruction", "prompt", "question", "soalan", "query", "input")
ANSWER_FIELDS = ("output", "response", "answer", "completion", "jawapan")
# What tuning needs of a turn besides its role and content.
_EXTRAS = ("tool_calls", "function_call", "tool_call_id", "name", "reasoning_content", "weight")
TURN_KEYS = frozenset(("role", "content", "from", "value", *_EXTRAS))
_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ENCODED_ROW = re.compile(r'\[?\s*\{\s*"[^"\n]+": ?.*\}\s*\]?', re.DOTALL)


def parse_json(raw: bytes | str) -> Any:
    """Parses JSON as scripts write it: also with NaN, raw control characters, or half of a surrogate pair."""
    with contextlib.suppress(orjson.JSONDecodeError):
        value = orjson.loads(raw)
        # orjson turns an integer of more than 64 bits into a float.
        if not isinstance(value, dict) or not any(type(v) is float and abs(v) >= 2**63 for v in value.values()):
            return value
    text = checked(raw.decode(errors="surrogateescape") if isinstance(raw, bytes) else raw)
    try:
        value = json.loads(text.lstrip("\ufeff"), strict=False, parse_constant=lambda _: None)
        return json.loads(without_surrogates(json.dumps(value, ensure_ascii=False)))
    except json.JSONDecodeError as error:
        raise BadRow(f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from None
    except RecursionError:
        raise BadRow(f"it is nested deeper than the limit of {MAX_NESTING} levels") from None
    except ValueError as error:
        raise BadRow(f"it is not valid JSON ({error})") from None


class Entry(NamedTuple):
    """One row, not yet understood."""

    place: str
    """The file and line, for messages."""
    default_id: str
    value: Any
    """A record, JSON still to be parsed (bytes), a function that makes the record, or the BadRow in its place."""
    size: int = 0

    def record(self) -> Any:
        if isinstance(self.value, bytes):
            if isinstance(row := parse_json(self.value), str) and _ENCODED_ROW.fullmatch(row):
                raise BadRow("it is JSON inside a JSON string, as from json.dump(json.dumps(row)); encode it only once")
            return row
        if isinstance(self.value, BadRow):
            raise self.value
        return self.value() if callable(self.value) else self.value


class Names(NamedTuple):
    """A row's own spelling of each field that has a column."""

    text: str | None
    id: str | None
    url: str | None
    lang: str | None
    messages: str | None


@functools.lru_cache(maxsize=256)
def field_names(keys: tuple[str, ...], text_field: TextField) -> Names:
    """`text` is None if the row has no text, or if `text_field` is a path or a list."""
    texts = [] if isinstance(text_field, tuple) else _spelled(text_field or "text", keys)
    if not texts and not text_field:
        texts = [key for name in USUAL_TEXT_NAMES for key in _spelled(name, keys)]
    if len(texts) > 1:
        raise BadRow(f"the text could be in {' or '.join(map(repr, texts))}; {CHOOSE}")
    others = ([key for key in _spelled(name, keys) if key not in texts] for name in Names._fields[1:])
    return Names(*(found[0] if found else None for found in (texts, *others)))


def _spelled(name: str, keys: Sequence[str]) -> list[str]:
    return [name] if name in keys else [key for key in keys if key.strip().lower() == name.lower()]


def paths_of(text_field: TextField) -> tuple[str, ...]:
    return (text_field,) if isinstance(text_field, str) else text_field or ()


def names_text(keys: Sequence[str], text_field: TextField) -> bool:
    """Whether a row with these keys has a field for its text."""
    wanted = [name for path in paths_of(text_field) for name in (path, path.partition(".")[0])]
    return any(_spelled(name, keys) for name in wanted or ("text", *USUAL_TEXT_NAMES))


@functools.lru_cache(maxsize=256)
def may_be_chat(keys: tuple[str, ...]) -> bool:
    folded = {key.strip().lower() for key in keys}
    return not folded.isdisjoint(TURN_FIELDS) or not (folded.isdisjoint(_PROMPTS) or folded.isdisjoint(ANSWER_FIELDS))


def plain_names(keys: tuple[str, ...], options: ReadOptions) -> Names | None:
    """The names of the columns, if rows with these keys become documents by copying strings."""
    if options.id_field or options.url_field or options.prompt_field or options.escaped_newlines:
        return None
    with contextlib.suppress(BadRow):
        names = field_names(keys, options.text_field)
        needs_a_look = may_be_chat(keys) or names_text([key for key in keys if key != names.text], None)
        if names.text and not names.messages and (options.text_field or not needs_a_look):
            return names
    return None


def to_document(record: Any, options: ReadOptions, with_meta: bool = True) -> dict[str, Any]:
    """Returns the columns that a row gives. `text` is None where it is null."""
    if isinstance(record, str) or record is None:
        return {"text": record.replace("\\n", "\n") if record and options.escaped_newlines else record}
    if isinstance(record, list) and record and is_turn(record[0]):
        record = {"messages": record}
    elif not isinstance(record, dict):
        raise BadRow(f"a row must be an object or a string, and this is {type(record).__name__}")
    rest = _renamed(record, options)
    keys = tuple(rest)
    names = field_names(keys, options.text_field)
    if (options.prompt_field or may_be_chat(keys)) and (turns := _as_chat(rest, names, options)) is not None:
        document = _take_chat(rest, turns)
    else:
        document = _take_text(rest, names, options)
    for column, name in (("id", names.id), ("url", names.url), ("lang", names.lang)):
        if name not in rest:
            continue
        if isinstance(rest[name], str | None):
            document[column] = rest.pop(name) or None
        elif column == "id":  # it also stays among the other fields, so that its type is not lost
            plain = isinstance(rest[name], int | float | list | dict)
            document["id"] = _dumps(rest[name]) if plain else _plain(rest[name])
    if rest and with_meta:
        document["meta"] = _dumps(rest)
    return document


def _renamed(record: dict[Any, Any], options: ReadOptions) -> dict[Any, Any]:
    record = dict(record)
    for usual, own in (("id", options.id_field), ("url", options.url_field)):
        if own and own != usual:
            if own not in record:
                raise BadRow(f"it has no field '{own}', which `{usual}_field` names")
            if usual in record:
                record[f"input_{usual}"] = record[usual]
            record[usual] = record.pop(own)
    return record


def _take_text(rest: dict[str, Any], names: Names, options: ReadOptions) -> dict[str, Any]:
    """Removes the text from `rest`, with any well-formed `messages` that stand beside it."""
    document: dict[str, Any] = {}
    if names.messages and isinstance(listed := rest[names.messages], list) and all(map(_is_plain_turn, listed)):
        turns = _stored(rest.pop(names.messages))
        document = {"messages": turns or None, "text": chat_text(turns)}
    if names.text:
        urls, texts = rest.get(names.url or "url"), rest[names.text]
        if isinstance(urls, list) and len(urls) > 1 and isinstance(texts, list):
            raise BadRow(f"it lists {len(urls)} URLs and {len(texts)} texts; save each page as a row of its own")
        text = _text(rest.pop(names.text), names.text)
        if not (text or document.get("text") or options.text_field):
            _refuse_other_text(rest, names.text)
    elif found := [(value, path) for path in paths_of(options.text_field) for value in take_path(rest, path)]:
        text = _paragraphs([_text(value, path) for value, path in found])
    elif document and not options.text_field:
        return document
    else:
        raise BadRow(no_field(" or ".join(map(repr, paths_of(options.text_field or "text"))), rest))
    if text and options.escaped_newlines:
        text = text.replace("\\n", "\n")
    return document | {"text": text or document.get("text")}


def _refuse_other_text(rest: dict[str, Any], empty: str) -> None:
    """Such a field may be the text, as in joined tables, or the markup from which no text was got."""
    for key, value in rest.items():
        if value and isinstance(value, str | list) and names_text([key], None):
            raise BadRow(f"'{empty}' is empty but '{key}' is not; {CHOOSE}, where [{empty}, {key}] takes both")


def no_field(wanted: str, record: Mapping[str, Any]) -> str:
    found = ", ".join(repr(key[:40]) for key in list(record)[:12]) or "none"
    return f"it has no field {wanted} (its fields: {found}); {CHOOSE}"


def take_path(value: Any, path: str) -> Iterator[Any]:
    """Removes and yields what lies at a path of keys joined by dots. The path runs through lists."""
    if isinstance(value, list):
        for at, item in enumerate(value):
            value[at] = _copied(item)
            yield from take_path(value[at], path)
    elif isinstance(value, dict):
        first, _, inner = path.partition(".")
        if whole := _spelled(path, list(value)):
            yield value.pop(whole[0])
        elif inner and (outer := _spelled(first, list(value))):
            value[outer[0]] = _copied(value[outer[0]])  # the caller's row may be read again
            yield from take_path(value[outer[0]], inner) if value[outer[0]] else [None]


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, list | dict) else value


def _text(value: Any, name: str, depth: int = 0) -> str | None:
    if isinstance(value, str | None):
        return value
    if isinstance(value, list) and depth < 3:
        return _paragraphs([_text(item, name, depth + 1) for item in value])
    if isinstance(value, bytes):
        return checked(value.decode(errors="surrogateescape"))
    if type(value) in (int, float):
        return None if isinstance(value, float) and math.isnan(value) else str(value)
    example = f", such as {name}.{next(iter(value))}" if isinstance(value, dict) and value else ""
    raise BadRow(f"'{name}' holds a {type(value).__name__}, not text; {CHOOSE}{example}")


def _paragraphs(texts: list[str | None]) -> str:
    return "\n\n".join(text.strip("\n") for text in texts if text and not text.isspace())


def _plain(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _dumps(value: Any) -> str:
    try:
        return orjson.dumps(value, default=_plain).decode()
    except orjson.JSONEncodeError as error:
        if "ecursion" not in str(error):  # an integer of more than 64 bits
            with contextlib.suppress(RecursionError):
                return json.dumps(value, default=_plain, ensure_ascii=False, separators=(",", ":"))
    raise BadRow(f"it is nested deeper than the limit of {MAX_NESTING} levels")


def is_turn(value: Any) -> bool:
    """A list of these is one chat, not a list of rows."""
    keys = value.keys() if isinstance(value, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def has_chat_role(turn: dict[str, Any]) -> bool:
    """A table of speeches or letters may have a turn's keys too, but not its roles."""
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    return is_turn(turn) and _ROLES.get(role, role) in ("system", "developer", "user", "assistant")


def _is_plain_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)


def _stored(turns: Messages) -> Messages:
    return [{"role": turn["role"], "content": turn["content"]} for turn in turns]


def _as_chat(record: dict[str, Any], names: Names, options: ReadOptions) -> Messages | None:
    """A row with a text of its own stays a document, unless that text spells out the chat."""
    if options.prompt_field:
        if (turns := to_messages(record, options.prompt_field, options.answer_field)) is None:
            raise BadRow(f"it lacks the field '{options.prompt_field}' or '{options.answer_field}'")
        return turns
    if options.text_field:
        return None
    if not (names.text and isinstance(text := record[names.text], str | list) and text):
        return to_messages(record)
    with contextlib.suppress(BadRow):
        if (turns := to_messages(record)) and turns[-1]["content"].strip() and turns[-1]["content"] in text:
            return turns if turns[0]["content"].partition("\n")[0] in text else None
    return None


def _take_chat(rest: dict[str, Any], turns: Messages) -> dict[str, Any]:
    """Removes the fields that the chat was made of from `rest`. An exchange with an empty half has no text."""
    said = {turn["content"] for turn in turns}
    for name, value in list(rest.items()):
        if name.strip().lower() in ("text", *TURN_FIELDS) or (isinstance(value, str) and value in said):
            del rest[name]
    if not turns or (len(turns) == 2 and not all(turn["content"].strip() for turn in turns)):
        return {"text": None}
    return {"messages": _stored(turns), "text": chat_text(turns)}


def to_messages(record: Any, prompt_field: str | None = None, answer_field: str | None = None) -> Messages | None:
    """Finds the chat in a row: its list of turns, or its prompt and answer. None if it has neither."""
    if isinstance(record, list):
        return _turns(record)
    if not isinstance(record, Mapping):
        return None
    fields = {str(key).strip().lower(): value for key, value in record.items()}
    listed = next((fields[name] for name in TURN_FIELDS if fields.get(name) is not None), None)
    if listed is not None and not (prompt_field or answer_field):
        turns = _turns(listed)
    else:
        turns = _exchange(fields, prompt_field, answer_field)
    system = fields.get("system") or fields.get("system_prompt")
    if turns and isinstance(system, str) and turns[0]["role"] != "system":
        return [{"role": "system", "content": system}, *turns]
    return turns


def _turns(listed: Any) -> Messages | None:
    if isinstance(listed, str):  # a cell of a CSV file
        try:
            listed = parse_json(listed)
        except BadRow:
            return None
    return [_turn(turn) for turn in listed] if isinstance(listed, list) else None


def _turn(turn: Any) -> dict[str, Any]:
    fields = turn if isinstance(turn, Mapping) else {}
    role = fields.get("role") or fields.get("from")
    if not isinstance(role, str) or not fields.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise BadRow("each turn of a chat needs a 'role' and a 'content' (or a 'from' and a 'value')")
    role = role.strip().lower()
    extras = {key: fields[key] for key in _EXTRAS if fields.get(key) is not None}
    return {"role": _ROLES.get(role, role), "content": _content(fields.get("content", fields.get("value"))), **extras}


def _exchange(fields: Mapping[str, Any], prompt_field: str | None, answer_field: str | None) -> Messages | None:
    prompt = _present(fields, (prompt_field.lower(),) if prompt_field else _PROMPTS)
    answer = _present(fields, (answer_field.lower(),) if answer_field else ANSWER_FIELDS)
    if prompt is None or answer is None:
        return None
    parts = [_content(fields[prompt])]
    if not prompt_field:  # what an instruction is to be carried out on
        parts += [fields[name] for name in ("input", "context") if name != prompt and isinstance(fields.get(name), str)]
    return [
        {"role": "user", "content": "\n\n".join(part for part in parts if part.strip())},
        {"role": "assistant", "content": _content(fields[answer])},
    ]


def _present(fields: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of these fields that holds something, or else the first that is there."""
    there = [name for name in names if name in fields]
    return next((name for name in there if fields[name] not in (None, "")), there[0] if there else None)


def _content(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    if not isinstance(content, str | int | float | None):
        raise BadRow(f"a turn of the chat holds a {type(content).__name__}, not text")
    return "" if content is None else str(content)
