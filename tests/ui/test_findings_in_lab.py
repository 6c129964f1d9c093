"""In real JupyterLab, a finding is seen, understood and kept, and leads somewhere."""

import json
import re

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbconvert import HTMLExporter
from panel_actions import (
    choose,
    click_in_passing,
    drawn,
    evaluate,
    finish_a_run,
    open_tab,
    press,
    run_the_opening_cell,
    saved,
    upload,
)
from playwright.sync_api import expect
from small_tokenizers import model_for, xlm

import workbench as wb
from workbench.report.glossary import MEANINGS
from workbench.ui.runs_tab import DOUBLE_CLICK_S

pytestmark = pytest.mark.browser

RUNS = "application/vnd.workbench.runs+json"
# Whenever the open tab's Threads is empty, other programs seem to have taken the cores.
BUSY = """
from unittest.mock import patch
from workbench.measure.timing.noise import Noise, NoiseMonitor
patch.object(NoiseMonitor, "noise", lambda *_: Noise(*[not panel._tabs[panel._bar.value].threads.value] * 2)).start()
"busy"
"""


def finish_a_sweep(page, sizes="1, 2"):
    tab = open_tab(page, "Sweep")
    for label, values in {"Batch sizes": sizes, "Lengths in tokens": "16", "Padding in %": "0"}.items():
        tab.get_by_label(label).fill(values)
    press(page, "Run")
    expect(tab.locator(".wb-status")).to_contain_text("Finished")
    return tab


def saved_notebook(page, folder, runs):
    expect(page.locator(".wb-kept-run")).to_have_count(runs)
    with page.expect_response(lambda response: response.request.method == "PUT" and "ipynb" in response.url):
        page.keyboard.press("Control+s")
    return nbformat.read(folder / "workbench.ipynb", 4)


def assert_it_shows(page, headlines):
    runs = page.locator(".wb-kept-run")
    expect(runs.get_by_role("heading", level=2).or_(runs.locator(".wb-headline"))).to_have_text(headlines)
    for run in runs.all():
        expect(run.locator("table").first).to_contain_text(re.compile(r"original.*\d (ms|µs)", re.S))
        expect(run.locator("img")).to_be_visible()
        expect(run.locator("img")).to_have_js_property("naturalWidth", 900)


def test_a_saved_notebook_shows_its_runs_with_no_kernel_and_gives_them_back(page, bert_folder, lab_folder, tmp_path):
    page.get_by_label("Inputs", exact=True).select_option("My own")
    page.get_by_label("Your inputs").fill("<script>thanks\nthe soup was cold")
    finish_a_run(page, bert_folder)
    headlines = [page.locator(".wb-panel .wb-headline").inner_text()]
    page.get_by_label("Inputs", exact=True).select_option("Built-in sample")
    headlines.append(finish_a_sweep(page).locator(".wb-headline").inner_text())
    expect(page.locator(".wb-keeping")).to_contain_text("keeps 2 runs, with some of your inputs")
    notebook = saved_notebook(page, lab_folder, 2)
    expect(page.locator(".wb-kept")).to_be_hidden()  # while the panel is live

    reader = page.context.browser.new_page()
    (tmp_path / "page.html").write_text(HTMLExporter().from_notebook_node(notebook)[0], encoding="utf-8")
    reader.route(re.compile("^https?://(?!127.0.0.1)"), lambda route: route.abort())
    reader.goto((tmp_path / "page.html").as_uri())
    assert_it_shows(reader, headlines)

    reader.context.add_cookies(page.context.cookies())
    for name, edit in {"trusted": "", "untrusted": " Jupyter has not signed this."}.items():
        notebook.cells[0].source += edit
        nbformat.write(notebook, lab_folder / f"{name}.ipynb")
        reader.goto(page.url.partition("/lab")[0] + f"/lab/workspaces/{name}/tree/{name}.ipynb")
        assert_it_shows(reader, headlines)
        expect(reader.locator(".wb-headline").first).to_have_css("font-size", "18px")
        if name == "trusted":
            expect(reader.get_by_text("model not found")).to_be_attached()
            expect(reader.get_by_text("model not found")).to_be_hidden()
    reader.close()

    run_the_opening_cell(page)
    tab = open_tab(page, "Runs")
    expect(tab.locator(".wb-runs .widget-radio-box label")).to_contain_text(headlines[::-1])
    expect(tab.locator(".heatmap-label")).to_have_count(2)
    tab.locator(".wb-runs input").last.check()
    expect(tab.locator(".wb-worst")).to_contain_text("<script>thanks")
    tab.get_by_role("button", name="Remove run A").dblclick()
    tab.get_by_role("button", name="Bring back run 1").evaluate("button => (button.click(), button.click())")
    expect(tab.locator(".wb-runs input")).to_have_count(2)
    tab.locator(".wb-runs input").last.check()
    page.wait_for_timeout(1e3 * DOUBLE_CLICK_S)
    expect(tab.locator(".wb-error")).to_be_hidden()
    press(page, "Remove run A")
    notebook = saved_notebook(page, lab_folder, 1)
    (kept,) = (output.data[RUNS] for output in notebook.cells[1].outputs if RUNS in output.data)
    assert [len(json.loads(run)["points"]) for run in kept["runs"]] == [2] and "the soup was cold" not in json.dumps(
        notebook
    )


