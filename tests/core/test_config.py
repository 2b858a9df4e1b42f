import pickle
from pathlib import Path

import pytest

from mallam.config import load_config, yaml_files
from mallam.config.base import parse_count, parse_size
from mallam.config.load import SAVED_CONFIG, save_config
from mallam.errors import UserError

SHIPPED = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "run.yaml", overrides)

    return load


def test_defaults_then_parents_then_the_file_then_overrides(load, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.yaml").write_text("seed: 1\ndata_dir: data\nexecutor: ray\ntrain: {steps: 5, global_batch: 6}")
    config = load("extends: base/a.yaml\nseed: 2\ntrain: {steps: 7}", "executor.workers=3", "seed=4")
    assert (config.seed, config.train.steps, config.train.global_batch) == (4, 7, 6)
    assert (config.executor.kind, config.executor.workers, config.dedup.threshold) == ("ray", 3, 0.95)
    assert (config.data_dir, config.run_dir) == (tmp_path / "base/data", tmp_path / "runs/run")


def test_a_heading_with_nothing_under_it_keeps_what_it_inherits(load, tmp_path):
    (tmp_path / "base.yaml").write_text("train: {steps: 5}\nsources: {a: a.jsonl, b: {path: ~b.jsonl}, c: {path: c}}")
    config = load("extends: base.yaml\ntrain:\n  # steps: 7\nsources: {c: null}")
    assert (config.train.steps, list(config.sources)) == (5, ["a", "b"])


def test_a_key_can_be_added_to_a_source_that_is_only_a_path(load, tmp_path):
    source = load("sources: {news: a.jsonl}", "sources.news.text_field=isi").sources["news"]
    assert (source.path, source.text_field) == ((tmp_path / "a.jsonl",), "isi")
    assert load("sources: {news: a.jsonl}", "sources.news.url=https://contoh.test/").sources["news"].kind == "site"


def test_data_goes_to_the_run_folder_unless_set(load, tmp_path):
    assert load("run_dir: .").data_dir == tmp_path


def test_values_as_people_write_them():
    values = yaml_files.parse("a: 1e-4\nb: 32_000\nc: no\nd: 010\ne: 2026-01-02\nf: 1:30", "test")
    assert values == {"a": 0.0001, "b": 32000, "c": "no", "d": 10, "e": "2026-01-02", "f": "1:30"}
    assert yaml_files.parse(yaml_files.dump(values | {"g": "1e5"}), "test") == values | {"g": "1e5"}
    assert [parse_size("10GB"), parse_size("1.5 MiB"), parse_count("90B")] == [10**10, 1_572_864, 90 * 10**9]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffdedup:\r\n  threshold: 0.8\r\n",
        "dedup:\n  threshold:\t0.8\t# x\n",
        "dedup: {threshold: 8e-1}".encode("utf-16"),
    ],
)
def test_marks_tabs_and_wide_encodings(load, text):
    assert load(text).dedup.threshold == 0.8


def test_a_tab_inside_a_value_is_kept(load):
    text = "export:\n  description: |\n    name:\tsize\t# one\n    \tindented\t\n"
    assert load(text).export.description == "name:\tsize\t# one\n\tindented\t\n"


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("seed: 1\ndedup:\n  treshold: 0.9", [], r"run.yaml, line 3: unknown key 'dedup.treshold'.*'threshold'"),
        ("", ["train.stepz=3"], r"--set train.stepz=3: unknown key 'train.stepz'.*'steps'"),
        ("seed: 1\n\nseed: 2", [], r"line 3: 'seed' is already set .*line 1"),
        ("train:\n  steps: many", [], r"line 2: train.steps is 'many'"),
        ("seed: 1", ["seed=-1"], r"--set seed=-1: seed is -1"),
        ("seed: [1\nb: 2", [], r"line 2: this is not valid YAML"),
        ("a:\n  b:\n\tc: 1", [], r"line 3: .*spaces only"),
        ("dedup:\n\tthreshold: 0.8", [], r"line 2: .*spaces only"),
        ("extends: run.yaml", [], "extends itself"),
        ("extends: none.yaml", [], r"line 1: `extends` names none.yaml"),
        ("seed: !!int satu", [], "cannot be read"),
        ("pack: {shard_size: 1e999GB}", [], "write a size"),
        ("", ["seed"], "key=value"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, overrides, message):
    with pytest.raises(UserError, match=message):
        load(text, *overrides)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_a_shipped_run_file_loads_and_is_saved_as_it_resolved(path, tmp_path):
    config = load_config(path, [f"run_dir={tmp_path}"])
    save_config(config)
    assert load_config(tmp_path / SAVED_CONFIG).model_dump() == config.model_dump()
    assert pickle.loads(pickle.dumps(config)) == config
