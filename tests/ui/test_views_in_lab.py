"""Deciding in real JupyterLab: Find the best, mistakes, kept runs, a GPU's report, and themes."""

import re
import shutil
from contextlib import suppress
from dataclasses import replace

import nbformat
import pytest
from cuda_runs import GPU, report_on_cuda, sweep_on_cuda
from lab import ROOT
from panel_actions import choose, choose_in_menu, evaluate, finish_a_run, open_tab, press, upload
from playwright.sync_api import TimeoutError as BrowserTimeout
from playwright.sync_api import expect

import workbench as wb
from workbench.records import Recording, Segment

pytestmark = pytest.mark.browser

# Whatever the clock says, the last variant that passed wins.
LAST_WINS = """
from unittest.mock import patch
patch("workbench.records.fastest", lambda found: [r for r in found if r.kept_parity][-1]).start()
patch("workbench.runs.screening.CLEARLY_SLOWER", float("inf")).start()
patch("workbench.measure.timing.noise.NoiseMonitor.during", lambda _, rounds: rounds).start()
"ready"
"""
# The texts of a chart that pass its edge, and the parts of a table that would need scrolling.
CUT_OFF = """panel => [
  ...[...panel.querySelectorAll(".js-plotly-plot svg text")].filter(text => {
    const [box, room] = [text, text.closest(".main-svg")].map(part => part.getBoundingClientRect());
    return box.width && (box.left < room.left - 2 || box.right > room.right + 2);
  }),
  ...[...panel.querySelectorAll(".wb-scroll:has(.wb-table)")].filter(box => box.scrollWidth > box.clientWidth + 1),
].filter(part => part.checkVisibility({ visibilityProperty: true })).map(part => part.textContent)"""


@pytest.fixture
def last_wins(page):
    expect(evaluate(page, LAST_WINS)).to_have_text(re.compile("ready"))
    yield
    expect(evaluate(page, "patch.stopall(); 'undone'")).to_have_text(re.compile("undone"))


@pytest.fixture
def narrow_and_dark(page):
    size = page.viewport_size
    choose_in_menu(page, "Settings", "Theme", "JupyterLab Dark")
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    page.set_viewport_size(size | {"width": 1024})
    yield
    page.set_viewport_size(size)
    choose_in_menu(page, "Settings", "Theme", "JupyterLab Light")
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "true")


def assert_it_reads(page, within=".wb-panel"):
    """Nothing is cut off, and the charts have the theme's light text on no background."""
    with suppress(BrowserTimeout):  # a chart may still be drawing
        page.wait_for_function(f"({CUT_OFF})(document.querySelector('{within}')).length === 0", timeout=20_000)
    assert page.locator(within).evaluate(CUT_OFF) == []
    for plot in page.locator(f"{within} .js-plotly-plot:visible").all():
        expect(plot.locator(".main-svg").first).to_have_css("background-color", "rgba(0, 0, 0, 0)")
        expect(plot.locator(".xtick text").first).to_have_css("fill", re.compile(r"rgba?\(255, 255, 255"))


def test_find_the_best_from_a_limit_to_a_saved_folder(page, last_wins, bert_folder, lab_folder):
    choose(page, bert_folder)
    tab = open_tab(page, "Find the best")
    page.get_by_label("Quality limit").fill("50")
    press(page, "Run")
    expect(tab.locator(".wb-quality .point").nth(1)).to_be_visible()
    expect(tab.locator(".wb-status")).to_contain_text("Finished")
    expect(tab.locator(".wb-chart").first).to_contain_text("limit: 50%")
    expect(tab.locator(".wb-headline")).to_have_css("font-size", "26px")
    tab.locator(".wb-variants").get_by_role("button", name="onnx:int8").click()
    expect(tab.locator(".wb-int8 .heatmap-label").first).to_contain_text("%")

    (lab_folder / "mine").mkdir()
    (lab_folder / "mine/notes.txt").touch()
    tab.get_by_label("New folder").fill("mine")
    press(page, "Save")
    expect(tab).to_contain_text("is already there, and is left as it is")
    tab.get_by_label("New folder").fill("models/best")
    press(page, "Save")
    expect(tab.locator(".wb-saved")).to_contain_text("✓ Saved")
    press(page, "Save")
    expect(tab).to_contain_text("is already there, and is left as it is")
    press(page, "Run")
    press(page, "Stop")
    expect(tab.locator(".wb-status")).to_contain_text("The last result stays")
    expect(tab.locator(".wb-code")).to_contain_text(f"wb.Optimized.load('{lab_folder}/models/best')")
    expect(tab.get_by_role("button", name="Save")).to_be_visible()
    expect(evaluate(page, "panel.best.name")).to_contain_text(wb.Optimized.load(lab_folder / "models/best").name)


