"""Opening the workbench notebook in JupyterLab."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from workbench.files import staged
from workbench.ui.notebooks import installed

NOTEBOOK = "workbench.ipynb"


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
