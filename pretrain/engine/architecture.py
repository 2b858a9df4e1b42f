"""Builds transformers' config.json from the `model` section or a base model, and counts its sizes. Needs no torch."""

import json
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mallam import buckets
from mallam.config import RunConfig
from mallam.config.train import ModelConfig
from mallam.errors import UserError
from mallam.hub_names import HUB_PREFIX, downloaded_name

TRANSFORMERS_NAMES = {
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
}
TOKEN_MATRICES = ("lm_head.weight", "model.embed_tokens.weight")
_REQUIRED = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_SHARED_DEFAULTS: dict[str, Any] = {
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "num_key_value_heads": None,
    "head_dim": None,
    "pad_token_id": None,
}
# The families that can be continued: the class, and what transformers assumes of the keys read here if they are absent.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "mistral": (
        "MistralForCausalLM",
        {"sliding_window": 4096, "max_position_embeddings": 131_072, "num_key_value_heads": 8},
    ),
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "qwen2": (
        "Qwen2ForCausalLM",
        {"sliding_window": 4096, "max_position_embeddings": 32_768, "num_key_value_heads": 32},
    ),
    "qwen3": (
        "Qwen3ForCausalLM",
        {"sliding_window": 4096, "max_position_embeddings": 32_768, "num_key_value_heads": 32, "head_dim": 128},
    ),
    "gemma": (
        "GemmaForCausalLM",
        {"max_position_embeddings": 8192, "num_key_value_heads": 16, "head_dim": 256, "tie_word_embeddings": True},
    ),
    "gemma3_text": (
        "Gemma3ForCausalLM",
        {
            "sliding_window": 4096,
            "max_position_embeddings": 131_072,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "tie_word_embeddings": True,
        },
    ),
}
_REFUSED_KEYS = {
    "quantization_config": "its weights are quantised",
    "final_logit_softcapping": "the chunked loss cannot cap logits",
    "attn_logit_softcapping": "flash attention cannot cap its scores",
    "use_bidirectional_attention": "it is not a causal model",
}
# They describe the base's files, and not the model.
_DROPPED_KEYS = ("_name_or_path", "auto_map", "dtype", "torch_dtype", "transformers_version")
_DOWNLOADED_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "model*.safetensors", "README.md"]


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
    block_vectors: int
    """Elements in the norms and biases of one decoder block."""

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        sizes = {ours: config[theirs] for ours, theirs in TRANSFORMERS_NAMES.items()}
        return cls(
            **sizes,
            head_dim=config["head_dim"],
            vocab_size=config["vocab_size"],
            tied=config["tie_word_embeddings"],
            block_vectors=_block_vectors(config),
        )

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
        blocks = self.layers * (self.block + self.block_vectors)
        return blocks + self.hidden_size + self.embedding * (1 if self.tied else 2)

    def flops_per_token(self, context: int) -> int:
        """Counts forward and backward, with causal attention over a whole context and no recomputation."""
        attention = self.layers * self.heads * self.head_dim * context
        return 6 * (self.layers * self.block + self.embedding + attention)


def _block_vectors(config: dict[str, Any]) -> int:
    family, hidden, head = config["model_type"], config["hidden_size"], config["head_dim"]
    qkv = head * (config["num_attention_heads"] + 2 * config["num_key_value_heads"])
    norms = {"qwen3": 2 * hidden + 2 * head, "gemma3_text": 4 * hidden + 2 * head}.get(family, 2 * hidden)
    attention = qkv if family == "qwen2" else (qkv + hidden) * bool(config.get("attention_bias"))
    return int(norms + attention + (2 * config["intermediate_size"] + hidden) * bool(config.get("mlp_bias")))


