"""What each rule did, by script, and whether a source lost too much."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from mallam.console import human_bytes, table

Counts: TypeAlias = dict[str, dict[str, list[int]]]
"""Script -> rule -> [documents, bytes of text]."""
KEPT = "kept"
# Among fewer documents, a few short error pages would look like a great loss.
MIN_DOCUMENTS_TO_COUNT = 20
REMOVED_LINES = 30


@dataclass
class Tally:
    outcomes: Counts = field(default_factory=dict)
    """Each document once, with the size that it came with: under `kept`, or under the rule that dropped it."""
    changes: Counts = field(default_factory=dict)
    """The kept documents that each repair or rule altered, and the bytes by which they shrank."""
    languages: dict[str, int] = field(default_factory=dict)
    """Of the kept documents."""
    redactions: dict[str, int] = field(default_factory=dict)
    """The replacements of each kind in the kept documents."""
    removed: dict[str, list[Any]] = field(default_factory=dict)
    """The commonest boilerplate, by a key that a line's variants share: [an example, times removed]."""
    min_quality: float | None = None
    """The limit under which a document was `low_quality`."""

    @classmethod
    def total(cls, tallies: Iterable[Self]) -> Self:
        total, languages, redactions = cls(), Counter[str](), Counter[str]()
        for tally in tallies:
            languages.update(tally.languages)
            redactions.update(tally.redactions)
            total.min_quality = tally.min_quality if total.min_quality is None else total.min_quality
            for key, (line, times) in tally.removed.items():
                total.removed.setdefault(key, [line, 0])[1] += times
            if len(total.removed) > 100 * REMOVED_LINES:
                total.removed = _commonest(total.removed, 10 * REMOVED_LINES)
            for summed, counts in ((total.outcomes, tally.outcomes), (total.changes, tally.changes)):
                for script, rules in counts.items():
                    for rule, (documents, size) in rules.items():
                        add(summed, script, rule, documents, size)
        total.languages, total.redactions = dict(sorted(languages.items())), dict(sorted(redactions.items()))
        total.removed = _commonest(total.removed, REMOVED_LINES)
        return total

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def documents(self) -> Counter[str]:
        return self._by_rule(0)

    def _by_rule(self, column: int) -> Counter[str]:
        return sum((_column(rules, column) for rules in self.outcomes.values()), Counter())

    def excessive_loss(self, max_loss: float) -> str | None:
        """How much was lost and to which rules, if that is more than `max_loss` of the text or the documents."""
        measures = {"text": self._by_rule(1)}
        if self.documents.total() >= MIN_DOCUMENTS_TO_COUNT:
            measures["documents"] = self.documents
        for unit, counts in measures.items():
            whole = counts.total()
            if whole - counts.pop(KEPT, 0) > max_loss * whole:
                rules = ", ".join(f"{count / whole:.0%} to {rule}" for rule, count in counts.most_common(3))
                return f"{counts.total() / whole:.0%} of its {unit} ({rules})"
        return None


def _commonest(removed: Mapping[str, list[Any]], count: int) -> dict[str, list[Any]]:
    return dict(sorted(removed.items(), key=lambda item: (-item[1][1], item[0]))[:count])


def add(counts: Counts, script: str, rule: str, documents: int, size: int) -> None:
    entry = counts.setdefault(script, {}).setdefault(rule, [0, 0])
    entry[0], entry[1] = entry[0] + documents, entry[1] + size


def _column(rules: Mapping[str, list[int]], column: int) -> Counter[str]:
    return Counter({rule: entry[column] for rule, entry in rules.items()})


def print_tallies(tallies: Mapping[str, Tally]) -> None:
    rows = {**tallies, "(all)": Tally.total(tallies.values())} if len(tallies) > 1 else tallies
    table(
        ["source", "script", "in", "kept", "dropped", "altered"],
        [_row(name, script, tally) for name, tally in rows.items() for script in sorted(tally.outcomes)],
    )


def _row(name: str, script: str, tally: Tally) -> tuple[object, ...]:
    documents, changes = _column(tally.outcomes[script], 0), tally.changes.get(script, {})
    received, kept = documents.total(), documents.pop(KEPT, 0)
    dropped = [f"{count:,} {rule}" for rule, count in documents.most_common()]
    altered = [
        f"{count:,} {rule}" + (f" (-{human_bytes(changes[rule][1])})" if rule == "boilerplate" else "")
        for rule, count in _column(changes, 0).most_common()
    ]
    return name, script, received, kept, ", ".join(dropped), ", ".join(altered)
