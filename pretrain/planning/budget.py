"""Which size of model a sum of money trains best. Pure."""

import math
from dataclasses import dataclass

from mallam.config import RunConfig
from mallam.config.train import PRESETS, SIZE_KEYS
from mallam.errors import UserError

from .corpus import Corpus
from .estimate import make_plan

# The fit of Muennighoff et al., "Scaling Data-Constrained Language Models" (2023).
_FLOOR, _PARAMETER_TERM, _TOKEN_TERM, _EXPONENT = 1.869, 520.8, 1487.7, 0.3527
_WORTH_OF_REPEATS, _WORTH_OF_EXCESS_PARAMETERS = 15.39, 5.31
_PARAMETERS_A_TOKEN = (_PARAMETER_TERM / _TOKEN_TERM) ** (1 / _EXPONENT)
# That law never predicts overfitting, so it is not trusted with more repeats than this.
MOST_EPOCHS = 16
_NEGLIGIBLE_LOSS = 0.005


@dataclass(frozen=True)
class Option:
    model: str
    parameters: int
    steps: int
    tokens: int
    epochs: float | None
    hours: float
    cost: float
    predicted_loss: float | None
    """Good for ranking only. None if the model does not fit, or the money buys no step."""


def predicted_loss(parameters: int, tokens: float, corpus_tokens: float) -> float:
    """Repeated tokens count for less than new ones, and so do parameters beyond what the text can use."""
    unique = min(tokens, corpus_tokens or tokens)
    size = _worth(parameters, min(parameters, unique * _PARAMETERS_A_TOKEN), _WORTH_OF_EXCESS_PARAMETERS)
    data = _worth(tokens, unique, _WORTH_OF_REPEATS)
    return float(_FLOOR + _PARAMETER_TERM / size**_EXPONENT + _TOKEN_TERM / data**_EXPONENT)


def _worth(amount: float, fresh: float, most_copies: float) -> float:
    return fresh * (1 + most_copies * (1 - math.exp((1 - amount / fresh) / most_copies)))


def best_option(options: list[Option]) -> Option | None:
    """The smallest model that is about as good as any."""
    losses = {option: option.predicted_loss for option in options if option.predicted_loss is not None}
    good = [option for option, loss in losses.items() if loss <= min(losses.values()) + _NEGLIGIBLE_LOSS]
    return min(good, key=lambda option: option.parameters, default=None)


def compare_sizes(config: RunConfig, corpus: Corpus, budget: float) -> list[Option]:
    """Each preset, and the run's own model, trained until the budget or the text is spent; the smallest first."""
    if not config.train.price_per_gpu_hour:
        raise UserError("--budget needs a price: give --price, or set train.price_per_gpu_hour.")
    if not 0 < budget < math.inf:
        raise UserError(f"--budget is {budget:g}. Give a sum above 0.")
    blank = dict.fromkeys((*SIZE_KEYS, "init_from"))
    models = {name: config.model.model_copy(update=blank | {"preset": name}) for name in PRESETS}
    if config.model.init_from is None and config.model.sizes() not in PRESETS.values():
        models["this run's"] = config.model
    options = [
        _option(name, config.model_copy(update={"model": model}), corpus, budget) for name, model in models.items()
    ]
    return sorted(options, key=lambda option: option.parameters)


def _option(name: str, config: RunConfig, corpus: Corpus, budget: float) -> Option:
    plan = make_plan(config, corpus)
    step_cost, step_tokens = (plan.cost or 0) / plan.steps, plan.tokens // plan.steps
    unique, steps = sum(corpus.tokens.values()), int(budget / step_cost)
    if unique:
        steps = min(steps, math.ceil(MOST_EPOCHS * unique / step_tokens))
    tokens = steps * step_tokens
    return Option(
        model=name,
        parameters=plan.parameters,
        steps=steps,
        tokens=tokens,
        epochs=tokens / unique if unique else None,
        hours=plan.hours * steps / plan.steps,
        cost=steps * step_cost,
        predicted_loss=predicted_loss(plan.parameters, tokens, unique) if plan.fits and steps else None,
    )
