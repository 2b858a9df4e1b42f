import gzip
import json
import shutil

import pytest

from mallam.scraping import scrape

from .web import Reply, article, pdf, prose


def jsonl(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_a_folder_of_mixed_files_is_read_each_by_its_kind(run):
    (folder := run.folder / "in").mkdir()
    jsonl(folder / "a.jsonl", {"id": 7, "teks": "Baris", "tahun": 2020}, {"teks": ""})
    (folder / "b.html.gz").write_bytes(gzip.compress(article(2).encode()))
    (folder / "c.PDF").write_bytes(pdf(["Sebuah kertas kerja yang ringkas."]))
    (folder / "d.txt").write_text("Nota")
    (folder / "e.png").write_bytes(b"\x89PNG\0")
    run("in")
    assert run.texts() == {
        "7": "Baris",
        "in/b.html.gz": prose(2),
        "in/c.PDF": "Sebuah kertas kerja yang ringkas.",
        "in/d.txt": "Nota",
    }
    assert run.ledger()["dropped"] == {"empty": 1, "not_text": 1}


def test_html_among_programs_is_code(run):
    (folder := run.folder / "src").mkdir()
    (folder / "a.py").write_text("if a:\n\tb()\n")
    (folder / "b.html").write_text("<p>{{ name }}</p>")
    run({"path": "src", "profile": "code"})
    assert run.texts() == {"src/a.py": "if a:\n\tb()\n", "src/b.html": "<p>{{ name }}</p>"}


def test_a_folder_of_programs_must_set_its_profile(run):
    (run.folder / "src").mkdir()
    (run.folder / "src/a.py").write_text("print(1)\n")
    assert "`profile: code`" in run("src", status=2).stderr


def test_pages_beside_the_script_that_fetched_them_are_extracted(run):
    (folder := run.folder / "saved").mkdir()
    (folder / "fetch.py").write_text("import urllib.request\n" * 20)
    for name in ("satu", "dua"):
        (folder / f"{name}.html").write_text(f"<html><body><p>Berita {name}.</p></body></html>")
    (folder / "view.php?id=3").write_text("<html><body><p>Berita tiga.</p></body></html>")
    (folder / "empat.html?page=2").write_text("<html><body><p>Berita empat.</p></body></html>")
    run("saved")
    assert sorted(run.texts().values()) == ["Berita dua.", "Berita empat.", "Berita satu.", "Berita tiga."]


def test_a_folder_of_php_files_says_whether_they_are_pages_or_programs(run):
    (folder := run.folder / "saved").mkdir()
    (folder / "view.php?id=3").write_text(page := "<html><body><p>Berita tiga.</p></body></html>")
    assert "`profile: prose`" in run("saved", status=2).stderr
    for profile, text in {"prose": "Berita tiga.", "code": page}.items():
        run({"path": "saved", "profile": profile})
        assert list(run.texts().values()) == [text]


def test_a_source_within_a_stage_s_own_folder_is_refused(run):
    (run.folder / "documents").mkdir()
    jsonl(run.folder / "documents/a.jsonl", "Satu")
    assert "Move the files" in run("documents", status=2).stderr


def test_only_the_changed_source_is_redone_also_in_a_copied_folder(run, cli, tmp_path_factory):
    jsonl(run.folder / "a.jsonl", "Satu"), jsonl(run.folder / "b.jsonl", "Dua")
    run.write(["a.jsonl", "b.jsonl"])
    run.scrape()
    copy = shutil.copytree(run.folder, tmp_path_factory.mktemp("copy") / "run")
    assert "up to date" in cli("scrape", "-c", copy / "run.yaml").stdout
    untouched = (run.folder / "documents/a/part-00000.parquet").stat()
    jsonl(run.folder / "b.jsonl", "Tiga")
    assert "source b: its input changed" in run.scrape().stdout
    assert (run.folder / "documents/a/part-00000.parquet").stat().st_ino == untouched.st_ino
    assert list(run.texts("b").values()) == ["Tiga"]
    run.write(["b.jsonl"])
    run.scrape()
    assert not (run.folder / "documents/a").exists()


def test_pruned_documents_come_back_only_when_the_stage_is_needed(run):
    run(jsonl(run.folder / "a.jsonl", "Satu"))
    for folder in ("documents", "documents/site"):
        (run.folder / folder / "pruned.json").write_text("{}")
    (run.folder / "documents/site/part-00000.parquet").unlink()
    assert "up to date" in run.scrape().stdout
    (run.folder / "documents/pruned.json").unlink()
    run.scrape()
    assert list(run.texts().values()) == ["Satu"]


def test_failed_and_empty_sources_are_reported_after_the_others_have_finished(run, serve):
    (run.folder / "rosak.jsonl").write_text('{"text": "a"}\n{"text": \n')
    (run.folder / "kosong.jsonl").write_text("")
    gone, good = serve(), serve({"/": article(1)})
    run.write({"rosak": "rosak.jsonl", "kosong": "kosong.jsonl", "hilang": gone.url, "baik": good.url})
    message = run.scrape(status=2).stderr.partition("error: ")[2]
    assert all(words in message for words in ("rosak.jsonl, line 2", "source kosong", "source hilang", "1 http_404"))
    assert run.texts("baik") == {"/": prose(1)}
    assert not (run.folder / "documents/manifest.json").exists()


def test_a_missing_file_is_named_before_anything_is_fetched(run, serve):
    site = serve()
    run.write({"site": site.url, "nota": "tiada.jsonl"})
    assert "tiada.jsonl does not exist" in run.scrape(status=2).stderr
    assert site.hits == []


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"messages": [{"role": "user", "content": "Apa?"}, {"role": "assistant", "content": "Ini."}]}, {}),
        ({"conversations": [{"from": "human", "value": "Apa?"}, {"from": "gpt", "value": "Ini."}]}, {}),
        ({"instruction": "Apa?", "input": "", "output": "Ini.", "text": "### Q: Apa? ### A: Ini."}, {}),
        ({"soalan": "Apa?", "jawapan": "Ini."}, {}),
        ({"tanya": "Apa?", "balas": "Ini."}, {"prompt_field": "tanya", "answer_field": "balas"}),
    ],
)
def test_instruction_data_keeps_its_turns(run, row, settings):
    run({"path": jsonl(run.folder / "chat.jsonl", row | {"topik": "am"}), **settings})
    (found,) = run.rows()
    assert found["messages"] == [{"role": "user", "content": "Apa?"}, {"role": "assistant", "content": "Ini."}]
    assert (found["text"], json.loads(found["meta"])["topik"]) == ("Apa?\n\nIni.", "am")


