"""What a user does to the panel, for the browser tests."""

import re

from playwright.sync_api import expect


def run_the_opening_cell(page):
    page.locator(".wb-panel").evaluate_all("panels => panels.forEach(panel => panel.dataset.used = true)")
    page.locator(".jp-CodeCell .cm-content").first.click()
    page.keyboard.press("Control+Enter")
    expect(page.locator(".wb-panel:not([data-used]) .wb-facts")).to_contain_text(re.compile("takes|✗"))


def finish_a_run(page, model, unticked=("BetterTransformer", "ONNX")):
    choose(page, model)
    for name in unticked:
        page.get_by_label(name, exact=True).uncheck()
    press(page, "Run")
    expect(page.locator(".wb-status").first).to_contain_text("Finished")


def choose(page, model):
    page.get_by_label("Model", exact=True).fill(str(model))
    page.get_by_label("Model", exact=True).press("Enter")


def press(page, name):
    page.locator(".wb-panel").get_by_role("button", name=re.compile(rf"\b{name}\b")).click()  # Run is not Runs


def drawn(page, chart, expression):
    return page.locator(f".wb-{chart} .js-plotly-plot").evaluate(f"plot => {expression}")


def click_in_passing(within, chart, across, up):
    """Click a map as a hand does: the button goes down as the pointer arrives, and the pointer moves on at once."""
    image = within.locator(f".wb-{chart} .hm image")
    page = image.page
    image.scroll_into_view_if_needed()
    box = image.bounding_box()
    x, y = box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"]
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.move(x, y, steps=3)
    page.mouse.click(x, y, delay=100)
    page.mouse.move(x, box["y"] - 20, steps=3)


def upload(page, path, button="Upload a file"):
    with page.expect_file_chooser() as chooser:
        press(page, button)
    chooser.value.set_files(path)


def open_tab(page, name):
    """Returns the tab, once it is the one that shows."""
    page.locator(".wb-tab").evaluate_all(
        "tabs => tabs.forEach(t => t.toggleAttribute('data-left', t.offsetHeight > 0))"
    )
    press(page, name)
    expect(page.locator(".wb-tab[data-left]:not(.wb-folded)")).to_have_count(0)
    return page.locator(".wb-tab:not(.wb-folded)")


def evaluate(page, code):
    """Run it in the notebook's last cell, and return that cell's output."""
    cell = page.locator(".jp-CodeCell").last
    cell.locator(".cm-content").fill(code)
    page.keyboard.press("Control+Enter")
    return cell.locator(".jp-OutputArea")


def choose_in_menu(page, menu, *items):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    for item in items:
        page.locator(".lm-Menu-itemLabel").get_by_text(item, exact=True).click()


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder
