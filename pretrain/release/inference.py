"""Loads a model with transformers, and generates text with it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TextStreamer
from transformers.initialization import no_init_weights

from mallam.console import warn, without_surrogates
from mallam.errors import UserError
from mallam.shards import Encoder

from ..checkpoints import Checkpoint, Reader
from .models import ModelRef, find_model, read_export, refuse_damaged

Tokens = tuple[int, ...]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_DEFAULT_CONTEXT = 4096  # of a model that states no limit
_NO_LIMIT = 10**9
_NARROW_WIDTH, _MOST_PASSES = 256, 4


class ModelTokenizer:
    """A model's tokenizer, from its folder or Hub name. Its own code is never run."""

    def __init__(self, place: str) -> None:
        quiet_transformers()
        self.tokenizer: Any = AutoTokenizer.from_pretrained(place, trust_remote_code=False)

    @property
    def start_id(self) -> int:
        """The token that stands before a document."""
        ids = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, 0)
        return int(next(id for id in ids if id is not None))

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Each text's own tokens. A literal `<s>` stays text."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return [tuple(ids) for ids in self.tokenizer(list(texts), **options)["input_ids"]] if texts else []

    def encode_prompt(self, text: str) -> Tokens:
        """With what the tokenizer puts before a text, but no end token after it."""
        return self._opening + self.encode([text])[0] or (self.start_id,)

    @cached_property
    def _opening(self) -> Tokens:
        marked = self.tokenizer("a")["input_ids"]
        return tuple(marked[: marked.index(self.encode(["a"])[0][0])])


class LanguageModel(ModelTokenizer):
    """A model's tokenizer and context, and its weights from when they are first used. Its own code is never run."""

    def __init__(self, ref: ModelRef, precision: str = "auto") -> None:
        fast_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported()
        self.ref, self.dtype = ref, DTYPES.get(precision, torch.bfloat16 if fast_bf16 else torch.float32)
        with self._loading():
            super().__init__(ref.tokenizer)
            self.context = self._trained_context()
        if not self.encode(["a"])[0]:
            raise UserError(f"{ref.tokenizer} has no tokenizer. Put the model's tokenizer files in it.")
        if isinstance(ref.weights, str) and ref.digest:
            refuse_damaged(Path(ref.weights))

    @cached_property
    def network(self) -> Any:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if isinstance(self.ref.weights, Checkpoint):
            return self._from_checkpoint(self.ref.weights, device).eval()
        with self._loading():
            network, report = AutoModelForCausalLM.from_pretrained(
                self.ref.weights, dtype=self.dtype, trust_remote_code=False, output_loading_info=True
            )
        if report["missing_keys"]:
            raise UserError(f"{self.ref.weights} lacks weights, such as {min(report['missing_keys'])}. Copy it again.")
        return network.to(device).eval()

    def unload(self) -> None:
        self.__dict__.pop("network", None)

    @torch.inference_mode()
    def sample(self, prompt: Sequence[int], seed: int, **options: Any) -> list[str]:
        """The continuations that transformers' `generate` gives with these options."""
        ids = torch.tensor([list(prompt)], device=self.network.device)
        pad_id = self.start_id if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id
        with torch.random.fork_rng(), sharing_cores(self.network):
            torch.manual_seed(seed)
            output = self.network.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=pad_id, **options)
        return list(self.tokenizer.batch_decode(output[:, len(prompt) :], skip_special_tokens=True))

    def _trained_context(self) -> int:
        if isinstance(self.ref.weights, Checkpoint):
            return int(self.ref.weights.manifest["context"])
        config = AutoConfig.from_pretrained(self.ref.weights, trust_remote_code=False).get_text_config()
        limits = (getattr(config, "max_position_embeddings", None), self.tokenizer.model_max_length)
        return int(min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=_DEFAULT_CONTEXT))

    def _from_checkpoint(self, checkpoint: Checkpoint, device: torch.device) -> Any:
        with no_init_weights(), device:
            network = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**checkpoint.model_config), dtype=self.dtype
            )
        network.tie_weights()
        reader = Reader(checkpoint)
        for name, parameter in network.named_parameters():
            parameter.data.copy_(reader.tensor(name))
        return network

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers, the Hub's client and safetensors share no base class
            cause = str(error).strip().partition("\n")[0][:300]
            raise UserError(f"Cannot load {self.ref.name} as a causal language model: {cause}") from error


