"""Prints training's events and progress, and sends the events that need a person as notifications."""

import os
from typing import Self

from mallam import notify, runlog
from mallam.config import RunConfig
from mallam.console import Progress, harmless_writes, say, warn

from .recovery.restarts import reason_to_worry

_WARNINGS = ("failure", "damaged", "rollback", "skip", "wait", "note", "upturn", "cap")


def _needs_a_person(event: runlog.Row) -> bool:
    return event["event"] in ("exit", "rollback", "damaged", "wait", "upturn", "cap") or event.get("kind") == "stalled"


class Announcer:
    """Follows events.jsonl, to which the launcher and rank 0 both write."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._follower = runlog.Follower(runlog.folder(config.run_dir) / runlog.EVENTS)
        self._events = self._follower.news()
        self._progress: Progress | None = None
        self._last_step = config.train.steps

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def flush(self) -> None:
        self.catch_up()
        notify.flush()

    def catch_up(self) -> list[runlog.Row]:
        """Announce what is new in the log, and return all of it."""
        try:
            news = self._follower.news()
        except OSError:  # a shared volume's transient error: the next call reads the same lines
            news = []
        for event in news:
            self._events.append(event)
            if event["event"] == "cap":
                self._progress, self._last_step = None, event["last_step"]
            if text := runlog.sentence(event):
                self._announce(event, text)
        return self._events

    def show_progress(self, step: int, loss: float | None) -> None:
        if self._progress is None or step < self._progress.done:
            self._progress = Progress("train", self._last_step, "steps", step)
        if step > self._progress.done:
            with harmless_writes():
                self._progress.advance(step - self._progress.done, f"loss {loss or 0:.3f}")

    def _announce(self, event: runlog.Row, text: str) -> None:
        if worry := reason_to_worry(self._events):
            text = f"{text}\n{worry}"
        with harmless_writes():
            if os.isatty(2):
                os.write(2, b"\r\x1b[K")  # the progress bar's line
            if event.get("outcome") not in ("gave_up", "refused"):  # the command prints those as its error
                (warn if event["event"] in _WARNINGS else say)(text)
        if worry or _needs_a_person(event):
            notify.notify(self._config, text, event)
