"""Documents while they are being cleaned: their present text, what altered it, and which are dropped."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mallam.documents import SCHEMA, chat_text, with_column
from mallam.errors import UserError

from .functions import Document, Function, describe
from .measuring import SCRIPTS
from .tally import KEPT, Tally, add

Rewrite = Callable[[str], tuple[str, Sequence[str]]]
"""From a text to its new form, and the names of the rules that altered it."""
_EDITABLE = ("text", "url", "lang", "messages", "meta")


class Draft:
    def __init__(self, documents: pa.Table) -> None:
        self.table = documents.combine_chunks()
        self.verdicts: dict[int, tuple[str, str]] = {}
        """The reason and detail of each dropped row."""
        self._changes: list[tuple[int, str, int]] = []
        self._sizes = pc.binary_length(self.texts).to_numpy()
        rows = np.flatnonzero(self.table["messages"].is_valid().to_numpy()).tolist()
        self.chats: dict[int, list[dict[str, str]]] = dict(zip(rows, self.values("messages", rows), strict=True))
        self.put("text", {row: chat_text(messages) for row, messages in self.chats.items()})

    @property
    def texts(self) -> pa.Array:
        return self.table["text"].chunk(0)

    @property
    def kept(self) -> NDArray[np.bool_]:
        kept = np.ones(len(self.table), bool)
        kept[list(self.verdicts)] = False
        return kept

    def values(self, column: str, rows: Sequence[int]) -> list[Any]:
        return list(self.table[column].take(pa.array(rows, pa.int64())).to_pylist())

    def put(self, column: str, values: Mapping[int, Any]) -> None:
        if values:
            old, sources = self.table[column].chunk(0), np.arange(len(self.table))
            sources[list(values)] = len(old) + np.arange(len(values))
            both = pa.concat_arrays([old, pa.array(list(values.values()), old.type)])
            self.table = with_column(self.table, column, both.take(sources))

    def drop(self, findings: Iterable[tuple[int, str, str]]) -> None:
        """Takes (row, reason, detail). A row's first reason stands."""
        for row, reason, detail in findings:
            self.verdicts.setdefault(row, (reason, detail))

    def note(self, row: int, rules: Iterable[str], before: str, after: str) -> None:
        """Records that the rules altered a row. The first is credited with the bytes that it lost."""
        lost = len(before.encode()) - len(after.encode())
        self._changes += [(row, rule, 0 if index else lost) for index, rule in enumerate(dict.fromkeys(rules))]

    def replace_texts(self, texts: pa.Array, rule: str) -> None:
        """Takes every row's text from a rule that only shortens texts, and leaves chats alone."""
        lost = pc.subtract(pc.binary_length(self.texts), pc.binary_length(texts)).to_numpy()
        self._changes += [(row, rule, lost.item(row)) for row in np.flatnonzero(lost).tolist()]
        self.table = with_column(self.table, "text", texts)

    def rewrite(self, rewrites: Mapping[int, Rewrite]) -> list[int]:
        """Returns the rows that changed. A chat is rewritten message by message, so its text stays their sum."""
        texts, chats = {}, {}
        for (row, rewrite), text in zip(rewrites.items(), self.values("text", list(rewrites)), strict=True):
            messages = self.chats.get(row) or [{"content": text}]
            results = [rewrite(message["content"]) for message in messages]
            if rules := [rule for _, made in results for rule in made]:
                messages = [message | {"content": new} for message, (new, _) in zip(messages, results, strict=True)]
                texts[row] = chat_text(messages)
                self.note(row, rules, text, texts[row])
                if row in self.chats:
                    chats[row] = self.chats[row] = messages
        self.put("text", texts)
        self.put("messages", chats)
        return list(texts)

    def tally(self, scripts: NDArray[np.int64]) -> Tally:
        tally, kept = Tally(), self.kept
        for script in np.unique(scripts[kept]).tolist():
            rows = kept & (scripts == script)
            add(tally.outcomes, SCRIPTS[script], KEPT, int(rows.sum()), int(self._sizes[rows].sum()))
        for row, (reason, _) in sorted(self.verdicts.items()):
            add(tally.outcomes, SCRIPTS[scripts[row]], reason, 1, int(self._sizes[row]))
        for row, rule, lost in self._changes:
            if kept[row]:
                add(tally.changes, SCRIPTS[scripts[row]], rule, 1, lost)
        tally.languages = dict(Counter(self.table["lang"].filter(kept).to_pylist()))
        return tally


def apply_function(draft: Draft, name: str, function: Function) -> None:
    """Applies a user's function to the documents that the rules kept."""
    rows, rule = np.flatnonzero(draft.kept), f"function:{name}"
    edits: dict[str, dict[int, Any]] = {column: {} for column in _EDITABLE}
    for row, stored in zip(rows.tolist(), draft.table.take(rows).to_pylist(), strict=True):
        before = stored | {"meta": json.loads(stored["meta"] or "{}")}
        try:
            after = _result(function, before)
            changed = {key: _stored(key, after[key]) for key in _EDITABLE if after and after[key] != before[key]}
        except Exception as error:
            place = f"document '{before['id']}' of {before['source']}"
            raise UserError(f"Your function {name} failed on {place}: {describe(error)}. Correct it.") from None
        if after is None or not after["text"].strip():
            draft.drop([(row, rule, "it left no text" if after else "it refused the document")])
        elif changed:
            draft.note(row, [rule], before["text"], after["text"])
            for column, value in changed.items():
                edits[column][row] = value
    for column, values in edits.items():
        draft.put(column, values)
    draft.chats = {row: messages for row, messages in (draft.chats | edits["messages"]).items() if messages}


def _result(function: Function, before: Document) -> Document | None:
    after = _call(function, before)
    if after and after["messages"] and after["messages"] == before["messages"] and after["text"] != before["text"]:
        # It rewrote a chat's text. The same is asked of it for each message.
        turns = [
            (turn, _call(function, before | {"text": turn["content"], "messages": None})) for turn in after["messages"]
        ]
        after["messages"] = [turn | {"content": new["text"]} if new else turn for turn, new in turns]
    if after and after["messages"]:
        after["text"] = chat_text(after["messages"])
    return after


def _call(function: Function, before: Document) -> Document | None:
    given = before | {key: copy.deepcopy(before[key]) for key in ("messages", "meta") if before[key] is not None}
    result = function(given)
    if isinstance(result, str):
        return given | {"text": result}
    if isinstance(result, dict):
        others = {key: value for key, value in result.items() if key not in SCHEMA.names}
        after = given | result
        return after | {"meta": (after["meta"] or {}) | others}
    if result is None or isinstance(result, bool | np.bool_):
        return given if result else None
    raise TypeError(f"it returned {type(result).__name__}; return True, False, None, a text or a document")


def _stored(column: str, value: Any) -> Any:
    """The value as its column holds it. A fault is raised here, where the document can still be named."""
    if column == "meta":
        return json.dumps(value, ensure_ascii=False).encode().decode() if value else None
    if column == "messages":
        return [{key: _stored("text", turn[key]) for key in ("role", "content")} for turn in value] if value else None
    if value is None and column == "url":
        return None
    if not isinstance(value, str):
        raise TypeError(f"it made '{column}' a {type(value).__name__}, not a string")
    return value.encode().decode()  # refuses half a surrogate pair
