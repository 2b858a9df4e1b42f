"""`mallam compare`: scores models on text that none of them trained on, and says which differences are real."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import yaml

from mallam import pipeline
from mallam.config import RunConfig, load_config
from mallam.config.release import EvalConfig
from mallam.console import say, table
from mallam.errors import UserError
from mallam.files import digest_of, expand_home

from ..checkpoints import Checkpoint, find_checkpoint, list_checkpoints
from ..evaluation.results import Results, show
from ..release.models import (
    ModelRef,
    better_step,
    checkpoint_model,
    final_checkpoint,
    find_model,
    run_of_checkpoint,
    stored_run,
    training_runs,
)
from ..resume import Resume, flattened

if TYPE_CHECKING:
    from ..evaluation.texts import Passage

PAGE = "compare.html"
_SECTIONS = {"sources", "clean", "dedup", "tokenizer", "pack", "model", "train"}
# These say where and how fast a run trains, or what it logs, and not what it learns.
_NO_EFFECT = re.compile(
    r"train\.(workers|launcher|device|micro_batch|recovery|heldout_|tasks_|shard_cache|max_|price_)"
)


@dataclass
class Variant:
    """Models that differ only in their seed."""

    name: str
    settings: dict[str, Any] | None
    """By dotted key; None for a model whose run is not known."""
    models: list[ModelRef]


def compare(
    models: Annotated[
        list[str],
        typer.Argument(metavar="RUN_OR_MODEL...", help="Run files or folders, checkpoints, models or Hub names."),
    ],
    text: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Score this text, not the runs' held-out text.")
    ] = None,
    task: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Questions or minimal pairs.")] = None,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The page with the curves.")] = Path(PAGE),
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Say which of several runs or models is better, or that it cannot be told.

    Runs that differ only in `seed` count as repeats of one setting.
    """
    found = [_find(name) for name in models]
    if len({model.id for model in found}) < 2:
        raise UserError("Name at least two different runs or models.")
    settings = next((model.run.eval for model in found if model.run), EvalConfig())
    settings = settings.model_copy(update={"tasks": tuple(task or ())})
    pipeline.comparison_page().check_target(out)
    result = compare_variants(group_by_settings(found), settings, text or ())
    pipeline.comparison_page().write(result, out)
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        print_comparison(result)
        say(f"The page is {out}")


def _find(name: str) -> ModelRef:
    """A run stands for its final checkpoint, or for its model if the checkpoints are gone."""
    path = expand_home(name).resolve()
    if (run := run_of_checkpoint(path)) and path.parent.name == "checkpoints" and path.is_dir():
        return replace(checkpoint_model(run, Checkpoint.open(path)), name=name)
    if path.is_file():
        given = load_config(path)
        path, run = given.run_dir, stored_run(given.run_dir)
        if run is None:
            raise UserError(f"{name} has not been run. Run `mallam run -c {name}` first.")
    else:
        run = stored_run(path)
    if run and list_checkpoints(path):
        return replace(checkpoint_model(run, final_checkpoint(run)), name=name)
    return replace(find_model(path if run else name), name=name)


def group_by_settings(models: Sequence[ModelRef]) -> list[Variant]:
    from ..evaluation.texts import shard_digests

    variants: dict[str, Variant] = {}
    for model in {model.id: model for model in models}.values():
        if (run := model.run) is None:
            variants[model.id] = Variant(model.name, None, [model])
            continue
        settings = _trained_with(run, model) | {"step": _steps_trained(model)}
        key = digest_of([settings, shard_digests(training_runs(model))])
        if key in variants and any(other.run and other.run.seed == run.seed for other in variants[key].models):
            key = model.id  # the same seed again would understate the spread over seeds
        variants.setdefault(key, Variant(model.name, settings, [])).models.append(model)
    return [replace(variant, name=", ".join(model.name for model in variant.models)) for variant in variants.values()]


def _trained_with(run: RunConfig, model: ModelRef) -> dict[str, Any]:
    """The stored config is that of the run's last command, so a checkpoint's own record overrules it."""
    checkpoints = [model.weights] if isinstance(model.weights, Checkpoint) else list_checkpoints(run.run_dir)
    saved = Resume(run, checkpoints[-1]).saved_settings() if checkpoints else {}
    return {key: saved.get(key, value) for key, value in learning_settings(run).items()}


