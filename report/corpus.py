"""What the corpus holds and what it lost, as plain values for the report."""

from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from mallam.config import RunConfig
from mallam.folders import DOCUMENT_FOLDERS
from mallam.ledger import SourceFolder, committed_sources
from mallam.redaction import Redactor
from mallam.shards import read_catalog

from .tables import Connection, cleaning_tallies, connect, pruned_stages, records

SNIPPET_CHARACTERS = 260
_EXAMPLES, _DOCUMENTS_SHOWN = 3, 5
_PARTS_SEARCHED = 20
_LISTED = 12


def corpus(config: RunConfig) -> dict[str, Any]:
    stages = {stage: committed_sources(config.data_dir / folder) or {} for stage, folder in DOCUMENT_FOLDERS.items()}
    pruned = pruned_stages(config.data_dir)
    with connect(config, logs=False) as connection:
        return {
            "sources": _funnel(stages, config.data_dir),
            "languages": [] if "clean" in pruned else _languages(connection),  # it counts the documents themselves
            "drops": _drops(stages, Redactor(config.clean)),
            **_cleaning(connection, cleaning_tallies(config.data_dir)),
            "clusters": _clusters(connection),
            "overlap": _overlap(connection),
            "pruned": pruned,
        }


def _funnel(stages: dict[str, dict[str, SourceFolder]], data_dir: Path) -> list[dict[str, Any]]:
    catalog = read_catalog(data_dir / "shards")
    packed = catalog.train_counts() if catalog else {}
    rows = []
    for name in {**stages["scrape"], **packed}:
        ledgers = {stage: sources[name].ledger for stage, sources in stages.items() if name in sources}
        last = next(reversed(ledgers.values()), None)
        rows.append(
            {
                "name": name,
                "read": ledgers["scrape"].received if "scrape" in ledgers else None,
                **{stage: ledgers[stage].kept if stage in ledgers else None for stage in stages},
                "kept": last.kept if last else packed[name].documents,
                "bytes": last.kept_bytes if last else packed[name].text_bytes,
                "tokens": packed[name].tokens if name in packed else None,
            }
        )
    return rows


def _languages(connection: Connection) -> list[dict[str, Any]]:
    rows = records(
        connection,
        """SELECT lang AS name, sum(read) AS read, sum(clean) AS clean, sum(clean - duplicate) AS kept
           FROM (SELECT lang, 1 AS read, 0 AS clean, 0 AS duplicate FROM drops WHERE stage = 'clean'
                 UNION ALL SELECT lang, 1, 1, 0 FROM clean UNION ALL SELECT lang, 0, 0, 1 FROM duplicates)
           WHERE lang IS NOT NULL GROUP BY lang ORDER BY kept DESC, lang LIMIT ?""",
        _LISTED,
    )
    for row in rows:
        sample = records(connection, "SELECT left(text, 120) AS text FROM clean WHERE lang = ? LIMIT 1", row["name"])
        row["sample"] = sample[0]["text"] if sample else ""
    return rows


def _drops(stages: dict[str, dict[str, SourceFolder]], redactor: Redactor) -> list[dict[str, Any]]:
    rows = []
    for stage, sources in stages.items():
        counts = sum((Counter(source.ledger.dropped) for source in sources.values()), Counter[str]())
        for reason, count in counts.most_common():
            losers = sorted(sources.values(), key=lambda source: -source.ledger.dropped.get(reason, 0))
            losers = [source for source in losers if reason in source.ledger.dropped]
            examples = [_shareable(row, redactor) for row in _examples(losers, reason)]
            rows.append({"stage": stage, "reason": reason, "count": count, "examples": examples})
    return rows


def _examples(sources: list[SourceFolder], reason: str) -> list[dict[str, Any]]:
    """From the sources that lost most, reading few files however large the corpus is."""
    found: list[dict[str, Any]] = []
    for source in sources[:_EXAMPLES]:
        tables = (
            pq.read_table(path, filters=pc.field("reason") == reason, partitioning=None)
            for path in islice(source.dropped_parts, _PARTS_SEARCHED)
            if path.exists() and reason in pq.read_table(path, columns=["reason"])["reason"].unique().to_pylist()
        )
        if (table := next(tables, None)) is not None:
            found += table.slice(0, -(-_EXAMPLES // len(sources))).to_pylist()
    return found[:_EXAMPLES]


def _shareable(row: dict[str, Any], redactor: Redactor) -> dict[str, Any]:
    """Scrape, and release 0.1.0, store drops unredacted. Redaction precedes the cut, which could halve a number."""
    text, detail = (redactor((row[key] or "")[: 4 * SNIPPET_CHARACTERS])[0] for key in ("text", "detail"))
    return row | {"text": text[:SNIPPET_CHARACTERS], "detail": detail}


def _cleaning(connection: Connection, tallies: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """What lets the user judge clean: random kept documents, the two sides of the quality limit, and removed lines."""
    redactions = sum((Counter(tally.get("redactions", {})) for tally in tallies.values()), Counter[str]())
    limits = {name: tally["min_quality"] for name, tally in tallies.items() if tally.get("min_quality") is not None}
    pairs = "(SELECT unnest(?::VARCHAR[]) AS source, unnest(?::DOUBLE[]) AS bound)"

    def first(documents: str, order: str, *parameters: object) -> list[dict[str, Any]]:
        shown = f"source, id, url, quality, left(text, {SNIPPET_CHARACTERS}) AS text"
        query = f"SELECT {shown} FROM {documents} ORDER BY {order}, source, id LIMIT {_DOCUMENTS_SHOWN}"
        return records(connection, query, *parameters)

    def near_limit(documents: str) -> list[dict[str, Any]]:
        joined = f"({documents}) JOIN {pairs} USING (source)"
        return first(joined, "abs(quality - bound)", list(limits), list(limits.values()))

    return {
        "redactions": dict(redactions.most_common()),
        "limits": sorted(set(limits.values())),
        "random": first("clean", "hash(source, id)"),
        "just_kept": near_limit("FROM clean WHERE quality IS NOT NULL AND messages IS NULL"),
        "just_dropped": near_limit("FROM drops WHERE reason = 'low_quality'"),
        "removed_lines": records(
            connection, "FROM removed_lines ORDER BY times DESC, source, line LIMIT ?", 2 * _LISTED
        ),
    }


def _clusters(connection: Connection) -> list[dict[str, Any]]:
    rows = records(
        connection,
        """SELECT kept_source, kept_id, count(*) AS copies, min(similarity) AS least, count(DISTINCT source) AS sources
           FROM duplicates GROUP BY ALL ORDER BY copies DESC, kept_source, kept_id LIMIT 6""",
    )
    query = "SELECT left(text, ?) AS text FROM duplicates WHERE kept_source = ? AND kept_id = ? LIMIT 1"
    return [r | records(connection, query, SNIPPET_CHARACTERS, r["kept_source"], r["kept_id"])[0] for r in rows]


def _overlap(connection: Connection) -> list[dict[str, Any]]:
    query = "SELECT source, kept_source, count(*) AS copies FROM duplicates GROUP BY ALL ORDER BY 3 DESC, 1, 2 LIMIT ?"
    return records(connection, query, _LISTED)
