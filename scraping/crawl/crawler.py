"""Runs the crawls of a run side by side, in one background thread."""

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Self

from mallam.config.sources import CrawlConfig, Source
from mallam.console import Progress, warn
from mallam.errors import RunError
from mallam.lease import Lease

from .archive import ArchiveWriter, link_rules, read_records, record_state, stored_warcs, to_record
from .client import Fetched, Fetcher
from .discovery import Findings, cuts_series_short, findings_of
from .frontier import Frontier, QueuedRequest, counts_as_page
from .politeness import PoliteFetcher
from .scope import Scope
from .urls import host_of

_SECONDS_BETWEEN_SYNCS = 2.0
_SECONDS_BETWEEN_SNAPSHOTS = 120.0
_SNAPSHOT_TIME_SHARE = 0.01
_SECONDS_BETWEEN_COUNTS = 5


def crawl_lease(folder: Path) -> Lease:
    return Lease(folder, after_attempt=max((int(name.partition("-")[0]) for name in stored_warcs(folder)), default=0))


class Crawl:
    """One source's crawl: it catches up with what is stored, then fetches until nothing is left."""

    def __init__(self, name: str, source: Source, lease: Lease, refresh: bool, stop: threading.Event) -> None:
        """Replay the WARC records that the frontier's snapshot lacks, which can take a while."""
        self._name, self._source, self._lease, self._scope = name, source, lease, Scope(source)
        source.url_keys.check()
        folder = lease.folder
        warcs = stored_warcs(folder)
        record_state(source, folder, finished=False)
        self._frontier = Frontier(folder / "frontier.sqlite", link_rules(source), warcs)
        self._archive = ArchiveWriter(folder, lease.attempt)
        for warc, size in warcs.items():
            self._replay(folder / warc, size, stop)
        got_nothing = not (self._frontier.has_pages() or self._frontier.waiting())
        self._frontier.reopen(refresh or got_nothing)
        self._frontier.add(self._scope.starts())
        self._pages = self._frontier.pages_counted()
        self._busy: set[str] = set()
        self._held_back: set[str] = set()
        self._gone: dict[str, str] = {}
        self._sync_at = self._snapshot_at = 0.0

    def _replay(self, path: Path, size: int, stop: threading.Event) -> None:
        sound = self._frontier.absorbed.get(path.name, 0)
        for _, end, response in read_records(path, sound, size):
            if stop.is_set():
                raise RunError("The crawl was stopped.")
            sound = end
            response = response.hiding(self._source.url_keys)
            if response.request.role == "robots":
                self._frontier.absorb(response, Findings())
            elif self._scope.refusal(response.request) is None:
                self._frontier.absorb(response, findings_of(response, self._scope)[0])
        if sound < size:  # the record that a kill tore
            self._lease.check()
            os.truncate(path, sound)
        if sound:
            self._frontier.absorbed[path.name] = sound
        else:
            path.unlink()

    def waiting(self) -> int:
        return self._frontier.waiting()

    async def run(self, fetcher: PoliteFetcher, on_response: Callable[[], None]) -> None:
        async def drain(host: str) -> None:
            while (waiting := self._take(host)) is not None:
                fetched = await fetcher.fetch(waiting.request, self._scope, waiting.validators)
                self._make_durable()
                self._store_opt_outs(fetcher, waiting.request.url)
                self._settle(host, waiting, fetched)
                on_response()
                wake()
                await asyncio.sleep(0)  # a run of refusals never waits, and must not starve the other hosts
            self._busy.remove(host)

        def wake() -> None:
            hosts = self._frontier.take_woken_hosts()
            if self._held_back and self._has_room():
                hosts, self._held_back = hosts | self._held_back, set()
            for host in sorted(hosts - self._busy):
                self._busy.add(host)
                tasks.create_task(drain(host))

        try:
            async with asyncio.TaskGroup() as tasks:
                wake()
            self._save()
            self._conclude()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self._frontier.close()
            self._archive.close()

    def _has_room(self) -> bool:
        return self._source.max_pages is None or self._pages < self._source.max_pages

    def _take(self, host: str) -> QueuedRequest | None:
        """Return the host's next request. It holds a place under `max_pages` until it turns out to need none."""
        waiting = None if host in self._gone else self._frontier.next_for(host, only_known=not self._has_room())
        if waiting is None and not self._has_room():
            self._held_back.add(host)
        elif waiting and not waiting.counted:
            self._pages += 1
        return waiting

    def _store_opt_outs(self, fetcher: PoliteFetcher, url: str) -> None:
        """Store a policy file that opts out, and each later change to it, for extraction to obey."""
        for file in fetcher.policy_files(url):
            stored = self._frontier.policy_digest(file.request.url)
            if (stored or fetcher.opt_outs.has_rules_from(file.request.url)) and stored != file.digest:
                self._archive.append(to_record(file))
                self._frontier.absorb(file, Findings())

    def _settle(self, host: str, waiting: QueuedRequest, fetched: Fetched) -> None:
        response = fetched.response
        if not (waiting.counted or counts_as_page(response)):
            self._pages -= 1
        lost = response.reason in ("robots_unreachable", "host_closed") and response.request.role != "paper"
        if lost and self._frontier.has_answered(host):
            self._gone[host] = response.detail  # its addresses stay queued, rather than fail one by one
        elif response.status == 304 and waiting.digest:
            self._frontier.settle_unchanged(response.request.url)
        else:
            if response.digest != waiting.digest:
                self._archive.append(fetched.record)
            self._frontier.absorb(response, fetched.findings)
            if cuts_series_short(response, self._scope):
                warn(
                    f"{self._name}: the numbered pages stop at {response.request.url} ({response.reason}), which may "
                    "not be their end. When the site answers again, --refresh continues from there."
                )

    def _make_durable(self) -> None:
        """Sync or save when due. It checks the lease first, so a crawler that has lost it stops without writing."""
        if time.monotonic() > self._snapshot_at:
            self._save()
        elif time.monotonic() > self._sync_at:
            self._lease.check()
            self._archive.sync()
            self._sync_at = time.monotonic() + _SECONDS_BETWEEN_SYNCS

    def _save(self) -> None:
        started = time.monotonic()
        self._lease.check()
        self._archive.sync()
        self._frontier.absorbed |= self._archive.sizes
        self._frontier.save()
        spent = time.monotonic() - started
        self._snapshot_at = started + max(_SECONDS_BETWEEN_SNAPSHOTS, spent / _SNAPSHOT_TIME_SHARE)

    def _conclude(self) -> None:
        problems = [f"{host} stopped answering ({why})" for host, why in self._gone.items()]
        if self._has_room():
            problems += [
                f"the search for '{word}' did not reach its end" for word in self._frontier.unfinished_searches()
            ]
        if problems:
            raise RunError(
                f"{'; '.join(problems[:3])}. What was fetched is kept: run the same command to resume, "
                f"or set sources.{self._name}.fetch=false to use it as it is."
            )
        failures = self._frontier.transient_failures()
        # A crawl that got no page is tried again by the next run.
        if self._frontier.has_pages():
            record_state(self._source, self._lease.folder, finished=True)
            if failures:
                warn(f"{self._name}: {failures:,} addresses failed with temporary errors; --refresh retries them.")


