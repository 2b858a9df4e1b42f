"""The default recipe against AdamW, in one pass.

`mallam sweep` trains the `tiny` model on 600 kB of Malay news (about 270,000 tokens of a vocabulary of 512) in steps of
8 sequences of 128 tokens, with two seeds, and scores it on 60 other articles. AdamW with WarmupDecayLR, a tenth of it
warm-up, reads all of the text at each of three rates. The default recipe reads shares of it, each in a run of its own.

![Held-out bits per byte against the share of the tokens, for each recipe and seed](recipe.svg)
"""

import math

from mallam.pretrain.launch.fork_server import shared_fork_server

from .harness import Bench, Figure
from .line_plot import Line
from .study import BATCH, RELEASED, Study, bits, seed_lines, split, write_plot

RATES = "0.0025,0.005,0.01"
SHARES = (0.35, 0.5, 0.75, 1)


def run(bench: Bench) -> list[Figure]:
    texts = split(bench.data / "corpus/ms_news.jsonl.gz", 30_000 if bench.quick else 600_000)
    study = Study(bench.scratch / "one-pass", *texts)
    warmup = f"train.warmup_steps={study.counts.samples // BATCH // 10}"
    with shared_fork_server():
        rates = study.sweep([1], "train.optimizer=adamw", "train.schedule=warmup_decay", warmup, f"train.lr={RATES}")[1]
        default = {share: row for share, (row,) in study.sweep(SHARES).items()}
        (released,) = study.sweep([1], *RELEASED)[1]
    adamw = rates[0]["total"]["seeds"]
    levels = {"AdamW, all tokens": adamw, "0.1.0, all tokens": released["total"]["seeds"]}
    lines = [Line(name, [SHARES[0], 1], [score, score]) for name, scores in levels.items() for score in scores]
    write_plot(bench, "recipe", [*lines, *seed_lines("Default recipe", default)], "Share of the tokens")

    enough = min(
        (share for share, row in default.items() if max(row["total"]["seeds"]) <= min(adamw)), default=math.inf
    )
    by_rate = ", ".join(f"{bits(row):.3f} at {row['settings']['train.lr']}" for row in rates)
    by_share = ", ".join(f"{bits(row):.3f} with {share}" for share, row in default.items())
    return [
        Figure("The best AdamW", bits(rates[0]), "bits/byte", note=by_rate),
        Figure("Least share with which our worse seed beats its better", enough, at_most=0.5, note=by_share),
        _over_released("Bits per byte beyond 0.1.0's defaults", default[1], released),
        _wider(bench, texts),
    ]


def _wider(bench: Bench, texts: tuple[list[str], list[str]]) -> Figure:
    study = Study(bench.scratch / "one-pass-wider", *texts, model={"hidden_size": 128, "layers": 3})
    (default,), (released,) = (study.sweep([0.75], *settings)[0.75] for settings in ((), RELEASED))
    return _over_released("The same at width 128, with 0.75 of the tokens", default, released)


def _over_released(what: str, default: dict, released: dict) -> Figure:
    ours, theirs = (", ".join(f"{seed:.3f}" for seed in row["total"]["seeds"]) for row in (default, released))
    ratio = bits(default) / bits(released)
    return Figure(what, round(100 * (ratio - 1), 1), "%", at_most=0, note=f"seeds: {ours} against {theirs}")
