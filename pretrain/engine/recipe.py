"""The recipe with every `auto` decided, and the learning rate and weight decay as pure functions of the step."""

import math
from dataclasses import dataclass
from typing import Literal

from mallam.config.train import RecipeConfig

from .architecture import Shape

MUON_BELOW = 1_000_000_000
DECAY_SHARE = 0.4
USUAL_WEIGHT_DECAY = 0.1
_EMBEDDING_LR_RATIO = 4.0
# Checkpoints record `weight_decay: auto` by that name, so a rule with other constants needs another name.
_DECAY_A_REPEAT, _MOST_REPEATS, _LEAST_MEMORY_EPOCHS = 0.12, 15, 0.25
_SHORT_EPOCH_STEPS, _SHORTEST_EPOCH_STEPS = 30, 5


@dataclass(frozen=True)
class Recipe:
    optimizer: str
    lr: float
    schedule: str
    steps: int
    warmup_steps: int
    decay_steps: int
    final_lr_ratio: float
    weight_decay: float | Literal["auto"] = USUAL_WEIGHT_DECAY
    embedding_lr_ratio: float = 1.0

    def learning_rate(self, step: int) -> float:
        """The rate of the given update; the first is step 1."""
        if self.schedule == "warmup_decay":
            return self.lr * self._warmup_decay(step)
        warmup = min(1.0, step / max(1, self.warmup_steps))
        left = self._cosine(step) if self.schedule == "cosine" else self._late_line(step)
        return self.lr * warmup * (self.final_lr_ratio + (1 - self.final_lr_ratio) * left)

    def weight_decay_at(self, epochs: float, unique_tokens: float, step_tokens: int, parameters: int) -> float:
        """The weight decay of a run that has so far read `unique_tokens`, `epochs` times on average.

        Memorising grows with each repeat and with the parameters for each token, so auto does too. The weights forget
        an update in 1 / (rate x decay) steps, and auto stops rising before they would forget faster than they learn.
        """
        if self.weight_decay != "auto":
            return self.weight_decay
        epoch_steps = unique_tokens / step_tokens
        # Where an epoch is only a few steps, each step holds much of the text, and must decay more.
        shortness = _SHORT_EPOCH_STEPS / min(max(epoch_steps, _SHORTEST_EPOCH_STEPS), _SHORT_EPOCH_STEPS)
        rise = _DECAY_A_REPEAT * min(epochs - 1, _MOST_REPEATS) * math.sqrt(shortness * parameters / unique_tokens)
        least_memory = max(_SHORT_EPOCH_STEPS / shortness, _LEAST_MEMORY_EPOCHS * epoch_steps)
        return max(USUAL_WEIGHT_DECAY, min(USUAL_WEIGHT_DECAY + rise, 1 / (self.lr * least_memory)))

    def _late_line(self, step: int) -> float:
        return min(1.0, max(0, self.steps + 1 - step) / (self.decay_steps + 1))

    def _cosine(self, step: int) -> float:
        progress = (step - self.warmup_steps) / max(1, self.steps + 1 - self.warmup_steps)
        return (1 + math.cos(math.pi * min(1.0, max(0.0, progress)))) / 2

    def _warmup_decay(self, step: int) -> float:
        # DeepSpeed counts from -1 and moves on after an update, so its first two updates have rate 0.
        iteration, warmup = step - 2, max(2, self.warmup_steps)
        if iteration < warmup:
            return math.log(max(1, iteration + 1)) / math.log(warmup)
        return max(0.0, (self.steps - iteration) / max(1, self.steps - warmup))


def choose_recipe(train: RecipeConfig, steps: int, shape: Shape, *, continued: bool) -> Recipe:
    """Only `decay_steps` depends on `steps`, so that a wsd run can be lengthened without changing its past."""
    optimizer = train.optimizer
    if optimizer == "auto":
        optimizer = "muon" if shape.parameters < MUON_BELOW and not continued else "adamw"
    warmup = 10 if continued else min(2000, max(10, shape.parameters // 500_000))
    embedding_ratio = _EMBEDDING_LR_RATIO if optimizer == "muon" and not (continued or shape.tied) else 1.0
    return Recipe(
        optimizer=optimizer,
        lr=_usual_rate(optimizer, shape, continued) if train.lr == "auto" else train.lr,
        schedule="wsd" if train.schedule == "auto" else train.schedule,
        steps=steps,
        warmup_steps=warmup if train.warmup_steps == "auto" else train.warmup_steps,
        decay_steps=round(DECAY_SHARE * steps) if train.decay_steps == "auto" else train.decay_steps,
        final_lr_ratio=train.final_lr_ratio,
        # Decay pulls weights towards zero, which would erase what a base model knows.
        weight_decay=USUAL_WEIGHT_DECAY if continued and train.weight_decay == "auto" else train.weight_decay,
        embedding_lr_ratio=embedding_ratio if train.embedding_lr_ratio == "auto" else train.embedding_lr_ratio,
    )


def _usual_rate(optimizer: str, shape: Shape, continued: bool) -> float:
    """Wider models take lower rates, and trained weights a tenth of what new ones take."""
    width = max(128, shape.hidden_size)
    rate = (1.2 if optimizer == "muon" else 0.6) / width
    return float(f"{rate / 10 if continued else rate:.2g}")
