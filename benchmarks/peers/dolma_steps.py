"""IN.jsonl FOLDER dedup|tag: dolma's Bloom-filter deduper or its taggers. Prints JSON.

Both only write attributes. Its mixer, which would then write the kept documents, is not run.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

source, folder, step = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
# Importing dolma downloads NLTK's sentence splitter unless this folder exists. These steps do not use it.
(folder / "nltk" / "tokenizers" / "punkt" / "PY3").mkdir(parents=True)
os.environ["NLTK_DATA"] = str(folder / "nltk")

import dolma  # noqa: E402
import msgspec  # noqa: E402
from dolma.core.data_types import InputSpec  # noqa: E402


def dedup():
    """A whole document is one paragraph, so it goes if 95% of its word 5-grams were seen, in any documents."""
    (folder / "documents").mkdir()
    documents, started = shutil.copy(source, folder / "documents"), time.process_time()
    ngrams = {"ngram_length": 5, "stride": 0, "overlap_threshold": 0.95, "skip_short_paragraphs": False}
    paragraphs = {"attribute_name": "copy", "paragraph_separator": "\0", "by_ngram": ngrams}
    # With 95% of the n-grams needed, a loose filter is enough, and it takes the fewest hashes.
    size = {"size_in_bytes": 0, "estimated_doc_count": source.stat().st_size // 6, "desired_false_positive_rate": 0.1}
    dolma.deduper(
        {
            "documents": [documents],
            "dedupe": {"name": "copies", "paragraphs": paragraphs},
            "bloom_filter": {"file": str(folder / "bloom"), "read_only": False, **size},
            "work_dir": {"input": str(folder / "in"), "output": str(folder / "out")},
            "processes": 1,
        }
    )
    seconds = time.process_time() - started
    with (folder / "attributes" / "copies" / source.name).open() as lines:
        return {"seconds": seconds, "removed": sum(bool(json.loads(line)["attributes"]["copy"]) for line in lines)}


def tag():
    """The CPU seconds of each tagger, with its reading and writing. Each is the fastest of its kind."""
    seconds, decoder = {}, msgspec.json.Decoder(InputSpec)
    for name in ("gopher_v2", "c4_v2", "pii_regex_with_counts_fast_v2", "cld2_doc_v2"):
        tagger, started = dolma.TaggerRegistry.get(name)(), time.process_time()
        with source.open("rb") as lines, (folder / name).open("wb") as out:
            out.writelines(msgspec.json.encode(tagger.tag(decoder.decode(line))) + b"\n" for line in lines)
        seconds[name] = time.process_time() - started
    return seconds


print(json.dumps({"dedup": dedup, "tag": tag}[step]()))
