import pytest

from mallam.retry import retry, wait_until


def failing(*errors):
    left = list(errors)

    def action():
        if left:
            raise left.pop(0)
        return "done"

    return action


def test_only_the_named_errors_are_retried():
    assert retry(failing(OSError(), TimeoutError()), on=OSError, timeout_s=60) == "done"
    with pytest.raises(ValueError):
        retry(failing(OSError(), ValueError()), on=lambda error: isinstance(error, OSError), timeout_s=60)
    with pytest.raises(KeyboardInterrupt):
        retry(failing(KeyboardInterrupt()), on=lambda error: True, timeout_s=60)


def test_the_last_error_is_raised_when_its_time_is_up():
    with pytest.raises(KeyError):
        retry(failing(OSError(), KeyError()), on=Exception, timeout_s=lambda error: 60 * isinstance(error, OSError))


def test_polling_says_whether_the_condition_came_to_hold():
    answers = iter([None, 0, "yes"])
    assert wait_until(lambda: next(answers), 60, every_s=0) is True
    assert wait_until(lambda: False, 0) is False
