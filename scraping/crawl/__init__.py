"""The crawler, which stores responses as WARC files. Nothing here decides what the text of a page is."""
