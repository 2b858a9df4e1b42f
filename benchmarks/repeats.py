"""Repeating a small text.

`mallam sweep` trains on 46,000 tokens of Malay news at width 64 (0.17M parameters), where the rule was set, and on
33,000 of Yoruba news, which stayed closed until then, at width 128 (0.77M). The vocabulary has 512 tokens and a step 8
× 128. Figures are means of two seeds, at the last step, on 60 other articles. The fixed decays are 0 and 0.5 for one
epoch; 0.1, 0.5 and 1.5 for four; and 0.75, 1.5 and 3 for twelve. 0.1.0's defaults run for 3, 4, 5, 6 and 8 epochs.
On Yoruba, the best of those epochs is the least, and the best fixed decay at twelve is the greatest.

![Malay: bits per byte by epochs](repeats-malay-64.svg) ![Yoruba: bits per byte by epochs](repeats-yoruba-128.svg)
"""

from itertools import pairwise

from mallam.pretrain.launch.fork_server import shared_fork_server

from .harness import Bench, Figure
from .study import RELEASED, Study, bits, seed_lines, split, write_plot

TEXTS = {"Malay": "corpus/ms_news.jsonl.gz", "Yoruba": "news/yor.jsonl.gz"}
MODELS = {64: "tiny", 128: {"hidden_size": 128, "layers": 3}}
TRAIN_BYTES = {"Malay": 100_000, "Yoruba": 80_000}
CASES = (("Malay", 64), ("Yoruba", 128))
FIXED_DECAYS = {1: "0,0.5", 4: "0.1,0.5,1.5", 12: "0.75,1.5,3"}
RELEASED_EPOCHS = (3, 4, 5, 6, 8)


def run(bench: Bench) -> list[Figure]:
    with shared_fork_server():
        return [figure for case in CASES[: 1 if bench.quick else None] for figure in _case(bench, *case)]


def _case(bench: Bench, language: str, width: int) -> list[Figure]:
    name, title = f"repeats-{language.lower()}-{width}", f"{language}, width {width}"
    texts = split(bench.data / TEXTS[language], 10_000 if bench.quick else TRAIN_BYTES[language])
    study = Study(bench.scratch / name, *texts, model=MODELS[width])
    default, fixed = {}, {}
    for epochs, decays in FIXED_DECAYS.items():
        variants = study.sweep([epochs], f"train.weight_decay=auto,{decays}")[epochs]
        default[epochs] = next(row for row in variants if "auto" in row["name"])
        fixed[epochs] = next(row for row in variants if "auto" not in row["name"])
    released = {epochs: row for epochs, (row,) in study.sweep(RELEASED_EPOCHS, *RELEASED).items()}
    lines = {"0.1.0's defaults": released, "Best fixed decay": fixed, "Default": default}
    write_plot(bench, name, [line for each in lines.items() for line in seed_lines(*each)], f"Epochs: {title}")

    scores, over_fixed = list(map(bits, default.values())), [bits(default[n]) / bits(fixed[n]) for n in default]
    best = min(released, key=lambda epochs: bits(released[epochs]))
    return [
        Figure(
            f"{title}: more epochs over fewer",
            max(more / fewer for fewer, more in pairwise(scores)),
            "x",
            at_most=1,
            note=f"{', '.join(f'{score:.3f}' for score in scores)} bits/byte at 1, 4 and 12",
        ),
        Figure(
            "Excess over the best fixed decay",
            round(100 * (max(over_fixed) - 1), 1),
            "%",
            at_most=2,
            note=", ".join(f"{ratio - 1:+.1%}" for ratio in over_fixed),
        ),
        Figure(
            "Gain at 12 epochs over 0.1.0's best",
            round(100 * (1 - scores[-1] / bits(released[best])), 1),
            "%",
            at_least=8,
            note=f"{bits(released[best]):.3f} at {best} epochs",
        ),
    ]
