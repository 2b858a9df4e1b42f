"""The eval stage, `mallam eval` and `evaluate`: which models are scored, and on what."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from mallam import manifest, pipeline
from mallam.config import RunConfig
from mallam.config.load import validated
from mallam.config.release import EvalConfig
from mallam.console import say, warn
from mallam.errors import UserError
from mallam.files import describe, expand_home
from mallam.lease import Lease
from mallam.manifest import Fingerprint, Manifest
from mallam.options import ConfigOption, SetOption, run_config
from mallam.shards import read_catalog

from ..checkpoints import Checkpoint, find_checkpoint, list_checkpoints
from ..release.models import (
    BASE,
    ModelRef,
    base_model,
    better_step,
    checkpoint_id,
    checkpoint_model,
    chosen_checkpoint,
    final_checkpoint,
    find_model,
)
from .results import EVALUATION, FOLDER, RESULTS, Results, show
from .tasks import check_tasks, read_tasks


def check(config: RunConfig) -> None:
    """Finds a faulty task, or another program's results.json, before the training and not after it."""
    for path in config.eval.tasks:
        if not path.is_file():
            raise UserError(f"eval.tasks names {path}, which is not a file. Correct the path.")
    Results.read(config.run_dir / FOLDER)
    if config.eval.tasks and why_outdated(config):
        check_tasks(config)


def why_outdated(config: RunConfig) -> str | None:
    folder = config.run_dir / FOLDER
    if (checkpoint := chosen_checkpoint(config)) is None or not (folder / RESULTS).exists():
        return "it has not run"
    return manifest.why_outdated(folder, EVALUATION, _fingerprint(config, checkpoint))


def run(config: RunConfig) -> None:
    if why_outdated(config) is None:
        return
    checkpoint = final_checkpoint(config)
    models, fingerprint = _run_models(config, [checkpoint]), _fingerprint(config, checkpoint)
    with Lease(config.run_dir / FOLDER) as lease:
        taken = _score(models, config.eval, config, (), lease)
        _warn_if_the_base_is_better(taken)
        results = Results.read(lease.folder)
        results.current, results.windows = models[0].id, taken.heldout[0]["windows"] if taken.heldout else ""
        lease.check()
        results.write(lease.folder)
        # It lists no file, because later commands add their scores to results.json.
        Manifest(EVALUATION, fingerprint, {}, {"step": checkpoint.step}).write(lease.folder)


