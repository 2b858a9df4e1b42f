"""Reads each kind of source as batches: files, WARC files, stored crawls and datasets."""