def quiet_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@contextmanager
def sharing_cores(network: Any) -> Iterator[int]:
    """Yields how many forward passes to run at once.

    A narrow model's operations are too brief to divide among threads: on a busy machine their waiting for each
    other makes it many times slower. So each of its passes gets one thread.
    """
    threads = torch.get_num_threads()
    is_narrow = network.device.type == "cpu" and network.get_input_embeddings().weight.shape[1] <= _NARROW_WIDTH
    torch.set_num_threads(1 if is_narrow else threads)
    try:
        yield min(threads, _MOST_PASSES) if is_narrow else 1
    finally:
        torch.set_num_threads(threads)


def generate(
    model: str | Path,
    prompt: str,
    *,
    chat: bool = False,
    max_tokens: int = 128,
    temperature: float = 0.7,
    top_p: float = 0.95,
    seed: int = 0,
) -> str:
    """Returns the text that follows the prompt or, with `chat`, the answer to it."""
    generator = Generator(LanguageModel(find_model(model, chat=chat)), max_tokens, temperature, top_p, seed)
    return Conversation(generator).answer(prompt) if chat else generator.complete(generator.encode(prompt))


@dataclass(frozen=True)
class Generator:
    model: LanguageModel
    max_tokens: int
    temperature: float
    top_p: float
    seed: int
    show: Callable[[str], None] | None = None
    """Is given the new text piece by piece, as it comes."""

    def encode(self, prompt: str) -> Tokens:
        return self.model.encode_prompt(without_surrogates(prompt))

    def complete(self, ids: Sequence[int]) -> str:
        context = self.model.context
        if len(ids) >= context:
            raise UserError(f"The prompt has {len(ids):,} tokens, and the model's context is {context:,}. Shorten it.")
        options: dict[str, Any] = {"max_new_tokens": min(self.max_tokens, context - len(ids)), "do_sample": False}
        if self.temperature:
            options |= {"do_sample": True, "temperature": self.temperature, "top_p": self.top_p}
        if show := self.show:
            options["streamer"] = TextStreamer(self.model.tokenizer, skip_prompt=True, skip_special_tokens=True)
            options["streamer"].on_finalized_text = lambda text, stream_end=False: show(text)
        return self.model.sample(ids, self.seed, **options)[0]


class Conversation:
    """A chat that drops its oldest exchanges when it outgrows the context."""

    def __init__(self, generator: Generator, system: str | None = None) -> None:
        self._generator, self._model = generator, generator.model
        folder = Path(self._model.ref.tokenizer)
        if not self._model.tokenizer.chat_template:
            raise UserError(f"{folder} has no chat template. Leave out --chat.")
        if (manifest := read_export(folder)) and not manifest.details["tuned"]:
            warn(f"{folder} was not tuned on chats, so expect no answers. `mallam finetune` tunes it.")
        # Our own models get a chat encoded as in tuning, where a special token's spelling in a message stays text.
        self._encoder = Encoder(folder) if manifest else None
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def answer(self, message: str) -> str:
        self._turns.append({"role": "user", "content": without_surrogates(message)})
        room = self._model.context - min(self._generator.max_tokens, self._model.context // 4)
        while len(ids := self._ids()) > room and len(self._turns) > 1:
            del self._turns[:2]
            warn("The chat has outgrown the model's context, so its oldest exchange is left out.")
        reply = self._generator.complete(ids)
        self._turns.append({"role": "assistant", "content": reply})
        return reply

    def _ids(self) -> Sequence[int]:
        messages = self._system + self._turns
        if self._encoder:
            return self._encoder.chat(messages, prompt=True)
        return list(self._model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
