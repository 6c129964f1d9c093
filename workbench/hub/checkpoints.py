"""How large a checkpoint's weights are, and which of them are still to download."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from workbench.errors import WorkbenchError
from workbench.files import as_path
from workbench.hub.listing import PATIENCE_S
from workbench.hub.reading import Checkpoint, quiet, reading, why_no_answer
from workbench.units import size_text

# In the order that transformers prefers. A repository often holds the same weights in several formats.
_WHOLE = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
_WEIGHTS = [*_WHOLE, "adapter_model.safetensors", "adapter_model.bin"]  # its base model is fetched as it loads
_SAVED = {".json", ".safetensors", ".bin", ".txt", ".model"}  # what save_pretrained() writes


@dataclass(frozen=True)
class Weights:
    size: int  # in bytes, as all sizes here
    place: str
    missing: dict[str, int] = field(default_factory=dict)  # the size of each file to download

    def __str__(self) -> str:
        size, left = size_text(self.size), sum(self.missing.values())
        if not self.missing:
            return f"{size}, {self.place}"
        return f"{size} to download" if left == self.size else f"{size}, of which {size_text(left)} to download"


def weights_of(name: str) -> Weights:
    """Of a folder, or of a Hub id whose config was just read, which brings the cache's revision up to date."""
    if (folder := Path(name).expanduser()).is_dir():
        if not (files := _files_in(folder)):
            raise WorkbenchError(f"The folder {name} lacks its weights, such as {_WEIGHTS[0]}.")
        return Weights(sum(files.values()), "in this folder")
    here = _cached_files(name)
    if not any(file.endswith(".safetensors") for file in here):
        try:
            there = _files_on_hub(name)
        except WorkbenchError:
            if not here:
                raise
        else:
            missing = {file: size for file, size in there.items() if _cached(name, file) is None}
            return Weights(sum(there.values()), "cached", missing)
    return Weights(sum(here.values()), "cached")


def fetched(checkpoint: Checkpoint) -> str:
    """What to give `from_pretrained()`: the checkpoint's name, or if it has only .bin weights, their cached folder.

    Given the Hub id of such a checkpoint, transformers asks a service to convert it, and downloads the result too.
    """
    first = next(filter(checkpoint.file, [file for file in _WHOLE if file in checkpoint.files()] or _WHOLE), "")
    if not first.startswith("pytorch_model"):
        return checkpoint.name
    for shard in set(checkpoint.json(first)["weight_map"].values()) if first.endswith(".json") else ():
        checkpoint.file(shard)
    return str(checkpoint.folder)


def is_cached(name: str) -> bool:
    try:
        return bool(_cached_files(name))
    except HFValidationError:  # a stray folder in the cache
        return False


def stamp(name: str) -> frozenset[tuple[Path, int, int]]:
    """A value that changes when a model's folder does. It is empty for a Hub id."""
    folder = as_path(name)
    if not any((folder / config).is_file() for config in ("config.json", "adapter_config.json")):
        return frozenset()
    stats = {file: file.stat() for file in folder.iterdir() if file.suffix in _SAVED and file.is_file()}
    return frozenset((file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items())


def _choose(present: Collection[str], fetch: Callable[[str], str | Path]) -> list[str]:
    """The files that hold the weights, given the files that there are and a way to open one."""
    first = next((file for file in _WEIGHTS if file in present), None)
    if first is None or not first.endswith(".json"):
        return [first] if first else []
    return sorted(set(json.loads(Path(fetch(first)).read_bytes())["weight_map"].values()))


def _files_in(folder: Path) -> dict[str, int]:
    """Empty unless all the weights are there."""
    try:
        files = _choose([file.name for file in folder.iterdir()], folder.joinpath)
        return {file: (folder / file).stat().st_size for file in files}
    except (OSError, ValueError, KeyError):
        return {}


def _cached(name: str, file: str) -> Path | None:
    path = try_to_load_from_cache(name, file)
    return Path(path) if isinstance(path, str) else None


def _cached_files(name: str) -> dict[str, int]:
    config = _cached(name, "config.json")
    return _files_in(config.parent) if config else {}


def _files_on_hub(name: str) -> dict[str, int]:
    try:
        with quiet():
            listed = HfApi().model_info(name, files_metadata=True, timeout=PATIENCE_S).siblings or ()
            sizes = {file.rfilename: file.size for file in listed}
            files = {
                file: sizes[file] or get_hf_file_metadata(hf_hub_url(name, file), timeout=PATIENCE_S).size or 0
                for file in _choose(sizes, partial(_small_file, name))
            }  # a mirror may list no sizes
    except Exception as error:
        raise WorkbenchError(f"The size of {name} is unknown: {why_no_answer(error)}.") from error
    if not files:
        raise WorkbenchError(f"{name} has no weights under a usual name, such as {_WEIGHTS[0]}.")
    return files


def _small_file(name: str, file: str) -> str:
    with reading(name):
        return hf_hub_download(name, file)