def evaluate(
    config: RunConfig | None = None,
    *,
    models: Sequence[str | Path] = (),
    steps: Sequence[int] = (),
    texts: Sequence[str | Path] = (),
    out: str | Path | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Prints and returns the scores of a run's checkpoints and of other `models`, side by side.

    `settings` are keys of the `eval` section, such as `tasks` and `shots`. The scores are also added to
    results.json in `out`, which is by default the run's `eval/`.
    """
    values = (config.eval if config else EvalConfig()).model_dump()
    chosen = validated(EvalConfig, values | settings | {"prompt": values["prompt"] | settings.get("prompt", {})})
    found = [find_model(name, config) for name in models]
    if config is None and (steps or not found):
        raise UserError("Name the run file with -c run.yaml, or a model with --model FOLDER or --model owner/name.")
    if not (config or chosen.tasks or texts):
        raise UserError("Nothing to score. Give --task FILE, --text FILE or -c run.yaml.")
    if config and (steps or not found or list_checkpoints(config.run_dir)):
        own = _run_models(
            config, [find_checkpoint(config.run_dir, step) for step in steps] or [final_checkpoint(config)]
        )
        found = own + [model for model in found if all(model.weights != other.weights for other in own)]
    folder = expand_home(out) if out else config and config.run_dir / FOLDER
    if folder:
        Results.read(folder)  # refuses another program's file
    with Lease(folder) if folder else nullcontext() as lease:
        return _score(found, chosen, config, texts, lease).to_json()


def eval(
    config: ConfigOption = None,
    set_: SetOption = None,
    task: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Questions or minimal pairs.")] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A model's folder or Hub name, to score alongside.")
    ] = None,
    step: Annotated[list[int] | None, typer.Option(help="A checkpoint of the run; by default its model's.")] = None,
    text: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Your own text, for bits per byte.")] = None,
    shots: Annotated[list[str] | None, typer.Option(metavar="N,...", help="By default 0,1,3.")] = None,
    method: Annotated[str | None, typer.Option(metavar="likelihood|vote", help="How a choice is picked.")] = None,
    answer_with: Annotated[
        str | None, typer.Option(metavar="letter|text|gap", help="Weigh choices' letters, texts, or filled gaps.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Ask only a sample of this many questions.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A folder for the scores as JSON.")] = None,
) -> None:
    """Score a run's checkpoints, or any causal language models, on held-out text and on tasks.

    --task, --model, --step and --text may each be given several times.
    """
    given: dict[str, Any] = {
        "tasks": task,
        "shots": shots and [number.strip() for number in ",".join(shots).split(",")],
        "method": method,
        "prompt": answer_with and {"answer_with": answer_with},
        "limit": limit,
    }
    settings = {key: value for key, value in given.items() if value}
    if set_ and not config:
        raise UserError("--set changes a run file, so it needs -c.")
    run = run_config(config, set_) if config else None
    if run is None or settings or model or step or text or out:
        evaluate(run, models=model or (), steps=step or (), texts=text or (), out=out, **settings)
        return
    if why_outdated(run) is None:
        stored = Results.read(run.run_dir / FOLDER)
        show(stored.of_model({stored.current or ""}).with_base_from(stored))
    pipeline.run_stage("eval", run)


def _run_models(config: RunConfig, checkpoints: Sequence[Checkpoint]) -> list[ModelRef]:
    """A continued model's base is always scored beside it, which shows what was gained and what was forgotten."""
    models, base = [checkpoint_model(config, checkpoint) for checkpoint in checkpoints], base_model(config)
    return [*models, base] if base else models


def _warn_if_the_base_is_better(taken: Results) -> None:
    bits = {record["model"]["name"]: record["total"]["bits_per_byte"] for record in taken.heldout}
    if (base := bits.get(BASE)) and base < (own := max(bits.values())):
        warn(
            f"The base model scores better on held-out text than this run's: {base:.4f} against {own:.4f} bits per "
            "byte. Use the base, or train again with a lower train.lr or more text."
        )


def _score(
    models: Sequence[ModelRef],
    settings: EvalConfig,
    config: RunConfig | None,
    files: Sequence[str | Path],
    lease: Lease | None,
) -> Results:
    from .texts import file_passages, held_out_passages, unseen_passages

    tasks, texts = read_tasks(settings), {"files": file_passages(files)} if files else {}
    if config:
        texts["held-out"] = held_out_passages(config, settings.heldout_tokens)
    from .evaluator import Evaluator  # torch takes seconds to load, so the files are checked first

    evaluator = Evaluator(models, settings, config.seed if config else 0, lease)
    texts = {name: unseen for name, passages in texts.items() if (unseen := unseen_passages(passages, models))}
    if files and "files" not in texts:
        raise UserError(f"A model was trained on all the text in {', '.join(map(str, files))}. Give other text.")
    taken = evaluator.evaluate(texts, tasks, config.data_dir if config else None)
    show(taken)
    if config and (step := better_step(config)) and any(model.step == step for model in models):
        say(f"Step {step:,} is the best checkpoint. It was chosen on held-out text, which flatters its score a little.")
    if not (texts or tasks):
        say("There is no held-out text and no task, so nothing was scored.")
    elif lease:
        say(f"The scores are in {lease.folder / RESULTS}")
    return taken


def _fingerprint(config: RunConfig, checkpoint: Checkpoint) -> Fingerprint:
    settings = config.eval.model_dump(mode="json", exclude_defaults=True, exclude={"tasks", "batch_tokens"})
    catalog = read_catalog(config.data_dir / "shards")
    inputs = {"the checkpoint": checkpoint_id(checkpoint)}
    inputs |= {f"source {name}": source.digest for name, source in (catalog.sources if catalog else {}).items()}
    for number, path in enumerate(config.eval.tasks, start=1):
        inputs[f"task {number} ({path.name})"] = describe(path).checksum if path.is_file() else ""
    return Fingerprint({"eval": settings, "seed": config.seed}, inputs)
