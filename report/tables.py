"""A run's documents, drops and logs as DuckDB views."""

import contextlib
import glob
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import duckdb
import orjson
import pyarrow as pa

from mallam import runlog
from mallam.config import RunConfig
from mallam.documents import DUPLICATE_SCHEMA, SCHEMA
from mallam.folders import DOCUMENT_FOLDERS
from mallam.ledger import DOCUMENTS, committed_sources
from mallam.manifest import PRUNED, read_manifest

Connection = duckdb.DuckDBPyConnection
_METRICS = pa.schema(
    [(name, pa.int64()) for name in ("attempt", "step", "workers", "tokens", "total_tokens", "peak_memory_bytes")]
    + [(name, pa.float64()) for name in ("time", "seconds", "loss", "grad_norm", "lr", "tokens_per_s", "mfu", "save_s")]
    + [("standing", pa.bool_())]
)


@contextlib.contextmanager
def connect(config: RunConfig, logs: bool = True) -> Iterator[Connection]:
    """DuckDB with documents, clean, dedup, drops, duplicates and removed_lines, and with `logs` metrics and events."""
    with tempfile.TemporaryDirectory(prefix="mallam-query-") as spill:
        # DuckDB would otherwise download any extension that a query happens to need.
        settings = {"autoinstall_known_extensions": "false", "temp_directory": spill}
        with duckdb.connect(config=dict(settings)) as connection:
            connection.execute("SET enable_progress_bar = false")
            _add_documents(connection, config.data_dir)
            _add_removed_lines(connection, config.data_dir)
            if logs:
                _add_logs(connection, config.run_dir)
            yield connection


def records(connection: Connection, query: str, *parameters: object) -> list[dict[str, Any]]:
    cursor = connection.execute(query, list(parameters))
    return [dict(zip((column[0] for column in cursor.description), row, strict=True)) for row in cursor.fetchall()]


def pruned_stages(data_dir: Path) -> list[str]:
    return [folder for folder in DOCUMENT_FOLDERS.values() if (data_dir / folder / PRUNED).exists()]


def _add_documents(connection: Connection, data_dir: Path) -> None:
    drops = []
    for stage, folder in DOCUMENT_FOLDERS.items():
        sources = (committed_sources(data_dir / folder) or {}).values()
        _view(connection, folder, (path for source in sources for path in source.parts), SCHEMA)
        dropped = (path for source in sources for path in source.dropped_parts)
        _view(connection, f"_dropped_by_{stage}", dropped, DUPLICATE_SCHEMA)
        drops.append(f"SELECT '{stage}' AS stage, {', '.join(SCHEMA.names)}, reason, detail FROM _dropped_by_{stage}")
    connection.execute(f"CREATE VIEW drops AS {' UNION ALL '.join(drops)}")
    connection.execute("CREATE VIEW duplicates AS SELECT * FROM _dropped_by_dedup WHERE kept_id IS NOT NULL")


def cleaning_tallies(data_dir: Path) -> dict[str, dict[str, Any]]:
    """What clean counted in each source. It is in the manifests, which outlast the documents."""
    folder = data_dir / "clean"
    manifests = {name: read_manifest(folder / name, DOCUMENTS) for name in committed_sources(folder) or {}}
    return {name: found.details.get("rules", {}) for name, found in manifests.items() if found}


def _add_removed_lines(connection: Connection, data_dir: Path) -> None:
    rows = [
        {"source": source, "line": line, "times": times}
        for source, tally in cleaning_tallies(data_dir).items()
        for line, times in tally.get("removed", {}).values()
    ]
    schema = pa.schema({"source": pa.string(), "line": pa.string(), "times": pa.int64()})
    connection.register("removed_lines", pa.Table.from_pylist(rows, schema))


def _view(connection: Connection, name: str, paths: Iterable[Path], schema: pa.Schema) -> None:
    """Only committed files are named, so a stage at work is never half seen."""
    if files := [glob.escape(str(path)) for path in paths if path.exists()]:
        parts = connection.read_parquet(files, hive_partitioning=False, union_by_name=True)
        # Parts of release 0.1.0 have no `quality`.
        (parts if "quality" in parts.columns else parts.project("*, NULL::DOUBLE AS quality")).create_view(name)
    else:
        connection.register(name, schema.empty_table())


def _add_logs(connection: Connection, run_dir: Path) -> None:
    rows, events = runlog.read_metrics(run_dir), runlog.read_events(run_dir)
    stands = {id(row) for row in runlog.standing(rows, events)}
    metrics = [row | {"standing": id(row) in stands} for row in rows]
    connection.register("metrics", pa.Table.from_pylist(metrics, _METRICS))
    columns = {"event": pa.string(), "time": pa.float64(), "attempt": pa.int64(), "step": pa.int64()}
    described = [event | {"json": orjson.dumps(event).decode()} for event in events]
    connection.register("events", pa.Table.from_pylist(described, pa.schema([*columns.items(), ("json", pa.string())])))
