"""The wheel in an environment of its own, used far from the checkout: `lab`, `fetch`, and the launcher's cards."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import urllib.error
import urllib.request
import venv
from pathlib import Path

import pytest
from lab import open_lab, serve
from playwright.sync_api import expect
from wheels import ROOT, install

from workbench.ui.notebooks import place

pytestmark = pytest.mark.slow
NOTEBOOKS = ROOT / "notebooks"
LESSONS = sorted(NOTEBOOKS.glob("lesson-*.ipynb"))


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It has the wheel, and borrows the dependencies of the environment that runs the tests."""
    prefix = tmp_path_factory.mktemp("environment")
    venv.create(prefix, symlinks=True)
    install(ROOT, tmp_path_factory.mktemp("wheel"), python=prefix / "bin/python")
    (packages,) = prefix.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return prefix


@pytest.fixture(scope="module")
def environment(prefix):
    borrowed = Path(sys.prefix, "share/jupyter")
    for extension in (borrowed / "labextensions").iterdir():
        if not extension.name.startswith("workbench"):
            (prefix / "share/jupyter/labextensions" / extension.name).symlink_to(extension)
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "JUPYTER_PATH")}
    return inherited | {"JUPYTERLAB_DIR": str(borrowed / "lab")}


def test_lab_puts_the_notebook_in_the_folder_that_it_serves_and_asks_for_a_token(prefix, environment, tmp_path):
    (served := tmp_path / "café & notes").mkdir()
    with serve(tmp_path, [prefix / "bin/workbench", "lab", f"--notebook-dir={served}"], environment) as (
        address,
        token,
    ):
        get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        with pytest.raises(urllib.error.HTTPError, match="403"):
            get(f"{address}/api/contents")
        listing = json.load(get(f"{address}/api/contents?token={token}"))
    assert [file["name"] for file in listing["content"]] == ["workbench.ipynb"]
    assert (served / "workbench.ipynb").read_bytes() == (NOTEBOOKS / "workbench.ipynb").read_bytes()
    assert not (tmp_path / "workbench.ipynb").exists()


def test_lab_keeps_a_changed_notebook_and_a_link_to_one_that_is_away(tmp_path):
    notebook = tmp_path / "workbench.ipynb"
    notebook.write_text("mine")
    place(tmp_path)
    assert notebook.read_text() == "mine"
    notebook.unlink()
    notebook.symlink_to(tmp_path / "unmounted.ipynb")
    place(tmp_path)
    assert notebook.is_symlink()


def test_fetch_finds_the_lessons_and_says_why_it_cannot_go_on(prefix, environment, tmp_path):
    offline = environment | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run(
        [prefix / "bin/workbench", "fetch"], cwd=tmp_path, env=offline, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "all-MiniLM-L6-v2, and HF_HUB_OFFLINE is set" in done.stderr


@pytest.mark.browser
def test_from_the_cards_of_a_plain_jupyterlab_to_a_finished_run(prefix, environment, bert_folder, tmp_path):
    (folder := tmp_path / "my class").mkdir()
    changed = folder / LESSONS[0].name
    changed.write_text(mine := LESSONS[0].read_text(encoding="utf-8").replace("What does padding", "My notes on"))

    with open_lab(tmp_path, command=[prefix / "bin/python", "-m", "jupyterlab"], environment=environment) as page:
        cards = page.locator(".jp-LauncherCard[data-category='Optimization workbench']:visible")
        expect(cards).to_have_count(1 + len(LESSONS), timeout=60_000)
        page.locator(".jp-DirListing-item", has_text=folder.name).dblclick()
        expect(page.locator(".jp-Launcher-cwd")).to_have_text(folder.name)

        for number, lesson in enumerate(LESSONS, 1):  # each card's caption is its lesson's question
            title = json.loads(lesson.read_bytes())["cells"][0]["source"][0]
            assert title == f"# {number}. {cards.nth(number).get_attribute('title')}\n"
            assert f'"{lesson.name}"' in (ROOT / "extensions/launcher/static/remoteEntry.js").read_text("utf-8")
        cards.nth(1).click()
        expect(page.get_by_role("heading", name="My notes on")).to_be_visible(timeout=60_000)

        page.get_by_title("New Launcher").first.click()
        cards.first.click()
        panel = page.locator(".wb-panel")
        panel.get_by_label("Model", exact=True).fill(bert_folder)
        panel.get_by_label("Model", exact=True).press("Enter")
        for name in ("BetterTransformer", "ONNX"):
            panel.get_by_role("checkbox", name=name).uncheck()
        panel.get_by_role("button", name=re.compile("Run$")).click()
        expect(page.locator(".wb-status")).to_contain_text("Finished", timeout=180_000)
        expect(panel.locator(".wb-table .wb-match")).to_have_count(1)
        expect(page.locator(".wb-results")).to_contain_text("small-bert")

    assert changed.read_text(encoding="utf-8") == mine
    assert {file.name for file in folder.glob("*.ipynb")} == {changed.name, "workbench.ipynb"}
