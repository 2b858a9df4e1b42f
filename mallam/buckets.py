"""Objects in S3, GCS, Azure or a plain folder: one spelling of a URL, one set of credentials, one set of errors.

The clients and their environment variables are those that mosaicml-streaming uses.
"""

import contextlib
import io
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from .errors import RunError, UserError
from .files import atomic_file, is_url, storage_problem
from .retry import retry
from .runlog import EXIT_STATUS

T = TypeVar("T")

RETRY_S = 60.0
_CONNECT_S, _READ_S = 10, 60
_PARTS_AT_ONCE = 8
# Each client has its own exceptions, and may not be installed, so they are told apart by name.
_BAD_SETUP = {
    "ClientAuthenticationError",
    "DefaultCredentialsError",
    "NoCredentialsError",
    "ParamValidationError",
    "PartialCredentialsError",
    "ProfileNotFound",
    "RefreshError",
}


class Unavailable(RunError):
    """The service is slow or down, which says nothing about what it holds."""

    exit_status = EXIT_STATUS["interrupted"]

    def __init__(self, message: str, http_status: int | None = None) -> None:
        super().__init__(message)
        self.http_status = http_status


def request(url: str, action: Callable[[], T], retry_s: float | Callable[[Any], float] | None = None) -> T:
    """Runs one request to any storage service, and retries it after a transient fault.

    Raises FileNotFoundError only when the service itself says so, UserError when it refuses, and else Unavailable.
    """

    def attempt() -> T:
        try:
            return action()
        except (UserError, RunError):
            raise
        except Exception as error:
            raise _translated(url, error) from error

    timeout_s = RETRY_S if retry_s is None else retry_s
    return retry(attempt, on=Unavailable, timeout_s=timeout_s, first_pause_s=0.5, max_pause_s=30)


def _translated(url: str, error: Exception) -> Exception:
    if isinstance(error, ImportError):
        return UserError(f"{url} needs its cloud's client ({error}). Run: pip install 'mallam[remote]'")
    if isinstance(error, OSError) and (problem := storage_problem(error)):
        return RunError(problem)
    # The Hub's client wraps any failure in a FileNotFoundError of its own, so only the status counts.
    status, text = _http_status(error) or _http_status(error.__cause__), str(error).strip().partition("\n")[0]
    if status == 404 and not any(code in str(error) for code in ("NoSuchBucket", "ContainerNotFound")):
        return FileNotFoundError(f"{url} does not exist.")
    if status == 404:
        return _no_bucket(url)
    refused = status is not None and 400 <= status < 500 and status not in (408, 409, 429)
    bad_setup = type(error).__name__ in _BAD_SETUP and not getattr(error, "retryable", False)
    if (refused and "RequestTimeout" not in text) or bad_setup or type(error) is ValueError:
        return UserError(
            f"Cannot use {url}: {text.rstrip('.')}. Check the URL, and the credentials in the environment."
        )
    return Unavailable(f"Cannot reach {url}: {text or type(error).__name__}", status)


def _http_status(error: BaseException | None) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        found = [getattr(response, "status_code", None), getattr(error, "code", None)]
    return next((int(status) for status in found if isinstance(status, int)), None)


def _no_bucket(url: str) -> UserError:
    return UserError(f"The bucket of {url} does not exist. Create it, or correct the URL.")


