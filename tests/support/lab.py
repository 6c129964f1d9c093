"""`workbench lab` and a browser to drive it."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[2]
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
WORKBENCH_LAB = (sys.executable, "-m", "workbench", "lab")


@contextmanager
def serve(folder, command=WORKBENCH_LAB, environment=os.environ):
    """Start the real command in `folder`, with Jupyter settings of its own, and yield its address and token."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token, log = secrets.token_hex(16), folder / ".lab.log"
    homes = {f"JUPYTER_{name}_DIR": str(folder / f".{name}") for name in ("CONFIG", "DATA", "RUNTIME")}
    options = ["--no-browser", "--allow-root", f"--port={port}", "--ip=127.0.0.1"]
    options.append("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate")
    news = folder / ".CONFIG/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    news.parent.mkdir(parents=True)
    news.write_text('{"fetchNews": "false"}')
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, *options],
            cwd=folder,
            env=environment | homes | {"JUPYTER_TOKEN": token},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        deadline = time.monotonic() + 90
        while not ("is running at" in log.read_text() and _is_listening(port)):  # it says so a moment before
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}", token
    finally:
        server.terminate()
        server.wait(30)


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def browse(address, token, width=1366, height=1500):
    """Yield the page that the server opens. While it is open, this thread can start no other Playwright."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(180_000)
        page.goto(f"{address}/?token={token}")
        yield page


@contextmanager
def open_lab(folder, width=1366, height=1500, **server):
    """Serve `folder`, and yield the page that the command opens."""
    with serve(folder, **server) as served, browse(*served, width, height) as page:
        yield page


def with_this_launcher(folder):
    """An environment in which Jupyter finds this tree's launcher and notebooks, not the copies made by the install."""
    launcher = shutil.copytree(ROOT / "extensions/launcher", folder / "labextensions/workbench-launcher")
    shutil.copytree(ROOT / "notebooks", launcher / "static/notebooks")
    return os.environ | {"JUPYTER_PATH": str(folder)}