def _steps_trained(model: ModelRef) -> int | None:
    """A best checkpoint stands for its whole run, so seeds whose best steps differ are still repeats."""
    return find_checkpoint(model.run.run_dir).step if model.run and _is_best(model) else model.step


def _is_best(model: ModelRef) -> bool:
    return model.run is not None and better_step(model.run) == model.step


def learning_settings(config: RunConfig) -> dict[str, Any]:
    """The settings that decide what a run learns, apart from its seed, by dotted key."""
    values = flattened(config.model_dump(mode="json", by_alias=True, include=_SECTIONS))
    return {key: value for key, value in values.items() if not _NO_EFFECT.match(key)}


def compare_variants(variants: Sequence[Variant], settings: EvalConfig, files: Sequence[str | Path]) -> dict[str, Any]:
    """The whole comparison as JSON, with the variants from best to worst."""
    import numpy as np

    from ..evaluation.evaluator import Evaluator
    from ..evaluation.tasks import read_tasks
    from .intervals import difference

    models = [model for variant in variants for model in variant.models]
    tasks, evaluator = read_tasks(settings), Evaluator(models, settings, seed=0)
    passages = _common_passages(models, settings, files)
    windows, nats = evaluator.cut(passages), {}
    for model in evaluator.models:
        nats[model.ref.id] = [score.nats for score in evaluator.score_text(model, passages, windows)]
        model.unload()
    scored = [(variant, np.array([nats[model.id] for model in variant.models]) / math.log(2)) for variant in variants]
    scored.sort(key=lambda pair: pair[1].sum(axis=1).mean())
    sizes, best = np.array([len(passage.text.encode()) for passage in passages], float), scored[0][1]
    # The best is picked after the fact, so the 5% chance of a false finding is shared among all pairs.
    error_rate = 0.05 / max(1, math.comb(len(variants), 2))

    def measure(bits: Any, chosen: Any = slice(None)) -> dict[str, Any]:
        seeds = (bits[:, chosen].sum(axis=1) / sizes[chosen].sum()).tolist()
        gap = difference(bits[:, chosen], best[:, chosen], sizes[chosen], error_rate)
        bounded = bits is not best and math.isfinite(gap.margin)
        return {
            "bits_per_byte": sum(seeds) / len(seeds),
            "seeds": seeds,
            "difference": gap.value,
            "interval": [gap.value - gap.margin, gap.value + gap.margin] if bounded else None,
            "is_worse": gap.is_real,
            "covers_seeds": gap.covers_seeds,
        }

    def by(bits: Any, labels: list[str]) -> dict[str, Any]:
        return {label: measure(bits, np.array(labels) == label) for label in sorted(set(labels))}

    rows = [
        {
            "name": variant.name,
            "settings": differing,
            "models": [_about(model) for model in variant.models],
            "total": measure(bits),
            "sources": by(bits, [passage.source for passage in passages]),
            "languages": by(bits, [passage.language for passage in passages]),
        }
        for (variant, bits), differing in zip(scored, _differing([variant for variant, _ in scored]), strict=True)
    ]
    return {
        "documents": len(passages),
        "bytes": int(sizes.sum()),
        "variants": rows,
        "verdicts": _verdicts(rows),
        "tasks": evaluator.evaluate({}, tasks, None).tasks,
    }


def _common_passages(models: Sequence[ModelRef], settings: EvalConfig, files: Sequence[str | Path]) -> "list[Passage]":
    """The user's files, or each source's held-out text from the first run that has it, less what any trained on."""
    from ..evaluation.texts import file_passages, held_out_passages, unseen_passages

    passages = file_passages(files) if files else []
    runs = {run.data_dir: run for model in models for run in training_runs(model)[:1]}
    for run in () if files else runs.values():
        covered = {passage.source for passage in passages}
        passages += [p for p in held_out_passages(run, settings.heldout_tokens) if p.source not in covered]
    if not (unseen := unseen_passages(passages, models)):
        raise UserError("There is no text that none of these models trained on. Give some with --text FILE.")
    return unseen


def _about(model: ModelRef) -> dict[str, Any]:
    run = model.run
    return {
        "name": model.name,
        "step": model.step,
        "steps_trained": _steps_trained(model),
        "seed": run and run.seed,
        "run_dir": run and str(run.run_dir),
        "data_dir": run and str(run.data_dir),
        "price_per_gpu_hour": run and run.train.price_per_gpu_hour,
        "searched": bool(training_runs(model)),
    }