class Bucket(ABC):
    """The objects under one URL, by their keys relative to it. An object appears whole or not at all."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.retry_s: float | None = None
        self._name, _, path = url.partition("://")[2].partition("/")
        self._prefix = f"{path}/" if path else ""

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Every object whose key starts with `folder`, which ends in a slash."""
        try:
            found = request(self.url, lambda: self._list(self._prefix + folder), self.retry_s)
        except FileNotFoundError:
            raise _no_bucket(self.url) from None
        return {key.removeprefix(self._prefix): size for key, size in found.items() if not key.endswith("/")}

    def upload(self, key: str, source: Path | bytes) -> None:
        def send() -> None:
            with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
                self._put(self._prefix + key, file)

        if isinstance(source, Path):
            source.stat()  # a missing local file is no fault of the service
        try:
            request(f"{self.url}/{key}", send, self.retry_s)
        except FileNotFoundError:
            raise _no_bucket(self.url) from None

    def download(self, key: str, path: Path) -> None:
        def receive() -> None:
            with path.open("wb") as file:
                self._get(self._prefix + key, file)

        request(f"{self.url}/{key}", receive, self.retry_s)

    def read(self, key: str) -> bytes:
        def receive() -> bytes:
            self._get(self._prefix + key, file := io.BytesIO())
            return file.getvalue()

        return request(f"{self.url}/{key}", receive, self.retry_s)

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            request(f"{self.url}/{key}", lambda: self._delete(self._prefix + key), self.retry_s)

    @abstractmethod
    def _list(self, prefix: str) -> dict[str, int]: ...

    @abstractmethod
    def _put(self, key: str, file: BinaryIO) -> None: ...

    @abstractmethod
    def _get(self, key: str, file: BinaryIO) -> None: ...

    @abstractmethod
    def _delete(self, key: str) -> None: ...


class _S3(Bucket):
    def __init__(self, url: str, **options: str | None) -> None:
        import boto3
        from botocore.config import Config

        super().__init__(url)
        options.setdefault("endpoint_url", os.environ.get("S3_ENDPOINT_URL"))
        config = Config(
            connect_timeout=_CONNECT_S,
            read_timeout=_READ_S,
            retries={"mode": "standard", "total_max_attempts": 2},
            max_pool_connections=64,
            # Several services that resemble S3 refuse the checksums that boto3 adds by default.
            request_checksum_calculation="when_required" if options["endpoint_url"] else None,
        )
        self._client = boto3.Session().client("s3", config=config, **options)

    def _list(self, prefix: str) -> dict[str, int]:
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=prefix)
        return {entry["Key"]: entry["Size"] for page in pages for entry in page.get("Contents", ())}

    def _put(self, key: str, file: BinaryIO) -> None:
        from boto3.exceptions import S3UploadFailedError

        extra = {"ACL": acl} if (acl := os.environ.get("S3_CANNED_ACL")) else {}
        if isinstance(file, io.BytesIO):
            self._client.put_object(Bucket=self._name, Key=key, Body=file, **extra)
            return
        try:  # by name, its parts are streamed; of an open file, boto3 holds 80 MB in memory
            self._client.upload_file(file.name, self._name, key, ExtraArgs=extra)
        except S3UploadFailedError as error:
            raise error.__context__ or error from None  # the service's own error has the status

    def _get(self, key: str, file: BinaryIO) -> None:
        self._client.download_fileobj(self._name, key, file)

    def _delete(self, key: str) -> None:
        self._client.delete_object(Bucket=self._name, Key=key)


class _Gcs(Bucket):
    def __init__(self, url: str) -> None:
        from google.cloud.storage import Client

        super().__init__(url)
        self._bucket = Client(project=None).bucket(self._name)

    def _list(self, prefix: str) -> dict[str, int]:
        return {blob.name: blob.size for blob in self._bucket.list_blobs(prefix=prefix, retry=None)}

    def _put(self, key: str, file: BinaryIO) -> None:
        size = file.seek(0, os.SEEK_END)
        self._bucket.blob(key, chunk_size=32 << 20).upload_from_file(file, rewind=True, size=size)

    def _get(self, key: str, file: BinaryIO) -> None:
        self._bucket.blob(key).download_to_file(file, retry=None)

    def _delete(self, key: str) -> None:
        self._bucket.blob(key).delete(retry=None)


