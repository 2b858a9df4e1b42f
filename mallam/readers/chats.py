"""From the shapes in which instructions are published to a list of messages."""

from collections.abc import Mapping
from typing import Any

from .fields import parse_json
from .streams import BadRow

Messages = list[dict[str, Any]]

TURN_FIELDS = ("messages", "conversations", "conversation", "chat")
_PROMPTS = ("instruction", "prompt", "question", "soalan", "query", "input")
_ANSWERS = ("output", "response", "answer", "completion", "jawapan")
# What tuning needs of a turn besides its role and content.
_EXTRAS = ("tool_calls", "function_call", "tool_call_id", "name", "reasoning_content", "weight")
_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def to_messages(record: Any, prompt_field: str | None = None, answer_field: str | None = None) -> Messages | None:
    """The chat in a row: its list of turns, or its prompt and answer. None if it has neither."""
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
            listed = parse_json(listed.encode())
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
    return {"role": _ROLES.get(role, role), "content": _text(fields.get("content", fields.get("value"))), **extras}


def _exchange(fields: Mapping[str, Any], prompt_field: str | None, answer_field: str | None) -> Messages | None:
    prompt = _present(fields, (prompt_field.lower(),) if prompt_field else _PROMPTS)
    answer = _present(fields, (answer_field.lower(),) if answer_field else _ANSWERS)
    if prompt is None or answer is None:
        return None
    parts = [_text(fields[prompt])]
    if not prompt_field:  # what an instruction is to be carried out on
        parts += [fields[name] for name in ("input", "context") if name != prompt and isinstance(fields.get(name), str)]
    return [
        {"role": "user", "content": "\n\n".join(part for part in parts if part.strip())},
        {"role": "assistant", "content": _text(fields[answer])},
    ]


def _present(fields: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of these fields that holds something, or else the first that is there."""
    there = [name for name in names if name in fields]
    return next((name for name in there if fields[name] not in (None, "")), there[0] if there else None)


def _text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    if not isinstance(content, str | int | float | None):
        raise BadRow(f"a turn of the chat holds a {type(content).__name__}, not text")
    return "" if content is None else str(content)