def _differing(variants: Sequence[Variant]) -> list[dict[str, Any] | None]:
    """Each variant's values of the keys on which they differ. A source that some lack is one key."""
    known = [variant.settings for variant in variants if variant.settings is not None]
    every = list(dict.fromkeys(key for settings in known for key in settings))
    keys = [key for key in every if any(settings.get(key) != known[0].get(key) for settings in known)]

    def has(settings: Mapping[str, Any], source: str) -> bool:
        return any(key.startswith(f"{source}.") for key in settings)

    sources = dict.fromkeys(".".join(key.split(".")[:2]) for key in keys if key.startswith("sources."))
    partial = [source for source in sources if not all(has(settings, source) for settings in known)]
    keys = [key for key in keys if not key.startswith(tuple(f"{source}." for source in partial))]
    return [
        settings
        and {source: "used" if has(settings, source) else "left out" for source in partial}
        | {key: _as_typed(settings.get(key)) for key in keys}
        for settings in (variant.settings for variant in variants)
    ]


def _as_typed(value: Any) -> Any:
    """A list, such as a mix, as one line of a run file."""
    if not isinstance(value, list):
        return value
    items = [{k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else item for item in value]
    return yaml.safe_dump(items, default_flow_style=True, sort_keys=False, allow_unicode=True, width=1 << 20).strip()


def _verdicts(rows: Sequence[dict[str, Any]]) -> list[str]:
    best, verdicts = rows[0], []
    if len(rows) == 1:
        seeds = best["total"]["seeds"]
        verdicts.append(f"Not ranked: these differ only in their seed, which moves {max(seeds) - min(seeds):.4f} bits.")
    for row in rows[1:]:
        total = row["total"]
        share = total["difference"] / total["bits_per_byte"]
        if not total["is_worse"]:
            verdicts.append(f"Cannot tell {best['name']} from {row['name']}: the {share:.2%} gap is within the noise.")
        elif total["covers_seeds"] or None in (row["settings"], best["settings"]):
            verdicts.append(f"{best['name']} is better than {row['name']}, with {share:.2%} fewer bits per byte.")
        else:
            verdicts.append(
                f"The weights of {best['name']} take {share:.2%} fewer bits per byte than those of {row['name']}. "
                "With one seed each, cannot tell whether the settings are the cause."
            )
    for model in (model for row in rows for model in row["models"]):
        if not model["searched"]:
            verdicts.append(f"{model['name']}: its training data is not known, so it may have seen this text.")
        if model["step"] != model["steps_trained"]:
            verdicts.append(
                f"{model['name']}: held-out loss rose, so this is step {model['step']:,} of {model['steps_trained']:,}."
                " That choice flatters its score on held-out text a little."
            )
    return verdicts


def print_comparison(result: dict[str, Any]) -> None:
    rows = result["variants"]
    names = [row["name"] for row in rows]
    if keys := list(dict.fromkeys(key for row in rows for key in row["settings"] or ())):
        table(
            ["setting", *names], [[key, *(str((row["settings"] or {}).get(key, "")) for row in rows)] for key in keys]
        )
        say()
    for group in ("sources", "languages"):
        cells = [[label, *(_cell(row[group][label]) for row in rows)] for label in rows[0][group]]
        table([group.removesuffix("s"), *names], cells)
        say()
    if result["tasks"]:
        show(Results(tasks=result["tasks"]))
        say()
    say(f"Bits per byte of {result['documents']:,} documents; lower is better.")
    table(
        ["", "bits/byte", "each seed", "more than the best", "95% interval"],
        [
            [
                row["name"],
                f"{total['bits_per_byte']:.4f}",
                ", ".join(f"{bits:.4f}" for bits in total["seeds"]),
                f"{total['difference']:+.4f}" if row is not rows[0] else "",
                "{:+.4f} to {:+.4f}".format(*total["interval"]) if total["interval"] else "",
            ]
            for row in rows
            for total in [row["total"]]
        ],
    )
    say("\n" + "\n".join(result["verdicts"]))


def _cell(measure: Mapping[str, Any]) -> str:
    interval = " ({:+.3f} to {:+.3f})".format(*measure["interval"]) if measure["interval"] else ""
    return f"{measure['bits_per_byte']:.3f}{interval}"
