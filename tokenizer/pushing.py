"""Copies the tokenizer and shards to a volume, a bucket or the Hub. A push that was cut resumes."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from mallam import buckets
from mallam.batching import in_groups
from mallam.config import RunConfig
from mallam.console import Progress, human_bytes, say
from mallam.errors import UserError
from mallam.files import FileEntry, atomic_path, describe, expand_home, is_url
from mallam.manifest import MANIFEST, Format, listed_files
from mallam.shards import remote
from mallam.shards.catalog import read_catalog, refuse_changing, standing_claims
from mallam.shards.storage import read_small

_RECORD, _FORMAT = "pushed.json", Format("push", 1)
# These are rewritten when a source is added, and no run depends on their content.
_SUMMARIES = ("shards/index.json", "tokenizer/comparison.json", f"tokenizer/{MANIFEST}", f"shards/{MANIFEST}")
_GROUP_FILES, _GROUP_BYTES = 99, 10 * 10**9  # with the record, the 100 files that the Hub advises for a commit
_UPLOAD_THREADS = 8
_HUB_RATE_WINDOW_S = 3900.0  # it limits commits by the hour


class Destination(Protocol):
    def read(self, name: str) -> bytes:
        """Raises FileNotFoundError if there is no such file."""

    def checksums(self, names: Sequence[str]) -> dict[str, str]:
        """Of the files that are there."""

    def send(self, names: Sequence[str], record: Mapping[str, str]) -> None:
        """Copies the files, and then notes that the destination holds `record`."""


def push(data_dir: str | Path, destination: str | Path, *, overwrite: bool = False, public: bool = False) -> list[str]:
    """Copies `tokenizer/` and `shards/` to a folder or URL, and returns the files that were not yet there."""
    folder, place = expand_home(data_dir).resolve(), str(destination).rstrip("/")
    files = _committed_files(folder)
    target = _destination(folder, place, public)
    record = target.checksums(list(files))
    missing = [name for name, entry in files.items() if record.get(name) != entry.checksum]
    # A summary is replaced freely only beside files of ours.
    ours = any(record.get(name) == files[name].checksum for name in files)
    if replaced := [name for name in missing if name in record and not (ours and name in _SUMMARIES)]:
        _check_replacing(place, replaced[0], overwrite)
    _check_unlisting(folder, place, target, overwrite)
    if replaced:
        record = {name: checksum for name, checksum in record.items() if name not in replaced}
        target.send([], record)  # from here on, their content is unknown
    total = sum(files[name].size for name in missing)
    sized = ((name, files[name].size) for name in missing if name not in _SUMMARIES)
    groups = [group for group, _ in in_groups(sized, _GROUP_BYTES, _GROUP_FILES)]
    with Progress("pushing", total) as progress:
        for group in groups + [[name] for name in missing if name in _SUMMARIES]:
            for name in group:
                if not (folder / name).is_file() or describe(folder / name) != files[name]:
                    raise UserError(f"{folder / name} is missing or damaged. Delete it, and run `mallam run`.")
            record |= {name: files[name].checksum for name in group}
            target.send(group, record)
            progress.advance(sum(files[name].size for name in group))
    say(f"Copied {len(missing):,} of {len(files):,} files ({human_bytes(total)}); {place} is complete.")
    return missing


def refuse_stored_keys(config: RunConfig) -> None:
    """Shards that release 0.1.0 made may hold a source's API key in their documents' ids or text."""
    import pyarrow.parquet as pq

    for name, source in config.sources.items():
        for path in (config.data_dir / "shards" / name).rglob("*.parquet") if source.url_keys else ():
            text = json.dumps(pq.ParquetFile(path).read().to_pydict(), default=str)
            if source.url_keys.hide(text) != text:
                raise UserError(
                    f"{path} holds the key in the URL of the source '{name}', so nothing was pushed. "
                    "Make the shards again in a new run_dir, which stores no key."
                )


def _committed_files(folder: Path) -> dict[str, FileEntry]:
    """In the order of sending: indexes first, so a half-replaced source cannot be opened, and manifests last."""
    files: dict[str, FileEntry] = {}
    for part in ("tokenizer", "shards"):
        if not (folder / part / MANIFEST).is_file():
            raise UserError(f"{folder / part} is not finished. Run `mallam run --until pack` first.")
        files |= {f"{part}/{name}": entry for name, entry in listed_files(folder / part).items()}
    summaries = {name: describe(folder / name) for name in _SUMMARIES if (folder / name).exists()}
    rank = {"index.json": 0, MANIFEST: 2}
    names = sorted(files.keys() - summaries.keys(), key=lambda name: (rank.get(Path(name).name, 1), name))
    return {name: files[name] for name in names} | summaries


def _destination(folder: Path, place: str, public: bool) -> Destination:
    if place.startswith("hf://"):
        return _Hub(folder, place, public)
    if public:
        raise UserError("--public goes with hf://datasets/OWNER/NAME. A bucket's own settings decide who can read it.")
    return _Bucket(folder, place) if is_url(place) else _Volume(folder, place)


def _check_replacing(place: str, name: str, overwrite: bool) -> None:
    if claims := [] if is_url(place) else standing_claims(Path(place).expanduser() / "shards"):
        raise UserError(
            f"{place} holds another {name}, and the run in {claims[0].run_dir} depends on it. Choose another "
            f"destination or, to give that run up, {claims[0].remedy}."
        )
    if not overwrite:
        raise UserError(
            f"{place} holds another {name}. Choose another destination, or pass --overwrite if no run reads it."
        )


def _check_unlisting(folder: Path, place: str, target: Destination, overwrite: bool) -> None:
    """Our manifest replaces the destination's, so training would no longer see a source that only theirs lists."""
    catalog = read_catalog(folder / "shards")
    assert catalog is not None
    if not is_url(place):
        refuse_changing(Path(place, "shards").expanduser(), {name: s.digest for name, s in catalog.sources.items()})
    theirs = _read_json(target, f"shards/{MANIFEST}") or {}
    if not overwrite and (lost := theirs.get("details", {}).get("sources", {}).keys() - catalog.sources.keys()):
        raise UserError(
            f"{place} has the source '{min(lost)}', which this push would leave out. Choose another destination, "
            "or pass --overwrite if no run reads it."
        )


