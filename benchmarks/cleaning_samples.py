"""Prints random redactions, removed lines and kept articles of the real corpus, for a reader to label.

Usage: python -m benchmarks.cleaning_samples DATA [SEED]. It draws from the half of the documents that stayed closed
while the rules were written.
"""

import difflib
import random
import re
import sys
from dataclasses import replace
from pathlib import Path

from mallam.config.data import CleanConfig
from mallam.dedup.cleaning.boilerplate import Pages
from mallam.dedup.cleaning.cleaner import Cleaner
from mallam.documents import from_rows
from mallam.redaction import Redactor

from .clean import ARTICLE_CHARACTERS, read_rows
from .quality import is_closed


def redactions(text: str, redactor: Redactor) -> list[str]:
    """Each replaced passage between «», with the words before it."""
    redacted, counts = redactor(text)
    before, after = (re.split(r"(\s+)", each) for each in (text, redacted))
    edits = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes() if counts else []
    return [
        f"{''.join(before[max(a - 4, 0) : a])}«{''.join(before[a:b])}»" for kind, a, b, _, _ in edits if kind != "equal"
    ]


def main(data: Path, seed: int) -> None:
    files = sorted((data / "corpus").glob("*.jsonl.gz"))
    tables = [from_rows(row | {"source": path.name} for row in read_rows(path)) for path in files]
    cleaner = Cleaner.of(CleanConfig())
    cleaner, redactor = replace(cleaner, learnt=cleaner.learn(map(cleaner.sample, tables))), Redactor(cleaner.settings)
    replaced, removed, kept = [], [], []
    for table in tables:
        rows, removal = table.to_pylist(), Pages(table).without(cleaner.learnt.repeated)
        replaced += [each for row in filter(is_closed, rows) for each in redactions(row["text"], redactor)]
        removed += [
            line for row, line in zip(removal.rows, removal.lines.to_pylist(), strict=True) if is_closed(rows[row])
        ]
        texts = (row["text"] for row in filter(is_closed, cleaner.clean(table).kept.to_pylist()))
        kept += [text for text in texts if len(text) >= ARTICLE_CHARACTERS]
    for name, found, count in (("redaction", replaced, 200), ("removed", removed, 100), ("kept", kept, 100)):
        for each in random.Random(seed).sample(found, count):
            print(name, re.sub(r"\s*\n\s*", "⏎", each.strip()), sep="\t")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0)
