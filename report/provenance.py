"""Traces a step to its documents, and a document to what became of it."""

from collections.abc import Iterator, Sequence
from itertools import groupby, product
from typing import Any

import numpy as np

from mallam import runlog
from mallam.config import RunConfig
from mallam.errors import UserError
from mallam.shards import DataOrder, Shards, documents_of, read_catalog, run_shards, samples_of
from mallam.shards.catalog import source_of
from mallam.shards.order import Phase

from .tables import Connection, connect, pruned_stages, records

_ROWS_AT_ONCE = 1000


def _order(shards: Shards, events: list[runlog.Row], attempt: int) -> DataOrder:
    saved = next(event["order"] for event in events if event["event"] == "start" and event["attempt"] == attempt)
    sizes = {name: source.train.shard_sizes for name, source in shards.sources.items() if len(source.train)}
    for name in sizes.keys() & saved["digests"].keys():
        if saved["digests"][name] != shards.sources[name].summary.digest:
            raise UserError(f"The shards of '{name}' are no longer those that were trained on. Put those back.")
    # A removed source keeps its turns, so the others can still be traced. Its own samples mean nothing.
    removed: dict[str, Sequence[int]] = {name: [1] for phase in saved["phases"] for name in phase["weights"]}
    return DataOrder(
        removed | dict(sizes), [Phase(**phase) for phase in saved["phases"]], saved["seed"], saved["window"]
    )


def _row_of(config: RunConfig, events: list[runlog.Row], step: int, attempt: int | None) -> runlog.Row:
    rows = runlog.read_metrics(config.run_dir)
    chosen = runlog.standing(rows, events) if attempt is None else [row for row in rows if row["attempt"] == attempt]
    if found := [row for row in chosen if row["step"] == step]:
        return found[-1]
    if attempts := sorted({row["attempt"] for row in rows if row["step"] == step}):
        raise UserError(f"Step {step} was trained only in attempts {attempts}. Add --attempt {attempts[-1]}.")
    raise UserError(f"Step {step} has not been trained. The last is {rows[-1]['step'] if rows else 'none'}.")


def step_documents(config: RunConfig, step: int, attempt: int | None = None) -> list[dict[str, Any]]:
    """The pieces of documents in a step's batch, sequence by sequence, in the order of their tokens."""
    events = runlog.read_events(config.run_dir)
    row, shards = _row_of(config, events, step, attempt), run_shards(config)
    order, pieces = _order(shards, events, row["attempt"]), []
    for sequence, number in enumerate(runlog.sample_numbers(row)):
        source, index = order[number]
        if source not in shards.sources:
            raise UserError(f"Step {step} drew on '{source}', since removed. Put its shards back to trace the step.")
        found = documents_of(shards.sources[source].train, index)
        pieces += [{"sequence": sequence, "source": source, **piece._asdict()} for piece in found]
    with connect(config, logs=False) as connection:
        known = _by_id(connection, [piece["id"] for piece in pieces])
    unknown = {"url": None, "text": None, "shared_id": False}
    return [piece | known.get((source_of(piece["source"], shards.sources), piece["id"]), unknown) for piece in pieces]


def _by_id(connection: Connection, ids: list[str]) -> dict[tuple[str, str], dict[str, Any]]:
    """Where documents share an id, nothing is guessed."""
    query = """SELECT source, id, count(*) > 1 AS shared_id, if(count(*) = 1, min(url), NULL) AS url,
               if(count(*) = 1, min(left(text, 200)), NULL) AS text
               FROM dedup WHERE id IN (SELECT unnest(?)) GROUP BY source, id"""
    return {(row["source"], row["id"]): row for row in records(connection, query, ids)}


