"""A model and its tokenizer in memory, from a checkpoint, a folder or the Hugging Face Hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.initialization import no_init_weights

from mallam.errors import UserError

from ..checkpoints import Checkpoint, Reader
from .weights import DTYPES

# For a model that states no limit of its own.
_USUAL_CONTEXT = 4096
_NO_LIMIT = 10**9
_NARROW, _MOST_PASSES = 256, 4


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    tokenizer: Any
    context: int
    """The longest sequence that the model was trained on."""

    @property
    def start_id(self) -> int:
        """The token that stands before a document."""
        ids = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, 0)
        return int(next(id for id in ids if id is not None))

    @property
    def pad_id(self) -> int:
        return self.start_id if self.tokenizer.pad_token_id is None else int(self.tokenizer.pad_token_id)

    def encode(self, texts: Sequence[str], as_start: bool = True) -> list[tuple[int, ...]]:
        """A literal `<s>` stays text. `as_start` adds what the tokenizer puts before a text."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        opening = self._opening() if as_start else ()
        return [(*opening, *ids) for ids in self.tokenizer(list(texts), **options)["input_ids"]]

    def _opening(self) -> tuple[int, ...]:
        """Only what goes before: an end token after a prompt would tell the model that the text is over."""
        marked, (plain,) = self.tokenizer("a")["input_ids"], self.encode(["a"], as_start=False)
        return tuple(marked[: marked.index(plain[0])])


def quiet_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def dtype_for(precision: str) -> torch.dtype:
    fast_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported()
    return DTYPES.get(precision, torch.bfloat16 if fast_bf16 else torch.float32)


@contextmanager
def sharing_cores(model: Any) -> Iterator[int]:
    """How many passes to run at once. A narrow model's operations are too brief to divide among threads:
    on a busy machine their waiting for each other makes it many times slower. So each pass gets one."""
    threads = torch.get_num_threads()
    is_narrow = model.device.type == "cpu" and model.get_input_embeddings().weight.shape[1] <= _NARROW
    torch.set_num_threads(1 if is_narrow else threads)
    try:
        yield min(threads, _MOST_PASSES) if is_narrow else 1
    finally:
        torch.set_num_threads(threads)


def load_pretrained(place: str, precision: str = "auto") -> LoadedModel:
    """Code that comes with a model is never run."""
    quiet_transformers()
    try:
        tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        model, report = AutoModelForCausalLM.from_pretrained(
            place, dtype=dtype_for(precision), trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # transformers, the Hub's client and safetensors share no base class
        cause = str(error).strip().partition("\n")[0][:300]
        raise UserError(f"Cannot load {place} as a causal language model: {cause}") from error
    if report["missing_keys"]:
        raise UserError(f"{place} lacks weights, such as {min(report['missing_keys'])}. Copy it again.")
    loaded = LoadedModel(model.to(device()).eval(), tokenizer, _context_of(model.config, tokenizer))
    if not loaded.encode(["a"], as_start=False)[0]:
        raise UserError(f"{place} has no tokenizer. Put the model's tokenizer files in it.")
    return loaded


def load_checkpoint(checkpoint: Checkpoint, tokenizer_dir: Path, precision: str = "auto") -> LoadedModel:
    quiet_transformers()
    config = AutoConfig.for_model(**checkpoint.model_config)
    with no_init_weights(), device():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype_for(precision))
    model.tie_weights()
    reader = Reader(checkpoint)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(reader.tensor(name))
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_dir)
    return LoadedModel(model.eval(), tokenizer, checkpoint.manifest["context"])


def _context_of(config: Any, tokenizer: Any) -> int:
    limits = (getattr(config.get_text_config(), "max_position_embeddings", None), tokenizer.model_max_length)
    return int(min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=_USUAL_CONTEXT))