def test_the_runs_of_a_kernel_and_of_a_tensorizer_are_kept_too(page, lab_folder, tmp_path):
    hub, headlines = xlm(tmp_path), []
    fields = {"Tokenizer of": str(saved(tmp_path, hub, model_for("xlm", hub).config)), "Sentences.": "<b>thanks"}
    for name, typed in {"Kernel": {"Segments": "8"}, "Tensorizer": fields}.items():
        tab = open_tab(page, name)
        for label, text in typed.items():
            tab.get_by_label(label).fill(text)
        press(page, "Run")
        expect(tab.locator(".wb-status")).to_contain_text("Finished")
        headlines.append(tab.locator(".wb-headline").inner_text())
    html = HTMLExporter().from_notebook_node(saved_notebook(page, lab_folder, 2))[0]
    kept = BeautifulSoup(html, "html.parser").select(".wb-kept-run")
    assert [run.select_one(".wb-headline").text for run in kept] == headlines
    assert kept[0].img and "Python loop" in kept[0].table.text and kept[1].bdi.text == "<b>thanks"

    run_the_opening_cell(page)
    tab = open_tab(page, "Runs")
    expect(tab.locator(".wb-runs .widget-radio-box label")).to_contain_text(headlines[::-1])
    expect(tab.locator(".wb-sentences bdi")).to_have_text("<b>thanks")
    tab.locator(".wb-runs input").last.check()
    expect(tab.locator(".wb-bandwidth g.ytick")).to_contain_text(["Python loop"])
    tab.get_by_label("Run B").select_option(index=1)
    expect(tab.locator(".wb-headline")).to_have_text(headlines)
    expect(open_tab(page, "Code")).to_contain_text("Repeat it in the Tensorizer tab")


def test_a_run_outlasts_its_panel_and_is_kept_once_however_often_the_panel_is_shown(page, bert_folder):
    choose(page, bert_folder)
    press(page, "Run")
    expect(page.locator(".wb-status").first).to_contain_text(re.compile("Building|Timing"))
    run_the_opening_cell(page)
    expect(page.locator(".wb-keeping")).to_contain_text("keeps 1 run")
    expect(evaluate(page, "panel").locator(".wb-keeping")).to_contain_text("keeps 1 run")
    expect(page.locator(".wb-kept-run")).to_have_count(1)
    expect(evaluate(page, "panel.report.complete")).to_contain_text("True")


def test_stop_right_after_run_costs_no_result_in_any_tab(page, bert_folder):
    """Find the best and the Tensorizer tab have this check in their own tests."""

    def run_and_stop(tab):
        before = tab.locator(".wb-verdict").inner_text()
        press(page, "Run")
        press(page, "Stop")
        expect(tab.locator(".wb-status")).to_contain_text("The last result stays")
        expect(tab.locator(".wb-verdict")).to_have_text(before, use_inner_text=True)
        expect(tab.locator(".js-plotly-plot").last).to_be_visible()

    finish_a_run(page, bert_folder)
    run_and_stop(page.locator(".wb-tab").first)
    run_and_stop(finish_a_sweep(page))
    tab = open_tab(page, "Kernel")
    tab.get_by_label("Segments").fill("16")
    press(page, "Run")
    expect(tab.locator(".wb-status")).to_contain_text("Finished")
    run_and_stop(tab)
    expect(evaluate(page, "len(panel.reports), panel.report.complete")).to_contain_text("(1, True)")


