import json

import pytest

from benchmarks.report import write_logs
from mallam.report import charts, history
from mallam.report.diagnosis import diagnose


def step(attempt, number, time, save_s=0.0):
    return {"attempt": attempt, "step": number, "time": time, "seconds": 10 + save_s, "save_s": save_s, "workers": 2}


def event(name, attempt, time, **fields):
    return {"event": name, "attempt": attempt, "time": time, **fields}


ROWS = [step(1, 1, 17, save_s=2), step(1, 2, 27), step(2, 2, 77), step(3, 3, 1015)]
EVENTS = [
    event("launch", 1, 0, workers=2),
    event("start", 1, 5, step=0, workers=2),
    event("save", 1, 18, step=1, checkpoint="step-1-a1"),
    event("heldout", 1, 30, step=2, loss=9.0, seconds=3),
    event("failure", 1, 30, step=2, kind="evicted"),
    event("launch", 2, 60, workers=2),
    event("start", 2, 67, step=1, workers=2, checkpoint="step-1-a1"),
    event("save", 2, 77, step=2, checkpoint="step-2-a2"),
    event("exit", 2, 77, outcome="stopped"),
    event("launch", 3, 1000, workers=2),
    event("start", 3, 1005, step=2, workers=2, checkpoint="step-2-a2"),
]


def test_every_second_of_a_run_has_one_share_and_a_pause_has_none():
    shares = history.time_shares(ROWS, EVENTS)
    expected = {"useful": 30, "replayed": 10, "saving": 2, "evaluating": 3, "starting": 17, "waiting": 30}
    assert {kind: share.seconds for kind, share in shares.items()} == expected
    assert {kind: share.worker_seconds / 2 for kind, share in shares.items()} == expected


def test_workers_that_the_run_did_not_have_cost_nothing():
    waited = [*EVENTS, event("wait", 1, 35, have=0, need=2)]
    assert history.time_shares(ROWS, waited)["waiting"] == history.Share(seconds=30, worker_seconds=0)


def test_query_prints_json_that_any_parser_takes(tmp_path, cli):
    (config := tmp_path / "run.yaml").write_text("run_dir: .")
    printed = cli("query", "SELECT 1.5 AS a, 'nan'::double AS a", "-c", config, "--json").stdout
    assert json.loads(printed) == {"a": 1.5, "a_1": None}


def test_the_report_refuses_newer_results_by_name(tmp_path, cli):
    (config := tmp_path / "run.yaml").write_text("run_dir: .")
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer/comparison.json").write_text('{"format": "tokenizer comparison", "version": 2}')
    assert "version 2 of the 'tokenizer comparison'" in cli("report", "-c", config, status=2).stderr


def test_what_a_restart_abandons_is_told_apart():
    assert history.abandoned_branches(ROWS, EVENTS) == [[ROWS[1]]]
    assert history.standing_events(EVENTS, "heldout") == []
    assert history.last_checkpoint(EVENTS)["checkpoint"] == "step-2-a2"
    rolled_back = [*EVENTS, event("rollback", 3, 1020, step=3, to_step=1, reason="spike")]
    assert history.last_checkpoint(rolled_back)["checkpoint"] == "step-1-a1"


def test_thinning_keeps_a_spike_of_one_step():
    points = [(number, 9.0 if number == 777 else 1.0) for number in range(5000)]
    thinned = charts.thinned(points, 100)
    assert len(thinned) == 100 and max(greatest for *_, greatest in thinned) == 9.0


def timings(compute, data=(0, 0, 0, 0), save=0.0, network=0.1):
    whole = max(map(sum, zip(compute, data, strict=True))) + network
    waits = [whole - own - waited for own, waited in zip(compute, data, strict=True)]
    return {"compute_s": list(compute), "data_s": list(data), "communication_s": waits, "save_s": [save] * 4}


@pytest.mark.parametrize(
    ("row", "changes", "cause", "words"),
    [
        (timings([1, 1.1, 1, 0.9]), {}, None, "No rank lags"),
        (timings([1, 1, 1, 2.1]), {}, "slow_rank", "Rank 3 is 2.1 times slower"),
        (timings([1, 1, 1, 2]), {"global_batch": 5}, None, "No rank lags"),
        (timings([1, 1, 1, 1], data=(0, 1, 0, 0)), {}, "loader", "The loader is the bottleneck"),
        (timings([1, 1, 1, 1], save=2), {}, "saving", "Saving"),
        (timings([1, 1, 1, 1], network=2), {}, "communication", "Communication"),
        (timings([1, 1, 1, 1], network=2), {"device": "the CPU"}, None, "No rank lags"),
    ],
)
def test_the_verdict_names_the_cause_or_none(row, changes, cause, words):
    start = {"step": 0, "global_batch": 8, "device": "A100", "ranks": [{"host": "node"}] * 4} | changes
    verdict = diagnose([row | {"step": number} for number in range(1, 20)], start)
    assert verdict.cause == cause and words in verdict.sentence


def test_one_stalled_step_makes_no_straggler():
    rows = [timings([1, 1, 1, 50 if number == 9 else 1]) | {"step": number} for number in range(1, 20)]
    assert diagnose(rows, {"step": 0, "global_batch": 8, "device": "cpu"}).cause is None


def test_a_live_log_s_torn_last_line_is_no_error(tmp_path, cli):
    write_logs(tmp_path, steps=230, ranks=4)
    (config := tmp_path / "run.yaml").write_text("run_dir: .\ntrain: {steps: 330}")
    for log in (tmp_path / "train").iterdir():
        log.write_bytes(log.read_bytes() + b'{"attempt": 2, "ste')
    training = json.loads(cli("status", "-c", config, "--json").stdout)["training"]
    assert (training["state"], training["step"], training["seconds_left"]) == ("died", 230, 1700)
    assert training["checkpoint"]["checkpoint"] == "step-200-a1"
    assert [incident["kind"] for incident in training["incidents"]] == ["eviction"]
    assert "230 of 330; 28 min 20 s left" in cli("status", "-c", config).stdout
    counts = cli("query", "SELECT count(*) AS n, sum(standing::int) AS s FROM metrics", "-c", config, "--json")
    assert json.loads(counts.stdout) == {"n": 231, "s": 230}
    cli("report", "-c", config)
    assert 'class="mark eviction"' in (tmp_path / "report.html").read_text()


def test_the_report_replaces_no_file_but_a_report(tmp_path, cli):
    (config := tmp_path / "run.yaml").write_text("run_dir: .")
    (page := tmp_path / "report.html").write_text("<!doctype html><title>Mine</title>")
    for flags in (["--out", config], ["--out", tmp_path], []):
        assert "is not a report" in cli("report", "-c", config, *flags, status=2).stderr
    assert config.read_text() == "run_dir: ." and "Mine" in page.read_text()
    for _ in range(2):
        cli("report", "-c", config, "--out", tmp_path / "other.html")


def test_a_slow_network_is_not_sent_to_stage_two_which_moves_more_bytes():
    rows = [timings([1, 1, 1, 1], network=0.6) | {"step": step} for step in range(10)]
    advice = diagnose(rows, {"step": 0, "global_batch": 8, "device": "A100"}).advice
    assert "zero_stage: 1" in advice and "zero_stage: 2" not in advice