def test_another_model_and_the_winners_capacity(page, bert_folder, tmp_path):
    other = shutil.copytree(bert_folder, tmp_path / "other")
    short = "from workbench.measure.timing import queueing as q; q.TRIAL_S = q.IDLE_S = 0.05; q.NEAR_TRIALS = 3; 'set'"
    expect(evaluate(page, short)).to_contain_text("set")
    choose(page, bert_folder)
    expect(page.get_by_role("button", name="Add a model")).to_be_hidden()
    tab = open_tab(page, "Find the best")
    press(page, "Add a model")
    page.get_by_label("Another model").fill(str(other))
    page.get_by_label("Another model").press("Enter")
    page.get_by_label("Quality limit").fill("50")
    press(page, "Run")
    expect(tab.locator(".wb-status")).to_contain_text("Finished", timeout=180_000)
    expect(tab.locator(".wb-models .legend")).to_contain_text("other")
    expect(tab.locator(".wb-table").first).to_contain_text("other original")

    tab.get_by_label("p95 budget").fill("2000")
    tab.get_by_role("button", name="How many requests a second?").click()
    expect(tab.locator(".wb-headline").nth(1)).to_contain_text(re.compile(r"^It answers [\d,.]+ requests a"))
    expect(tab.locator(".wb-load")).to_contain_text("budget: 2000 ms")
    press(page, "Remove")
    expect(tab.locator(".wb-stale")).to_contain_text("A setting has changed")
    expect(open_tab(page, "Runs").locator(".wb-load")).to_contain_text("budget: 2000 ms")


def test_a_card_is_not_dimmed_by_a_precision_that_it_lacks(page, bert_folder):
    choose(page, bert_folder)
    page.get_by_label("Precision", exact=True).select_option("bfloat16")
    card = page.locator(".wb-card", has_text="Jagged kernels")
    expect(card.get_by_label("int8 (lossy)")).to_be_disabled()
    expect(card.locator("> .widget-checkbox")).to_have_css("opacity", "1")


def test_mistakes_cost_no_results_and_the_code_runs_as_pasted(page, bert_folder, tmp_path):
    table, error = tmp_path / "reviews.csv", page.locator(".wb-tab:not(.wb-folded) > .wb-error")
    table.write_text("title,review,label\nthanks,the soup was cold,1\ncold,thanks for the soup,0\n")
    choose(page, bert_folder)
    expect(page.locator(".wb-facts")).to_contain_text("text-classification")
    page.get_by_label("Inputs", exact=True).select_option("My own")
    upload(page, table)
    expect(page.get_by_label("Label column")).to_have_value("label")
    finish_a_run(page, bert_folder)
    verdict = page.locator(".wb-panel .wb-verdict").inner_text()

    table.write_text("title,review,label\nthanks,the soup was cold,good\n")
    upload(page, table)
    expect(page.locator(".wb-summary")).to_contain_text("'good' is not a label")
    press(page, "Run")
    expect(error).to_contain_text("set Label column to None")
    expect(page.locator(".wb-panel .wb-verdict")).to_have_text(verdict, use_inner_text=True)
    page.get_by_label("Label column").select_option("None")
    expect(error).to_be_hidden()

    press(page, "Code")
    code = page.locator(".wb-panel .wb-code", has_text="wb.compare(").inner_text()
    expect(evaluate(page, f"{code}\n'again', report.inputs.count")).to_contain_text("('again', 2)")


def test_a_sweep_outlasts_a_mistake_and_is_kept_like_any_run(page, bert_folder, lab_folder):
    choose(page, bert_folder)
    page.get_by_label("Latency budget").fill("soon")  # which a sweep neither shows nor reads
    tab = open_tab(page, "Sweep")
    expect(page.get_by_label("Latency budget")).to_be_hidden()
    for name in ("BetterTransformer", "ONNX"):
        page.get_by_label(name, exact=True).uncheck()
    for label, values in {"Batch sizes": "2", "Lengths in tokens": "16", "Padding in %": "0, 12.5"}.items():
        tab.get_by_label(label).fill(values)
    press(page, "Run")
    expect(tab.locator(".wb-status")).to_contain_text("Finished")
    tab.get_by_label("Padding in %").fill("0, half")
    press(page, "Run")
    expect(tab.locator(".wb-error")).to_contain_text("Padding in % must be")
    expect(tab.locator(".wb-sweep")).to_contain_text("12.5%")

    tab = open_tab(page, "Runs")
    tab.get_by_label("Save run A as").fill("sweep.json")
    press(page, "Save")
    expect(tab.locator(".wb-status")).to_contain_text("Saved")
    upload(page, lab_folder / "sweep.json", "Load JSON")
    expect(tab.locator(".wb-runs label:has(:checked)")).to_contain_text(re.compile("Sweep.*jagged.*sweep.json", re.S))
    expect(tab.locator(".heatmap-label")).to_have_count(2)
    expect(evaluate(page, "len(panel.sweeps), len(panel.curves)")).to_contain_text("(2, 2)")


