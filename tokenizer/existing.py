"""Tokenizer folders: what they hold, and fetching one from a path, the Hub or a bucket. No heavy imports."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

from mallam.console import warn
from mallam.errors import UserError
from mallam.files import describe, digest_of, is_url, read_json
from mallam.hub_names import HUB_NAME, HUB_PREFIX, existing_folder_or_hub_name
from mallam.manifest import MANIFEST, Format, damage, read_manifest
from mallam.shards import remote

TOKENIZER = Format("tokenizer", 1)
COMPARISON = Format("tokenizer comparison", 1)
COMPARISON_FILE = "comparison.json"
"""Beside the manifest but not in it: a new comparison is no new tokenizer."""
FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
PROBES = [
    "Harga <s>RM50</s> jadi RM1234.50,\r\n\tkata O'Neil.   I'LL  pergi \n\n",
    "def f(x):\n    return x  # <pad> <|user|>",
    "سلامت داتڠ\u200c، வணக்கம், 你好，世界。 👩\u200d🔬 e\u0301 ▁",
]
"""Text on which tokenizers and encoders most often go wrong."""
# For these classes, transformers takes tokenizer.json as it is. The others rebuild parts of it.
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def is_ready(folder: Path) -> bool:
    """Whether the folder's tokenizer.json is all there is to know about how it encodes."""
    try:
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    except (OSError, ValueError):
        return False
    return settings.get("tokenizer_class") in _PLAIN_CLASSES and (folder / "tokenizer.json").is_file()


def tokenizer_digest(folder: Path) -> str:
    return digest_of([describe(folder / name).checksum for name in FILES if (folder / name).is_file()])


def check_folder(folder: Path) -> bool:
    """Returns whether mallam made the folder. If so, refuses a newer format or a damaged file."""
    recorded = read_json(path) if (path := folder / MANIFEST).is_file() else None
    if not isinstance(recorded, dict) or recorded.get("format") != TOKENIZER.name:
        return False
    if (manifest := read_manifest(folder, TOKENIZER)) and (problem := damage(folder, manifest, read_files=True)):
        raise UserError(
            f"{problem}. Restore it from a copy, or make the tokenizer again. If you edited it on purpose, use a copy "
            f"of the folder without its {MANIFEST}."
        )
    return True


def label(name: Path | str) -> str:
    """What stored files call a tokenizer: never a whole path of this machine."""
    if isinstance(name, Path):
        return "/".join(name.parts[1:][-2:])
    return hub_name if HUB_NAME.fullmatch(hub_name := name.removeprefix(HUB_PREFIX)) else name


def locate(name: Path | str) -> Path | str:
    """Returns an existing path, a bucket's URL or a Hub name. A mistyped path is refused, not looked up on the Hub."""
    if isinstance(name, str) and is_url(label(name)):
        remote.check_url(name)
        return name
    return existing_folder_or_hub_name(name)


def fetch(name: Path | str, target: Path, for_training: bool = True) -> list[str]:
    """Puts the tokenizer into `target`, and returns the names of its files."""
    place = locate(name)
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        converted = Path(scratch, "converted")
        if isinstance(place, str):
            folder = _download(place, Path(scratch)) if is_url(place) else _convert(place, converted)
        elif place.is_file() and place.suffix == ".json" and place.name not in FILES:
            raise UserError(f"Cannot use {name} alone. Name a folder with {FILES[0]} and {FILES[1]}.")
        else:
            check_folder(folder := place.parent if place.is_file() else place)
        if folder != converted and not is_ready(folder):
            folder = _convert(str(folder), converted)
        names = [file for file in FILES if (folder / file).is_file()]
        for file in names:
            shutil.copyfile(folder / file, target / file)
    if for_training:
        check_usable(name, target)
    return names


def check_usable(name: Path | str, folder: Path) -> None:
    from mallam.shards import Encoder

    try:
        encoder = Encoder(folder)
    except UserError:
        raise UserError(f"The tokenizer {name} has no eos_token, and documents must end with one.") from None
    if changed := [t for t, ids in zip(PROBES, encoder.encode(PROBES), strict=True) if encoder.decode(ids) != t]:
        warn(f"The tokenizer {name} changes some text, such as {changed[0]!r}. The model will see it so changed.")


def _download(url: str, folder: Path) -> Path:
    for file in FILES:
        with contextlib.suppress(FileNotFoundError):
            remote.download(f"{url.rstrip('/')}/{file}", folder / file)
    if not (folder / FILES[0]).exists():
        raise UserError(f"{url} holds no {FILES[0]}, or these credentials may not see it.")
    return folder


def _convert(name: str, target: Path) -> Path:
    from transformers import AutoTokenizer

    try:
        AutoTokenizer.from_pretrained(name, trust_remote_code=False).save_pretrained(target)
    except Exception as error:  # each class and the Hub's client raise their own kinds
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"Cannot load the tokenizer {name}: {cause} Name a folder or Hub repository that AutoTokenizer loads."
        ) from None
    if not (target / FILES[0]).is_file():
        raise UserError(f"The tokenizer {name} has no form that the `tokenizers` library runs. Choose another.")
    return target
