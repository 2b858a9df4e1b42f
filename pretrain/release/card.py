"""The model card, from the run's records. It names no path, host or error text of the machines that trained."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mallam import runlog
from mallam.config import RunConfig
from mallam.console import human_seconds, printable, say, warn
from mallam.files import describe, digest_of, read_json, write_json, write_text
from mallam.folders import DOCUMENT_FOLDERS
from mallam.hub_names import HUB_NAME
from mallam.languages import CODE, UNKNOWN
from mallam.ledger import Ledger, SourceFolder, committed_sources
from mallam.shards.catalog import read_catalog, source_of

from ..checkpoints import Checkpoint, find_checkpoint
from ..evaluation import results
from ..evaluation.results import Results
from ..plan.cost import held_spans, spending
from .models import CARD, better_step, checkpoint_id, model_name, read_chats_manifest, read_export

_STAMP = ".card.json"
_MARKUP = re.compile(r"[\\`*\[\]<>|&]|(?<!\w)_|_(?!\w)")
_FRONT_MATTER = re.compile(r"\A---\n(.*?)\n---\n", re.S)
_LEAST_SHARE_OF_A_LANGUAGE = 0.01


class SourceRow(NamedTuple):
    name: str
    license: str
    credit: str | None
    documents: int | None
    tokens: int | None
    tokens_trained: int
    epochs: float | None


def why_outdated(config: RunConfig, checkpoint: Checkpoint, folder: Path) -> str | None:
    if not (folder / CARD).exists() or not (folder / _STAMP).exists():
        return "it has no model card"
    same = read_json(folder / _STAMP).get("inputs") == _inputs(config, checkpoint, folder)
    return None if same else "the scores or the card's settings changed"


def write(config: RunConfig, checkpoint: Checkpoint, folder: Path) -> None:
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"cell": _cell, "counted": _counted, "json": json.dumps, "duration": human_seconds}
    templates.globals |= {"table": _table, "results": results}
    text = templates.get_template("card.md.jinja").render(_facts(config, checkpoint, folder))
    last = read_json(folder / _STAMP).get("checksum") if (folder / _STAMP).exists() else None
    checksum = write_unless_edited(folder / CARD, text, last)
    write_json(folder / _STAMP, {"inputs": _inputs(config, checkpoint, folder), "checksum": checksum})


def write_unless_edited(path: Path, text: str, last_checksum: str | None) -> str | None:
    """Writes `text`, beside `path` if the user has changed that file. Returns the checksum to pass next time."""
    if path.exists() and describe(path).checksum != last_checksum and path.read_bytes() != text.encode():
        beside = path.with_stem(f"{path.stem}.generated")
        write_text(beside, text)
        warn(f"{path} was edited and is kept. The new version is {beside.name}.")
        return last_checksum
    write_text(path, text)
    say(f"Wrote {path}")
    return describe(path).checksum


def _inputs(config: RunConfig, checkpoint: Checkpoint, folder: Path) -> str:
    scores, base = _scores(config, checkpoint, folder), config.model.init_from
    return digest_of(
        [
            checkpoint_id(checkpoint),
            config.export.model_dump(mode="json", exclude_defaults=True, exclude={"step", "shard_size"}),
            sorted(record["key"] for record in scores.heldout + scores.tasks),
            {name: [source.license, source.credit] for name, source in config.sources.items()},
            config.finetune.license if read_chats_manifest(config.run_dir) else None,
            *([_base_card(base)] if base else []),
            *([last] if (last := _passed_over(config, checkpoint)) else []),
        ]
    )


def _passed_over(config: RunConfig, checkpoint: Checkpoint) -> int | None:
    """The run's last step, if this earlier one was chosen for its held-out loss."""
    return find_checkpoint(config.run_dir).step if better_step(config) == checkpoint.step else None


def _facts(config: RunConfig, checkpoint: Checkpoint, folder: Path) -> dict[str, Any]:
    """The template's variables."""
    saved, chats, exported = checkpoint.manifest, read_chats_manifest(config.run_dir), read_export(folder)
    assert exported is not None
    events = [event for event in runlog.read_events(config.run_dir) if event["time"] <= saved["time"]]
    starts = [event for event in events if event["event"] == "start"]
    recipe = {key.removeprefix("train."): value for key, value in saved["settings"].items()}
    sources = _sources(config, checkpoint, config.finetune.license if chats else None)
    stages = {stage: _committed(config.data_dir / name, sources) for stage, name in DOCUMENT_FOLDERS.items()}
    ledgers = {stage: Ledger.total(source.ledger for source in found) for stage, found in stages.items() if found}
    return {
        "name": config.export.name or config.run_dir.name,
        "export": config.export,
        "saved": saved,
        "parameters": sum(map(math.prod, checkpoint.weights.values())),
        "precision": exported.details["precision"],
        "tuned": chats is not None,
        "twin": exported.details.get("twin"),
        "passed_over": _passed_over(config, checkpoint),
        "base": _base(config, chats is not None),
        "sources": sources,
        "ledgers": {"reading the chats": Ledger(**chats.details["ledger"])} if chats else ledgers,
        "redactions": chats.details.get("redactions") if chats else _clean_counts(stages["clean"], "redactions"),
        "languages": _languages(_clean_counts(stages["clean"], "languages") or Counter()),
        "recipe": recipe | (starts[-1].get("settings", {}) if starts else {}),
        "scores": _scores(config, checkpoint, folder),
        "starts": starts,
        "incidents": [(event.get("step"), story) for event in events if (story := _incident(event))],
        "spent": spending(held_spans(events, until=saved["time"]), config.train.price_per_gpu_hour),
    }


