"""Downloads shards and tokenizers from buckets and the Hub, through mosaicml-streaming where it can."""

import importlib
import importlib.util
import os
import sys
import types
from pathlib import Path
from typing import Any

from .. import buckets
from ..errors import UserError

HUB = "hf://datasets/"
_INSTALL = "pip install 'mallam[remote]' && pip install --no-deps mosaicml-streaming==0.13.0"


def streaming() -> Any:
    """The library, without its datasets for images and text, which need versions that we cannot have."""
    if "streaming" not in sys.modules and importlib.util.find_spec("streaming"):
        for name in ("streaming.multimodal", "streaming.text", "streaming.vision"):
            sys.modules.setdefault(name, types.ModuleType(name))
    try:
        return importlib.import_module("streaming")
    except ImportError as error:
        raise UserError(f"These shards need mosaicml-streaming ({error}). Run: {_INSTALL}") from None


def check_url(url: str) -> None:
    if not url.startswith("hf://"):
        buckets.check_url(url)
    elif not url.startswith(HUB) or url.count("/") < 4:
        raise UserError(f"Cannot use {url}: on the Hub, write {HUB}OWNER/NAME.")


def hub_location(url: str) -> tuple[str, str]:
    """The repository, and the path within it."""
    owner, name, *inside = url.removeprefix(HUB).split("/")
    return f"{owner}/{name}", "/".join(inside)


def download(url: str, path: Path) -> None:
    """Retries a transient fault. Raises FileNotFoundError only if the service says that there is no such object."""
    check_url(url)
    try:
        if url.startswith(HUB):
            buckets.request(url, lambda: _from_hub(url, path))
        elif _streaming_reads(url):
            buckets.request(url, lambda: _through_streaming(url, path))
        else:
            folder, _, name = url.rpartition("/")
            buckets.open_bucket(folder).download(name, path)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _streaming_reads(url: str) -> bool:
    """It misreads Azure's URLs, hides errors under GCS's HMAC keys, and is beyond a plain `pip install`."""
    served = url.startswith("s3://") or (url.startswith("gs://") and "GCS_KEY" not in os.environ)
    return served and importlib.util.find_spec("streaming") is not None


def _through_streaming(url: str, path: Path) -> None:
    path.unlink(missing_ok=True)  # it would take a file that is there for done
    streaming().base.storage.download.CloudDownloader.direct_download(url, str(path))


def _from_hub(url: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    repository, name = hub_location(url)
    Path(hf_hub_download(repository, name, repo_type="dataset", local_dir=path.parent / ".hub")).replace(path)
