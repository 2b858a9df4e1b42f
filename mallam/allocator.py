"""Settings for the memory allocator of a process that is mallam's own."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory(most_bytes: int = 64 << 20) -> None:
    """Has glibc keep freed arrays for reuse. Faulting their pages in again takes a tenth of a stage or a CPU step."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow reads it when it first allocates
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, most_bytes)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def return_freed_memory() -> None:
    """Hands what is free back to the system, so that one stage's peak does not add to the next one's."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