def _scores(config: RunConfig, checkpoint: Checkpoint, folder: Path) -> Results:
    """The scores of these weights, under a name that is no path, and the base's on the same text."""
    run_dir = config.run_dir.parent if read_chats_manifest(config.run_dir) else config.run_dir
    stored, exported = Results.read(run_dir / results.FOLDER), read_export(folder)
    same = exported.digest if exported and "twin" not in exported.details else ""
    own = stored.of_model({checkpoint_id(checkpoint), same}, f"step {checkpoint.step}")
    return own.with_base_from(stored) if run_dir == config.run_dir else own


def _base(config: RunConfig, tuned: bool) -> dict[str, Any] | None:
    """The name, licence and card of the model that the run began from."""
    import yaml

    if (folder := config.model.init_from) is None:
        return None
    card, ours = _base_card(folder), read_export(folder) is not None
    front, title = _FRONT_MATTER.match(card), re.search(r"^# (.+)", card, re.M)
    try:
        fields = dict(yaml.safe_load(front[1])) if front else {}
    except (yaml.YAMLError, TypeError, ValueError):
        fields = {}
    name = model_name(folder)
    if ours and title and name == folder.name:
        name = title[1].replace("\\", "")
    name = config.export.base_name or name
    return {
        "name": name,
        "on_hub": bool(HUB_NAME.fullmatch(name)),
        "license": config.export.base_license or fields.get("license_name") or fields.get("license"),
        # With the card, the base's sources and their licences travel with the new weights.
        "card": _FRONT_MATTER.sub("", card).strip() if ours or tuned else "",
    }


def _base_card(folder: Path) -> str:
    return (folder / CARD).read_text("utf-8-sig", "replace") if (folder / CARD).is_file() else ""


def _sources(config: RunConfig, checkpoint: Checkpoint, chats_license: str | None) -> list[SourceRow]:
    """What the checkpoint has read, by its own data order, whatever the run file says today."""
    from mallam.shards.order import DataOrder, Phase

    order, context = checkpoint.manifest["order"], checkpoint.manifest["context"]
    drawn = DataOrder({}, [Phase(**phase) for phase in order["phases"]]).drawn(checkpoint.manifest["position"])
    catalog = read_catalog(config.data_dir / "shards")
    rows = []
    for name, samples in sorted(drawn.items(), key=lambda item: -item[1]):
        source, packed = (
            config.sources.get(source_of(name, config.sources)),
            catalog.sources.get(name) if catalog else None,
        )
        terms = ((source.license if source else chats_license) or "not stated", source.credit if source else None)
        if packed and packed.digest == order["digests"].get(name):
            counts, epochs = packed.train, samples / packed.train.samples
            rows.append(SourceRow(name, *terms, counts.documents, counts.tokens, round(epochs * counts.tokens), epochs))
        else:
            rows.append(SourceRow(name, *terms, None, None, samples * context, None))
    return [row for row in rows if row.tokens_trained]


def _committed(stage_folder: Path, sources: list[SourceRow]) -> list[SourceFolder]:
    names = {source.name for source in sources}
    return [source for name, source in (committed_sources(stage_folder) or {}).items() if name in names]


def _clean_counts(cleaned: list[SourceFolder], key: str) -> Counter[str] | None:
    """One of clean's tallies, summed over the sources; None if a source has no record of it."""
    tallies = [source.manifest.details.get("rules", {}).get(key) for source in cleaned]
    return sum(map(Counter, tallies), Counter()) if tallies and None not in tallies else None


def _languages(documents: Counter[str]) -> list[str]:
    """Codes as the Hub wants them: ms for ms-Arab, and none for an unknown language or for source code."""
    codes: Counter[str] = Counter()
    for language, count in documents.items():
        codes[language.partition("-")[0]] += count
    least = codes.total() * _LEAST_SHARE_OF_A_LANGUAGE
    return [code for code, count in codes.most_common() if count >= least and code not in (UNKNOWN, CODE)]


def _incident(event: runlog.Row) -> str | None:
    """Unlike the terminal's sentences, these hold no error text, host or value of a setting."""
    sentences = {
        "failure": f"The workers were restarted ({event.get('kind')}).",
        "rollback": f"Training went back to step {event.get('to_step')}, with the rate times {event.get('lr_factor')}.",
        "cap": f"A cap on time or cost set the last step to {event.get('last_step')}, and the schedule to match.",
        "skip": "The update was not finite, and was skipped.",
        "resize": f"The workers went from {event.get('before')} to {event.get('after')}.",
        "damaged": "A damaged checkpoint was set aside.",
        "fork": "The run began from another run's checkpoint.",
        "change": f"Settings changed: {', '.join(event.get('changes') or ())}.",
    }
    return sentences.get(event["event"])


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(counts).most_common()) or "none"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[title[:1].upper() + title[1:] for title in header], ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(value: object) -> str:
    """A value on one line, with nothing that Markdown or HTML would act on."""
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"
    return _MARKUP.sub(r"\\\g<0>", printable(" ".join(str("" if value is None else value).split())))