def model_config(model: ModelConfig, vocab_size: int, context: int) -> dict[str, Any]:
    """Builds the config.json of the stock model that these settings train: a new Mistral, or the base's own type."""
    if model.init_from is not None:
        return _continued_config(model, model.init_from, vocab_size, context)
    sizes = model.sizes()
    return {
        **_identity("mistral"),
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


def _identity(family: str) -> dict[str, Any]:
    return {"architectures": [FAMILIES[family][0]], "model_type": family}


def _continued_config(model: ModelConfig, folder: Path, vocab_size: int, context: int) -> dict[str, Any]:
    download_base(folder, with_weights=False)
    found = pretrained_config(folder)
    for key, wanted in model.stated_sizes().items():
        if (actual := found[TRANSFORMERS_NAMES[key]]) != wanted:
            raise UserError(
                f"model.{key} is {wanted}, but the model in {model.init_from} has {actual}. "
                "With model.init_from, leave out the preset and the sizes."
            )
    found["vocab_size"] = max(found["vocab_size"], vocab_size)
    found["max_position_embeddings"] = max(found["max_position_embeddings"], context)
    if model.sliding_window is None:
        return found
    # A Llama without biases computes what a Mistral does, and only a Mistral has one window for all layers.
    if found["model_type"] not in ("mistral", "llama") or found.get("attention_bias") or found.get("mlp_bias"):
        raise UserError(f"model.sliding_window cannot be set for the {found['model_type']} in {folder}. Leave it out.")
    return found | _identity("mistral") | {"sliding_window": model.sliding_window}


def pretrained_config(folder: Path) -> dict[str, Any]:
    """Reads a base model's config.json, with its silent sizes filled in. Refuses one that cannot be trained rightly."""
    raw = _read_json(folder / "config.json")
    _check_trainable(raw, folder)
    family = raw["model_type"]
    defaults = FAMILIES[family][1]
    config = _SHARED_DEFAULTS | defaults | {key: value for key, value in raw.items() if key not in _DROPPED_KEYS}
    if family == "gemma3_text":  # its two kinds of layer each have their own
        kinds = config.get("rope_parameters") or {}
        local = {"rope_type": "default", "rope_theta": config.pop("rope_local_base_freq", 10_000.0)}
        config["rope_parameters"] = {
            "full_attention": _take_rope(config, kinds.get("full_attention"), 1e6),
            "sliding_attention": local | kinds.get("sliding_attention", {}),
        }
    else:
        config["rope_parameters"] = _take_rope(config, config.get("rope_parameters"), 10_000.0)
    heads = config["num_attention_heads"]
    return config | {
        **_identity(family),
        "num_key_value_heads": config["num_key_value_heads"] or heads,
        "head_dim": config["head_dim"] or config["hidden_size"] // heads,
        "sliding_window": config["sliding_window"] if "sliding_window" in defaults else None,
    }


def _take_rope(config: dict[str, Any], stated: dict[str, Any] | None, theta: float) -> dict[str, Any]:
    """Moves the rope settings out of the keys that transformers 4 wrote, unless they are `stated` in the new form."""
    scaling, theta = config.pop("rope_scaling", None), config.pop("rope_theta", theta)
    rope = dict(stated or scaling or {})
    return {"rope_type": rope.pop("type", "default"), "rope_theta": theta} | rope


def global_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config.json's rope settings; in Gemma 3, those of the layers that have no window."""
    return dict(config["rope_parameters"].get("full_attention", config["rope_parameters"]))


def weight_files(folder: Path) -> list[Path]:
    """Lists the files that hold the folder's weights; safetensors where there is a choice."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            files = [folder / part for part in sorted(set(_read_json(index).get("weight_map", {}).values()))]
            if missing := [file for file in files if not file.is_file()]:
                raise UserError(f"model.init_from: {missing[0]} is missing. Download the model again.")
            return files
    raise UserError(f"model.init_from: {folder} has no model.safetensors or pytorch_model.bin.")


def check_base(config: RunConfig) -> None:
    """Refuses, before any data work, a base model that training would refuse after it."""
    if (base := config.model.init_from) is None:
        return
    shape = Shape.of(model_config(config.model, 0, config.pack.context))
    use, present = config.tokenizer.use, config.data_dir / "tokenizer"
    makes_shards = bool(config.sources) and not config.train.shards
    if makes_shards and use is None and not (present / "tokenizer.json").is_file():
        raise UserError(
            "model.init_from is set, but the run would train a new tokenizer, whose ids mean nothing to that model. "
            "Set tokenizer.use to the same folder or name."
        )
    download_base(base, with_weights=True)
    check_weights(base, shape)
    if config.tokenizer.add_tokens and not (base / "tokenizer.json").is_file():
        raise UserError(
            f"{base} has no tokenizer.json, so tokenizer.add_tokens cannot start new tokens from their old pieces. "
            "Write it there with AutoTokenizer's save_pretrained, or remove add_tokens."
        )
    if makes_shards and isinstance(use, str) and not (present / "tokenizer.json").is_file():
        _check_remote_tokenizer(base, use)
    elif makes_shards:
        added_tokens(base, present if use is None else Path(use))


def _check_remote_tokenizer(base: Path, name: str) -> None:
    if name.removeprefix(HUB_PREFIX) != downloaded_name(base):
        with tempfile.TemporaryDirectory() as scratch:
            from mallam import pipeline  # a worker needs none of the data stages' libraries

            pipeline.load("tokenizer.existing").fetch(name, Path(scratch), for_training=False)
            added_tokens(base, Path(scratch), name)


def download_base(folder: Path, *, with_weights: bool) -> None:
    """Fetches a base that the config names on the Hub, once. Any other folder is left alone."""
    done = folder / (".complete" if with_weights else "config.json")
    if (name := downloaded_name(folder)) is None or done.exists():
        return
    from huggingface_hub import snapshot_download

    files = _DOWNLOADED_FILES if with_weights else ["config.json"]
    try:
        buckets.request(
            f"hf://{name}",
            lambda: snapshot_download(name, local_dir=folder, allow_patterns=files, ignore_patterns=["*/*"]),
        )
    except (FileNotFoundError, UserError) as error:  # a passing fault is retried, and then ends with status 75
        cause = str(error).strip().partition("\n")[0][:300]
        raise UserError(
            f"model.init_from: cannot download {name} from the Hub ({cause}). Check the name, and HF_TOKEN for a gated "
            "model."
        ) from error
    if with_weights:
        # Offline, the client returns whatever the folder already holds.
        weight_files(folder)
        done.touch()


def check_init_from(model: ModelConfig, tokenizer_dir: Path) -> None:
    """Refuses a base model that cannot be trained, or whose token ids mean other things than the data's."""
    if model.init_from is not None:
        pretrained_config(model.init_from)
        weight_files(model.init_from)
        added_tokens(model.init_from, tokenizer_dir)


def added_tokens(base: Path, tokenizer_dir: Path, fetched_from: str = "") -> dict[int, str]:
    """Returns the tokens that a tokenizer adds to the base's, by id. Refuses one that changes any of the base's ids."""
    files = [folder / "tokenizer.json" for folder in (base, tokenizer_dir)]
    if not all(file.is_file() for file in files):
        return {}
    theirs, ours = map(_read_json, files)
    old, new = (definition.get("model", {}).get("vocab") for definition in (theirs, ours))
    if old == new:
        return {}
    if isinstance(old, dict) and isinstance(new, dict):
        special = {token["content"]: token["id"] for token in theirs.get("added_tokens", ())}
        if (old | special).items() <= new.items():
            own = own_token_ids(base)
            return {number: token for token, number in new.items() if number not in own}
    raise UserError(
        f"The tokenizer in {fetched_from or tokenizer_dir} is not that of model.init_from ({base}), so the model "
        f"would read every token as another. Use the model's own tokenizer: set tokenizer.use to {base}."
    )


def own_token_ids(folder: Path) -> set[int]:
    """Returns the ids in a model's tokenizer, with those that only its tokenizer_config.json lists."""
    paths = (folder / "tokenizer.json", folder / "tokenizer_config.json")
    definition, settings = (_read_json(path) if path.is_file() else {} for path in paths)
    vocabulary = definition.get("model", {}).get("vocab", {})
    return {
        *(vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary))),
        *(token["id"] for token in definition.get("added_tokens", ())),
        *map(int, settings.get("added_tokens_decoder", ())),
    }