@pytest.mark.profiled
def test_a_gpus_runs_read_when_narrow_and_dark(page, narrow_and_dark, bert_folder, tmp_path):
    def load(run):
        count = tab.locator(".wb-runs input").count()
        upload(page, run.save(tmp_path / "run.json"), "Load JSON")
        expect(tab.locator(".wb-runs input")).to_have_count(count + 1)

    on_cpu, tab = wb.compare(bert_folder, batch_size=8, device="cpu"), open_tab(page, "Runs")
    load(on_gpu := report_on_cuda(on_cpu))
    expect(tab).to_contain_text(re.compile(f"GPU time.*On the GPU.*{GPU}.*sm90_xmma", re.S))
    expect(tab.locator(".wb-timing .barlayer .point")).to_have_count(5)
    assert_it_reads(page)

    load(on_cpu)
    tab.get_by_label("Run B").select_option(index=2)
    expect(tab).to_contain_text(re.compile(f"Both runs had the same model.*→ {GPU}; precision float32 → float16"))
    expect(tab.locator(".wb-overlay .barlayer .point")).to_have_count(10)
    assert_it_reads(page)

    tab.get_by_label("Run B").select_option("None")
    load(sweep_on_cuda(wb.sweep(bert_folder, ["jagged"], batch_size=[1, 8], length=[16], device="cpu")))
    expect(tab.locator(".heatmap-label")).to_contain_text(["jagged", "jagged"])
    assert_it_reads(page)

    heard = [Recording("call.wav", 40, (Segment(0, 9, "Hello."), Segment(31, 38, word))) for word in ("Bye.", "Buy.")]
    load(replace(on_gpu, results=tuple(replace(r, recordings=(x,)) for r, x in zip(on_gpu, heard, strict=False))))
    expect(tab.locator(".wb-recording")).to_contain_text("the first change is at 0:31")
    expect(tab.locator(".wb-segment mark")).to_have_text(["Bye.", "Buy."])

    open_tab(page, "Code").get_by_label("The code of run").select_option(index=3)
    expect(page.locator(".wb-panel .wb-code").first).to_contain_text("device='cuda:0', dtype='float16'")


def test_a_cells_charts_follow_the_theme_and_survive_a_switch_of_tab(page, narrow_and_dark, bert_folder):
    lesson = nbformat.read(ROOT / "notebooks/lesson-3-beam-search.ipynb", 4)
    chart = next(cell.source for cell in lesson.cells if cell.id == "beams").partition("\nfigure =")
    given = "SENTENCES, BEAMS, scores = ['A long sentence. ' * 3] * 3, [1, 2], [[-1, -2, -3], [-3, -2, -1]]"
    sweep = f"display(wb.sweep({bert_folder!r}, [], batch_size=[1], length=[8], device='cpu'))"
    output = evaluate(page, f"{sweep}\n{given}{''.join(chart[1:])}")
    expect(output.locator(".js-plotly-plot .legend").last).to_contain_text("A long sentence")
    plots = output.locator(".js-plotly-plot .main-svg:first-child")
    expect(plots).to_have_count(3)
    sizes = [(box["width"], box["height"]) for box in (plot.bounding_box() for plot in plots.all())]
    legend, lines = (output.locator(part).last.bounding_box() for part in (".legend", ".nsewdrag"))
    assert legend["y"] + legend["height"] <= lines["y"] + 1

    choose_in_menu(page, "File", "New Launcher")
    expect(output).to_be_hidden()
    page.locator(".lm-TabBar-tab", has_text="Launcher").locator(".lm-TabBar-tabCloseIcon").click()
    expect(output).to_be_visible()
    assert_it_reads(page, ".jp-CodeCell:last-of-type")
    assert [(box["width"], box["height"]) for box in (plot.bounding_box() for plot in plots.all())] == sizes


def test_after_a_shutdown_or_a_restart_there_is_one_line_and_a_way_back(page):
    choose_in_menu(page, "Kernel", "Shut Down Kernel")
    press(page, "Run the cell")
    expect(page.locator(".wb-gone")).to_be_hidden()
    expect(page.locator(".wb-facts")).to_contain_text(re.compile("takes|✗"), timeout=180_000)
    choose_in_menu(page, "Kernel", "Restart Kernel…")
    page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(page.locator(".wb-panel")).to_have_text(re.compile(r"^This panel ended[^\n]*$"), use_inner_text=True)
    press(page, "Run the cell")
    expect(page.locator(".wb-facts")).to_contain_text(re.compile("takes|✗"), timeout=180_000)
    expect(page.locator(".wb-gone")).to_be_hidden()
