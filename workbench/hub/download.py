"""Downloading weights into the Hub's cache, with progress in bytes and a way to stop.

The Hub client's Xet transfers cannot be stopped from a thread, nor can a stalled connection. So the client runs in a
process of its own, download_process.py, where an interrupt ends the transfer and removes its partial file.
"""

import json
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_token

from workbench.errors import WorkbenchError
from workbench.hub.reading import rate_limit_text
from workbench.units import size_text

POLL_S = 0.1
GRACE_S = 10.0  # to clean up after an interrupt


def download(name: str, files: Mapping[str, int], watch: Callable[[int, int], None], stop: threading.Event) -> None:
    """Fetch `files`, given with their sizes. `watch` gets the bytes done and the bytes in all, on this thread."""
    total, cache = sum(files.values()), Path(constants.HF_HUB_CACHE)
    if total > (free := shutil.disk_usage(cache).free):
        raise WorkbenchError(
            f"{name} needs {size_text(total)}, and {cache} has {size_text(free)} free. "
            "Make room, or set HF_HOME to a larger disk."
        )
    news: dict[str, Any] = {"done": 0}
    watch(0, total)
    with _start(name, files, cache) as process:
        assert process.stdin
        reader = threading.Thread(target=_listen, args=(process.stdout, news), name="workbench-download", daemon=True)
        reader.start()
        try:
            while process.poll() is None and not stop.wait(POLL_S):
                watch(min(news["done"], total), total)
        finally:
            process.stdin.close()
            reader.join(GRACE_S)
            if reader.is_alive():
                process.kill()
                reader.join()
    if stop.is_set():
        raise WorkbenchError(f"The download of {name} was stopped. Run starts it again.")
    if "limited" in news:
        raise WorkbenchError(f"{rate_limit_text(news['limited'])} Then run again: the files that are whole stay.")
    if process.returncode:
        cause = news.get("error", f"exit status {process.returncode}")
        raise WorkbenchError(f"The download of {name} failed ({cause}). Check the connection, and run again.")
    watch(total, total)


def _listen(lines: Iterable[bytes], news: dict[str, Any]) -> None:
    for line in lines:
        news.update(json.loads(line))


def _start(name: str, files: Mapping[str, int], cache: Path) -> subprocess.Popen[bytes]:
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": str(cache), "HF_TOKEN": get_token()}
    return subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("download_process.py")), name, *files],
        env=os.environ | {key: value for key, value in settings.items() if value},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # interrupting a cell is no reason to stop
    )