class _Azure(Bucket):
    def __init__(self, url: str) -> None:
        from azure.identity import DefaultAzureCredential
        from azure.storage.blob import ContainerClient

        super().__init__(url)
        options: dict[str, Any] = {
            "retry_total": 1,
            "initial_backoff": 0,
            "connection_timeout": _READ_S,  # it covers sending a block too
            "max_single_put_size": 8 << 20,
            "max_block_size": 8 << 20,
        }
        if connection := os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
            self._container = ContainerClient.from_connection_string(connection, self._name, **options)
        elif account := os.environ.get("AZURE_ACCOUNT_NAME"):
            credential = os.environ.get("AZURE_ACCOUNT_ACCESS_KEY") or DefaultAzureCredential()
            endpoint = f"https://{account}.blob.core.windows.net"
            self._container = ContainerClient(endpoint, self._name, credential, **options)
        else:
            raise UserError(f"{url} needs the account: set AZURE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING.")

    def _list(self, prefix: str) -> dict[str, int]:
        blobs = self._container.list_blobs(name_starts_with=prefix or None, include="metadata")
        # An account with a hierarchical namespace lists its folders as blobs.
        return {blob.name: blob.size for blob in blobs if not (blob.metadata or {}).get("hdi_isfolder")}

    def _put(self, key: str, file: BinaryIO) -> None:
        self._container.upload_blob(key, file, overwrite=True, max_concurrency=_PARTS_AT_ONCE)

    def _get(self, key: str, file: BinaryIO) -> None:
        self._container.download_blob(key, max_concurrency=_PARTS_AT_ONCE).readinto(file)

    def _delete(self, key: str) -> None:
        self._container.delete_blob(key)


class _Folder(Bucket):
    def _path(self, key: str) -> Path:
        """The folder is made when needed, but not its parent: that may be a volume which is not mounted."""
        root = Path(self.url)
        if not root.parent.is_dir():
            raise UserError(f"The folder {root.parent} does not exist. Create it, or mount its volume.")
        return root / key

    def _list(self, prefix: str) -> dict[str, int]:
        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        sizes = {}
        for folder, _, names in os.walk(self._path(prefix), onerror=fail):
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):  # a temporary file that has taken its name since
                    sizes[str(path.relative_to(self.url))] = path.stat().st_size
        return sizes

    def _put(self, key: str, file: BinaryIO) -> None:
        with atomic_file(self._path(key)) as target:
            shutil.copyfileobj(file, target, 1 << 20)

    def _get(self, key: str, file: BinaryIO) -> None:
        try:
            source = self._path(key).open("rb")
        except FileNotFoundError:
            raise _Absent from None
        with source:
            shutil.copyfileobj(source, file, 1 << 20)

    def _delete(self, key: str) -> None:
        (path := self._path(key)).unlink(missing_ok=True)
        if path.parent.parent.name == "checkpoints":
            with contextlib.suppress(OSError):  # it goes with its last file
                path.parent.rmdir()


class _Absent(Exception):
    """A folder's 404."""

    code = 404


def check_url(url: str) -> None:
    scheme, _, rest = url.partition("://")
    name = rest.partition("/")[0]
    if "@" in name or "?" in rest:
        raise UserError(
            f"The {scheme}:// URL seems to hold credentials, which would be stored. Put them in the environment."
        )
    if scheme not in ("s3", "gs", "azure", "azure-dl") or not name:
        raise UserError(f"Cannot use {url}: a URL must start with s3://BUCKET, gs://BUCKET or azure://CONTAINER.")
    if scheme.startswith("azure") and "." in name:
        raise UserError(f"Cannot use {url}: write azure://CONTAINER/PATH, with the account in AZURE_ACCOUNT_NAME.")


def open_bucket(location: str | Path) -> Bucket:
    """The bucket or folder at this URL or absolute path. It sends no request yet."""
    url = str(location).rstrip("/")
    if not is_url(url):
        return _Folder(url)
    check_url(url)
    if url.startswith("gs://") and {"GCS_KEY", "GCS_SECRET"} <= os.environ.keys():
        keys = {"aws_access_key_id": os.environ["GCS_KEY"], "aws_secret_access_key": os.environ["GCS_SECRET"]}
        return request(url, lambda: _S3(url, endpoint_url="https://storage.googleapis.com", region_name="auto", **keys))
    kind: Callable[[str], Bucket] = _S3 if url.startswith("s3") else _Gcs if url.startswith("gs") else _Azure
    return request(url, lambda: kind(url))
