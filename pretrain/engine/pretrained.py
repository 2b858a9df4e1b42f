"""The settings of a Hugging Face Mistral or Llama folder, for `model.init_from`. Needs no torch."""

import json
from pathlib import Path
from typing import Any

from mallam.config.train import ModelConfig
from mallam.errors import UserError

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