def document_fates(config: RunConfig, column: str, value: str) -> list[dict[str, Any]]:
    """What became of each document whose `column`, id or url, has this value."""
    with connect(config, logs=False) as connection:
        fates = [*_dropped(connection, column, value), *_kept(connection, column, value)]
        if kept := [fate for fate in fates if fate.get("folder") == "dedup"]:
            known = _by_id(connection, [fate["id"] for fate in kept])
            for fate in kept:
                fate["shared_id"] = known[fate["source"], fate["id"]]["shared_id"]
    pruned = pruned_stages(config.data_dir)
    catalog = read_catalog(config.data_dir / "shards")
    if column == "id" and catalog and ("dedup" in pruned or not fates):  # the shards know their ids by themselves
        fates += [{"source": name, "id": value, "url": None, "fate": "unknown"} for name in catalog.train_counts()]
    if catalog or config.train.shards:
        _follow_into_training(config, [fate for fate in fates if fate["fate"] in ("kept", "unknown")])
    if not (fates := [fate for fate in fates if fate["fate"] != "unknown"]):
        hint = f" The files of {', '.join(pruned)} were pruned." if pruned else ""
        search = f"mallam query \"SELECT id, url FROM documents WHERE {column} LIKE '%...%'\""
        raise UserError(f"No document has the {column} {value}.{hint} Search with: {search}")
    return fates


def _dropped(connection: Connection, column: str, value: str) -> list[dict[str, Any]]:
    dropped = "SELECT source, id, url, 'dropped' AS fate, stage, reason, detail FROM drops WHERE stage != 'dedup' AND"
    duplicate = "SELECT source, id, url, 'duplicate' AS fate, kept_source, kept_id, similarity FROM duplicates WHERE"
    return [row for query in (dropped, duplicate) for row in records(connection, f"{query} {column} = ?", value)]


def _kept(connection: Connection, column: str, value: str) -> list[dict[str, Any]]:
    """From the last stage that has run."""
    for view in ("dedup", "clean", "documents"):
        if connection.execute(f"SELECT 1 FROM {view} LIMIT 1").fetchone():
            query = f"SELECT source, id, url, 'kept' AS fate, '{view}' AS folder FROM {view} WHERE {column} = ?"
            return records(connection, query, value)
    return []


def _follow_into_training(config: RunConfig, fates: list[dict[str, Any]]) -> None:
    shards = run_shards(config)
    for fate, (name, source) in product(fates, shards.sources.items()):
        if source_of(name, shards.sources) != fate["source"]:
            continue
        if samples := sorted({piece.sample for piece in samples_of(source.train, fate["id"])}):
            steps = sorted(set(_steps_with(config, shards, name, samples)))
            fate |= {"fate": "trained" if steps else "packed", "samples": samples, "steps": steps}
        elif samples_of(source.held_out, fate["id"]):
            fate["fate"] = "held_out"


def _steps_with(config: RunConfig, shards: Shards, source: str, samples: list[int]) -> Iterator[int]:
    events = runlog.read_events(config.run_dir)
    rows = runlog.standing(runlog.read_metrics(config.run_dir), events)
    orders: dict[int, DataOrder] = {}
    for (attempt, _), group in groupby(rows, lambda row: (row["attempt"], row["step"] // _ROWS_AT_ONCE)):
        order = orders[attempt] = orders.get(attempt) or _order(shards, events, attempt)
        spans = [(row["step"], np.arange(start, stop)) for row in group for start, stop in row["samples"]]
        steps = np.concatenate([np.full(len(numbers), step) for step, numbers in spans])
        positions, indices = order.locate(np.concatenate([numbers for _, numbers in spans]))
        yield from steps[(positions == order.names.index(source)) & np.isin(indices, samples)].tolist()


def fate_in_words(fate: dict[str, Any]) -> str:
    steps = fate.get("steps", [])
    listed = ", ".join(map(str, steps[:30])) + (f" and {len(steps) - 30:,} more" if len(steps) > 30 else "")
    sentence = {
        "dropped": "was dropped by {stage}, rule {reason}: {detail}",
        "duplicate": "was removed as a duplicate of {kept_id} in {kept_source} (similarity {similarity:.3f})",
        "kept": "is in {folder}/, and not yet packed",
        "held_out": "is held out, and never trained on",
        "packed": "is packed, and not yet trained on",
        "trained": "was trained on at step" + "s" * (len(steps) > 1) + f" {listed}",
    }[fate["fate"]]
    shared = " (together with the other documents that have this id)" if fate.get("shared_id") else ""
    return f"{fate['id']} in {fate['source']} {sentence.format(**fate)}{shared}"
