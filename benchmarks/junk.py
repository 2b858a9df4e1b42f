"""What cleaning does for a model.

`mallam sweep` trains the `tiny` model on the closed half of the Icelandic web text above, half of which is junk, with
two seeds. One side has the default cleaning, and the other only its repairs and redaction. Both have one tokenizer and
the same steps, so the cleaned side repeats its text more. They are scored on 150 documents of the other half that the
set's authors labelled good. Gains have compare's 95% interval over documents and seeds.

![Bits per byte of good text, with and without the filters](junk.svg)
"""

from mallam.config.data import NOTICES, QUALITY
from mallam.pretrain.launch.fork_server import shared_fork_server

from .clean import read_rows
from .harness import Bench, Figure
from .quality import is_closed
from .study import Study, bits, seed_lines, write_plot

EPOCHS = (1, 3)


def run(bench: Bench) -> list[Figure]:
    rows = read_rows(bench.data / "quality/icelandic_web.jsonl.gz")[: 60 if bench.quick else None]
    train = [row["text"] for row in rows if is_closed(row)]
    test = [row["text"] for row in rows if row["good"] and not is_closed(row)][:150]
    clean = {"skip": [*NOTICES, *QUALITY, "boilerplate"], "max_loss": 1}
    study = Study(bench.scratch / "junk", train, test, clean=clean)
    figures, cleaned, unfiltered = [], {}, {}
    with shared_fork_server():
        for epochs in EPOCHS:
            variants = study.sweep([epochs], "clean.skip=[],unchanged")[epochs]
            unfiltered[epochs], cleaned[epochs] = without, ours = sorted(variants, key=lambda row: "[]" in row["name"])
            low, high = variants[1]["total"]["interval"]
            figures.append(
                Figure(
                    f"Gain from cleaning, at {epochs} × the unfiltered text's {study.counts.tokens:,} tokens",
                    round(100 * (1 - bits(ours) / bits(without)), 1),
                    "%",
                    note=f"± {(high - low) / 2 / bits(without):.1%}; {bits(ours):.3f} against {bits(without):.3f}",
                )
            )
    lines = [*seed_lines("Unfiltered", unfiltered), *seed_lines("Cleaned", cleaned)]
    write_plot(bench, "junk", lines, "Steps, in epochs of the unfiltered text")
    return figures
