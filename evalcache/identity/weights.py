"""Identifies the weights behind a local path or a Hugging Face Hub name, without loading them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from evalcache.errors import IdentityError
from evalcache.identity.files import FileDigests

_WEIGHT_SUFFIXES = {".safetensors", ".gguf", ".pt", ".pth", ".bin", ".ckpt", ".onnx"}
# A Hub repository's commit is found by fetching the first of these small files that it has.
_HUB_ENTRY_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json", "params.json")
# A config's `auto_map` names a class in another repository as "ORG/REPO--module.Class".
_CODE_IN_OTHER_REPO = re.compile(r'"([\w.-]+/[\w.-]+)--[\w.]+"')


class Checkpoint(NamedTuple):
    """A checkpoint's id, and where its files are."""

    # Parts such as "files:DIGEST" or "commit:HASH", joined by "+".
    id: str
    path: Path


def locate(
    name: str, digests: FileDigests, subfolder: str = "", entry: str = "", **hub_options: Any
) -> Checkpoint:
    """Find and identify what `from_pretrained(name)` would load.

    The id also covers an adapter's base model, and any other repository whose code the model runs.
    `entry` names a file that the Hub repository holds, if it may have no config.
    """
    path = Path(name).expanduser()
    if name and path.exists():
        parts = [f"files:{digests.of_path(path)}"]
        if subfolder:
            parts.append(f"files:{digests.of_path(path / subfolder)}")
    else:
        path = _hub_snapshot(name, subfolder, entry, hub_options)
        parts = [f"commit:{path.name}"]
        if edits := digests.of_edits_in_snapshot(path):
            parts.append(f"edits:{edits}")
    hub_options.pop("revision", None)  # It is a revision of this repository, and not of the others.
    parts += [
        locate(other, digests, **hub_options).id
        for other in _other_checkpoints_used(path / subfolder)
        if other != name
    ]
    return Checkpoint("+".join(parts), path)


def is_checkpoint(value: object) -> bool:
    """Return whether a value is the path of a weights file, or of a folder with one or a config."""
    if not isinstance(value, str | Path) or not value:
        return False
    path = Path(value)
    try:
        if path.is_dir():
            files = path.iterdir()
            return any(f.suffix in _WEIGHT_SUFFIXES or f.name == "config.json" for f in files)
        return path.suffix in _WEIGHT_SUFFIXES and path.is_file()
    except (OSError, ValueError):  # A text such as a prompt may be too long to be a path.
        return False


def _hub_snapshot(repo: str, subfolder: str, entry: str, options: dict[str, Any]) -> Path:
    """Return the folder in the Hub's cache that the loader would use. Its name is the commit.

    This fetches one small file as the loader does, so both get the same commit, online or not.
    """
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError as error:
        raise IdentityError(
            f"{repo!r} is not a local path. For a Hub model, run: pip install huggingface_hub"
        ) from error

    reason: Exception | None = None
    for filename in filter(None, (*_HUB_ENTRY_FILES, entry)):
        relative = Path(subfolder, filename)
        try:
            file = Path(hf_hub_download(repo, relative.as_posix(), **options))
        except EntryNotFoundError as error:
            reason = error
        except Exception as error:  # The client raises its HTTP library's errors too.
            reason = error
            break
        else:
            return file.parents[len(relative.parts) - 1]
    raise IdentityError(
        f"{repo!r} is neither a local path nor a Hub model that can be read from here "
        f"({type(reason).__name__}). Check the name and revision, or run: hf auth login"
    ) from reason


def _other_checkpoints_used(folder: Path) -> Iterator[str]:
    """Yield the name of an adapter's base model, and of each repository whose code is used."""
    adapter = folder / "adapter_config.json"
    if adapter.is_file():
        try:
            base = json.loads(adapter.read_bytes()).get("base_model_name_or_path")
        except ValueError as error:
            raise IdentityError(f"{adapter} is not valid JSON: {error}.") from error
        if base:
            yield base
    for name in ("config.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            text = (folder / name).read_text("utf-8", "replace")
            for auto_map in re.findall(r'"auto_map"\s*:\s*\{[^}]*\}', text):
                yield from sorted(set(_CODE_IN_OTHER_REPO.findall(auto_map)))
