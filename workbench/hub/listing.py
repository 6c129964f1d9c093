"""Which files a model on the Hub has. The Hub's answer is kept in its cache, so that it is still known offline."""

import json
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, constants, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from workbench.errors import WorkbenchError
from workbench.files import staged

PATIENCE_S = 5.0  # for answers that a person waits for, and can do without
_WEIGHTS, _HEAD = re.compile(r"\.(safetensors|bin)$"), re.compile(r"For[A-Z]|LMHead")


def listed_files(name: str, revision: str | None = None) -> list[str] | None:
    """The paths of all its files, or None if neither the Hub nor the cache can tell."""
    try:
        info = HfApi().model_info(name, revision=revision, timeout=PATIENCE_S)
    except Exception:  # a file that is needed is then asked for by name, and that request reports the cause
        return _remembered(name, revision)
    files = sorted(file.rfilename for file in info.siblings or ())
    if files and info.sha and info.sha.isalnum():
        with suppress(OSError, WorkbenchError):  # a cache may be read-only
            if not (record := _record(name, info.sha)).exists():
                record.parent.mkdir(parents=True, exist_ok=True)
                with staged(record) as draft:
                    draft.write_text(json.dumps(files), encoding="utf-8")
    return files or None


def snapshot(name: str, revision: str | None = None) -> Path | None:
    """The folder in the cache that holds the files which were downloaded."""
    found = (try_to_load_from_cache(name, file, revision=revision) for file in ("config.json", "adapter_config.json"))
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def files_in(folder: Path) -> list[str]:
    """Two levels deep."""
    return sorted(file.relative_to(folder).as_posix() for depth in ("*", "*/*") for file in folder.glob(depth))


def _record(name: str, commit: str) -> Path:
    folder = repo_folder_name(repo_id=name, repo_type="model")
    return Path(constants.HF_HUB_CACHE, folder, ".workbench", f"{commit}.json")


def _remembered(name: str, revision: str | None) -> list[str] | None:
    if not (folder := snapshot(name, revision)):
        return None
    if (record := _record(name, folder.name)).is_file():
        return json.loads(record.read_bytes())
    # Only a download of the whole repository takes .gitattributes, and only sentence-transformers takes the model card
    # with its modules. Both leave every file that shapes the model in the cache.
    files = files_in(folder)
    is_whole = ".gitattributes" in files or {"README.md", "modules.json"} <= set(files)
    return files if is_whole or _is_whole_in_transformers(folder, files) else None


def _is_whole_in_transformers(folder: Path, files: list[str]) -> bool:
    """Whether transformers has loaded it, and its own head gives its answer, as `pipeline()` then takes it.

    An embedder's answer, and a reranker's, depend on files of sentence-transformers that transformers never asks for.
    """
    if "config.json" not in files or "modules.json" in files or not any(map(_WEIGHTS.search, files)):
        return False
    config = json.loads((folder / "config.json").read_bytes())
    kind = str(config.get("architectures"))
    is_reranker = "SequenceClassification" in kind and len(config.get("id2label") or ()) == 1
    return bool(_HEAD.search(kind)) and not is_reranker
