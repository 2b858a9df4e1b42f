"""From the `model` section to transformers' config.json, and the arithmetic of a shape. Needs no torch."""

from dataclasses import dataclass
from typing import Any, Self

from mallam.config.train import ModelConfig
from mallam.errors import UserError

from .pretrained import pretrained_config

TRANSFORMERS_NAMES = {
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
}


def model_config(model: ModelConfig, vocab_size: int, context: int) -> dict[str, Any]:
    """The config.json of the stock Mistral that these settings train."""
    identity = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    if model.init_from is not None:
        found = pretrained_config(model.init_from)
        _check_agreement(model, found, vocab_size)
        return (
            identity
            | found
            | {
                "max_position_embeddings": max(found["max_position_embeddings"], context),
                "sliding_window": model.sliding_window or found["sliding_window"],
            }
        )
    sizes = model.sizes()
    return identity | {
        **{TRANSFORMERS_NAMES[key]: value for key, value in sizes.items()},
        "head_dim": sizes["hidden_size"] // sizes["heads"],
        "vocab_size": vocab_size,
        "hidden_act": "silu",
        "max_position_embeddings": max(model.max_positions, context),
        "sliding_window": model.sliding_window or context,
        "rope_parameters": {"rope_type": "default", "rope_theta": model.rope_theta},
        "rms_norm_eps": model.norm_eps,
        "initializer_range": model.init_std,
        "tie_word_embeddings": model.tie_embeddings,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def _check_agreement(model: ModelConfig, found: dict[str, Any], vocab_size: int) -> None:
    for key, wanted in model.stated_sizes().items():
        if (actual := found[TRANSFORMERS_NAMES[key]]) != wanted:
            raise UserError(
                f"model.{key} is {wanted}, but the model in {model.init_from} has {actual}. "
                "With model.init_from, leave out the preset and the sizes."
            )
    if vocab_size > found["vocab_size"]:
        raise UserError(
            f"The shards use {vocab_size} tokens, but the model in {model.init_from} knows only "
            f"{found['vocab_size']}. Pack the data with that model's own tokenizer."
        )


@dataclass(frozen=True)
class Shape:
    """The sizes that decide a model's memory and work."""

    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    tied: bool

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        sizes = {ours: config[theirs] for ours, theirs in TRANSFORMERS_NAMES.items()}
        tied = config["tie_word_embeddings"]
        return cls(**sizes, head_dim=config["head_dim"], vocab_size=config["vocab_size"], tied=tied)

    @property
    def embedding(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def block(self) -> int:
        """Elements in the matrices of one decoder block."""
        attention = 2 * self.head_dim * (self.heads + self.kv_heads)
        return self.hidden_size * (attention + 3 * self.intermediate_size)

    @property
    def parameters(self) -> int:
        norms = (2 * self.layers + 1) * self.hidden_size
        return self.layers * self.block + norms + self.embedding * (1 if self.tied else 2)

    def flops_per_token(self, context: int) -> int:
        """Forward and backward, with causal attention over a whole context and no recomputation."""
        attention = self.layers * self.heads * self.head_dim * context
        return 6 * (self.layers * self.block + self.embedding + attention)
