"""Retrying and polling, for every folder."""

from collections.abc import Callable
from typing import TypeVar

import tenacity

T = TypeVar("T")
Errors = type[Exception] | tuple[type[Exception], ...]


def retry(
    action: Callable[[], T],
    *,
    on: Errors | Callable[[Exception], bool],
    timeout_s: float | Callable[[Exception], float],
    first_pause_s: float = 0.02,
    max_pause_s: float = 1.0,
) -> T:
    """Call `action` until it returns, with pauses that double, and raise its last error once the time is up.

    `on` names the errors to retry, by type or by a predicate. `timeout_s` may depend on the error.
    """

    def is_transient(error: BaseException) -> bool:
        return isinstance(error, Exception) and (isinstance(error, on) if isinstance(on, type | tuple) else on(error))

    def time_is_up(state: tenacity.RetryCallState) -> bool:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, Exception) and state.seconds_since_start is not None
        return state.seconds_since_start >= (timeout_s(error) if callable(timeout_s) else timeout_s)

    pauses = tenacity.wait_exponential(multiplier=first_pause_s, max=max_pause_s)
    when = tenacity.retry_if_exception(is_transient)
    return tenacity.Retrying(retry=when, stop=time_is_up, wait=pauses, reraise=True)(action)


def wait_until(condition: Callable[[], object], timeout_s: float, every_s: float = 0.1) -> bool:
    """Poll `condition` until it holds or the time is up, and return whether it held."""
    poll = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda held: not held),
        stop=tenacity.stop_after_delay(timeout_s),
        wait=tenacity.wait_fixed(every_s),
        retry_error_callback=lambda _: False,
    )
    return bool(poll(condition))
