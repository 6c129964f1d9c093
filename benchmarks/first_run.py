"""How long a default run of MiniLM-L6 takes in the panel, in JupyterLab and Chromium, once the model is downloaded."""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import workbench as wb

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from lab import open_lab

# The milliseconds from a click on a tab until the kernel has shown or hidden the form.
SWITCH = """async (name) => {
  const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
  const form = document.querySelector(".wb-form"), shown = () => form.style.display !== "none";
  await sleep(300);
  const start = performance.now();
  [...document.querySelectorAll(".wb-tabs button")].find((tab) => tab.textContent.trim() === name).click();
  while (shown() !== (name === "Compare")) await sleep(2);
  return performance.now() - start;
}"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshot", type=Path, help="save a picture of the finished panel")
    screenshot = parser.parse_args().screenshot
    wb.load("sentence-transformers/all-MiniLM-L6-v2", device="cpu")

    with tempfile.TemporaryDirectory() as folder, open_lab(Path(folder), height=2000) as page:
        panel = page.locator(".wb-panel")
        panel.get_by_text("✓ Supported").first.wait_for()
        run = panel.get_by_role("button", name=re.compile("Run$"))
        run.click()
        start = time.perf_counter()
        for event, selector, most in (("first chart", ".wb-timing .point", 15), ("finished", "text=Finished in", 90)):
            page.locator(selector).first.wait_for()
            seconds = time.perf_counter() - start
            print(f"target: {event} within {most} s of Run: {seconds:.1f} s, {'met' if seconds <= most else 'MISSED'}")
        if screenshot:
            page.wait_for_timeout(1000)
            top, bottom = panel.bounding_box(), page.locator(".wb-results .wb-scroll").last.bounding_box()
            page.screenshot(path=screenshot, clip={**top, "height": bottom["y"] + bottom["height"] - top["y"]})

        run.click()
        page.get_by_text("Timing: round").wait_for()
        waits = [page.evaluate(SWITCH, ("Code", "Compare")[turn % 2]) for turn in range(20)]
        answers = f"median {statistics.median(waits):.0f} ms, worst {max(waits):.0f} ms"
        print(f"target: a control answers within 200 ms during a run: {answers}")
