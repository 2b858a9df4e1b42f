"""Runs in datatrove's environment: FineWeb2's three filters, with its published limits for Icelandic.

Prints the ids of the documents that they drop, as JSON.
"""

import gzip
import json
import sys

from datatrove.data import Document
from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter

LANGUAGE = "isl_Latn"
STOP_WORDS = ["og", "í", "á", "að", "sem", "er", "var", "til", "við", "en", "af", "um", "hann", "með"]
repetition = GopherRepetitionFilter(
    language=LANGUAGE,
    dup_line_frac=0.292,
    top_n_grams=list(enumerate((0.21, 0.183, 0.163), 2)),
    dup_n_grams=list(enumerate((0.157, 0.15, 0.143, 0.126, 0.114, 0.104), 5)),
    **dict.fromkeys(("dup_para_frac", "dup_line_char_frac", "dup_para_char_frac"), 0),
)
lines = FineWebQualityFilter(
    language=LANGUAGE, line_punct_thr=0.095, new_line_ratio=0.25, short_line_thr=999, char_duplicates_ratio=0.1
)
words = GopherQualityFilter(
    language=LANGUAGE,
    stop_words=STOP_WORDS,
    min_stop_words=2,
    min_avg_word_length=2,
    max_avg_word_length=13,
    max_non_alpha_words_ratio=0.8,
)

with gzip.open(sys.argv[1]) as file:
    documents = [Document(row["text"], row["id"]) for row in map(json.loads, file)]
dropped = [each.id for each in documents if any(step.filter(each) is not True for step in (repetition, lines, words))]
print(json.dumps(dropped))
