"""Writes a checkpoint as the files that transformers reads, and checks them with transformers."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mallam.batching import in_groups
from mallam.console import Progress
from mallam.errors import RunError
from mallam.files import read_json, write_json
from mallam.output import Output, Part
from mallam.shards.encoder import ChatRefused, Encoder

from ..checkpoints import Checkpoint, Reader
from ..engine.architecture import global_rope
from .inference import DTYPES, quiet_transformers
from .models import tokenizer_files
from .twin import Twin

_INDEX = "model.safetensors.index.json"
_PROBE = "Selamat pagi!\n\tسلامت ڤاݢي காலை 早上好 def f(x): return 1234"
_PROBE_TOKENS = 8


def write_model(
    output: Output,
    checkpoint: Checkpoint,
    tokenizer_dir: Path,
    precision: str,
    shard_size: int,
    twin: Twin | None,
) -> None:
    """Stages and checks all the files. Each weight file is a part, which survives a kill."""
    dtype, reader = DTYPES[precision], Reader(checkpoint)

    def tensor(name: str) -> torch.Tensor:
        return (twin.added_to(name, reader.tensor(name)) if twin else reader.tensor(name)).to(dtype)

    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in checkpoint.weights.items()}
    groups = list(in_groups(sizes.items(), shard_size, exceed=False))
    weight_map: dict[str, str] = {}
    with Progress("export", sum(sizes.values())) as progress:
        for number, (names, size) in enumerate(groups, start=1):
            file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if len(groups) > 1 else "model.safetensors"
            weight_map |= dict.fromkeys(names, file)
            if file in output.parts:
                progress.skip(size)
                continue
            write_weights(output.scratch / file, {name: tensor(name) for name in names})
            output.add(file, Part.of(output.scratch, [file]))
            progress.advance(size)
    with tempfile.TemporaryDirectory() as scratch:
        served = twin.write_tokenizer(Path(scratch)) if twin else tokenizer_dir
        documents = _settings_files(checkpoint, Encoder(served), dtype, twin.stop_ids() if twin else [])
        copied = [shutil.copyfile(path, output.scratch / path.name).name for path in tokenizer_files(served)]
    if len(groups) > 1:
        documents[_INDEX] = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    for name, document in documents.items():
        write_json(output.scratch / name, document)
    output.add("settings", Part.of(output.scratch, {*copied, *documents}))
    if problem := _find_problem(output.staging, sizes, tensor, tokenizer_dir):
        shutil.rmtree(output.staging)  # or the next attempt would take the same files for finished
        raise RunError(f"The exported model failed its check, so it was not kept: {problem}.")


def write_weights(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # so that a full disk is reported as one
        raise OSError(None, str(error), str(path)) from error
    path.chmod(mode)  # the library leaves a file that only its owner can read


def _settings_files(
    checkpoint: Checkpoint, encoder: Encoder, dtype: torch.dtype, stop_ids: list[int]
) -> dict[str, Any]:
    vocabulary, model = encoder.vocabulary, checkpoint.model_config
    tokens = {"bos_token_id": vocabulary.begin_id, "eos_token_id": vocabulary.end_id, "pad_token_id": vocabulary.pad_id}
    turn_id = None
    with suppress(ChatRefused):  # a continued chat model needs it as a tuned one does, or its answers never stop
        turn_id = encoder.end_of_turn_id if encoder.has_chat_template else None
    others = sorted({*stop_ids, turn_id} - {None, vocabulary.end_id}, key=lambda id: (id == turn_id, id))
    generation = tokens | ({"eos_token_id": [vocabulary.end_id, *others]} if others else {})
    tokenizer = read_json(encoder.folder / "tokenizer_config.json")
    tokenizer["model_max_length"] = checkpoint.manifest["context"]
    # Version 4 of transformers, and servers built on it, read these under older names, or silently take defaults.
    type_name, rope = str(dtype).removeprefix("torch."), global_rope(model)
    older = {"torch_dtype": type_name, "rope_theta": rope["rope_theta"]}
    if rope["rope_type"] != "default":
        older["rope_scaling"] = rope
    if windowed := model["rope_parameters"].get("sliding_attention"):
        older["rope_local_base_freq"] = windowed["rope_theta"]
    if (template := encoder.folder / "chat_template.jinja").is_file():
        tokenizer["chat_template"] = template.read_text(encoding="utf-8")
    return {
        "config.json": model | tokens | older | {"dtype": type_name},
        "generation_config.json": generation,
        "tokenizer_config.json": tokenizer,
    }


@torch.inference_mode()
def _find_problem(
    folder: Path, names: Iterable[str], tensor: Callable[[str], torch.Tensor], tokenizer_dir: Path
) -> str | None:
    """Compares the folder with its checkpoint. The weights are mapped from disk, and need not fit in memory."""
    quiet_transformers()
    network, report = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", output_loading_info=True)
    for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if report[kind]:
            return f"transformers reports {kind.replace('_', ' ')}, such as {min(report[kind])}"
    for name in names:
        if not torch.equal(network.get_parameter(name), tensor(name)):
            return f"{name} is not the checkpoint's, or holds values that are not numbers"
    ids = AutoTokenizer.from_pretrained(folder)(_PROBE, add_special_tokens=False)["input_ids"]
    if ids != Encoder(tokenizer_dir).encode([_PROBE])[0]:
        return "AutoTokenizer gives other ids than the run's tokenizer"
    logits = network(input_ids=torch.tensor([ids[:_PROBE_TOKENS]]), use_cache=False).logits
    return None if logits.isfinite().all() else "its logits are not finite"
