import io

import pytest
import transformers

from mallam.errors import UserError
from mallam.pretrain import generate
from mallam.pretrain.release.models import find_model

from .runs import CONTEXT


def test_greedy_text_is_that_of_the_stock_pipeline(run, cli):
    stock = transformers.pipeline("text-generation", model=str(run.dir / "model"))
    expected = stock("Ibu saya", max_new_tokens=12, do_sample=False)[0]["generated_text"]
    assert len(expected) > 20
    assert (
        cli("generate", run.dir / "model", "Ibu saya", "--temperature", 0, "--max-tokens", 12).stdout == expected + "\n"
    )


def test_sampling_follows_the_seed(run):
    first, again, other = (generate(run.dir, "", max_tokens=20, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_piped_prompt_is_read_and_escapes_stay_text(run, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Ibu \x1b[2J\n"))
    assert cli("generate", run.dir, "--max-tokens", 1).stdout.startswith(r"Ibu \x1b[2J")


def test_a_long_prompt_and_an_untuned_chat_are_told(run, cli):
    assert f"context is {CONTEXT}" in cli("generate", run.dir, "zq " * CONTEXT, status=2).stderr
    assert "not tuned" in cli("generate", run.dir, "Hai", "--chat", "--max-tokens", 1).stderr


@pytest.mark.parametrize("name", ["runs/typo", "rnus/first", "models/first", "model", "./a/b", "/a/b", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(UserError, match="does not exist"):
        find_model(name)
    assert find_model("owner/name").weights == "owner/name"
