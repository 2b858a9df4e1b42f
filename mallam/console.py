"""What the user sees: results on stdout; warnings and progress on stderr. Scraped text stays text."""

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_PLAIN_LINES = 10.0
_SECONDS_BETWEEN_REDRAWS = 0.1
_BAR_WIDTH = 20
_SILENCE_ON_TERMINAL_S, _SILENCE_IN_LOG_S = 10.0, 60.0
_printed = threading.Event()


def without_surrogates(text: str) -> str:
    """Joins the halves of each pair, and turns a half on its own into U+FFFD."""
    return text.encode("utf-16", errors="surrogatepass").decode("utf-16", errors="replace")


def printable(text: str) -> str:
    """The text with terminal escapes and direction overrides spelt out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str = "") -> None:
    _printed.set()
    print(printable(message), flush=True)


def warn(message: str) -> None:
    _printed.set()
    print(f"warning: {printable(message)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def harmless_writes() -> Iterator[None]:
    """Ignore a closed terminal or pipe, which must not end a run."""
    try:
        yield
    except OSError:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Python would fail on it again at exit, and change the exit status
                with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), stream.fileno())


@contextlib.contextmanager
def reporting_silence() -> Iterator[None]:
    """Says that work goes on whenever nothing is printed for a while, as when Ray starts or numba compiles."""
    ended, on_terminal = threading.Event(), sys.stderr.isatty()
    pause, started = _SILENCE_ON_TERMINAL_S if on_terminal else _SILENCE_IN_LOG_S, time.monotonic()

    def watch() -> None:
        while not ended.wait(pause):
            if not _printed.is_set():
                with harmless_writes():
                    line = f"Still working, {human_seconds(time.monotonic() - started)} so far."
                    print("\r\x1b[K" * on_terminal + line, file=sys.stderr, flush=True)
            _printed.clear()

    _printed.clear()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def human_seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours < 48 else f"{hours // 24} d {hours % 24} h"


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return printable(str(value)).replace("\n", "\\n").replace("\t", " ")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints aligned columns; a column that holds numbers is set to the right."""
    from rich.console import Console
    from rich.table import Table

    body, grid = list(rows), Table.grid(padding=(0, 2))
    for column in range(len(header)):
        grid.add_column(justify="right" if any(isinstance(row[column], int | float) for row in body) else "left")
    for row in [header, *body]:
        grid.add_row(*map(_cell, row))
    plain = Console(width=sys.maxsize, markup=False, emoji=False, highlight=False)  # no cell is wrapped or styled
    say("\n".join("".join(part.text for part in line).rstrip() for line in plain.render_lines(grid, pad=False)))


class Progress:
    """Rate and time left: a bar on a terminal, a plain line every ten seconds elsewhere."""

    def __init__(self, label: str, total: float | None = None, unit: str = "bytes", done: float = 0) -> None:
        self.label, self.total, self.unit, self.done = label, total, unit, done
        self._note = ""
        self._done_at_start = done
        self._started = self._shown = time.monotonic()
        self._on_terminal = sys.stderr.isatty()
        self._ever_shown = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._ever_shown:
            self._show(end="\n")

    def advance(self, amount: float = 1, note: str = "") -> None:
        self.done += amount
        self._note = note or self._note
        pause = _SECONDS_BETWEEN_REDRAWS if self._on_terminal else _SECONDS_BETWEEN_PLAIN_LINES
        if time.monotonic() - self._shown >= pause:
            self._show(end="" if self._on_terminal else "\n")

    def skip(self, amount: float) -> None:
        """Counts work that an earlier attempt did, without letting it raise the rate."""
        self.done += amount
        self._done_at_start += amount

    def line(self) -> str:
        rate = (self.done - self._done_at_start) / max(time.monotonic() - self._started, 1e-9)
        parts = [self._amount(self.done), f"{self._amount(rate)}/s"]
        if self.total:
            share = min(self.done / self.total, 1.0)
            bar = f"[{'#' * round(share * _BAR_WIDTH):-<{_BAR_WIDTH}}] " if self._on_terminal else ""
            parts[0] = f"{bar}{share:.0%} of {self._amount(self.total)}"
            if rate > 0 and share < 1:
                parts.append(f"{human_seconds((self.total - self.done) / rate)} left")
        return printable(f"{self.label}: {', '.join(filter(None, [*parts, self._note]))}")

    def _amount(self, value: float) -> str:
        if self.unit == "bytes":
            return human_bytes(value)
        return f"{value:,.0f} {self.unit}" if value >= 10 else f"{value:.2g} {self.unit}"

    def _show(self, end: str) -> None:
        self._shown, self._ever_shown = time.monotonic(), True
        _printed.set()
        print("\r\x1b[K" * self._on_terminal + self.line(), end=end, file=sys.stderr, flush=True)
