import json

import pytest

import mallam
from mallam.readers import blocks, find_files
from mallam.sizing import Machine, continued_run

from .test_readers import jsonl
from .test_scraped_files import DUMP, packed

STORY = "Hujan turun sepanjang petang, dan sungai itu melimpah ke jalan."


@pytest.mark.parametrize(
    ("name", "content", "found"),
    [
        ("a.jsonl", jsonl([{"text": STORY, "html": STORY * 2}]), {}),
        ("a.jsonl", jsonl([{"content": [STORY], "body": "", "url": "https://a.my"}]), {"text_field": "content"}),
        ("a.json", json.dumps([{"tajuk": "a", "original": {"summary": STORY}}]), {"text_field": "original.summary"}),
        ("a.csv", f'tajuk;cerita\nBanjir;"{STORY}"\n', {"text_field": "cerita"}),
        ("a.json.nested", jsonl([{"teks": STORY}] * 2), {"format": "jsonl", "text_field": "teks"}),
        ("a.tsv", f'id\ttext\n1\t{STORY}\n2\t"Ya," katanya\n', {"format": "unquoted_tsv"}),
        ("berita", f"{STORY}\n" * 200, {"format": "lines"}),
        ("a.txt", STORY, {}),
    ],
    ids=lambda value: value[:9] if isinstance(value, str) else "",
)
def test_what_it_finds_is_written_and_reads_the_text(tmp_path, cli, name, content, found):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / name).write_text(content)
    assert not cli("init", tmp_path / "run", "--data", tmp_path / "data").stderr
    (source,) = mallam.load_config(tmp_path / "run/run.yaml").sources.values()
    assert source.model_dump(exclude_unset=True, exclude={"path"}) == found
    assert next(blocks(find_files(source.path), "s", source)).read().documents["text"][0].as_py() == STORY


def test_the_files_that_it_cannot_read_are_named(tmp_path, cli):
    (data := tmp_path / "data").mkdir()
    files = {
        "a.txt": STORY,
        "b.xml": "".join(DUMP),
        "c.jsonl": '{"text": "terputus',
        "d.rows": jsonl([{"text": "a"}] * 2),
    }
    for name, content in files.items():
        (data / name).write_text(content)
    (data / "e.xlsx").write_bytes(packed("zip"))
    (data / "f.png").write_bytes(b"\x89PNG\0")
    warnings = cli("init", tmp_path / "run", "--data", data).stderr.splitlines()
    assert len(warnings) == 3
    assert all(name in line for name, line in zip(("c.jsonl, line 1", "d.rows", "e.xlsx"), warnings, strict=True))


def test_it_does_not_put_a_run_among_the_user_s_files(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents/a.txt").write_text(STORY)
    assert "another run folder" in cli("init", ".", "--data", "documents", status=2).stderr
    assert [path.name for path in tmp_path.rglob("*")] == ["documents", "a.txt"]
    assert "Larger ones have not been measured" in cli("init", "run", "--data", "documents").stdout


def test_a_key_in_an_address_is_not_written(tmp_path, cli):
    result = cli("init", tmp_path, "--data", "https://a.my/posts?api_key=rahsia")
    assert "API_KEY_A_MY" in result.stderr
    assert "rahsia" not in (tmp_path / "run.yaml").read_text() + result.stdout + result.stderr


def test_a_base_is_continued_with_its_own_tokenizer_and_one_that_cannot_be_is_refused(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(STORY)
    (base := tmp_path / "base").mkdir()
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    words = ["init", "run", "--data", "a.txt", "--add-tokens", 500, "--instruct-twin", "team/base-chat"]
    assert "go with --base" in cli(*words, status=2).stderr
    (base / "config.json").write_text(json.dumps(sizes | {"model_type": "gpt2", "vocab_size": 300}))
    assert "'gpt2' model" in cli(*words, "--base", "base", status=2).stderr
    (base / "config.json").write_text(json.dumps(sizes | {"model_type": "llama", "vocab_size": 300}))
    cli(*words, "--base", "base")
    config = mallam.load_config(tmp_path / "run/run.yaml")
    assert (config.model.init_from, config.tokenizer.use, config.tokenizer.add_tokens) == (base, base, 500)
    assert config.export.instruct_twin == tmp_path / "run/hub-downloads/team/base-chat"


def test_a_continued_run_reads_its_text_twice_unless_the_machine_is_too_slow():
    def tokens(text_bytes, machine):
        run = continued_run(text_bytes, machine, 600_000_000)
        assert run["train"]["global_batch"] % run["train"]["workers"] == 0
        return run["train"]["steps"] * run["train"]["global_batch"] * run["pack"]["context"]

    assert tokens(400_000_000, Machine(16, (80 << 30,) * 3)) == pytest.approx(200e6, rel=0.05)
    assert tokens(400_000_000, Machine(8)) < 200_000
