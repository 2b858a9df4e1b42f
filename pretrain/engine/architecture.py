"""Builds transformers' config.json from the `model` section or a base model, and counts its sizes. Needs no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mallam.config.train import ModelConfig
from mallam.errors import UserError

TRANSFORMERS_NAMES = {
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
}
_REQUIRED = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_SHARED_DEFAULTS = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# What transformers assumes where a config.json is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096, "max_position_embeddings": 131_072, "num_key_value_heads": 8},
    "llama": {"max_position_embeddings": 2048, "num_key_value_heads": None},
}
_NOT_IN_MISTRAL = ("attention_bias", "mlp_bias", "quantization_config", "layer_types")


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


def pretrained_config(folder: Path) -> dict[str, Any]:
    """The folder's config in Mistral's terms. A Llama without biases is a Mistral without a window."""
    raw = _read_json(folder / "config.json")
    _check_trainable(raw, folder)
    config = {key: raw[key] for key in _REQUIRED}
    for key, default in (_SHARED_DEFAULTS | _DEFAULTS[raw["model_type"]]).items():
        config[key] = raw.get(key, default)
    heads = config["num_attention_heads"]
    rope = dict(raw.get("rope_parameters") or raw.get("rope_scaling") or {})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", raw.get("rope_theta", 10_000.0))
    return config | {
        "num_key_value_heads": config["num_key_value_heads"] or heads,
        "head_dim": raw.get("head_dim") or config["hidden_size"] // heads,
        "sliding_window": config.get("sliding_window"),
        "rope_parameters": rope,
    }


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the folder's weights; safetensors where there is a choice."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            files = [folder / part for part in sorted(set(_read_json(index).get("weight_map", {}).values()))]
            if missing := [file for file in files if not file.is_file()]:
                raise UserError(f"model.init_from: {missing[0]} is missing. Download the model again.")
            return files
    raise UserError(f"model.init_from: {folder} has no model.safetensors or pytorch_model.bin.")


def check_init_from(model: ModelConfig, tokenizer_dir: Path) -> None:
    """Refuse a checkpoint that cannot be trained, or whose token ids mean other things than the data's."""
    if model.init_from is None:
        return
    pretrained_config(model.init_from)
    weight_files(model.init_from)
    theirs, ours = model.init_from / "tokenizer.json", tokenizer_dir / "tokenizer.json"
    if theirs.is_file() and ours.is_file() and _vocabulary(theirs) != _vocabulary(ours):
        raise UserError(
            f"The tokenizer in {tokenizer_dir} is not that of model.init_from ({model.init_from}), so the "
            "model would read every token as another. Pack the data with the model's own tokenizer."
        )


def _vocabulary(tokenizer_file: Path) -> Any:
    return _read_json(tokenizer_file).get("model", {}).get("vocab")


def _check_trainable(raw: dict[str, Any], folder: Path) -> None:
    place = f"model.init_from: {folder / 'config.json'}"
    if raw.get("model_type") not in _DEFAULTS:
        raise UserError(f"{place} is of a '{raw.get('model_type')}' model. Use a Mistral or a Llama.")
    if extras := [key for key in _NOT_IN_MISTRAL if raw.get(key)]:
        raise UserError(f"{place} sets {extras[0]}, which a Mistral lacks. Use a checkpoint without it.")
    if missing := [key for key in _REQUIRED if not isinstance(raw.get(key), int)]:
        raise UserError(f"{place} lacks {missing[0]}. Use a folder written by save_pretrained.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(
            f"model.init_from: cannot read {path} ({error.strerror}). Name a local folder; "
            "`hf download NAME --local-dir FOLDER` fetches one from the Hub."
        ) from error
    except ValueError as error:
        raise UserError(f"model.init_from: {path} is not JSON ({error}). Download it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"model.init_from: {path} is not a JSON object. Download it again.")
    return content
