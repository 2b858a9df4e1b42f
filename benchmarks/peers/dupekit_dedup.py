"""IN.jsonl OUT: near-dedup with marin-dupekit's MinHash kernels, fed by Arrow. Prints JSON.

Its n-grams are of characters. Four bands of 32 put its threshold near 0.95. A document goes if an earlier one shares
a bucket with it, with no check of their similarity.
"""

import itertools
import json
import sys
import time

import pyarrow as pa
import pyarrow.json
from dupekit import Transformation, transform

STEPS = [
    Transformation.CleanText("text", "words"),
    Transformation.MinHash("words", "signature", num_perms=128, ngram_size=5, seed=0),
    Transformation.MinHashLSH("signature", "buckets", num_bands=4),
    Transformation.SelectColumns(["buckets"]),
]

source, out = sys.argv[1:]
started, seen, removed = time.process_time(), set(), 0
with open(source, "rb") as file, open(out, "wb") as kept:
    while lines := file.readlines(1 << 22):
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=1 << 30)
        [batch] = pyarrow.json.read_json(pa.BufferReader(b"".join(lines)), options).to_batches()
        stays = []
        for buckets in transform(batch, STEPS)["buckets"].to_pylist():
            stays.append(seen.isdisjoint(buckets or ()))
            seen.update(buckets or ())
        kept.writelines(itertools.compress(lines, stays))
        removed += stays.count(False)
print(json.dumps({"seconds": time.process_time() - started, "removed": removed}))
