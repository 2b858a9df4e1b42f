"""Proof that stock transformers reads an exported folder as the checkpoint it was made from."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mallam.errors import RunError
from mallam.shards import Encoder

from ..checkpoints import Reader
from .loading import quiet_transformers

_PROBE = "Selamat pagi!\n\tسلامت ڤاݢي காலை 早上好 def f(x): return 1234"
_PROBE_TOKENS = 8


class NotVerified(RunError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"The exported model failed its check, so it was not kept: {problem}.")


def verify(folder: Path, reader: Reader, tokenizer_dir: Path) -> None:
    """Loaded in their stored type, the weights are mapped from their files and need not fit in memory."""
    quiet_transformers()
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", output_loading_info=True)
    for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if report[kind]:
            raise NotVerified(f"transformers reports {kind.replace('_', ' ')}, such as {min(report[kind])}")
    _compare_weights(model, reader)
    ids = AutoTokenizer.from_pretrained(folder)(_PROBE, add_special_tokens=False)["input_ids"]
    if ids != Encoder(tokenizer_dir).encode([_PROBE])[0]:
        raise NotVerified("AutoTokenizer gives other ids than the run's tokenizer")
    with torch.inference_mode():
        if not model(input_ids=torch.tensor([ids[:_PROBE_TOKENS]]), use_cache=False).logits.isfinite().all():
            raise NotVerified("its logits are not finite")


def _compare_weights(model: Any, reader: Reader) -> None:
    for name in reader.checkpoint.weights:
        loaded = model.get_parameter(name)
        if not torch.equal(loaded, reader.tensor(name).to(loaded.dtype)):
            raise NotVerified(f"{name} is not the checkpoint's, or holds values that are not numbers")