def _read_json(target: Destination, name: str) -> Any:
    try:
        return json.loads(target.read(name))
    except FileNotFoundError:
        return None
    except ValueError:
        raise UserError(f"The destination's {name} is not mallam's, or is damaged. Choose another place.") from None


def _recorded(target: Destination, url: str, present: Sequence[str]) -> dict[str, str]:
    """The record of earlier pushes. Without one, the files that are present are someone else's."""
    if (stored := _read_json(target, _RECORD)) is None:
        return dict.fromkeys(present, "")
    return dict(_FORMAT.checked(Path(url, _RECORD), stored)["files"])


def _encoded(record: Mapping[str, str]) -> bytes:
    return json.dumps(_FORMAT.stamped({"files": record}), indent=1).encode()


class _Volume:
    """It needs no record: its files appear whole, and can be read."""

    def __init__(self, source: Path, place: str) -> None:
        self._source, self._target = source, expand_home(place)

    def read(self, name: str) -> bytes:
        return (self._target / name).read_bytes()

    def checksums(self, names: Sequence[str]) -> dict[str, str]:
        return {name: describe(self._target / name).checksum for name in names if (self._target / name).is_file()}

    def send(self, names: Sequence[str], record: Mapping[str, str]) -> None:
        for name in names:
            with atomic_path(self._target / name) as temporary:
                shutil.copyfile(self._source / name, temporary)


class _Bucket:
    def __init__(self, source: Path, url: str) -> None:
        self._source, self._bucket = source, buckets.open_bucket(url)
        self._has_record = False

    def read(self, name: str) -> bytes:
        return self._bucket.read(name)

    def checksums(self, names: Sequence[str]) -> dict[str, str]:
        present = self._bucket.sizes()
        if any(key.startswith(".backup/") for key in present):
            raise UserError(f"{self._bucket.url} holds a run's backup. Push to another path.")
        self._has_record = _RECORD in present
        record = _recorded(self, self._bucket.url, [name for name in names if name in present])
        return {name: checksum for name, checksum in record.items() if name in present}

    def send(self, names: Sequence[str], record: Mapping[str, str]) -> None:
        if not self._has_record:  # so that the files of a first group that is cut are known for ours
            self._bucket.upload(_RECORD, _encoded({}))
            self._has_record = True
        with ThreadPoolExecutor(_UPLOAD_THREADS) as pool:
            list(pool.map(lambda name: self._bucket.upload(name, self._source / name), names))
        self._bucket.upload(_RECORD, _encoded(record))


class _Hub:
    """Each group is one commit, with the record in it."""

    def __init__(self, source: Path, url: str, public: bool) -> None:
        from huggingface_hub import HfApi

        remote.check_url(url)
        self._source, self._url, self._api = source, url, HfApi()
        self._repository, inside = remote.hub_location(url)
        self._prefix = f"{inside}/" if inside else ""
        self._call(self._api.create_repo, private=not public, exist_ok=True)
        if self._call(self._api.repo_info).private == public:
            state, remedy = ("private", "leave out") if public else ("public", "add")
            raise UserError(
                f"The dataset {self._repository} is {state}, so nothing was pushed. The shards hold your whole corpus, "
                f"with its URLs. To push there, {remedy} --public."
            )

    def read(self, name: str) -> bytes:
        if (content := read_small(f"{self._url}/{name}")) is None:
            raise FileNotFoundError(name)
        return content

    def checksums(self, names: Sequence[str]) -> dict[str, str]:
        present = set(self._call(self._api.list_repo_files))
        return _recorded(self, self._url, [name for name in names if self._prefix + name in present])

    def send(self, names: Sequence[str], record: Mapping[str, str]) -> None:
        from huggingface_hub import CommitOperationAdd

        contents = {name: self._source / name for name in names} | {_RECORD: _encoded(record)}

        def commit(repository: str, **options: Any) -> None:
            additions = [CommitOperationAdd(self._prefix + name, content) for name, content in contents.items()]
            self._api.create_commit(repository, additions, commit_message="mallam push", **options)

        self._call(commit)

    def _call(self, method: Callable[..., Any], **options: Any) -> Any:
        try:
            return buckets.request(
                self._url,
                lambda: method(self._repository, repo_type="dataset", **options),
                lambda error: _HUB_RATE_WINDOW_S if error.http_status == 429 else buckets.RETRY_S,
            )
        except FileNotFoundError:
            raise UserError(f"The Hub does not show {self._repository}. Check its owner, and HF_TOKEN.") from None
