"""A run outlasts its terminal for long enough to save."""

import contextlib
import signal
from collections.abc import Iterator


def heeds_hangups() -> bool:
    """Not under nohup."""
    return signal.getsignal(signal.SIGHUP) != signal.SIG_IGN


@contextlib.contextmanager
def hangups_held_back() -> Iterator[None]:
    """Processes started in the block never get SIGHUP, which a shell sends to the whole job."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
