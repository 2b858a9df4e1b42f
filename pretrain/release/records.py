"""The facts of a model card, gathered from what the run wrote down as it went."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from mallam import runlog
from mallam.config import RunConfig
from mallam.config.release import ExportConfig
from mallam.language_codes import CODE, UNKNOWN
from mallam.ledger import DOCUMENT_FOLDERS, Ledger, SourceFolder, committed_sources
from mallam.shards import read_catalog
from mallam.shards.order import DataOrder, Phase

from ..checkpoints import Checkpoint
from ..evaluation.results import Results
from ..launch.overseer import held_spans
from ..plan.cost import Spending, spending
from .places import CARD, chats_of

_LEAST_SHARE_OF_A_LANGUAGE = 0.01


@dataclass(frozen=True)
class SourceRecord:
    name: str
    license: str | None
    credit: str | None
    documents: int | None
    tokens: int | None
    tokens_trained: int
    epochs: float | None


@dataclass(frozen=True)
class Records:
    name: str
    export: ExportConfig
    checkpoint: Checkpoint
    precision: str
    sources: list[SourceRecord]
    ledgers: dict[str, Ledger]
    """By stage."""
    languages: list[str]
    events: list[runlog.Row]
    """Those up to the checkpoint."""
    spent: Spending
    scores: Results
    tuned: bool
    base_card: str | None

    @property
    def last_start(self) -> runlog.Row:
        return next((event for event in reversed(self.events) if event["event"] == "start"), {})


def gather(config: RunConfig, checkpoint: Checkpoint, precision: str, scores: Results) -> Records:
    saved, chats = checkpoint.manifest["time"], chats_of(config.run_dir)
    events = [event for event in runlog.read_events(config.run_dir) if event["time"] <= saved]
    now = [{"event": "alive", "time": saved, "attempt": events[-1]["attempt"]}] if events else []
    sources = _sources(config, checkpoint, config.finetune.license if chats else None)
    stages = {stage: _trained_on(config, folder, sources) for stage, folder in DOCUMENT_FOLDERS.items()}
    ledgers = {stage: Ledger.total(source.ledger for source in found) for stage, found in stages.items() if found}
    base_card = config.model.init_from / CARD if chats and config.model.init_from else None
    return Records(
        name=config.export.name or config.run_dir.name,
        export=config.export,
        checkpoint=checkpoint,
        precision=precision,
        sources=sources,
        ledgers={"reading the chats": Ledger(**chats.details["ledger"])} if chats else ledgers,
        languages=_languages(stages["clean"]),
        events=events,
        spent=spending(held_spans(events + now), config.train.price_per_gpu_hour),
        scores=scores,
        tuned=chats is not None,
        base_card=base_card.read_text("utf-8", "replace") if base_card and base_card.is_file() else None,
    )


def _sources(config: RunConfig, checkpoint: Checkpoint, license: str | None) -> list[SourceRecord]:
    """The checkpoint's own data order tells what it has read, whatever the run file says today."""
    order, context = checkpoint.manifest["order"], checkpoint.manifest["context"]
    drawn = DataOrder({}, [Phase(**phase) for phase in order["phases"]]).drawn(checkpoint.manifest["position"])
    catalog = read_catalog(config.data_dir / "shards")
    records = []
    for name, samples in sorted(drawn.items(), key=lambda item: -item[1]):
        source, packed = config.sources.get(name), catalog.sources.get(name) if catalog else None
        terms = (source.license, source.credit) if source else (license, None)
        if packed and packed.digest == order["digests"].get(name):
            counts, epochs = packed.train, samples / packed.train.samples
            records.append(
                SourceRecord(name, *terms, counts.documents, counts.tokens, round(epochs * counts.tokens), epochs)
            )
        else:
            records.append(SourceRecord(name, *terms, None, None, samples * context, None))
    return [record for record in records if record.tokens_trained]


def _trained_on(config: RunConfig, stage_folder: str, sources: list[SourceRecord]) -> list[SourceFolder]:
    committed = committed_sources(config.data_dir / stage_folder) or {}
    return [committed[source.name] for source in sources if source.name in committed]


def _languages(cleaned: list[SourceFolder]) -> list[str]:
    """As the Hub wants them: ms for ms-Arab, and no code for an unknown language or for source code."""
    documents: Counter[str] = Counter()
    for source in cleaned:
        counts: dict[str, Any] = source.manifest.details.get("rules", {}).get("languages", {})
        for language, count in counts.items():
            documents[language.partition("-")[0]] += count
    least = documents.total() * _LEAST_SHARE_OF_A_LANGUAGE
    return [code for code, count in documents.most_common() if count >= least and code not in (UNKNOWN, CODE)]
