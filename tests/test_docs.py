"""The manual's examples run."""

import functools
import re
import runpy
import shlex
import threading
from pathlib import Path

import pytest

import workbench as wb
from workbench import cli

ROOT = Path(__file__).parents[1]
PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))
}


def blocks(text, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


EXAMPLES = {page.name: code for page, text in PAGES.items() if (code := blocks(text, "python"))}


@pytest.fixture(scope="module")
def optimize_once():
    """Two pages start with the same search, which is slow."""
    return functools.cache(wb.optimize)


@pytest.mark.hub
@pytest.mark.parametrize("page", sorted(EXAMPLES))
def test_examples(page, tmp_path, monkeypatch, optimize_once):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(wb, "optimize", optimize_once)
    monkeypatch.setattr("workbench.runs.selection.FIRST_TEXTS", 4)
    monkeypatch.setattr("workbench.data.calibration.MOST_CALIBRATION", 8)
    names = {}
    exec(EXAMPLES[page], names)
    for thread in threading.enumerate():  # a panel reads its model's config
        if thread.name == "workbench":
            thread.join()
    assert names.keys() & {"report", "best", "hidden", "tokens", "panel"}


def test_the_commands_parse():
    lines = re.findall(r"(?m)^workbench (?!lab)(.*)", "\n".join(blocks(text, "sh") for text in PAGES.values()))
    assert len(lines) > 5
    for line in lines:
        assert cli._parser().parse_args(shlex.split(line, comments=True)).run


def test_the_links_lead_somewhere():
    for page, text in PAGES.items():
        for path, heading in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        ):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            titles = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            assert not heading or heading in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]


def test_the_glossary_is_current():
    written = runpy.run_path(ROOT / "docs/glossary_page.py")["text"]()
    assert PAGES[ROOT / "docs/glossary.md"] == written, "Run python docs/glossary_page.py."


def test_the_readme_leads_to_every_page():
    linked = {ROOT / path for path in re.findall(r"\]\(([^)#]+\.md)", PAGES[ROOT / "README.md"])}
    assert linked == PAGES.keys() - {ROOT / "README.md"}
