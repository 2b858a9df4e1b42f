"""The frontier: the URLs that are known, and those still to fetch, in SQLite.

The live database is a private temporary file on this machine, so a network volume never sees SQLite's
locks. The crawl's folder holds a snapshot, which is only a cache: the WARC files can rebuild it.
"""

import json
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mallam.files import atomic_path, remove_partials

from .archive import Request, Response
from .discovery import Findings
from .urls import host_of, looks_like_calendar, shape_of

_VERSION = 1
_MOST_REPEATED_CALENDAR_PAGES = 30
_MOST_REPEATED_OTHER_PAGES = 500
_WAITING = "state IN ('queued', 'stale')"
_FOR_KEYWORD = "role = 'search' AND json_extract(request, '$.meta.keyword') = ?"
_SCHEMA = """
CREATE TABLE urls (
    url TEXT UNIQUE NOT NULL, host TEXT NOT NULL, role TEXT NOT NULL, rank INTEGER NOT NULL, request TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'queued',  -- or stale (to be asked about again), failed, refused, done
    stamp TEXT, digest TEXT, validators TEXT, counted INTEGER NOT NULL DEFAULT 0, stored INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX waiting ON urls (host, rank) WHERE state IN ('queued', 'stale');
CREATE INDEX answering ON urls (host) WHERE stored;
CREATE INDEX searches ON urls (role) WHERE role = 'search';
CREATE TABLE contents (digest TEXT PRIMARY KEY, url TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE barren (shape TEXT PRIMARY KEY, pages INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE basis (json TEXT NOT NULL);
"""


@dataclass(frozen=True)
class QueuedRequest:
    request: Request
    digest: str | None
    """The digest of the response that is stored already."""
    validators: dict[str, str]
    """Headers that ask for the page only if it has changed."""
    counted: bool


def counts_as_page(response: Response) -> bool:
    """Tell whether it uses up one of `max_pages`: sitemaps, redirects and refusals do not."""
    return response.request.role in ("page", "paper") and response.status != 0 and not response.redirect


def _without_locks(path: Path, options: str) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{path.resolve().as_uri()}?{options}", uri=True))


