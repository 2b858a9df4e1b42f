"""What a checkpoint means for the config that resumes it. Needs no torch.

A run keeps what its defaults and `auto`s came to, whatever a later release would choose. The user's own changes apply
from the next step and are logged, or are refused if the saved state cannot follow them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from mallam import runlog
from mallam.config import RunConfig
from mallam.config.train import TrainConfig
from mallam.errors import UserError

from .cap import ending_at
from .checkpoints import Checkpoint
from .engine.architecture import TRANSFORMERS_NAMES, global_rope
from .engine.recipe import Recipe
from .evaluation.best import Best
from .recovery.spikes import Guard

# The recipe: the `train` keys that decide what a run learns. Each has its default of the first release, whose
# checkpoints do not say which keys the user stated.
RECIPE: dict[str, Any] = {
    **dict.fromkeys(("optimizer", "lr", "schedule", "warmup_steps", "decay_steps"), "auto"),
    "steps": 1000,
    "global_batch": 32,
    "final_lr_ratio": 0.0,
    "embedding_warmup_steps": 0,
    "embedding_lr_ratio": 1.0,
    "weight_decay": 0.1,
    "betas": [0.9, 0.95],
    "eps": 1e-8,
    "muon_momentum": 0.95,
    "clip": 1.0,
    "z_loss": 0.0,
    "reduce_precision": "auto",
}
_SCHEDULE = ("schedule", "steps", "warmup_steps", "decay_steps", "final_lr_ratio")
_DECIDE_THE_END = {"train.max_hours", "train.max_cost", "train.price_per_gpu_hour", "train.steps"}
_LEAST_RAMP_STEPS = 10
_PLACES = ("train.shards", "train.shard_cache")  # paths differ from host to host, and change nothing
_REMEDY = "Set it back, or train in another run_dir."


class Ramp(NamedTuple):
    """A factor on the learning rate that rises in a line, from `factor` at `step` to 1 after `steps` more."""

    step: int = 0
    factor: float = 1.0
    steps: int = 1

    def factor_at(self, step: int) -> float:
        return 1 - (1 - self.factor) * max(0.0, 1 - (step - self.step) / self.steps)


@dataclass(frozen=True)
class State:
    """Where a run stands, apart from its tensors. The random state follows from the step."""

    step: int = 0
    position: int = 0
    """Samples trained so far."""
    total_tokens: int = 0
    guard: Guard = field(default_factory=Guard)
    ramp: Ramp = field(default_factory=Ramp)
    best: Best | None = None
    last_step: int | None = None
    """Where a cap makes the run end, if that is before `train.steps`."""

    def after(self, loss: float, grad_norm: float, tokens: int, train: TrainConfig) -> "State":
        step = self.step + 1
        new_mix = any(mix.from_step == step for mix in train.mix)  # its loss has another level
        guard = (Guard() if new_mix else self.guard).after(loss, grad_norm, train.spikes)
        position, total_tokens = self.position + train.global_batch, self.total_tokens + tokens
        return replace(self, step=step, position=position, total_tokens=total_tokens, guard=guard)

    @staticmethod
    def of(manifest: Mapping[str, Any]) -> "State":
        guard, ramp = Guard.from_json(manifest["guard"]), Ramp(*manifest.get("ramp", ()))
        best = Best(**manifest["best"]) if manifest.get("best") else None
        last_step = manifest.get("last_step")
        return State(manifest["step"], manifest["position"], manifest["total_tokens"], guard, ramp, best, last_step)


def config_record(config: RunConfig, sources: Sequence[str], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint's manifest holds of the config: its settings, the keys that the user stated, and the recipe."""
    return {"settings": _settings(config) | {"sources": sorted(sources)}, "stated": _stated(config), "recipe": recipe}


def recipe_values(train: TrainConfig, recipe: Recipe) -> dict[str, Any]:
    """What each key of the recipe came to."""
    return {key: value for key, value in (train.model_dump(mode="json") | asdict(recipe)).items() if key in RECIPE}


