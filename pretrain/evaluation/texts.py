"""The text that models are scored on, and the search of a run's training text for it and for tasks' questions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from mallam.config import RunConfig
from mallam.console import Progress, warn
from mallam.documents import read_part
from mallam.errors import UserError
from mallam.languages import UNKNOWN, with_languages
from mallam.ledger import SourceFolder, committed_sources
from mallam.manifest import PRUNED
from mallam.readers import blocks, find_files, source_name
from mallam.shards import Encoder, Shards, held_out_documents, run_shards
from mallam.shards.catalog import source_of
from mallam.words import PhraseIndex, ngram_hashes

from ..release.models import ModelRef, training_runs
from .tasks import Task

_UNIGRAM_TOKENS = 20_000_000
_LARGEST_SHARE = 0.25  # of a source's held-out tokens, for one document
_TOKENS_AT_ONCE, _ROWS_AT_ONCE = 1 << 20, 4096
# A passage was trained on if over half of its runs of 13 words were. That holds however it was cleaned or named.
_RUN_OF_WORDS, _SEEN_SHARE = 13, 0.5


@dataclass(frozen=True)
class Passage:
    """A document, or its opening."""

    source: str
    id: str
    language: str
    text: str
    unigram_nats: float | None = None


def held_out_passages(config: RunConfig, tokens: int) -> list[Passage]:
    """The openings of held-out documents, up to `tokens` shared evenly among the sources."""
    shards, encoder = run_shards(config), Encoder(config.data_dir / "tokenizer")
    names = [name for name, source in shards.sources.items() if len(source.held_out)]
    if not names or not tokens:
        return []
    nats, budget = _unigram_nats(shards), max(1, tokens // len(names))
    return [
        Passage(name, document["id"], document["lang"] or UNKNOWN, text, float(nats[ids].sum()))
        for name in names
        for document, text, ids in _openings(held_out_documents(shards, name).to_pylist(), budget, encoder)
    ]


def file_passages(paths: Sequence[str | Path]) -> list[Passage]:
    """All the text of the user's own files, a source for each path."""
    passages = [
        Passage(row["source"], row["id"], row["lang"] or UNKNOWN, row["text"])
        for path in paths
        for block in blocks(find_files([path]), source_name(path))
        for row in with_languages(block.read().documents).to_pylist()
        if row["text"]
    ]
    if not passages:
        raise UserError(f"There is no text in {', '.join(map(str, paths))}.")
    return passages


def unseen_passages(passages: Sequence[Passage], models: Iterable[ModelRef]) -> list[Passage]:
    """Leaves out the passages that any model's run, or its base's, trained on."""
    runs = {tuple(shard_digests([run])): run for model in models for run in training_runs(model)}
    kept = list(passages)
    for run in runs.values():
        shards = run_shards(run)
        held_out = {
            (name, row["id"]): row["text"]
            for name in shards.sources
            for row in held_out_documents(shards, name).to_pylist()
        }
        doubtful = [p for p in kept if not held_out.get((p.source, p.id), "").startswith(p.text)]
        # Text that was added to a run in progress may repeat a document that it had already held out.
        additions = [name for name in shards.sources if source_of(name, shards.sources) != name]
        seen = _find_passages(doubtful, _training_texts(run)) if doubtful else set()
        seen |= _find_passages(kept, _training_texts(run, additions)) if kept and additions else set()
        if seen:
            warn(f"{len(seen):,} of {len(passages):,} documents are not scored: {run.run_dir} trained on them.")
            kept = [passage for passage in kept if passage not in seen]
    return kept


def find_questions(tasks: Sequence[Task], runs: Iterable[RunConfig]) -> dict[str, dict[str, Any]]:
    """For each task, the lines of the questions that occur in these runs' training text."""
    sought = [(task.name, question) for task in tasks for question in task.questions]
    index, found = PhraseIndex([question.text for _, question in sought]), np.zeros(len(sought), np.bool_)
    for run in runs:
        for texts in _training_texts(run):
            found[index.find(texts)[:, 1]] = True

    def of_task(task: Task) -> dict[str, Any]:
        rows = [at for at, (name, _) in enumerate(sought) if name == task.name]
        searched, lines = int(index.searched[rows].sum()), [sought[at][1].line for at in rows if found[at]]
        return {"found": lines, "searched": searched, "too_short": len(task.questions) - searched}

    return {task.name: of_task(task) for task in tasks}


def shard_digests(runs: Iterable[RunConfig]) -> list[str]:
    return [source.summary.digest for run in runs for source in run_shards(run).sources.values()]


