import itertools
import signal
from dataclasses import replace

import pytest

from mallam.config.train import TrainConfig
from mallam.pretrain.launch.rank import RankState, outcome_of_exit
from mallam.pretrain.outcomes import Outcome
from mallam.pretrain.plan.cost import held_spans, spending
from mallam.pretrain.recovery.restarts import Heartbeat, find_stall, reason_to_give_up, root_cause

_attempts = itertools.count(1)


def failure(kind="crashed", error="Traceback\nValueError: bad", step=5):
    return {"event": "failure", "kind": kind, "error": error, "step": step, "rank": 1, "attempt": next(_attempts)}


def test_evictions_never_end_a_run():
    events = [failure(kind) for kind in ("evicted", "killed", "lost")] * 100
    assert reason_to_give_up(events, 3) is None


def test_the_same_crash_three_times_ends_it_and_shows_the_error():
    events = [failure(error=f"Traceback\nValueError: bad at 0x{n}f, port {n}") for n in range(3)]
    assert reason_to_give_up(events[:2], 3) is None
    assert "ValueError: bad at 0x2f" in reason_to_give_up([events[0], failure("killed"), *events[1:]], 3)


@pytest.mark.parametrize(
    "between", [{"event": "save"}, failure("killed", step=6), {"event": "exit", "outcome": "gave_up"}]
)
def test_progress_or_a_new_command_wipes_the_slate(between):
    assert reason_to_give_up([failure(), failure(), between, failure()], 3) is None


def test_a_restart_of_the_driver_does_not():
    assert reason_to_give_up([failure(), failure(), {"event": "exit", "outcome": "interrupted"}, failure()], 3)


def test_an_attempt_counts_once_however_many_ranks_log_its_crash():
    assert reason_to_give_up([failure()] * 8, 3) is None


def test_crashes_that_all_differ_are_bounded_too():
    events = [failure(error=letter) for letter in "abcdefghi"]
    assert reason_to_give_up(events[:-1], 3) is None
    assert reason_to_give_up(events, 3)


def test_the_cause_is_not_the_broken_collective_that_the_other_ranks_report():
    echo, bug = Outcome("crashed", "reset by peer", 0, secondary=True), Outcome("crashed", "bug", 2)
    assert root_cause([echo, bug]) == bug
    assert root_cause([echo, bug, Outcome("lost", "gone", 1)]).kind == "lost"


def test_a_kill_is_an_eviction_unless_memory_ran_out():
    assert outcome_of_exit(-signal.SIGKILL, 0, memory_ran_out=False).kind == "killed"
    assert "micro_batch" in outcome_of_exit(-signal.SIGKILL, 0, memory_ran_out=True).message
    assert outcome_of_exit(-signal.SIGSEGV, 0, memory_ran_out=False).kind == "crashed"


@pytest.mark.parametrize(
    ("other", "silent_s", "stalled"),
    [
        (Heartbeat(5, "stepping", idle_s=100), 0, True),
        (Heartbeat(5, "stepping", idle_s=100, step_s=20), 0, False),
        (Heartbeat(5, "saving", idle_s=100), 0, False),
        (Heartbeat(5, "evaluating", idle_s=100), 0, False),
        (Heartbeat(0, "compiling", idle_s=100), 100, False),
        (Heartbeat(5, "saving", idle_s=1), 100, True),
        (Heartbeat(5, "saving", idle_s=2000), 0, True),
    ],
)
def test_slow_work_is_not_taken_for_a_hang(other, silent_s, stalled):
    beats = {0: Heartbeat(5, "stepping", idle_s=max(100, other.idle_s)), 1: other}
    assert bool(find_stall(beats, {0: 0, 1: silent_s}, stall_s=60, slow_s=1000)) == stalled


def test_the_first_step_sets_the_deadline_of_the_second_and_of_no_other():
    def is_stalled_after(seconds):
        return bool(find_stall({0: replace(rank.heartbeat(), idle_s=seconds)}, {0: 0}, stall_s=180, slow_s=1800))

    rank = RankState()
    rank.enter("compiling")
    rank.stepped(1, 3.0, seconds=240)
    assert not is_stalled_after(200)
    rank.stepped(2, 3.0, seconds=1)
    assert is_stalled_after(200)


def test_a_rank_that_froze_before_it_could_report_its_first_step_is_not_taken_to_be_compiling():
    beats = {0: Heartbeat(2, "stepping", idle_s=100, loss=3.0), 1: Heartbeat(0, "compiling")}
    assert find_stall(beats, {0: 0, 1: 100}, stall_s=60, slow_s=1000).rank == 1


def test_hours_count_across_restarts_and_idle_gpus_but_not_across_a_stop():
    def event(hour, kind, **fields):
        return {"event": kind, "time": hour * 3600, **fields}

    events = [event(0, "launch", workers=8), event(1, "alive")]  # the driver dies
    events += [event(2, "wait", have=4), event(3, "launch", workers=8), event(4, "exit", outcome="stopped")]
    events += [event(50, "launch", workers=8), event(51, "alive")]
    spent = spending(held_spans(events), 1.0)
    assert (spent.hours, spent.cost) == (5, 8 + 4 + 4 + 8 + 8)


@pytest.mark.parametrize(
    ("written", "expected"),
    [(2, (2, 2)), ([1, 3], (1, 3)), ("8-40", (8, 40)), ({"min": 4}, (4, None)), ("auto", (1, None))],
)
def test_workers_take_a_number_or_a_range(written, expected):
    workers = TrainConfig(workers=written).workers
    assert (workers.min, workers.max) == expected


@pytest.mark.parametrize("written", [0, [3, 2], "many", [1, 2, 3], True])
def test_other_workers_are_refused(written):
    with pytest.raises(ValueError, match="workers"):
        TrainConfig(workers=written)
