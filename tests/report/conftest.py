import pytest

import mallam
from mallam.pretrain.launch.rank import Task
from mallam.pretrain.stage import launch
from tests.small_run import write_run

HOSTILE = '</p><script>document.title="owned"</script><img src="http://127.0.0.1:9/x">\x1b]0;owned\x07\x1b[2J'


def train(file, entry, *overrides, rollback_to=None):
    launch(Task(mallam.load_config(file, overrides), entry=f"tests.report.ranks:{entry}"), rollback_to)


@pytest.fixture(scope="session")
def eventful_run(tmp_path_factory, fork_server):
    """Steps 1 to 10 on two workers, a rollback to 8, and then up to 20 on one worker with another batch and mix."""
    hostile = [{"id": HOSTILE, "url": f"https://example.my/{HOSTILE}", "text": HOSTILE}] * 2
    file = write_run(tmp_path_factory.mktemp("run [1] it's"), hostile)
    mallam.run(mallam.load_config(file), until="pack")
    train(file, "noting_tokens", "train.steps=10")
    changed = "steps: 20, global_batch: 40, workers: 1, mix: {news: 1, blog: 3}"
    file.write_text(file.read_text().replace("steps: 12, global_batch: 4, workers: 2", changed))
    train(file, "noting_tokens", rollback_to=8)
    assert mallam.run(mallam.load_config(file)) == ["eval", "export"]
    return file
