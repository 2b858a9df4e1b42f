import re

from mallam.config import RunConfig
from mallam.documents import DROPPED_SCHEMA, commit_source, from_rows, write_part
from mallam.lease import Lease
from mallam.ledger import DOCUMENTS, commit_sources
from mallam.manifest import Fingerprint, mark_pruned
from mallam.output import Output
from mallam.report import write_report
from mallam.report.corpus import corpus

ROW = {"id": "1", "source": "site", "lang": "ms", "text": "Hubungi ali@contoh.my atau 012-3456789, terima kasih"}


def write_stage(folder, reason):
    """One document kept and two dropped, unredacted as release 0.1.0 stored them."""
    with Lease(folder) as lease:
        output = Output(folder / "site", DOCUMENTS, Fingerprint(), lease)
        dropped = from_rows([ROW | {"reason": reason}] * 2, DROPPED_SCHEMA)
        output.add("0", write_part(output.scratch, 0, 3, from_rows([ROW | {"text": "Selamat pagi"}]), dropped))
        commit_source(output)
        commit_sources(lease, Fingerprint(), ["site"])


def test_opt_outs_are_counted_examples_are_redacted_and_pruning_gives_no_false_counts(tmp_path):
    write_stage(tmp_path / "documents", "ai_opt_out")
    write_stage(tmp_path / "clean", "too_short")
    page = write_report(config := RunConfig(run_dir=tmp_path)).read_text()
    assert re.search(r'<b>ai opt out</b>.*?<span class="n">(\d+)<', page, re.S)[1] == "2"
    assert "terima kasih" in page and "ali@contoh.my" not in page and "3456789" not in page
    assert [(row["name"], row["read"], row["kept"]) for row in corpus(config)["languages"]] == [("ms", 3, 1)]
    (tmp_path / "clean/site/part-00000.parquet").unlink()
    mark_pruned(tmp_path / "clean")
    assert corpus(config)["languages"] == [] and corpus(config)["sources"][0]["kept"] == 1