def check_weights(folder: Path, shape: Shape) -> None:
    """Reads the safetensors headers, which shows a file that was cut short and a config.json of other weights."""
    from safetensors import SafetensorError, safe_open

    stored: dict[str, list[int]] = {}
    files: dict[str, Path] = {}
    for file in weight_files(folder):
        if file.suffix != ".safetensors":  # a zip archive, whose tensors only torch can list
            if not zipfile.is_zipfile(file):
                raise UserError(f"model.init_from: {file} is cut short or in an old format. Download or save it again.")
            return
        try:
            tensors: Any = safe_open(file, framework="numpy")
        except (OSError, SafetensorError) as error:
            raise UserError(f"model.init_from: cannot read {file} ({error}). Download it again.") from error
        stored |= {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
        files |= dict.fromkeys(tensors.keys(), file)
    rows = {"model.embed_tokens": shape.vocab_size} | ({} if shape.tied else {"lm_head": shape.vocab_size})
    for block in (f"model.layers.{number}" for number in range(shape.layers)):
        rows[f"{block}.self_attn.q_proj"] = shape.heads * shape.head_dim
        rows[f"{block}.self_attn.k_proj"] = shape.kv_heads * shape.head_dim
        rows[f"{block}.mlp.up_proj"] = shape.intermediate_size
    for name, count in rows.items():
        check_tensor(folder, f"{name}.weight", stored.get(f"{name}.weight"), (count, shape.hidden_size))
    if shape.tied and "lm_head.weight" in files:  # if the two differ, transformers unties them
        opened: dict[str, Any] = {name: safe_open(files[name], framework="pt") for name in TOKEN_MATRICES}
        head, embedding = (file.get_tensor(name) for name, file in opened.items())
        if not head.equal(embedding):
            raise UserError(
                f"model.init_from: {folder / 'config.json'} ties the output layer to the embedding, but the weights "
                "hold another one, which training would lose. Set tie_word_embeddings to false there."
            )


def check_tensor(folder: Path, name: str, stored: Sequence[int] | None, wanted: tuple[int, ...]) -> None:
    if stored is None:
        raise UserError(f"model.init_from: {folder} lacks {name}. Use a whole causal model.")
    if tuple(stored) != wanted:
        raise UserError(
            f"model.init_from: {name} in {folder} has the shape {tuple(stored)}, but its config.json "
            f"implies {wanted}. Use the config.json that was saved with these weights."
        )


def _check_trainable(raw: dict[str, Any], folder: Path) -> None:
    place, family = f"model.init_from: {folder / 'config.json'}", raw.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise UserError(
            f"{place} is of a '{family}' model, which mallam cannot train. Use one of {', '.join(FAMILIES)}."
        )
    refused = _REFUSED_KEYS | ({"layer_types": "a Mistral has one kind of layer"} if family == "mistral" else {})
    if keys := [key for key in refused if raw.get(key)]:
        raise UserError(f"{place} sets {keys[0]}, and {refused[keys[0]]}. Use a model without it.")
    if missing := [key for key in _REQUIRED if not isinstance(raw.get(key), int)]:
        raise UserError(f"{place} lacks {missing[0]}. Use a folder written by save_pretrained.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(
            f"model.init_from: cannot read {path} ({error.strerror}). Fix the path, "
            "or write hf://owner/name for a model on the Hub."
        ) from error
    except ValueError as error:
        raise UserError(f"model.init_from: {path} is not JSON ({error}). Download it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"model.init_from: {path} is not a JSON object. Download it again.")
    return content
