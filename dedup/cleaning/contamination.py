"""Finds the documents that hold a benchmark's question."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from mallam.config.data import Benchmark
from mallam.console import warn
from mallam.errors import UserError
from mallam.readers import BadRow, blocks, find_files
from mallam.readers.cutting import FileBlock
from mallam.words import PhraseIndex

from .repairs import repaired

_USUAL_FIELDS = ("question", "soalan", "prompt", "query", "problem", "text", "teks", "sentence", "input", "instruction")
# Fewer words in a row are found by chance.
_MIN_WORDS = 5


class Questions:
    def __init__(self, benchmarks: Sequence[Benchmark], words: int) -> None:
        self._places: list[str] = []
        owners, texts = [], []
        for number, benchmark in enumerate(benchmarks):
            for place, text in _questions(benchmark):
                owners.append(number)
                self._places.append(place)
                texts.append(text)
        self._index = PhraseIndex(repaired(texts), words, _MIN_WORDS)
        for number, benchmark in enumerate(benchmarks):
            _report(benchmark, self._index.searched[np.array(owners, int) == number].tolist())

    def find(self, texts: pa.Array) -> Iterator[tuple[int, str, str]]:
        for row, question in self._index.find(texts).tolist():
            yield row, "benchmark", f"holds the question of {self._places[question]}"


def _report(benchmark: Benchmark, searched: list[bool]) -> None:
    if not any(searched):
        raise UserError(
            f"The benchmark {benchmark.path} holds no question of {_MIN_WORDS} words or more, so nothing could be "
            "found. Check the file, or name the right `fields` in clean.benchmarks."
        )
    if not all(searched):
        short = len(searched) - sum(searched)
        warn(f"{benchmark.path}: {short} of {len(searched)} questions have too few words to be looked for.")


def _questions(benchmark: Benchmark) -> Iterator[tuple[str, str]]:
    """(file and line, text) of each question."""
    files = [replace(file, in_folder=False, among_code=False) for file in find_files([benchmark.path], portable=True)]
    for block in blocks(files, "benchmark"):
        for entry in block.entries():
            try:
                record = entry.record()
                if isinstance(block, FileBlock) and block.format == "text":
                    lines = enumerate(record.split("\n"), 1)
                    yield from ((f"{entry.place}, line {number}", line) for number, line in lines if line.strip())
                else:
                    yield from ((entry.place, text) for text in _strings(_chosen(record, benchmark.fields)))
            except BadRow as problem:
                raise UserError(f"The benchmark {entry.place}: {problem}. Correct it.") from None


def _chosen(record: Any, fields: Sequence[str]) -> Any:
    if not isinstance(record, dict):
        return record
    by_name = {str(name).strip().lower(): value for name, value in record.items()}
    wanted = [name.lower() for name in fields] or [name for name in _USUAL_FIELDS if name in by_name][:1]
    if not wanted or not set(wanted) <= set(by_name):
        raise BadRow(
            f"it has no field '{', '.join(fields) or 'question'}' (its fields: {', '.join(map(str, record))}); "
            "name the right ones with `fields` in clean.benchmarks"
        )
    return [by_name[name] for name in wanted]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)
