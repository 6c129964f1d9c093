"""What a user does to the panel, for the browser tests."""

import re

from playwright.sync_api import expect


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


def click_in_passing(page, chart, across, up):
    """Click a map as a hand does: the button goes down as the pointer arrives, and the pointer moves on at once."""
    image = page.locator(f".wb-{chart} .hm image")
    image.scroll_into_view_if_needed()
    box = image.bounding_box()
    x, y = box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"]
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.move(x, y, steps=3)
    page.mouse.click(x, y, delay=100)
    page.mouse.move(x, box["y"] - 20, steps=3)
