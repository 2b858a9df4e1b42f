"""All the crawls of a run, side by side in one background thread."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Self

from mallam.config.sources import CrawlConfig, Source
from mallam.console import Progress, warn

from .crawl import Crawl, crawl_lease
from .politeness import PoliteFetcher
from .scope import Scope
from .urls import host_of
from .visitors import LocalVisitor, Visitor

_SECONDS_BETWEEN_COUNTS = 5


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
        make_visitor: Callable[[CrawlConfig], Visitor] = LocalVisitor,
    ) -> None:
        self._sources, self._folder, self._settings, self._refresh = sources, folder, settings, refresh
        self._make_visitor = make_visitor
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
        """Each source as its crawl ends, with the error that ended it, if any."""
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
        visitor = self._make_visitor(self._settings)
        fetcher = PoliteFetcher(self._settings, visitor)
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
        await visitor.close()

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
