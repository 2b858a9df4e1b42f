"""Writing a model's folder. The model that was there stays whole until the new one has been verified."""

import shutil
from pathlib import Path
from typing import Any

import torch

from mallam.config.release import ExportConfig
from mallam.console import Progress
from mallam.files import read_json, write_json
from mallam.output import Output, Part
from mallam.shards.vocabulary import read_vocabulary

from ..checkpoints import Checkpoint, Reader
from . import weights
from .places import tokenizer_files
from .verify import verify


def stored_precision(settings: ExportConfig, checkpoint: Checkpoint) -> str:
    return str(checkpoint.manifest["precision"] if settings.precision == "auto" else settings.precision)


def write_model(output: Output, checkpoint: Checkpoint, tokenizer_dir: Path, settings: ExportConfig) -> None:
    """Stages all the files, each weight file as a part that survives a kill, and verifies them."""
    dtype, reader = weights.DTYPES[stored_precision(settings, checkpoint)], Reader(checkpoint)
    files = weights.plan_files(checkpoint.weights, dtype, settings.shard_size)
    with Progress("export", weights.size_of(checkpoint.weights, dtype)) as progress:

        def read(name: str) -> torch.Tensor:
            tensor = reader.tensor(name)
            progress.advance(tensor.numel() * dtype.itemsize)
            return tensor

        for name, shapes in files.items():
            if name in output.parts:
                progress.skip(weights.size_of(shapes, dtype))
            else:
                weights.write_file(output.scratch / name, shapes, dtype, read)
                output.add(name, Part.of(output.scratch, [name]))
    documents = _settings_files(checkpoint, tokenizer_dir, dtype)
    if len(files) > 1:
        documents[weights.INDEX] = weights.index_of(files, dtype)
    output.add("settings", _write_small_files(output.scratch, tokenizer_dir, documents))
    verify(output.staging, reader, tokenizer_dir)


def _settings_files(checkpoint: Checkpoint, tokenizer_dir: Path, dtype: torch.dtype) -> dict[str, Any]:
    vocabulary, model = read_vocabulary(tokenizer_dir), checkpoint.model_config
    tokens = {"bos_token_id": vocabulary.begin_id, "eos_token_id": vocabulary.end_id, "pad_token_id": vocabulary.pad_id}
    # Version 4 of transformers, and servers built on it, would silently take default values without these.
    older = {"rope_theta": model["rope_parameters"]["rope_theta"]}
    if model["rope_parameters"]["rope_type"] != "default":
        older["rope_scaling"] = model["rope_parameters"]
    tokenizer = read_json(tokenizer_dir / "tokenizer_config.json")
    return {
        "config.json": model | tokens | older | {"dtype": str(dtype).removeprefix("torch.")},
        "generation_config.json": tokens,
        "tokenizer_config.json": tokenizer | {"model_max_length": checkpoint.manifest["context"]},
    }


def _write_small_files(scratch: Path, tokenizer_dir: Path, documents: dict[str, Any]) -> Part:
    copied = [shutil.copyfile(path, scratch / path.name).name for path in tokenizer_files(tokenizer_dir)]
    for name, document in documents.items():
        write_json(scratch / name, document)
    return Part.of(scratch, {*copied, *documents})
