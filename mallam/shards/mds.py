"""Encodes and decodes MDS, the shard format of mosaicml-streaming.

A shard is a uint32 count, count + 1 uint32 offsets, the JSON of its columns, and the records.
A record is the uint32 sizes of its variable columns, then every column in the order of their names.
"""

import json
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash
import zstandard

Entry = dict[str, Any]
"""One shard, as index.json describes it."""

INDEX = "index.json"
VERSION = 2

RECORD_HEAD = struct.Struct("<IQ")
"""A record of ours starts with the size of `lengths`, and the checksum of all that follows the two."""

_HEADER_KEYS = [
    "column_encodings",
    "column_names",
    "column_sizes",
    "compression",
    "format",
    "hashes",
    "size_limit",
    "version",
]


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    return np.dtype(np.uint16 if vocab_size <= 1 << 16 else np.uint32)


def describe(dtype: np.dtype[Any], context: int, masked: bool, compression: str | None, size_limit: int) -> Entry:
    """What all shards of one kind have in common."""
    columns: list[tuple[str, str, int | None]] = [
        ("checksum", "uint64", 8),
        ("input_ids", f"ndarray:{dtype.name}:{context}", dtype.itemsize * context),
        ("lengths", "ndarray:uint32", None),
    ]
    if masked:
        columns.append(("loss_mask", f"ndarray:uint8:{context}", context))
    names, encodings, sizes = map(list, zip(*columns, strict=True))
    values = encodings, names, sizes, compression, "mds", ["xxh3_64"], size_limit, VERSION
    return dict(zip(_HEADER_KEYS, values, strict=True))


def header_json(entry: Entry) -> bytes:
    return json.dumps({key: entry[key] for key in _HEADER_KEYS}, sort_keys=True).encode()


def encode_record(ids: bytes, lengths: bytes, mask: bytes) -> bytes:
    """Encodes one sample from its padded ids, its uint32 document lengths, and its loss mask or nothing."""
    count = len(lengths) // 4
    code = 0 if count < 1 << 8 else 1 if count < 1 << 16 else 2
    shape = bytes([1 << 2 | code]) + count.to_bytes(1 << code, "little")
    body = b"".join((ids, shape, lengths, mask))
    return RECORD_HEAD.pack(len(shape) + len(lengths), xxhash.xxh3_64_intdigest(body)) + body


def encode_shard(name: str, records: Sequence[bytes], kind: Entry) -> tuple[bytes, Entry]:
    """The file to store, which is compressed if the kind says so, and its entry for the index."""
    header = header_json(kind)
    offsets = np.cumsum([4 * (len(records) + 2) + len(header), *map(len, records)]).astype("<u4")
    data = b"".join((struct.pack("<I", len(records)), offsets.tobytes(), header, *records))
    entry = {**kind, "samples": len(records), "raw_data": _file_info(name, data), "zip_data": None}
    if kind["compression"]:
        data = zstandard.compress(data, 3)
        entry["zip_data"] = _file_info(f"{name}.zstd", data)
    return data, entry


def _file_info(name: str, data: bytes) -> dict[str, Any]:
    return {"basename": name, "bytes": len(data), "hashes": {"xxh3_64": xxhash.xxh3_64_hexdigest(data)}}


def stored_file(entry: Entry) -> dict[str, Any]:
    """Name, size and hashes of the file that a writer leaves behind."""
    info: dict[str, Any] = entry["zip_data"] or entry["raw_data"]
    return info


def encode_index(entries: Sequence[Entry]) -> bytes:
    return json.dumps({"shards": entries, "version": VERSION}, sort_keys=True).encode()


def moved_under(folder: str, entry: Entry) -> Entry:
    """The entry as the index of a parent folder lists it."""
    files = {key: entry[key] for key in ("raw_data", "zip_data") if entry[key]}
    return entry | {key: info | {"basename": f"{folder}/{info['basename']}"} for key, info in files.items()}


def column_bytes(record: bytes, entry: Entry, column: int) -> bytes:
    """Reads one column of any MDS record."""
    variable = entry["column_sizes"].count(None)
    given = iter(struct.unpack_from(f"<{variable}I", record))
    sizes = [next(given) if size is None else size for size in entry["column_sizes"]]
    if 4 * variable + sum(sizes) != len(record):
        raise ValueError("the sizes of its columns do not add up")
    start = 4 * variable + sum(sizes[:column])
    return record[start : start + sizes[column]]


_DTYPE_CODES = {8: "u1", 9: "i1", 16: "<u2", 17: "<i2", 32: "<u4", 33: "<i4", 64: "<u8", 65: "<i8"}


def holds_integer_array(encoding: str, size: int | None) -> bool:
    """`uint16` with no fixed size is the original MaLLaM's array; in stock MDS it is a single number."""
    if encoding.startswith("ndarray"):
        return "float" not in encoding
    return size is None and encoding in ("uint16", "uint32", "int32", "int64")


def decode_array(data: bytes, encoding: str) -> npt.NDArray[np.integer]:
    """The values of a column that `holds_integer_array`, flattened."""
    kind, *details = encoding.split(":")
    if kind != "ndarray":
        return np.frombuffer(data, kind)
    if not details and data[0] not in _DTYPE_CODES:
        raise ValueError("its tokens are not integers")
    dtype, start = (details[0], 0) if details else (_DTYPE_CODES[data[0]], 1)
    if len(details) < 2:
        start += 1 + ((data[start] >> 2) << (data[start] & 3))
    return np.frombuffer(data, dtype, offset=start)
