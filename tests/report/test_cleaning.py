import json

import mallam
from tests.dedup.cleaning.samples import write_rows
from tests.dedup.cleaning.test_score import junk, news


def test_the_report_and_query_show_what_clean_did(tmp_path, cli):
    texts = [*news(40), junk(0), news(41)[40] + " Hubungi ali@contoh.test."]
    rows = [{"url": f"https://a.test/{n}", "text": f"{text}\n<i>Pelawat</i>: {n}"} for n, text in enumerate(texts)]
    write_rows(tmp_path / "news.jsonl", rows)
    (file := tmp_path / "run.yaml").write_text("{run_dir: ., sources: {news: news.jsonl}, executor: {workers: 1}}")
    mallam.run(mallam.load_config(file), until="clean")
    removed = json.loads(cli("query", "-c", file, "--json", "FROM removed_lines").stdout)
    assert removed == {"source": "news", "line": "<i>Pelawat</i>: 0", "times": 42}
    cli("report", "-c", file)
    page = (tmp_path / "report.html").read_text()
    random, above, below, lines = page.split("Random documents")[1].split("<h3>")[:4]
    assert random.count(": quality 0.") == above.count(": quality 0.") == 5
    assert "https://a.test/40" in below and "https://a.test/40" not in above
    assert "&lt;i&gt;Pelawat" in lines and "1 email." in page