class Frontier:
    def __init__(self, snapshot: Path, link_rules: str, warcs: Mapping[str, int]) -> None:
        """Load the snapshot if the same rules made it from these WARC files, or else start empty."""
        self._snapshot, self._rules = snapshot, [_VERSION, link_rules]
        remove_partials(snapshot)
        self._db = sqlite3.connect("", check_same_thread=False)
        self.absorbed: dict[str, int] = {}
        """How many bytes of each WARC file it has taken in."""
        if not self._restore(warcs):
            self._db.close()
            self._db = sqlite3.connect("", check_same_thread=False)
            self._db.executescript(_SCHEMA)
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.execute("CREATE TABLE IF NOT EXISTS policies (url TEXT PRIMARY KEY, digest TEXT NOT NULL)")
        self._woken: set[str] = set()

    def _restore(self, warcs: Mapping[str, int]) -> bool:
        try:
            with _without_locks(self._snapshot, "mode=ro&immutable=1") as saved:
                saved.backup(self._db)
            basis = json.loads(self._one("SELECT json FROM basis"))
            sound = self._one("PRAGMA quick_check") == "ok" and basis["rules"] == self._rules
        except sqlite3.DatabaseError:
            return False
        if sound and all(warcs.get(name, -1) >= size for name, size in basis["warcs"].items()):
            self.absorbed = basis["warcs"]
            return True
        return False

    def save(self) -> None:
        self._db.execute("DELETE FROM basis")
        self._db.execute("INSERT INTO basis VALUES (?)", [json.dumps({"rules": self._rules, "warcs": self.absorbed})])
        self._db.commit()
        with atomic_path(self._snapshot) as path, _without_locks(path, "nolock=1") as saved:
            saved.execute("PRAGMA journal_mode = OFF")
            self._db.backup(saved)

    def close(self) -> None:
        self._db.close()

    def _one(self, query: str, *values: object) -> Any:
        row = self._db.execute(query, values).fetchone()
        return row[0] if row else None

    def add(self, requests: Iterable[Request]) -> None:
        """Queue the new requests. A refresh skips a known one whose listing gives the same stamp as before."""
        for request in requests:
            host, rank = host_of(request.url), request.depth if request.role in ("page", "paper") else -1
            changed = self._db.execute(
                """INSERT INTO urls (url, host, role, rank, request, stamp) VALUES (?, ?, ?, ?, ?, ?)
                ON CONFLICT (url) DO UPDATE SET stamp = excluded.stamp, state = CASE
                    WHEN stamp = excluded.stamp THEN 'done' WHEN state = 'stale' THEN 'queued' ELSE state END
                WHERE excluded.stamp IS NOT NULL AND (stamp IS NOT excluded.stamp OR (state = 'stale' AND stored))""",
                (request.url, host, request.role, rank, json.dumps(request.to_json()), request.stamp),
            ).rowcount
            if changed:
                self._woken.add(host)
            elif request.via:
                # A start may redirect to an address that a link has queued, too deep for its own links to count.
                self._db.execute(
                    "UPDATE urls SET rank = ?, role = ?, request = ? WHERE url = ? AND state = 'queued' AND rank > ?",
                    (rank, request.role, json.dumps(request.to_json()), request.url, rank),
                )

    def next_for(self, host: str, only_known: bool) -> QueuedRequest | None:
        """Return the next request: listings, then breadth first. `only_known` leaves out what was never fetched."""
        row = self._db.execute(
            "SELECT request, digest, validators, counted FROM urls "
            f"WHERE host = ? AND {_WAITING} AND (counted OR stored OR NOT ?) ORDER BY rank, rowid LIMIT 1",
            (host, only_known),
        ).fetchone()
        return row and QueuedRequest(Request.from_json(json.loads(row[0])), row[1], json.loads(row[2] or "{}"), row[3])

    def absorb(self, response: Response, findings: Findings) -> None:
        """Record the response, and queue what it leads to."""
        request = response.request
        if request.role == "robots":
            self._db.execute("REPLACE INTO policies VALUES (?, ?)", (request.url, response.digest))
            return
        self.add([replace(request, stamp=None)])
        # What only points elsewhere is always read again in full, for the stamps and series that it holds.
        names = {"etag": "If-None-Match", "last-modified": "If-Modified-Since"}
        known = response.headers if response.ok and findings.is_document else {}
        validators = {names[name]: value for name, value in known.items() if name in names}
        refused = response.reason in ("out_of_scope", "ai_opt_out")  # other settings may allow it
        state = "failed" if response.is_transient else "refused" if refused else "done"
        self._db.execute(
            "UPDATE urls SET state = ?, digest = ?, validators = ?, counted = counted OR ?, stored = ? WHERE url = ?",
            (state, response.digest, json.dumps(validators), counts_as_page(response), response.ok, request.url),
        )
        if request.role == "search" and response.ok:
            self._forget_cursors(request.meta["keyword"])
        self.add(findings.listed)
        if not self._is_repeat(findings.content, request.url):
            self.add(self._without_traps(request.url, findings))
            self.add(filter(None, [findings.next_in_series]))

    def policy_digest(self, url: str) -> str | None:
        """Return the digest of the stored copy of a robots.txt or tdmrep.json, if there is one."""
        digest: str | None = self._one("SELECT digest FROM policies WHERE url = ?", url)
        return digest

    def settle_unchanged(self, url: str) -> None:
        self._db.execute("UPDATE urls SET state = 'done' WHERE url = ?", [url])

    def _is_repeat(self, digest: str | None, url: str) -> bool:
        if digest is None:
            return False
        digest = f"{host_of(url)} {digest}"
        self._db.execute("INSERT OR IGNORE INTO contents VALUES (?, ?)", (digest, url))
        return bool(self._one("SELECT url FROM contents WHERE digest = ?", digest) != url)

    def _without_traps(self, url: str, findings: Findings) -> list[Request]:
        """Return the links to follow. After many pages that differ only in their digits, none lead to more such."""
        if findings.template is None:
            return findings.links
        shape, calendar = shape_of(url), looks_like_calendar(url)
        barren = self._is_repeat(f"text {findings.template}", url)
        run = (self._one("SELECT pages FROM barren WHERE shape = ?", shape) or 0) + 1 if barren else 0
        self._db.execute("REPLACE INTO barren VALUES (?, ?)", (shape, run))
        if run <= (_MOST_REPEATED_CALENDAR_PAGES if calendar else _MOST_REPEATED_OTHER_PAGES):
            return findings.links
        return [link for link in findings.links if shape_of(link.url) != shape and not looks_like_calendar(link.url)]

    def reopen(self, refresh: bool) -> None:
        """Queue the transient failures again and, for a refresh, all that may have changed."""
        if refresh:
            self._db.execute("DELETE FROM urls WHERE role = 'search'")
            self._db.execute("UPDATE urls SET state = 'stale' WHERE state = 'done' AND NOT (role = 'paper' AND stored)")
        # A cursor expires within minutes, so a search that was cut short starts again.
        for keyword in self.unfinished_searches():
            self._db.execute(f"DELETE FROM urls WHERE {_FOR_KEYWORD}", [keyword])
        self._db.execute("UPDATE urls SET state = 'queued' WHERE state IN ('failed', 'refused')")
        self._woken |= {host for (host,) in self._db.execute(f"SELECT DISTINCT host FROM urls WHERE {_WAITING}")}

    def _forget_cursors(self, keyword: str) -> None:
        self._db.execute(f"DELETE FROM urls WHERE {_FOR_KEYWORD} AND NOT stored", [keyword])

    def unfinished_searches(self) -> list[str]:
        query = "SELECT DISTINCT json_extract(request, '$.meta.keyword') FROM urls WHERE role = 'search' AND NOT stored"
        return [keyword for (keyword,) in self._db.execute(query)]

    def take_woken_hosts(self) -> set[str]:
        """Return the hosts that have got new work since the last call."""
        woken, self._woken = self._woken, set()
        return woken

    def has_pages(self) -> bool:
        return bool(self._one("SELECT 1 FROM urls WHERE stored AND counted LIMIT 1"))

    def has_answered(self, host: str) -> bool:
        return bool(self._one("SELECT 1 FROM urls WHERE stored AND host = ? LIMIT 1", host))

    def pages_counted(self) -> int:
        return int(self._one("SELECT count(*) FROM urls WHERE counted"))

    def transient_failures(self) -> int:
        return int(self._one("SELECT count(*) FROM urls WHERE state = 'failed'"))

    def waiting(self) -> int:
        return int(self._one(f"SELECT count(*) FROM urls WHERE {_WAITING}"))
