import json
import struct

import pytest

from mallam import runlog
from mallam.config import RunConfig
from mallam.pretrain.wandb_mirror import mirrored, tracking


def records(path):
    """A .wandb file is a header of 7 bytes and LevelDB log records, which are whole in a file this small."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = path.read_bytes(), 7
    while at < len(data):
        _, size, _ = struct.unpack_from("<IHB", data, at)
        yield Record.FromString(data[at + 7 : at + 7 + size])
        at += 7 + size


def test_each_score_of_a_task_is_a_curve():
    scores = {
        "quiz": {"accuracy": 0.25, "answer_bits_per_byte": None},
        "pairs": {"accuracy": 0.0, "answer_bits_per_byte": 2.5},
    }
    row = mirrored({"event": "tasks", "step": 8, "scores": scores})
    assert row == {"step": 8, "accuracy/quiz": 0.25, "accuracy/pairs": 0.0, "answer_bits_per_byte/pairs": 2.5}


@pytest.mark.slow
def test_after_a_restart_one_offline_run_holds_the_whole_history(tmp_path):
    config, log = RunConfig(run_dir=tmp_path), runlog.StepLog(tmp_path)
    for attempt, steps in enumerate([(1, 2, 3), (3, 4)], start=1):
        with tracking(config):
            for step in steps:
                log.write({"attempt": attempt, "step": step, "time": 10 * attempt + step, "loss": 1 / step}, {})
    log.close()
    (file,) = tmp_path.glob("train/wandb/offline-run-*/*.wandb")
    assert file.name == f"run-{json.loads((tmp_path / 'train/wandb.json').read_text())['id']}.wandb"
    history = [record.history.item for record in records(file) if record.HasField("history")]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in history]
    assert [(row["_step"], row["step"]) for row in rows] == list(enumerate([1, 2, 3, 3, 4]))
