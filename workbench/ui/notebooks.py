"""The notebooks that the wheel installs: opening the workbench's, and downloading the lessons' models."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

from workbench.errors import WorkbenchError, explain
from workbench.files import staged
from workbench.hub.listing import listed_files
from workbench.units import size_text

NOTEBOOK = "workbench.ipynb"


def installed(pattern: str) -> list[Path]:
    """Those whose names match, in order."""
    listed = metadata.files("optimization-workbench") or ()
    found = sorted(Path(file.locate()) for file in listed if file.match(pattern))
    if not found or not all(path.is_file() for path in found):
        raise WorkbenchError(f"The installation lacks {pattern}. Install the workbench again with pip.")
    return found


def launch(options: Sequence[str]) -> None:
    """Start JupyterLab, with a copy of the notebook in the folder that it serves."""
    from jupyterlab.labapp import LabApp

    # extensions/launcher reads this, and runs the cell that opens the panel.
    settings = {"page_config_data": {"workbenchNotebook": NOTEBOOK}}
    server = LabApp.initialize_server(
        [f"--LabApp.default_url=/lab/tree/{NOTEBOOK}", f"--ServerApp.tornado_settings={settings}", *options]
    )
    place(Path(server.root_dir))  # an option or Jupyter's own config may have moved it from the current folder
    server.start()


def place(folder: Path) -> None:
    """Copy the notebook into `folder`. One that is already there is never replaced."""
    path = folder / NOTEBOOK
    if not (path.exists() or path.is_symlink()):
        with staged(path) as draft:
            shutil.copyfile(installed(NOTEBOOK)[0], draft)


def fetch(dry_run: bool = False) -> None:
    """Print each model's size, and then download what the cache lacks."""
    models = files_of(installed("lesson-*.ipynb"))
    total, missing = 0, dict[tuple[str, str], int]()
    for model, files in models.items():
        found = {file: _look_up(model, file) for file in files}
        absent = {(model, file): size for file, (size, is_cached) in found.items() if not is_cached}
        size = sum(size for size, _ in found.values())
        state = f"{size_text(sum(absent.values()))} to download" if absent else "in the cache"
        print(f"{model:{max(map(len, models))}}  {size_text(size):>9}  {state}", flush=True)
        total, missing = total + size, missing | absent
    print(f"{size_text(total)} in all, of which {size_text(sum(missing.values()))} to download.", flush=True)
    if dry_run:
        return
    for model, file in missing:
        with _asking_for(model, file):
            hf_hub_download(model, file)
    for model in models:
        if listed_files(model) is None:  # the cache keeps the list, which tells offline that other files do not exist
            raise WorkbenchError(
                f"The Hub did not list the files of {model}. Connect, and run `workbench fetch` again."
            )
    print(f"The models are in {constants.HF_HUB_CACHE}. With no network, set HF_HUB_OFFLINE=1 before `workbench lab`.")


def files_of(lessons: Iterable[Path]) -> dict[str, list[str]]:
    """By Hub id. Each notebook's metadata lists the files that it reads."""
    models: dict[str, list[str]] = {}
    for lesson in lessons:
        for model, files in json.loads(lesson.read_bytes())["metadata"]["workbench"]["models"].items():
            models[model] = sorted({*models.get(model, ()), *files})
    return models


def _look_up(model: str, file: str) -> tuple[int, bool]:
    """Its size in bytes, and whether the cache has it. Offline, the cached revision is the one that counts."""
    if constants.HF_HUB_OFFLINE:
        if isinstance(path := try_to_load_from_cache(model, file), str):
            return Path(path).stat().st_size, True
        raise WorkbenchError(f"The cache lacks {file} of {model}, and HF_HUB_OFFLINE is set. Unset it, and connect.")
    with _asking_for(model, file):
        info = hf_hub_download(model, file, dry_run=True)
        if info.file_size is None:
            raise WorkbenchError("The Hub did not give its size.")
    return info.file_size, not info.will_download


@contextmanager
def _asking_for(model: str, file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # from the Hub, the connection or the disk
        raise WorkbenchError(
            f"Cannot fetch {file} of {model}. {explain(error)} Finished files are kept: run `workbench fetch` again."
        ) from error
