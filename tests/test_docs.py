"""The manual's examples run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: code
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if (code := "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)))
}


@pytest.mark.hub
@pytest.mark.parametrize("page", sorted(EXAMPLES.keys() - {"panel.md"}))  # the browser tests run that one
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(EXAMPLES[page], names)
    assert names.keys() & {"report", "hidden", "tokens"}