class Resume:
    """A config beside the checkpoint that it goes on from."""

    def __init__(self, config: RunConfig, checkpoint: Checkpoint) -> None:
        self._config, self._manifest = config, checkpoint.manifest
        first_defaults = {f"train.{key}": default for key, default in RECIPE.items()}
        saved, now = first_defaults | self._manifest["settings"], _settings(config)
        unstated = {key for key, default in first_defaults.items() if saved[key] == default}
        self._stated = {*self._manifest.get("stated", saved.keys() - unstated), *(stated := _stated(config))}
        self._recipe = RECIPE | (self._manifest.get("recipe") or _logged_recipe(config, checkpoint))
        # A value that the user states is compared with what the run has used. A new model's weight decay can be auto
        # throughout, so there auto is a value too.
        values = {key for key, value in stated.items() if value != "auto"}
        values |= set() if config.model.init_from else stated.keys() & {"train.weight_decay"}
        saved = saved | {f"train.{key}": value for key, value in self._recipe.items() if f"train.{key}" in values}
        self.changes = {k: [saved[k], now[k]] for k in now if k in saved and k in self._stated and saved[k] != now[k]}
        """The user's own changes, by dotted key: [old, new]."""

    @property
    def cap_changed(self) -> bool:
        """Whether the end that a cap gave the run must be worked out again."""
        return bool(self.changes.keys() & _DECIDE_THE_END) or self._manifest["reason"] == "fork"

    def last_step(self) -> int:
        """Where the run is finished: at `train.steps`, or where its rate has decayed under an unchanged cap."""
        steps, capped = self.kept_config().train.steps, State.of(self._manifest).last_step
        return steps if capped is None or self.cap_changed else min(steps, capped)

    def saved_settings(self) -> dict[str, Any]:
        """What the checkpoint was trained with, by dotted key, with the values that its `auto`s came to."""
        return dict(self._manifest["settings"]) | {f"train.{key}": value for key, value in self._recipe.items()}

    def kept_config(self) -> RunConfig:
        """The config with the checkpoint's recipe and model, wherever the user has changed nothing."""
        free = {*self.changes, *(["train.decay_steps"] if "train.steps" in self.changes else [])}
        recipe = {k: tuple(v) if k == "betas" else v for k, v in self._recipe.items() if f"train.{k}" not in free}
        train, model = self._config.train.model_copy(update=recipe), self._config.model
        return self._config.model_copy(update={"train": train, "model": model.model_copy(update=self._kept_model())})

    def release_differences(self, new_recipe: Mapping[str, Any], new_model: Mapping[str, Any]) -> str | None:
        """Says what a new run would do differently, given the recipe and the config.json that it would have."""
        kept, new = self.kept_config().train.model_dump(mode="json"), _model_keys(new_model)
        pairs = {f"train.{key}": (kept[key], value) for key, value in new_recipe.items() if kept[key] != "auto"}
        pairs |= {f"model.{key}": (value, new[key]) for key, value in self._kept_model().items()}
        if not (found := [f"{key} {old} (not {new})" for key, (old, new) in pairs.items() if old != new]):
            return None
        return f"A new run would have other defaults. This one keeps {', '.join(found)}, unless you set them."

    def recipe_changes(self) -> list[str]:
        """The user's changes to what the run learns, apart from its length, each as a phrase."""
        keys = {f"train.{key}" for key in (*RECIPE, "mix") if key != "steps"}
        return [f"{key} was {old} and is now {new}" for key, (old, new) in self.changes.items() if key in keys]

    def state(self, recipe: Recipe, sources: Sequence[str]) -> tuple[State, dict[str, list[Any]]]:
        """The state to go on from under this recipe, and the changes to log."""
        state, before = State.of(self._manifest), self._manifest["settings"]["sources"]
        changes = self.changes | ({"sources": [before, sorted(sources)]} if before != sorted(sources) else {})
        guard = Guard() if moves_the_loss(changes) else state.guard
        old = replace(recipe, **{key: self._recipe[key] for key in _SCHEDULE if self._recipe[key] != "auto"})
        ramp = ramp_between(ending_at(old, state.last_step), ending_at(recipe, state.last_step), state)
        return replace(state, guard=guard, ramp=ramp), changes

    def refuse_another_model(self, model_config: Mapping[str, Any], tokenizer: str, context: int) -> None:
        step = self._manifest["step"]
        if self._manifest["tokenizer"] != tokenizer:
            raise UserError(
                f"The tokenizer is not the one that the checkpoint of step {step} was trained with. "
                "Put that one back, or train in another run_dir."
            )
        saved = self._manifest["model_config"]
        pairs = {"pack.context": (self._manifest["context"], context)}
        pairs |= {"tokenizer.vocab_size": (saved["vocab_size"], model_config["vocab_size"])}
        pairs |= {"its rope_type": (global_rope(saved)["rope_type"], global_rope(model_config)["rope_type"])}
        pairs |= {f"model.{key}": (old, _model_keys(model_config)[key]) for key, old in _model_keys(saved).items()}
        if found := [f"{key} was {old} and is now {new}" for key, (old, new) in pairs.items() if old != new]:
            raise UserError(
                f"The model cannot change after its checkpoint of step {step}: {'; '.join(found)}. {_REMEDY}"
            )

    def refuse_another_optimizer(self, optimizer: str) -> None:
        if self._manifest["optimizer"] != optimizer:
            raise UserError(
                f"train.optimizer was {self._manifest['optimizer']} at step {self._manifest['step']} and is now "
                f"{optimizer}, which cannot use the saved state. {_REMEDY}"
            )

    def _kept_model(self) -> dict[str, Any]:
        """The saved value of each `model` key that the user states neither then nor now."""
        model, saved = self._config.model, _model_keys(self._manifest["model_config"])
        same_preset = self._manifest.get("stated", {}).get("model.preset") == model.preset
        keys = () if model.init_from else saved.keys() - (() if same_preset else TRANSFORMERS_NAMES)
        return {key: saved[key] for key in sorted(keys) if f"model.{key}" not in self._stated}