def test_a_text_beside_a_question_stays_a_document_and_chats_may_follow(run):
    rows = {"text": "Ini petikan.", "question": "Apa?", "answer": "Ini"}, {"prompt": "A", "response": "B"}
    run(jsonl(run.folder / "a.jsonl", *rows))
    assert [(row["text"], bool(row["messages"])) for row in run.rows()] == [("Ini petikan.", False), ("A\n\nB", True)]


def test_alone_it_reads_files_and_sites_and_fetches_nothing_twice(tmp_path, serve):
    site, out = serve({"/": article(1, "/x")}), tmp_path / "docs.jsonl"
    (tmp_path / "p.html").write_text(article(2))
    inputs = [jsonl(tmp_path / "a.jsonl", {"id": 5, "text": "Satu", "tahun": 1}), tmp_path / "p.html", site.url]
    for _ in range(2):
        ledger = scrape(inputs, out, rate=1000, workers=1)
        assert (ledger.kept, ledger.dropped, site.paths) == (3, {"http_404": 1}, ["/", "/x"])
    assert [row["text"] for row in read(out)] == ["Satu", prose(2), prose(1)]
    assert read(out)[0] == {"id": 5, "text": "Satu", "tahun": 1, "source": "a"}
    assert [row["reason"] for row in read(tmp_path / "docs.dropped.jsonl")] == ["http_404"]


def test_alone_a_failed_site_costs_neither_the_others_nor_an_earlier_result(tmp_path, serve, cli):
    gone, out = serve({"/": Reply(status=403)}), tmp_path / "docs.jsonl"
    failed = cli("scrape", gone.url, jsonl(tmp_path / "a.jsonl", "Satu"), "--out", out, "--rate", 1000, status=2)
    assert "http_403" in failed.stderr
    cli("scrape", gone.url, "--out", out, "--rate", 1000, status=2)
    assert [row["text"] for row in read(out)] == ["Satu"]


def test_without_out_one_page_is_shown_and_nothing_is_stored(serve, run, cli, monkeypatch):
    monkeypatch.chdir(run.folder)
    site = serve({"/a": article("\x1b[2J1", "/b")})
    shown = cli("scrape", f"{site.url}/a", "--rate", 1000).stdout
    assert prose("\x1b[2J1")[-100:] in shown
    assert (f"{site.url}/b" in shown, "\x1b" in shown, site.paths) == (True, False, ["/a"])
    assert "Hak cipta" in cli("scrape", f"{site.url}/a", "--rate", 1000, "--set", "select.text=footer").stdout
    assert list(run.folder.iterdir()) == []
    run.write({"site": {"url": site.url, "select": {"text": "h6"}}})
    assert "dropped: no_match" in run.scrape(f"{site.url}/a", status=2).stdout


def test_a_run_with_checkpoints_keeps_the_profile_that_was_once_guessed(run, cli):
    (run.folder / "src").mkdir()
    (run.folder / "src/a.py").write_text("def add(a, b):\n    return a + b\n" * 3)
    run({"path": "src", "profile": "code"})
    cli("clean", "-c", run.file)
    (run.folder / "train/checkpoints/step-1").mkdir(parents=True)
    (run.folder / "train/checkpoints/step-1/manifest.json").write_text("{}")
    run.write({"site": "src"})
    assert "up to date" in cli("run", "-c", run.file, "--until", "clean").stdout
