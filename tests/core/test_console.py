import time

from mallam import console


def test_terminal_escapes_stay_text(capsys):
    console.table(["text", "n"], [("\x1b[2Ja\nb", 1200), ("中文", 3)])
    assert capsys.readouterr().out.splitlines() == ["text             n", "\\x1b[2Ja\\nb  1,200", "中文             3"]


def test_progress_off_a_terminal_is_plain_lines_with_rate_and_time_left(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(console.time, "monotonic", lambda: now[0])
    progress = console.Progress("clean", total=100e6)
    progress.skip(20e6)
    for now[0] in (5.0, 10.0):
        progress.advance(10e6)
    assert capsys.readouterr().err == "clean: 40% of 100.0 MB, 2.0 MB/s, 30 s left\n"


def test_a_long_silence_is_reported_and_a_short_one_is_not(capsys, monkeypatch):
    with console.reporting_silence():
        time.sleep(0.05)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(console, "_SILENCE_IN_LOG_S", 0.01)
    with console.reporting_silence():
        while not (printed := capsys.readouterr().err):
            time.sleep(0.01)
    assert printed.startswith("Still working, ")
