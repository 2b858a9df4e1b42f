"""The folder that each stage writes."""

DOCUMENT_FOLDERS = {"scrape": "documents", "clean": "clean", "dedup": "dedup"}
DATA_FOLDERS = DOCUMENT_FOLDERS | {"tokenizer": "tokenizer", "pack": "shards"}
"""In `data_dir`, which runs can share."""
RUN_FOLDERS = {"train": "train", "eval": "eval", "export": "model", "finetune": "finetune"}
"""In `run_dir`."""
