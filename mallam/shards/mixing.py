"""Turns the `train.mix` settings into a data order. Checking them loads no NumPy."""

import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from ..config.train import MixConfig, MixPhase
from ..console import human_bytes
from ..errors import UserError, nearest_hint
from .catalog import source_of

if TYPE_CHECKING:
    from .order import DataOrder
    from .reader import Shards


def data_order(
    shards: "Shards",
    settings: MixConfig | Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    global_batch: int = 1,
) -> "DataOrder":
    """Builds the data order. `settings` are the `train` section, or its keys `mix` and `shuffle_window`.

    Step s, counted from 1, is taken to read the samples from (s - 1) * global_batch on.
    """
    from .order import DataOrder, Phase

    settings = settings if isinstance(settings, MixConfig) else MixConfig(**settings or {})
    check_mix(settings.mix, shards.sources)
    sizes = {name: len(source.train) for name, source in shards.sources.items()}
    mixes = {1: MixPhase()} | {mix.from_step: mix for mix in settings.mix}
    phases = [Phase((step - 1) * global_batch, whole_weights(mix, sizes)) for step, mix in mixes.items()]
    for phase in phases:
        _check_cache(shards, phase.weights, settings.shuffle_window)
    used = {name: source for name, source in shards.sources.items() if sizes[name]}
    shard_sizes = {name: source.train.shard_sizes for name, source in used.items()}
    digests = {name: source.summary.digest for name, source in used.items()}
    return DataOrder(shard_sizes, phases, seed, settings.shuffle_window, digests)


def text_read(shards: "Shards", order: "DataOrder", samples: int) -> tuple[float, float]:
    """Returns the mean epochs of the text in the first `samples` samples, and its unique tokens, with padding.

    The copies that `pack.repeat_quality` wrote are repeats. A source that has since been removed counts as read once.
    """
    unique = 0.0
    for name, drawn in order.drawn(samples).items():
        source = shards.sources.get(name)
        copies = source.summary.repeated_tokens / max(1, source.summary.train.tokens) if source else 0
        unique += min(drawn, len(source.train) * (1 - copies)) if source else drawn
    return samples / unique, unique * shards.context


def check_mix(mixes: Sequence[MixPhase], sources: Collection[str]) -> None:
    for mix in mixes:
        for name in mix.weights or mix.epochs or ():
            if name not in sources:
                raise UserError(f"train.mix names '{name}', which is not a source. {nearest_hint(name, sources)}")


def whole_weights(mix: MixPhase, sizes: Mapping[str, int]) -> dict[str, int]:
    """Whole numbers in the asked proportions. By epochs, they are the samples of one pass over the mix."""
    if mix.weights is None:
        epochs = {name: Fraction(str((mix.epochs or {}).get(source_of(name, sizes), 1))) for name in sizes}
        weights = {name: math.ceil(size * epochs[name]) for name, size in sizes.items()}
    else:
        shares = {
            name: Fraction(str(weight)) * share
            for source, weight in mix.weights.items()
            for name, share in _shares_by_size(source, sizes).items()
        }
        scale = math.lcm(*(share.denominator for share in shares.values()))
        weights = {name: int(share * scale) for name, share in shares.items()}
    for name, weight in weights.items():
        if weight and not sizes[name]:
            raise UserError(f"train.mix gives weight to '{name}', which has no samples. Leave it out of the mix.")
    if not any(weights.values()):
        raise UserError("There are no samples to train on. `mallam status` shows where the documents went.")
    return {name: weight for name, weight in sorted(weights.items()) if weight}


def _shares_by_size(source: str, sizes: Mapping[str, int]) -> dict[str, Fraction]:
    """Divides a source's weight between its first shards and its additions."""
    own = {name: size for name, size in sizes.items() if size and source_of(name, sizes) == source}
    total, steps = sum(own.values()), 100_000  # a common denominator keeps the whole weights small
    shares = {name: Fraction(max(round(steps * size / total), 1), steps) for name, size in own.items()}
    return shares or {source: Fraction(1)}


def _check_cache(shards: "Shards", names: Collection[str], window: int | None) -> None:
    """Refuses a cache smaller than the shuffle window, which would fetch a whole shard for each sample."""
    needed, limit = 0, 0
    for name in names:
        files = shards.sources[name].train.files
        if files[0].cache_key:
            needed += sum(sorted((file.entry["raw_data"]["bytes"] for file in files), reverse=True)[:window])
            limit = files[0].cache.limit
    if needed > limit:
        raise UserError(
            f"The shuffle needs {human_bytes(needed)} of shards at once, and train.shard_cache_limit is "
            f"{human_bytes(limit)}. Raise that limit, or set {'a smaller ' * bool(window)}train.shuffle_window."
        )
