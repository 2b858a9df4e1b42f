"""Log-likelihoods of token spans and of tasks' answers, in batches that share rows and need little padding."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from mallam.errors import RunError

from ..release.inference import ModelTokenizer, Tokens, sharing_cores
from .tasks import Prompt

# A batch is closed rather than padded by more than this share of its tokens.
MAX_PADDING = 0.05


@dataclass(frozen=True)
class Span:
    """Asks for the log-likelihood of `tokens[start:]` after `tokens[:start]`; `start` is at least 1."""

    tokens: Tokens
    start: int


def spans_of(model: ModelTokenizer, prompt: Prompt) -> list[Span]:
    """Prompt and answer are encoded as one text. A token that straddles the two counts with the answer."""
    if prompt.question.is_pair:
        return [Span((model.start_id, *ids), 1) for ids in model.encode(prompt.answers)]
    alone, *whole = (model.encode_prompt(prompt.text + answer) for answer in ("", *prompt.answers))
    shared = takewhile(lambda column: len(set(column)) == 1, zip(alone, *whole, strict=False))
    start = max(1, len(list(shared)))
    return [Span(tokens, start) for tokens in whole]


def likeliest(prompt: Prompt, totals: Sequence[float]) -> int:
    """Picks per byte, or the shortest answer would win. Minimal pairs are compared whole, as their authors do."""
    sizes = [1 if prompt.question.is_pair else len(answer.encode()) for answer in prompt.answers]
    scores = [total / size for total, size in zip(totals, sizes, strict=True)]
    return scores.index(max(scores))


def answer_bits(prompts: Sequence[Prompt], totals: Sequence[Sequence[float]]) -> float | None:
    """Bits per byte of the right answers, which move long before a small model's accuracy does."""
    nats = -sum(own[prompt.question.answer] for prompt, own in zip(prompts, totals, strict=True))
    size = sum(len(prompt.answers[prompt.question.answer].encode()) for prompt in prompts)
    return nats / size / math.log(2) if size else None


def log_likelihoods(
    model: Any, spans: Sequence[Span], batch_tokens: int | None = None, advance: Callable[[int], None] = lambda _: None
) -> list[float]:
    """One sum in nats for each span. `advance` is told how many spans each batch has finished."""
    # Spans that differ only in their last token, as the letters of a question do, share one row.
    by_row: dict[Tokens, list[Span]] = {}
    for span in spans:
        by_row.setdefault(span.tokens[:-1], []).append(span)
    planned = batches(list(by_row), batch_tokens or (1024 if model.device.type == "cpu" else 16384))
    sums: dict[Span, float] = {}
    with sharing_cores(model) as at_once, ThreadPoolExecutor(at_once) as pool:
        for finished in (pool.map if at_once > 1 else map)(partial(_one_pass, model, by_row), planned):
            sums.update(finished)
            advance(len(finished))
    if not all(map(math.isfinite, sums.values())):
        raise RunError("The model gives likelihoods that are not numbers, so it cannot be scored.")
    return [sums[span] for span in spans]


def batches(rows: Sequence[Tokens], batch_tokens: int) -> Iterator[list[Tokens]]:
    """Groups rows of similar length, longest first, so that a batch too big for memory fails at once."""
    batch: list[Tokens] = []
    filled = 0
    for row in sorted(rows, key=lambda row: (-len(row), row)):
        size = (len(batch) + 1) * len(batch[0] if batch else row)
        if batch and (size > batch_tokens or filled + len(row) < size * (1 - MAX_PADDING)):
            yield batch
            batch, filled = [], 0
        batch.append(row)
        filled += len(row)
    if batch:
        yield batch


@torch.inference_mode()
def _one_pass(model: Any, by_row: dict[Tokens, list[Span]], rows: list[Tokens]) -> list[tuple[Span, float]]:
    first = min(span.start for row in rows for span in by_row[row]) - 1
    logits = _logits_from(model, rows, first)
    return [(span, _span_sum(logits[at], first, span)) for at, row in enumerate(rows) for span in by_row[row]]


def _logits_from(model: Any, rows: list[Tokens], first: int) -> torch.Tensor:
    """Logits from position `first` on. Skipping the earlier ones saves a fifth of a small model's work."""
    width = len(rows[0])
    # Padding is on the right, where a causal model cannot see it: no mask is needed.
    ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=model.device)
    can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": width - first} if can_skip else {}
    logits: torch.Tensor = model(input_ids=ids, use_cache=False, **options).logits
    return logits[:, first - width :]


def _span_sum(logits: torch.Tensor, first: int, span: Span) -> float:
    predicting = logits[span.start - 1 - first : len(span.tokens) - 1 - first].float()
    targets = torch.tensor(span.tokens[span.start :], device=logits.device)
    losses = torch.nn.functional.cross_entropy(predicting, targets, reduction="none")
    return -float(losses.sum(dtype=torch.float64))