def _find_passages(passages: Sequence[Passage], training_texts: Iterable[Any]) -> set[Passage]:
    own = ngram_hashes([passage.text for passage in passages], _RUN_OF_WORDS, keep_short=True)
    wanted, places = np.unique(own.values, return_inverse=True)
    found = np.zeros(len(wanted), np.bool_)
    for texts in training_texts if len(wanted) else ():
        theirs = ngram_hashes(texts, _RUN_OF_WORDS, keep_short=True).values
        nearest = np.searchsorted(wanted, theirs) % len(wanted)
        found[nearest[wanted[nearest] == theirs]] = True
    marks = np.split(found[places], own.offsets[1:-1])
    return {passage for passage, own in zip(passages, marks, strict=True) if own.sum() > _SEEN_SHARE * len(own)}


def _training_texts(config: RunConfig, only: Sequence[str] = ()) -> Iterator[Any]:
    """Batches of whole documents where they are still on disk. Shards are slower to read, and cut long documents."""
    shards, encoder = run_shards(config), Encoder(config.data_dir / "tokenizer")
    folder = config.data_dir / "dedup"
    documents = {} if config.train.shards or (folder / PRUNED).exists() else committed_sources(folder) or {}
    with Progress("searching the training data", unit="texts") as progress:
        for name in only or shards.sources:
            on_disk = name in documents and _were_packed(documents[name], shards)
            for texts in _documents(documents[name], shards) if on_disk else _decoded(shards, name, encoder):
                yield texts
                progress.advance(len(texts))


def _were_packed(source: SourceFolder, shards: Shards) -> bool:
    """Shards in use are kept when their documents change, and it is the shards that were trained on."""
    summary = shards.sources[source.name].summary
    packed = sum(summary.held_out.values(), summary.train)
    same = (packed.documents, packed.text_bytes) == (source.ledger.kept, source.ledger.kept_bytes)
    return same and all(path.exists() for path in source.parts)


def _documents(source: SourceFolder, shards: Shards) -> Iterator[Any]:
    held_out = held_out_documents(shards, source.name)["text"].combine_chunks()
    for path, entry in source.parts.items():
        texts = read_part(path, entry, ["text"])["text"]
        trained = texts.filter(pc.invert(pc.is_in(texts, held_out)))
        yield from (trained[start : start + _ROWS_AT_ONCE] for start in range(0, len(trained), _ROWS_AT_ONCE))


def _decoded(shards: Shards, name: str, encoder: Encoder) -> Iterator[list[str]]:
    """The text between special tokens: each document, piece of one, or turn of a chat."""
    split, step = shards.sources[name].train, max(1, _TOKENS_AT_ONCE // shards.context)
    for start in range(0, len(split), step):
        rows = split.rows(np.arange(start, min(start + step, len(split))))
        decoded = encoder.tokenizer.decode_batch(rows.input_ids.tolist(), skip_special_tokens=False)
        yield [text for row in decoded for text in encoder.special_tokens.split(row)[::2] if text]


def _unigram_nats(shards: Shards) -> NDArray[np.float64]:
    """Each token's cost, by its frequency in evenly spaced training samples of all sources."""
    vocabulary = shards.vocabulary
    samples = sum(len(source.train) for source in shards.sources.values())
    stride = max(1, samples * shards.context // _UNIGRAM_TOKENS)
    counts = np.zeros(vocabulary.size)
    for source in shards.sources.values():
        indices = np.arange(0, len(source.train), stride)
        for some in np.array_split(indices, len(indices) * shards.context // _TOKENS_AT_ONCE + 1):
            counts += np.bincount(source.train.rows(some).input_ids.ravel(), minlength=vocabulary.size)
    counts[[id for id in (vocabulary.pad_id, vocabulary.begin_id) if id is not None]] = 0
    counts += 0.5  # so that a token that the sample lacks has a finite cost
    return np.asarray(np.log(counts.sum()) - np.log(counts))


def _openings(
    documents: Sequence[dict[str, str]], budget: int, encoder: Encoder
) -> Iterator[tuple[dict[str, str], str, list[int]]]:
    """Each document with its opening's text and ids, in an order set by the ids alone, until the budget is spent."""
    longest = max(1, int(budget * _LARGEST_SHARE))
    for document in sorted(documents, key=lambda document: xxhash.xxh64_intdigest(document["id"].encode())):
        text = document["text"]
        offsets = encoder.tokenizer.encode(text, add_special_tokens=False).offsets
        if (kept := min(budget, longest)) < len(offsets):
            text = text[: offsets[kept - 1][1]]
        ids = encoder.encode([text])[0]
        if ids:
            yield document, text, ids
        if (budget := budget - len(ids)) <= 0:
            return
