import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mallam.errors import RunError
from mallam.pretrain.evaluation.evaluator import cut_windows
from mallam.pretrain.evaluation.likelihood import Span, batches, log_likelihoods

SHAPES = {
    "mistral": {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1},
    "gpt2": {"n_embd": 16, "n_head": 2},
    "bloom": {"hidden_size": 16, "n_head": 2},
}


def model_of(kind):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=50, num_hidden_layers=1, initializer_range=0.5, **SHAPES[kind])
    return AutoModelForCausalLM.from_config(config).eval()


def one_at_a_time(model, span):
    log_probabilities = model(torch.tensor([span.tokens])).logits[0].log_softmax(-1)
    return sum(log_probabilities[at - 1, span.tokens[at]].item() for at in range(span.start, len(span.tokens)))


@pytest.mark.parametrize("kind", SHAPES)
def test_batching_and_shared_rows_change_no_likelihood(kind):
    model, draw, spans = model_of(kind), random.Random(0), []
    for _ in range(12):
        prompt = tuple(draw.choices(range(50), k=draw.randint(25, 30)))
        endings = [(7,), (8,), (8,), tuple(draw.choices(range(50), k=3))]
        spans += [Span(prompt + ending, len(prompt)) for ending in endings] + [Span(prompt, 1)]
    expected = [one_at_a_time(model, span) for span in spans]
    for batch_tokens, threads in [(1000, 1), (1, 2), (100, 2)]:
        torch.set_num_threads(threads)
        assert log_likelihoods(model, spans, batch_tokens) == pytest.approx(expected, abs=1e-3)
        assert torch.get_num_threads() == threads


def test_the_letters_of_a_question_cost_one_row():
    model, shapes = model_of("mistral"), []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: shapes.append(tuple(ids[0].shape)))
    log_likelihoods(model, [Span((1, 2, 3, letter), 3) for letter in range(4)])
    assert shapes == [(1, 3)]


def test_a_model_that_gives_nan_is_not_scored():
    model = model_of("mistral")
    model.lm_head.weight.data[0] = float("nan")
    with pytest.raises(RunError, match="not numbers"):
        log_likelihoods(model, [Span((1, 2), 1)])


def test_batches_keep_every_row_within_the_budget():
    rows = [(length,) * length for length in range(1, 90)]
    made = list(batches(rows, 256))
    assert sorted(row for batch in made for row in batch) == rows
    assert all(len(batch) * len(batch[0]) <= 256 for batch in made)
    assert len(made) < len(rows)


@pytest.mark.parametrize("length", [4, 7, 30, 500])
@pytest.mark.parametrize("text", ["Ibu saya  membeli\nsayur di pasar. " * 9, "早上好世界" * 30, "a", " " * 40])
def test_windows_hold_all_the_text_once_and_fit(text, length):
    made = list(cut_windows(text, lambda window: len("".join(window).encode()) / length, 8 * length))
    assert "".join(window.text for window in made) == text
    assert all(len("".join(window).encode()) <= length for window in made)
    assert len(made) <= 3 * len(text.encode()) / length + 1