def _is_on_this_machine(source: Source) -> bool:
    return host_of(next(Scope(source).starts()).url).startswith(("127.", "localhost", "[::1]"))


class Crawler:
    """Crawls for the length of a `with` block, while the caller works on other sources."""

    def __init__(
        self,
        sources: Mapping[str, Source],
        folder: Path,
        settings: CrawlConfig,
        refresh: bool = False,
        make_fetcher: Callable[[CrawlConfig], Fetcher] = Fetcher,
    ) -> None:
        self._sources, self._folder, self._settings, self._refresh = sources, folder, settings, refresh
        self._make_fetcher = make_fetcher
        self._ended: queue.Queue[tuple[str | None, BaseException | None]] = queue.Queue()
        self._live: set[Crawl] = set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="crawler", daemon=True)

    def __enter__(self) -> Self:
        if not self._settings.contact and not all(map(_is_on_this_machine, self._sources.values())):
            warn("Sites cannot tell who is crawling them. Give your e-mail address in crawl.contact or --contact.")
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def finished(self) -> Iterator[tuple[str, BaseException | None]]:
        """Yield each source as its crawl ends, with the error that ended it, if any."""
        for _ in self._sources:
            name, error = self._ended.get()
            if name is None:
                raise error or AssertionError
            yield name, error

    def _run(self) -> None:
        try:
            asyncio.run(self._crawl_all())
        except BaseException as error:
            self._ended.put((None, error))

    async def _crawl_all(self) -> None:
        transport = self._make_fetcher(self._settings)
        fetcher = PoliteFetcher(self._settings, transport)
        with Progress("crawl", unit="requests") as progress:
            tasks = {asyncio.create_task(self._crawl(name, fetcher, progress)) for name in self._sources}
            ticks = 0
            while tasks and not self._stop.is_set():
                _, tasks = await asyncio.wait(tasks, timeout=0.1)
                if (ticks := ticks + 1) % (_SECONDS_BETWEEN_COUNTS * 10) == 0:
                    progress.total = progress.done + sum(crawl.waiting() for crawl in self._live)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await transport.close()

    async def _crawl(self, name: str, fetcher: PoliteFetcher, progress: Progress) -> None:
        try:
            with contextlib.ExitStack() as stack:
                lease = await asyncio.to_thread(stack.enter_context, crawl_lease(self._folder / name))
                crawl = await asyncio.to_thread(Crawl, name, self._sources[name], lease, self._refresh, self._stop)
                self._live.add(crawl)
                stack.callback(self._live.remove, crawl)
                await crawl.run(fetcher, progress.advance)
        except Exception as error:
            self._ended.put((name, error))
        else:
            self._ended.put((name, None))