def test_on_a_laptop_a_missed_budget_comes_into_view_in_red_and_its_terms_explain_themselves(page, bert_folder):
    size = page.viewport_size
    page.set_viewport_size({"width": 1280, "height": 800})
    try:
        page.get_by_label("Latency budget").fill("0.01")
        page.get_by_label("Batch size", exact=True).fill("2")
        finish_a_run(page, bert_folder)
        verdict = page.locator(".wb-panel .wb-verdict")
        expect(verdict.locator(".wb-headline")).to_be_in_viewport(ratio=1)
        expect(verdict.locator(".wb-next")).to_be_in_viewport(ratio=1)
    finally:
        page.set_viewport_size(size)
    expect(verdict).to_have_class(re.compile("wb-bad"))
    expect(verdict.locator(".wb-headline")).to_contain_text("misses the budget of 0.01 ms")
    expect(verdict.locator("li").first).to_contain_text("× as long")
    expect(page.locator(".wb-budget")).to_contain_text("budget: 0.01 ms")

    def shown(element):
        return element.evaluate("element => getComputedStyle(element, '::after').content")

    budget, p95 = (verdict.locator(".wb-term", has_text=name) for name in ("budget", "p95"))
    assert shown(p95) == "none"
    budget.hover()
    assert MEANINGS["budget"] in shown(budget)
    p95.focus()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Tab")
    assert MEANINGS["p95"] in shown(p95)
    page.get_by_label("Threads").focus()
    assert MEANINGS["thread"] in shown(page.locator(".wb-explained", has=page.get_by_label("Threads")))


def test_a_busy_machine_offers_the_run_on_fewer_threads(page, bert_folder):
    expect(evaluate(page, BUSY)).to_contain_text("'busy'")
    try:
        finish_a_run(page, bert_folder)
        expect(page.locator(".wb-panel .wb-headline")).to_contain_text("No winner")
        press(page, "Run again on")
        expect(page.get_by_label("Threads")).to_have_value(re.compile(r"\d"))
        expect(page.locator(".wb-keeping")).to_contain_text("2 runs")
        expect(page.locator(".wb-panel .wb-headline").first).not_to_contain_text("No winner")
        expect(page.get_by_role("button", name="Run again on")).to_be_hidden()
        expect(open_tab(page, "Code").locator(".wb-code", has_text="wb.compare(")).to_contain_text("threads=")

        tab = open_tab(page, "Kernel")
        tab.get_by_label("Segments").fill("8")
        press(page, "Run")
        press(page, "Run again on")
        expect(page.locator(".wb-keeping")).to_contain_text("4 runs")
        expect(tab.locator(".wb-verdict")).to_contain_text("the fastest other way")
    finally:
        expect(evaluate(page, "patch.stopall(); 'undone'")).to_contain_text("'undone'")


def test_each_run_keeps_its_own_code_and_a_sweep_reads_wherever_it_is(page, bert_folder, tmp_path):
    finish_a_run(page, bert_folder)
    tab = finish_a_sweep(page)
    expect(tab.locator(".wb-title-line").first).to_have_text("Map of the winners")
    assert tab.locator(".wb-map").bounding_box()["y"] < tab.locator(".wb-sweep").bounding_box()["y"]
    tab.get_by_label("Padding in %").fill("0.35")
    press(page, "Run")
    expect(tab.locator(".wb-error")).to_contain_text("For 35%, type 35")
    expect(evaluate(page, "len(panel.report.points)")).to_contain_text("2")

    tab = open_tab(page, "Code")
    expect(tab.locator("option")).to_contain_text(["2. small-bert", "1. small-bert"])
    expect(tab.locator(".wb-code").last).to_contain_text("wb.sweep(")
    tab.get_by_label("The code of run").select_option(index=1)
    expect(tab.locator(".wb-code", has_text="wb.compare(")).to_be_visible()

    other = wb.sweep(bert_folder, ["jagged"], batch_size=[1, 3], length=16, padding=[0, 0.5], device="cpu")
    tab = open_tab(page, "Runs")
    upload(page, other.save(tmp_path / "other.json"), "Load JSON")
    expect(tab.locator(".wb-runs label:has(:checked)")).to_contain_text(other.headline)
    expect(tab.get_by_label("Run B").locator("option").nth(2)).to_contain_text("2. small-bert")
    tab.get_by_label("Run B").select_option(index=2)
    expect(tab.locator(".wb-other-map .heatmap-label")).to_have_count(2)
    click_in_passing(tab, "other-map", 0.75, 0.5)
    expect(tab.locator(".wb-sweep")).to_contain_text(re.compile("at batch 2,.?length 16"))
    assert drawn(tab, "sweep", "plot.layout.xaxis.tickvals") == [1, 2, 3]

    reader = page.context.browser.new_page()
    reader.goto(other.save(tmp_path / "other.html").as_uri())
    expect(reader.locator(".wb-sweep")).to_contain_text(re.compile("at batch 3,.?length 16"))
    click_in_passing(reader, "map", 0.25, 0.75)
    expect(reader.locator(".wb-sweep")).to_contain_text(re.compile("at batch 1,.?length 16"))
    reader.close()
