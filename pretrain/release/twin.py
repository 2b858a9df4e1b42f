"""`export.instruct_twin`: adds what chat tuning changed in the base, the twin minus the base, to a continued model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mallam.config import RunConfig
from mallam.errors import UserError
from mallam.files import read_json, write_json, write_text
from mallam.shards.catalog import read_vocabulary

from ..engine.architecture import (
    Shape,
    added_tokens,
    check_weights,
    download_base,
    global_rope,
    own_token_ids,
    pretrained_config,
)
from ..engine.pretrained import PretrainedWeights, pieces_of_added_tokens
from ..engine.zero import Slice
from .models import read_export

# Of one matrix with the base's. Tuning leaves it near 1, and another pretraining of the same shape gives about 0.
_LEAST_COSINE = 0.5
_PLAIN_TOKENIZER = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}


class Twin:
    """The base's instruct twin. Refuses a model that was not tuned from that base."""

    def __init__(self, config: RunConfig) -> None:
        assert config.model.init_from and config.export.instruct_twin
        self._base, self._folder = config.model.init_from, config.export.instruct_twin
        self._tokenizer_dir = config.data_dir / "tokenizer"
        download_base(self._base, with_weights=True)
        with _naming_the_twin():
            download_base(self._folder, with_weights=False)
            settings = pretrained_config(self._folder)
            self._refuse(_other_settings(pretrained_config(self._base), settings))
            download_base(self._folder, with_weights=True)
            check_weights(self._folder, shape := Shape.of(settings))
        pieces = pieces_of_added_tokens(self._base, self._tokenizer_dir)
        self._weights = [PretrainedWeights(folder, pieces) for folder in (self._base, self._folder)]
        self._refuse(self._other_tokens(grows=bool(config.tokenizer.add_tokens)) or self._other_weights(shape))
        if not self._template():
            raise UserError(f"export.instruct_twin: {self._folder} has no chat template. Name the base's chat model.")

    def added_to(self, name: str, trained: torch.Tensor) -> torch.Tensor:
        """An added token's row takes the mean difference of its old pieces, from whose mean it started."""
        base, twin = self._read(name, tuple(trained.shape))
        return trained + (twin - base).view_as(trained)

    def write_tokenizer(self, target: Path) -> Path:
        """Writes the run's tokenizer with the twin's special tokens and chat template."""
        ours, theirs = (read_json(folder / "tokenizer.json") for folder in (self._tokenizer_dir, self._folder))
        added = {token["id"]: token for token in [*ours["added_tokens"], *theirs["added_tokens"]]}
        ours["added_tokens"] = [added[number] for number in sorted(added)]
        vocabulary = ours["model"]["vocab"]
        ours["model"]["vocab"] = {added[n]["content"] if n in added else token: n for token, n in vocabulary.items()}
        write_json(target / "tokenizer.json", ours)
        twin = read_vocabulary(self._folder)
        roles = {"bos_token": twin.begin_id, "eos_token": twin.end_id, "pad_token": twin.pad_id}
        settings = {role: added[number]["content"] for role, number in roles.items() if number in added}
        write_json(target / "tokenizer_config.json", _PLAIN_TOKENIZER | settings)
        write_text(target / "chat_template.jinja", self._template())
        return target

    def stop_ids(self) -> list[int]:
        """The twin's own, and the token with which the run's documents ended."""
        path = self._folder / "generation_config.json"
        stated = (read_json(path).get("eos_token_id") if path.is_file() else None) or []
        return [*([stated] if isinstance(stated, int) else stated), read_vocabulary(self._tokenizer_dir).end_id]

    def _template(self) -> str:
        if (path := self._folder / "chat_template.jinja").is_file():
            return path.read_text(encoding="utf-8")
        found = read_json(self._folder / "tokenizer_config.json").get("chat_template") or []
        return found if isinstance(found, str) else next((t["template"] for t in found if t["name"] == "default"), "")

    def _read(self, name: str, shape: tuple[int, ...]) -> list[torch.Tensor]:
        whole = Slice(name, shape, 0, torch.empty(math.prod(shape), device="meta"))
        return [weights.read(whole).float() for weights in self._weights]

    def _other_tokens(self, grows: bool) -> str | None:
        """The twin may name the base's spare tokens, and add some where the embedding has spare rows."""
        for folder in (self._base, self._folder):
            read_vocabulary(folder)  # for its errors
        has_more = own_token_ids(self._folder) - own_token_ids(self._base)
        both = [read_json(folder / "tokenizer.json") for folder in (self._base, self._folder)]
        special = {token["id"] for definition in both for token in definition["added_tokens"]}
        base, twin = ({t: n for t, n in dict(each["model"]["vocab"]).items() if n not in special} for each in both)
        if has_more and (grows or added_tokens(self._base, self._tokenizer_dir)):
            raise UserError(
                f"export.instruct_twin: {self._folder} has more tokens than the base, and the run's added tokens take "
                "the same ids. Leave out either the twin or tokenizer.add_tokens."
            )
        return None if base == twin else "its tokenizer is another"

    def _other_weights(self, shape: Shape) -> str | None:
        if self._folder == self._base:
            return "it is the base itself"
        if read_export(self._base) and not read_export(self._folder):
            return "mallam trained that base, and the difference would undo that training"
        name = f"model.layers.{shape.layers // 2}.mlp.up_proj.weight"
        base, twin = self._read(name, (shape.intermediate_size, shape.hidden_size))
        return None if torch.cosine_similarity(base, twin, dim=0) > _LEAST_COSINE else "its weights are unrelated"

    def _refuse(self, problem: str | None) -> None:
        if problem:
            raise UserError(
                f"export.instruct_twin: {self._folder} is no twin of {self._base}: {problem}. "
                "Name the chat model that was tuned from that base."
            )


def _other_settings(base: dict[str, Any], twin: dict[str, Any]) -> str | None:
    def essentials(config: dict[str, Any]) -> dict[str, Any]:
        rope_theta = global_rope(config)["rope_theta"]
        return {"model_type": config["model_type"], **vars(Shape.of(config)), "rope_theta": rope_theta}

    pairs = zip(essentials(base).items(), essentials(twin).values(), strict=True)
    return next((f"its {key} is {theirs}, not {ours}" for (key, ours), theirs in pairs if ours != theirs), None)


@contextmanager
def _naming_the_twin() -> Iterator[None]:
    """The checks of a base serve for its twin, whose errors must name the twin's key."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("model.init_from", "export.instruct_twin")) from error
