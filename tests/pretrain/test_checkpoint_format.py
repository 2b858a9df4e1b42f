import errno
import json
import random
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file

from mallam.errors import RunError, UserError
from mallam.pretrain.checkpoints import Checkpoint, Damaged, Reader, rank_file

from .stored import random_tensors, write_files

SHAPES = {"wide": (301, 997), "norm": (5,), "optimizer.step": (1,)}


def saved(folder, ranks, shapes=SHAPES):
    checkpoint, tensors = Checkpoint.of(folder, 7, 1), random_tensors(shapes)
    checkpoint.commit(write_files(checkpoint, tensors, shapes, ranks))
    return checkpoint, tensors


def read_all(checkpoint, patience_s=0):
    reader = Reader(Checkpoint.open(checkpoint.path), patience_s)
    return {name: reader.read(name, 0, int(np.prod(shape))) for name, shape in reader.checkpoint.shapes.items()}


@pytest.mark.parametrize("ranks", [1, 3, 80])
def test_any_slice_reads_back_exactly(tmp_path, ranks):
    checkpoint, tensors = saved(tmp_path, ranks)
    reader, draw = Reader(checkpoint), random.Random(ranks)
    for name, values in tensors.items():
        for _ in range(30):
            start, stop = sorted(draw.randint(0, len(values)) for _ in range(2))
            assert np.array_equal(reader.read(name, start, stop), values[start:stop])
    assert checkpoint.weights.keys() == {"wide", "norm"}


@pytest.mark.parametrize(("writers", "readers"), [(1, 8), (8, 3), (80, 2)])
def test_all_ranks_together_read_it_about_once(tmp_path, writers, readers):
    size = 4_000_000
    checkpoint, _ = saved(tmp_path, writers, {"w": (size,)})
    each = [Reader(checkpoint) for _ in range(readers)]
    for rank, reader in enumerate(each):
        reader.read("w", size * rank // readers, size * (rank + 1) // readers)
    assert 4 * size <= sum(reader.bytes_read for reader in each) < 1.1 * checkpoint.size


def test_the_files_are_plain_safetensors_and_json(tmp_path):
    checkpoint, tensors = saved(tmp_path, 2)
    parts = [load_file(path)["wide"] for path in sorted(checkpoint.path.glob("*.safetensors"))]
    assert np.array_equal(np.concatenate(parts), tensors["wide"])
    assert {path.suffix for path in checkpoint.path.iterdir()} == {".safetensors", ".json"}


def test_a_flipped_bit_anywhere_is_found(tmp_path):
    checkpoint, _ = saved(tmp_path, 2, {"w": (40,)})
    draw = random.Random(0)
    for path in checkpoint.path.iterdir():
        sound = path.read_bytes()
        for place in draw.sample(range(len(sound)), 40):
            path.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
            with pytest.raises(Damaged):
                read_all(checkpoint)
        path.write_bytes(sound)


@pytest.mark.parametrize("keep", [0, 4, 100, -1, None])
def test_a_cut_or_missing_file_is_damage_and_is_named(tmp_path, keep):
    checkpoint, _ = saved(tmp_path, 2)
    path = checkpoint.path / "rank-00001.safetensors"
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    assert not checkpoint.seems_whole
    with pytest.raises(Damaged, match="rank-00001"):
        read_all(checkpoint)


def test_a_file_that_shows_late_is_waited_for(tmp_path):
    checkpoint, tensors = saved(tmp_path, 2)
    path = checkpoint.path / "rank-00001.safetensors"
    threading.Timer(0.2, path.rename(tmp_path / "hidden").rename, [path]).start()
    assert np.array_equal(read_all(checkpoint, patience_s=60)["wide"], tensors["wide"])


def test_a_read_error_is_retried_and_never_called_damage(tmp_path, monkeypatch):
    checkpoint, tensors = saved(tmp_path, 1)
    errors, read = [errno.EIO, errno.ESTALE], rank_file.read

    def flaky(*arguments):
        if errors:
            raise OSError(errors.pop(), "the volume is away")
        return read(*arguments)

    monkeypatch.setattr(rank_file, "read", flaky)
    assert np.array_equal(read_all(checkpoint, patience_s=60)["wide"], tensors["wide"])
    errors += [errno.EIO] * 100
    with pytest.raises(RunError, match="left as it is") as caught:
        read_all(checkpoint, patience_s=0.05)
    assert not isinstance(caught.value, Damaged)


def test_a_newer_format_is_refused_by_name(tmp_path):
    checkpoint, _ = saved(tmp_path, 1)
    checkpoint.commit({"version": 2})
    assert json.loads((checkpoint.path / "manifest.json").read_text())["version"] == 2
    with pytest.raises(UserError, match="step-7-a1 has version 2 of the 'checkpoint' format"):
        Checkpoint.open(checkpoint.path)
