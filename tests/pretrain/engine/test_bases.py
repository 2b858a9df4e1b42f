"""Continuing each family of base model."""

import json
import shutil

import pytest

from mallam import pipeline
from mallam.pretrain.drill.faults import train_here
from tests.pretrain.release.runs import _trained, new_run

from .cases import BASES, WARMUPS, save_base
from .group_runner import run_probes

pytestmark = pytest.mark.slow
families = pytest.mark.parametrize("family", BASES)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return run_probes(f"{__package__}.base_probes", 2, tmp_path_factory.mktemp("bases"))


@families
def test_a_base_starts_from_its_own_loss_and_trains_as_transformers_would(two, family):
    found = two["continued"][family]
    assert found["first"][1] == pytest.approx(found["first"][0], rel=1e-6)
    assert found["parameters"][0] == found["parameters"][1]
    assert found["resumed"]
    assert max(found["errors"].values()) < 1e-4, found["errors"]


@pytest.mark.parametrize("case", WARMUPS)
def test_added_embeddings_warm_up_alone_and_then_everything_trains(two, case):
    found = two["warmup"][case]
    matrices = ["model.embed_tokens.weight", "lm_head.weight"][: 1 if case == "tied" else 2]
    assert found["moved"].keys() == set(matrices)
    assert found["moved"][matrices[-1]] == [40, 100] and found["moved"][matrices[0]][0] >= 40
    assert found["first_move"] == pytest.approx(0.01, rel=1e-3)  # AdamW's first, at ten times the rate
    assert found["losses"][1] < found["losses"][0]
    assert found["resumed"] and not found["still"]


@families
def test_a_run_survives_a_kill_and_a_resize_and_exports_the_bases_own_type(
    tmp_path, tmp_path_factory, fork_server, family
):
    import torch
    from transformers import AutoModelForCausalLM

    inputs = _trained(tmp_path_factory.getbasetemp() / "release")
    for name in ("tokenizer", "shards"):
        shutil.copytree(inputs / "run" / name, tmp_path / "data" / name)
    base = save_base(family, tmp_path / "base", vocab_size=600)
    run = new_run(tmp_path / "run", tmp_path / "data", inputs)
    run.set(model={"init_from": str(tmp_path / "base")}, sources={}, train__steps=2, checkpoint__every_steps=1)
    train_here(run.config, [("kill", 2)])
    run.set(train__workers=2, train__steps=3).train()
    assert [(event["step"], event["workers"]) for event in run.events("start")] == [(0, 1), (1, 1), (2, 2)]
    pipeline.run_stage("export", run.set(export__precision="fp32").config)

    trained = run.tensors()
    for name, parameter in base.named_parameters():
        parameter.data.copy_(torch.from_numpy(trained[name]).view_as(parameter))
    exported, ids = AutoModelForCausalLM.from_pretrained(run.dir / "model"), torch.arange(5, 45)[None]
    assert type(exported) is type(base)
    assert json.loads((run.dir / "model" / "config.json").read_text())["architectures"] == [type(base).__name__]
    torch.testing.assert_close(exported(ids).logits, base(ids).logits)


def test_a_base_grows_with_added_tokens_from_the_text_to_the_export(tmp_path, tmp_path_factory, fork_server):
    inputs = _trained(tmp_path_factory.getbasetemp() / "release")
    base = inputs / "run" / "model"
    run = new_run(tmp_path / "run", ".", inputs).set(model={"init_from": str(base)}, train__steps=1)
    run.set(tokenizer={"use": str(base), "add_tokens": 10})
    pipeline.run(run.config, until="export")
    before, after = (
        json.loads((folder / "config.json").read_text())["vocab_size"] for folder in (base, run.dir / "model")
    )
    assert before < after <= before + 10
