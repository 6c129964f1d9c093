"""Follow tutorial.md in JupyterLab, retake its pictures and the README's, and print what the panel said.

It takes about six minutes. Run it on a quiet machine, since the pictures show real times.
"""

import io
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Locator, Page, expect

DOCS = Path(__file__).parent
sys.path.append(str(DOCS.parent / "tests/support"))

from lab import open_lab, with_this_launcher  # noqa: E402
from panel_actions import choose, open_tab, press, upload  # noqa: E402

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def take(page: Page, name: str, first: Locator, last: Locator, margin: int = 6) -> None:
    """The panel's whole width, from the top of `first` to the bottom of `last`."""
    page.evaluate("document.activeElement.blur()")
    page.mouse.move(0, 0)
    first.evaluate("element => element.scrollIntoView({block: 'start'})")
    page.locator(".jp-WindowedPanel-outer").evaluate("element => element.scrollBy(0, -40)")
    page.wait_for_timeout(1000)  # for the charts
    panel, top, bottom = (part.bounding_box() for part in (page.locator(".wb-panel"), first, last))
    y, end = top["y"] - margin, bottom["y"] + bottom["height"] + 6
    shot = page.screenshot(clip={"x": panel["x"], "y": y, "width": panel["width"], "height": end - y})
    Image.open(io.BytesIO(shot)).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
        DOCS / name, optimize=True
    )


def pick(page: Page, model: str) -> None:
    choose(page, model)
    expect(page.locator(".wb-facts")).to_contain_text(re.compile(r"takes text · \d"))


def run(page: Page, tab: Locator, button: str = "Run") -> None:
    press(page, button)
    expect(tab.locator(".wb-status")).not_to_contain_text("Finished")
    expect(tab.locator(".wb-status")).to_contain_text("Finished")
    print(tab.inner_text(), flush=True)


def follow_the_tutorial(page: Page, folder: Path) -> None:
    panel, tab = page.locator(".wb-panel"), page.locator(".wb-tab:not(.wb-folded)")
    pick(page, CLASSIFIER)
    take(page, "tutorial-form.png", panel, tab.locator(".wb-run"), margin=0)
    run(page, tab)
    take(page, "tutorial-compare.png", tab.locator(".wb-verdict"), tab.locator(".wb-numbers"))

    open_tab(page, "Find the best")
    page.get_by_label("Inputs", exact=True).select_option("My own")
    upload(page, DOCS / "reviews.csv")
    expect(page.locator(".wb-summary")).to_contain_text("✓")
    page.get_by_label("Quality limit").fill("5")
    take(page, "tutorial-inputs.png", page.locator(".wb-tabs"), tab.locator(".wb-run"))
    run(page, tab)
    take(page, "tutorial-best.png", tab.locator(".wb-verdict"), tab.locator(".wb-quality"))

    page.get_by_label("New folder for the winner").fill("sentiment")
    press(page, "Save")
    print(tab.locator(".wb-saved").inner_text(), flush=True)
    subprocess.run([sys.executable, "sentiment/run.py", "The soup was cold."], cwd=folder, check=True)

    run(page, tab, "How many requests a second")
    take(page, "tutorial-capacity.png", tab.locator(".wb-capacity"), tab.locator(".wb-load"))

    expect(page.locator(".wb-kept-run")).to_have_count(3)
    with page.expect_response(lambda response: response.request.method == "PUT" and "ipynb" in response.url):
        page.keyboard.press("Control+s")
    print(f"The notebook takes {(folder / 'workbench.ipynb').stat().st_size:,} bytes.", flush=True)


def follow_the_readme(page: Page) -> None:
    tab = page.locator(".wb-tab:not(.wb-folded)")
    page.get_by_label("Inputs", exact=True).select_option("Built-in sample")
    pick(page, EMBEDDER)
    page.get_by_label("Quality limit").fill("10")
    run(page, tab)
    take(page, "panel.png", page.locator(".wb-panel"), tab.locator(".wb-quality"), margin=0)


def main() -> None:
    expect.set_options(timeout=180_000)
    with (
        tempfile.TemporaryDirectory() as home,
        tempfile.TemporaryDirectory() as folder,
        open_lab(Path(folder), environment=with_this_launcher(Path(home))) as page,
    ):
        expect(page.locator(".wb-facts")).to_contain_text("takes")
        follow_the_tutorial(page, Path(folder))
        follow_the_readme(page)


if __name__ == "__main__":
    main()
