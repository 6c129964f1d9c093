"""Opening the workbench notebook in JupyterLab."""

import shutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import staged

NOTEBOOK = "workbench.ipynb"
UPLOAD_BYTES = 2**28  # an upload is one message to the kernel, and the server's own limit is 10 MB


def launch(options: Sequence[str]) -> None:
    """Serve the current folder, with a copy of the notebook in it. One that is already there is never replaced."""
    from jupyterlab.labapp import LabApp

    if not Path(NOTEBOOK).exists():
        with staged(Path(NOTEBOOK)) as draft:
            shutil.copyfile(_installed_notebook(), draft)
    # extensions/open-panel reads this, and runs the cell that opens the panel.
    settings = {"page_config_data": {"workbenchNotebook": NOTEBOOK}, "websocket_max_message_size": UPLOAD_BYTES}
    LabApp.launch_instance(
        [f"--LabApp.default_url=/lab/tree/{NOTEBOOK}", f"--ServerApp.tornado_settings={settings}", *options]
    )


def _installed_notebook() -> Path:
    for file in metadata.files("optimization-workbench") or ():
        if file.name == NOTEBOOK:
            return Path(file.locate())
    raise WorkbenchError(f"The installation has no {NOTEBOOK}. Install the workbench again with pip.")
