"""`mallam plan --budget`: what a sum buys with each size of model, trained from scratch or continued."""

import bisect
import math
from dataclasses import dataclass, replace

from mallam.config import RunConfig
from mallam.config.data import TokenizerConfig
from mallam.config.train import PRESETS, SIZE_KEYS, ModelConfig
from mallam.errors import UserError

from .estimate import MOST_FIXED_DECAY_EPOCHS, Corpus, make_plan, most_epochs

# The fit of Muennighoff et al., "Scaling Data-Constrained Language Models" (2023).
_FLOOR, _PARAMETER_TERM, _TOKEN_TERM, _EXPONENT = 1.869, 520.8, 1487.7, 0.3527
_WORTH_OF_REPEATS, _WORTH_OF_EXCESS_PARAMETERS = 15.39, 5.31
_PARAMETERS_A_TOKEN = (_PARAMETER_TERM / _TOKEN_TERM) ** (1 / _EXPONENT)
_NEGLIGIBLE_LOSS = 0.005
_USUAL_BASES = ("mallam-350m", "mallam-1.1b", "mallam-3b")
_MOST_BASE_TOKENS = 10**13


@dataclass(frozen=True)
class Option:
    """One model, trained until the budget or the text is spent."""

    model: str
    parameters: int
    steps: int
    tokens: int
    epochs: float | None
    hours: float
    cost: float
    fits: bool
    predicted_loss: float | None = None
    """Good for ranking only. None if the model does not fit, or the money buys no step."""


@dataclass(frozen=True)
class Comparison:
    sizes: list[Option]
    """From scratch, the smallest first."""
    continued: list[Option]
    """The run's base or, if it has none, open models of the usual sizes."""
    best: Option | None
    break_even_tokens: int | None
    """The least `plan.base_tokens` at which continuing is as good as training from scratch, if there is one."""


def compare_options(config: RunConfig, corpus: Corpus, budget: float) -> Comparison:
    if not config.train.price_per_gpu_hour:
        raise UserError("--budget needs a price: give --price, or set train.price_per_gpu_hour.")
    if not 0 < budget < math.inf:
        raise UserError(f"--budget is {budget:g}. Give a sum above 0.")
    blank = dict.fromkeys((*SIZE_KEYS, "init_from"))
    new = {name: config.model.model_copy(update=blank | {"preset": name}) for name in PRESETS}
    bases = {f"open {name.removeprefix('mallam-')}": new[name] for name in _USUAL_BASES}
    new_corpus = corpus
    if config.model.init_from:
        bases, new_corpus = {config.model.init_from.name: config.model}, _with_own_tokenizer(config, corpus)
    elif config.model.sizes() not in PRESETS.values():
        new["this run's"] = config.model
    unique = sum(new_corpus.unique_tokens.values())

    epochs = most_epochs(config.train.weight_decay)  # the law never predicts overfitting
    sizes = [_buy(name, config, model, new_corpus, budget, epochs) for name, model in new.items()]
    sizes = sorted((_scored(each, unique, 0) for each in sizes), key=lambda each: each.parameters)
    bought = [_buy(name, config, model, corpus, budget, MOST_FIXED_DECAY_EPOCHS) for name, model in bases.items()]

    def continued(base_tokens: int) -> list[Option]:
        return [_scored(each, unique, base_tokens) for each in bought]

    least = bisect.bisect(range(_MOST_BASE_TOKENS), False, key=lambda n: _lowest(continued(n)) <= _lowest(sizes))
    assumed = continued(config.plan.base_tokens)
    return Comparison(sizes, assumed, _best([*sizes, *assumed]), least if least < _MOST_BASE_TOKENS else None)


def _with_own_tokenizer(config: RunConfig, corpus: Corpus) -> Corpus:
    """A tokenizer learnt on the text needs fewer tokens for it than the base's may."""
    share = min(1, corpus.text_bytes / config.plan.bytes_per_token / max(1, sum(corpus.tokens.values())))
    unique = {name: round(share * count) for name, count in corpus.unique_tokens.items()}
    return replace(corpus, vocab_size=TokenizerConfig().vocab_size, unique_tokens=unique)


def _buy(name: str, config: RunConfig, model: ModelConfig, corpus: Corpus, budget: float, epochs: int) -> Option:
    plan = make_plan(config.model_copy(update={"model": model}), corpus)
    step_cost, step_tokens = (plan.cost or 0) / plan.steps, plan.tokens // plan.steps
    unique, steps = sum(corpus.unique_tokens.values()), int(budget / step_cost)
    if unique:
        steps = min(steps, math.ceil(epochs * unique / step_tokens))
    return Option(
        model=name,
        parameters=plan.parameters,
        steps=steps,
        tokens=steps * step_tokens,
        epochs=steps * step_tokens / unique if unique else None,
        hours=plan.hours * steps / plan.steps,
        cost=steps * step_cost,
        fits=plan.fits,
    )


def _scored(option: Option, unique: int, base_tokens: int) -> Option:
    """Counts the text in a new model's `unique` tokens, so that losses compare whatever the base's tokenizer."""
    if not (option.fits and option.steps):
        return option
    tokens = option.epochs * unique if option.epochs else option.tokens
    return replace(option, predicted_loss=predicted_loss(option.parameters, tokens, unique, base_tokens))


def predicted_loss(parameters: int, tokens: float, corpus_tokens: float, base_tokens: int = 0) -> float:
    """Predicts the final loss. Repeated tokens count for less, and so do parameters beyond what the text can use.

    A continued model counts as a new one that has first read `base_tokens` of other such text.
    """
    unique = min(tokens, corpus_tokens or tokens)
    used = min(parameters, (unique + base_tokens) * _PARAMETERS_A_TOKEN)
    size = _worth(parameters, used, _WORTH_OF_EXCESS_PARAMETERS)
    data = _worth(tokens, unique, _WORTH_OF_REPEATS) + base_tokens
    return float(_FLOOR + _PARAMETER_TERM / size**_EXPONENT + _TOKEN_TERM / data**_EXPONENT)


def _worth(amount: float, fresh: float, most_copies: float) -> float:
    return fresh * (1 + most_copies * (1 - math.exp((1 - amount / fresh) / most_copies)))


def _lowest(options: list[Option]) -> float:
    return min(option.predicted_loss or math.inf for option in options)


def _best(options: list[Option]) -> Option | None:
    """Picks the smallest model that is about as good as any."""
    good = [
        each for each in options if each.predicted_loss and each.predicted_loss <= _lowest(options) + _NEGLIGIBLE_LOSS
    ]
    return min(good, key=lambda option: option.parameters, default=None)
