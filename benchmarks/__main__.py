"""python -m benchmarks [NAME...] --data DIR [--quick]: measures, and rewrites those sections of docs/benchmarks.md.

A benchmark is a module here with `run(bench) -> list[Figure]`. Its docstring's first line is its heading in the
docs, and the rest is its method. `PEERS` names the environments in peers/ that it needs, and an optional
`prepare()` downloads anything else; both are fetched by --prepare, so that measuring needs no network.
"""

import argparse
import importlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import cpuinfo
import psutil

from .harness import ROOT, Bench, Figure, peer_python

NAMES = [
    *("pipeline", "extraction", "crawl", "clean", "quality", "dedup", "tokenizer", "pack", "loader", "scaling"),
    *("stages", "train", "recipe", "repeats", "junk", "adapting", "planner", "recovery", "backup"),
    *("evaluation", "report"),
]
ONLY_BY_NAME = ("repeats", "junk", "adapting")  # they train for most of an hour
PAGE = ROOT / "docs" / "benchmarks.md"


def _number(value: float, unit: str) -> str:
    digits = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}" if unit == "%" else f"{value:.3g}"
    return digits + {"x": "×", "%": "%", "": ""}.get(unit, f" {unit}")


def _row(figure: Figure) -> str:
    bounds = (("≥", figure.at_least), ("≤", figure.at_most))
    target = ", ".join(f"{sign} {_number(bound, figure.unit)}" for sign, bound in bounds if bound is not None)
    verdict = target if figure.met else f"{target}: **short**"
    return f"| {figure.what} | {_number(figure.value, figure.unit)} | {verdict} | {figure.note} |"


def _section(name: str, module: ModuleType, figures: list[Figure]) -> str:
    heading, _, method = (module.__doc__ or name).strip().partition("\n")
    machine = f"{psutil.cpu_count()} cores of {cpuinfo.get_cpu_info()['brand_raw']}"
    lines = [
        f"## {heading.rstrip('.')}",
        "",
        method.strip(),
        "",
        f"`make bench BENCH={name}`, on {machine}.",
        "",
    ]
    lines += ["| Measure | Result | Target | Detail |", "|---|--:|---|---|", *map(_row, figures)]
    return "\n".join(lines) + "\n"


def _record(name: str, section: str) -> None:
    introduction, *rest = re.split(r"^<!-- (\w+) -->\n", PAGE.read_text(), flags=re.M)
    sections = dict(zip(rest[::2], rest[1::2], strict=True)) | {name: section}
    body = [f"<!-- {each} -->\n{sections[each].strip()}\n" for each in NAMES if each in sections]
    PAGE.write_text("\n".join([introduction.strip() + "\n", *body]))


def _run_apart(names: list[str], options: list[str]) -> None:
    """A process each: training leaves RANK and a tuned allocator behind, and one failure must not cost the rest."""
    command = [sys.executable, "-m", "benchmarks", *options]
    if failed := [name for name in names if subprocess.run([*command, name], check=False).returncode]:
        sys.exit(f"These benchmarks failed, and keep their old figures: {', '.join(failed)}. Their errors are above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of real data")
    parser.add_argument("--quick", action="store_true", help="small inputs, and nothing recorded")
    parser.add_argument("--prepare", action="store_true", help="only install peers and download models")
    arguments = parser.parse_args()
    (ROOT / ".bench").mkdir(exist_ok=True)
    names = arguments.names or [name for name in NAMES if name not in ONLY_BY_NAME]
    if len(names) > 1 and not arguments.prepare:
        _run_apart(names, [f"--data={arguments.data}", *(["--quick"] if arguments.quick else [])])
        return
    for name in names:
        module = importlib.import_module(f"benchmarks.{name}")
        for peer in getattr(module, "PEERS", ()):
            peer_python(peer)
        if arguments.prepare:
            getattr(module, "prepare", lambda: None)()
            continue
        with tempfile.TemporaryDirectory(dir=ROOT / ".bench") as scratch:
            figures = module.run(Bench(arguments.data.resolve(), Path(scratch), arguments.quick))
        print(section := _section(name, module, figures), flush=True)
        if not arguments.quick:
            _record(name, section)


if __name__ == "__main__":
    main()