def ramp_between(old: Recipe, new: Recipe, state: State) -> Ramp:
    """Warms the rate up again where the new schedule lies above the old, as when a run is lengthened in its decay."""
    before, after = old.learning_rate(state.step), new.learning_rate(state.step)
    if before >= after or state.step < new.warmup_steps:
        return state.ramp
    return Ramp(state.step, before * state.ramp.factor_at(state.step) / after, max(new.warmup_steps, _LEAST_RAMP_STEPS))


def moves_the_loss(changes: Mapping[str, Any]) -> bool:
    """Whether the spike guard must learn anew what is normal.

    Extending a run that had decayed its rate raises the loss, rightly. A new `train.lr` stays under guard.
    """
    extended = changes.keys() & {"train.steps", "train.schedule", "train.decay_steps"} and "train.lr" not in changes
    return bool(extended or changes.keys() & {"train.mix", "train.global_batch", "sources"})


def _logged_recipe(config: RunConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    """The recipe of a checkpoint of the first release, which recorded the `auto`s only in its attempt's start event."""
    starts = (event for event in runlog.read_events(config.run_dir) if event["event"] == "start")
    logged: dict[str, Any] = next((event["settings"] for event in starts if event["attempt"] == checkpoint.attempt), {})
    manifest = checkpoint.manifest
    saved = {key: manifest["settings"].get(f"train.{key}", default) for key, default in RECIPE.items()}
    known = logged | {"optimizer": manifest["optimizer"]}
    if manifest["precision"] == "bf16":  # that release summed gradients in the type of the passes
        known["reduce_precision"] = "bf16"
    return {key: known.get(key, value) if value == "auto" else value for key, value in saved.items()}


def _model_keys(model_config: Mapping[str, Any]) -> dict[str, Any]:
    """The `model` keys that a config.json stands for."""
    names = TRANSFORMERS_NAMES | {"tie_embeddings": "tie_word_embeddings", "norm_eps": "rms_norm_eps"}
    values = {ours: model_config.get(theirs) for ours, theirs in names.items()}
    return values | {
        "rope_theta": global_rope(model_config)["rope_theta"],
        "sliding_window": model_config.get("sliding_window"),
    }


def _settings(config: RunConfig) -> dict[str, Any]:
    sections = config.model_dump(mode="json", include={"train", "checkpoint", "wandb"})
    return {key: value for key, value in flattened(sections).items() if key not in _PLACES}


def _stated(config: RunConfig) -> dict[str, Any]:
    sections = config.model_dump(mode="json", include={"model", "train", "checkpoint", "wandb"}, exclude_unset=True)
    return {key: value for key, value in flattened(sections).items() if key not in (*_PLACES, "model.init_from")}


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
