"""Checkpoints made without training."""

import math

import numpy as np

from mallam.pretrain.checkpoints import rank_file, rank_file_name


def write_files(checkpoint, tensors, shapes, ranks):
    """Cuts flat tensors as ZeRO does, and returns the manifest's fields for them."""
    checkpoint.path.mkdir(parents=True, exist_ok=True)
    files = {}
    for rank in range(ranks):
        pieces = []
        for name, values in tensors.items():
            size = math.ceil(len(values) / ranks)
            if len(part := values[rank * size : (rank + 1) * size]):
                pieces.append(rank_file.TensorSlice(name, shapes[name], rank * size, part))
        files[rank_file_name(rank)] = rank_file.write(checkpoint.path / rank_file_name(rank), pieces)
    return {"files": files, "tensors": shapes}


def random_tensors(shapes):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(math.prod(shape), np.float32) for name, shape in shapes.items()}
