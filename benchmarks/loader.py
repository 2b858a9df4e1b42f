"""Loading.

Shuffled host batches of 32 x 4,096 uint16 tokens from the same 400 MB of shards in the page cache, in samples a
CPU-second after a warm-up. Ours checks each sample's checksum and returns its document lengths; the peers do
neither. Grain and SPDL read through a bare view of a memory map, at the best of several thread counts. SPDL is
measured twice: fed sample numbers, and fed whole lists of them, when it adds next to nothing to the copy itself.
The index of 22 million samples lists one real shard under 2,700 names. Slow storage is a sleep in each read.
"""

import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

from mallam.files import describe
from mallam.shards import Encoded, Loader, data_order, open_shards, rank_samples, write_shards
from mallam.shards.mds import encode_index
from mallam.shards.reader import Shard

from .harness import ROOT, Bench, Figure, measure, peer_python

PEERS = ["loaders"]
ROWS, CONTEXT, VOCABULARY = 32, 4096, 32_000


def run(bench: Bench) -> list[Figure]:
    import torch  # noqa: F401  (a training process has it loaded before it asks for data)

    folder, batches = bench.scratch / "shards", 200 if bench.quick else 6000
    write_shards(folder, {"text": _documents(35 if bench.quick else 200)}, vocabulary=VOCABULARY, context=CONTEXT)
    ours, figures = max(_rate(folder, batches, collate=lambda rows: rows) for _ in range(2)), []
    for name, python, peer, share, target in (
        ("StreamingDataset", sys.executable, "streaming_dataset", 5, 30),
        ("Grain", peer_python("loaders"), "grain", 1, 3),
        ("SPDL, fed samples", peer_python("loaders"), "spdl", 1, 3),
        ("SPDL, fed lists", peer_python("loaders"), "spdl_by_batch", 1, 3),
    ):
        command = [python, ROOT / "benchmarks/peers/run_loader.py", peer, folder, batches // share]
        theirs = float(measure(command).stdout.split()[-1])
        note = f"{ours:,.0f} against {theirs:,.0f} samples/s"
        figures.append(Figure(f"Speed against {name}", ours / theirs, "x", at_least=target, note=note))
    return [
        *figures,
        Figure("With int64 ids, positions and labels", _rate(folder, batches // 4), "samples/s"),
        Figure("With 5 ms added to each read", _slow_rate(folder, 300), "samples/s", at_least=1000),
        Figure("First batch of 22 million samples", _first_batch(folder), "s", at_most=1, note="worst of three steps"),
    ]


def _documents(millions: int) -> Encoded:
    generator = np.random.default_rng(0)
    lengths = generator.geometric(1 / 500, millions * 2000)
    tokens = generator.integers(4, VOCABULARY, lengths.sum(), np.uint16)
    return Encoded(tokens, lengths, pa.array(map(str, range(len(lengths)))))


def _loader(folder: Path, step: int = 0, **options: object) -> Loader:
    shards = open_shards(folder)
    return Loader(shards, data_order(shards), rank_samples(step * ROWS, ROWS), **options)


def _rate(folder: Path, batches: int, clock=time.process_time, **options: object) -> float:
    with _loader(folder, **options) as loader:
        for _ in range(batches // 4):
            assert next(loader).input_ids.shape == (ROWS, CONTEXT)
        started = clock()
        for _ in range(batches):
            next(loader)
        return batches * ROWS / (clock() - started)


def _slow_rate(folder: Path, batches: int) -> float:
    read = Shard.read

    def slow_read(shard: Shard, row: int) -> object:
        time.sleep(0.005)
        return read(shard, row)

    with mock.patch.object(Shard, "read", slow_read):
        return _rate(folder, batches, time.perf_counter)


def _first_batch(folder: Path) -> float:
    """From opening the folder to holding a batch."""
    train = folder / "text" / "train"
    first = json.loads((train / "index.json").read_bytes())["shards"][0]
    names = [f"copy-{number}.mds" for number in range(-(-22_000_000 // first["samples"]))]
    for name in names:
        os.link(train / first["raw_data"]["basename"], train / name)
    entries = [first | {"raw_data": first["raw_data"] | {"basename": name}} for name in names]
    (train / "index.json").write_bytes(encode_index(entries))
    manifest = json.loads((folder / "manifest.json").read_bytes())
    manifest["details"]["sources"]["text"]["indexes"]["train"] = describe(train / "index.json").checksum
    (folder / "manifest.json").write_text(json.dumps(manifest))
    seconds = []
    for step in (0, 500_000, 1_000_000):
        started = time.perf_counter()
        with _loader(folder, step) as loader:
            next(loader)
            seconds.append(time.perf_counter() - started)
    return max(seconds)
