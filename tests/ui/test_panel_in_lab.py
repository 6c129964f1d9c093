"""The panel in real JupyterLab."""

import re

import pytest
from panel_actions import choose, click_in_passing, drawn, finish_a_run, press, upload
from playwright.sync_api import expect
from saved_files import SAVED
from small_models import whisper
from small_tokenizers import model_for, xlm

from workbench.data.samples import FOLDER
from workbench.report.figures import layer_name
from workbench.ui.tab import SLIP_S

pytestmark = pytest.mark.browser


@pytest.mark.hub
def test_a_hub_model_from_run_to_charts(page):
    page.get_by_label("Suggestions by task").select_option("Embeddings · MiniLM-L6")
    expect(page.get_by_text("✓ Supported").nth(3)).to_be_visible()
    expect(page.locator(".wb-panel")).to_contain_text("are CPU times")
    page.get_by_label("Inputs", exact=True).select_option("My own")  # the built-in sample takes a minute
    page.get_by_label("Your inputs").fill("Thanks!\nThe soup was cold.\nThe ferry leaves at seven, so bring a coat.")
    press(page, "Run")

    bars = page.locator(".wb-timing .barlayer .point")
    expect(bars.first).to_be_visible(timeout=300_000)  # the download comes first
    expect(page.locator(".wb-status").first).not_to_contain_text("Finished")
    cell = page.locator(".jp-CodeCell").last
    cell.locator(".cm-content").fill("panel.report.complete")
    page.keyboard.press("Control+Enter")
    expect(cell.locator(".jp-OutputArea-output")).to_have_text("False")  # the kernel answered during the run

    expect(page.locator(".wb-status").first).to_contain_text("Finished", timeout=300_000)
    expect(page.locator(".wb-panel .wb-verdict")).to_contain_text("on this CPU")
    expect(page.locator(".wb-panel .wb-table .wb-match")).to_have_count(3)
    expect(bars).to_have_count(5)
    expect(page.locator(".wb-timing .errorbar path")).to_have_count(5)
    expect(page.locator(".wb-timing g.ytick")).to_have_text(
        ["original", "original, sorted", "bettertransformer", "jagged", "onnx"]
    )
    widths = [bar.bounding_box()["width"] for bar in bars.all()]
    times = drawn(page, "timing", "Array.from(plot.data[0].x)")
    assert [width / widths[0] for width in widths] == pytest.approx([time / times[0] for time in times], abs=0.02)
    assert drawn(page, "timing", "plot._fullLayout.width") > 0.9 * page.locator(".wb-timing").bounding_box()["width"]

    expect(page.locator(".wb-heat .hm image")).to_be_visible()
    expect(page.locator(".wb-heat g.ytick")).to_have_count(7)
    expect(page.locator(".wb-heat g.xtick").first).to_have_text("[CLS]")
    before = page.locator(".wb-heat .hm image").get_attribute("href")
    other = "jagged" if page.get_by_text("Relative error of onnx").count() else "onnx"  # the winner's is shown first
    press(page, other)
    expect(page.get_by_text(f"Relative error of {other}")).to_be_visible()
    expect(page.locator(".wb-heat .hm image")).not_to_have_attribute("href", before)


def test_every_click_on_the_heat_map_names_its_cell(page, bert_folder):
    finish_a_run(page, bert_folder)
    tokens = drawn(page, "heat", "plot.data[0].z[0].length")
    for token, row in ((tokens, 3), (1, 3), (tokens // 2, 2), (tokens, 0), (1, 0)):
        click_in_passing(page, "heat", (token - 0.5) / tokens, (row + 0.5) / 4)
        expect(page.locator(".wb-cell")).to_contain_text(f"Token {token} after {layer_name(row)}:")
    expect(page.locator(".wb-cell mark")).to_have_text("[CLS]")


def test_profiles_then_code_runs_and_staleness(page, bert_folder, tmp_path):
    finish_a_run(page, bert_folder, unticked=())
    expect(page.locator(".wb-tradeoff .scatterlayer .point")).to_have_count(3)
    expect(page.locator(".wb-panel .wb-profiles > div")).to_have_count(4)

    press(page, "Code")
    expect(page.locator(".wb-panel .wb-code", has_text="wb.compare(")).to_contain_text("small-bert")
    press(page, "Runs")
    page.get_by_label("Save run A as").fill(str(tmp_path / "run.html"))
    press(page, "Save")
    expect(page.get_by_text("Saved /")).to_be_visible()
    assert "small-bert" in (tmp_path / "run.html").read_text(encoding="utf-8")
    upload(page, SAVED / "first_report.json", "Load JSON")
    expect(page.locator(".wb-runs input")).to_have_count(2)
    page.get_by_label("Run B").select_option(index=2)
    expect(page.locator(".wb-overlay .barlayer .point")).to_have_count(7)

    press(page, "Compare")
    expect(page.get_by_text("A setting has changed")).to_be_hidden()
    page.get_by_label("Batch size", exact=True).fill("8")
    page.keyboard.press("Enter")
    expect(page.get_by_text("A setting has changed")).to_be_visible()
    press(page, "Free memory")
    expect(page.get_by_role("button", name=re.compile(r"freed \d+ kB"))).to_be_visible()


def test_an_error_is_a_sentence_and_the_next_run_works_and_stops(page, bert_folder):
    choose(page, "<script>no</script> such model")
    press(page, "Run")
    expect(page.locator(".wb-error").first).to_contain_text("<script>no</script> such model is neither a folder")

    choose(page, bert_folder)
    page.get_by_label("Inputs", exact=True).select_option("My own")
    page.get_by_label("Your inputs").fill("<script> thanks\n\n" + "<script> the soup was cold\n" * 300)
    page.get_by_label("Batch size").fill("1")
    press(page, "Run")
    expect(page.locator(".wb-panel .wb-results")).to_contain_text("301 inputs")
    expect(page.locator(".wb-panel .wb-table .wb-match").first).to_be_visible()
    press(page, "Stop")
    expect(page.locator(".wb-status").first).to_contain_text("Stopped")
    expect(page.locator(".wb-error").first).to_be_hidden()
    expect(page.locator(".wb-panel .wb-headline")).to_contain_text("Stopped")
    expect(page.locator(".wb-heat .hm image")).to_be_visible()
    expect(page.locator(".wb-panel .wb-worst")).to_contain_text("<script> the soup")


def assert_the_bars_are_the_tables(page):
    """Each bar's length on the screen, read against the axis, is the time in its row of the table."""
    table = page.locator(".wb-panel .wb-results .wb-table").first
    column = table.locator("tr").first.locator("th").all_inner_texts().index("Per batch")
    cells = [row.locator("th, td").all_inner_texts() for row in table.locator("tr:not(.wb-details)").all()[1:]]
    rows = [[cell.partition("\n")[0] for cell in row] for row in cells]
    times = {row[0]: float(row[column].split()[0]) * (1 if " ms" in row[column] else 1e3) for row in rows}
    expect(page.locator(".wb-timing g.ytick")).to_have_text(list(times))
    expect(page.locator(".wb-timing .textpoint")).to_contain_text([row[column] for row in rows])
    ms_per_pixel = drawn(page, "timing", "plot._fullLayout.xaxis.range[1] / plot._fullLayout.xaxis._length")
    widths = drawn(
        page, "timing", "[...plot.querySelectorAll('.barlayer .point path')].map(bar => bar.getBBox().width)"
    )
    assert [width * ms_per_pixel for width in widths] == pytest.approx(
        [*times.values()], rel=0.01, abs=2 * ms_per_pixel
    )
    return list(times)


def test_the_timing_chart_is_the_table_in_every_run(page, bert_folder):
    errors, status = [], page.locator(".wb-status").first

    def keep(message):
        if message.type == "error" and message.location["url"].startswith("blob:"):  # the widgets' scripts
            errors.append(message.text)

    page.on("console", keep)
    page.on("pageerror", lambda error: errors.append(error.stack) if "blob:" in (error.stack or "") else None)
    choose(page, bert_folder)
    page.get_by_label("Inputs", exact=True).select_option("My own")
    page.get_by_label("Your inputs").fill("thanks\nthe soup was cold\n" * 100)  # rounds long enough to stop one
    page.get_by_label("Batch size", exact=True).fill("2")
    for ticked, stopped in ((["BetterTransformer", "ONNX"], False), ([], False), (["BetterTransformer"], True)):
        for name in ("BetterTransformer", "ONNX"):
            page.get_by_label(name, exact=True).set_checked(name in ticked)
        press(page, "Run")
        page.wait_for_timeout(1e3 * SLIP_S * stopped)
        expect(status).to_contain_text("Timing: round")
        if stopped:
            press(page, "Stop")
        expect(status).to_contain_text("Stopped" if stopped else "Finished")
        assert {*assert_the_bars_are_the_tables(page)} == {
            "original",
            "original, sorted",
            "jagged",
            *map(str.lower, ticked),
        }
    assert not errors


def test_the_model_box_and_the_form_from_the_keyboard(page):
    box, cells = page.get_by_label("Model", exact=True), page.locator(".jp-Cell").count()
    box.fill("")
    box.press_sequentially("whisper tiny")
    offered = page.locator(".wb-popup").get_by_role("option")
    expect(page.locator(".wb-popup")).to_contain_text(re.compile("From the Hub|lists no such|search is unavailable"))
    expect(offered.filter(has_text="openai/whisper-tiny").first).to_be_visible()
    box.press("ArrowDown")
    expect(offered.first).to_have_attribute("aria-selected", "true")
    first = offered.first.get_attribute("data-name")
    box.press("Enter")
    expect(box).to_have_value(first)
    expect(page.locator(".wb-popup")).to_be_hidden()

    precision = page.get_by_label("Precision", exact=True)
    precision.press("b")  # to JupyterLab, that is a new cell
    expect(precision).to_have_value("bfloat16")
    precision.press("Home")
    expect(precision).to_have_value("auto")
    assert page.locator(".jp-Cell").count() == cells


def test_an_uploaded_table_from_its_columns_to_a_run(page, bert_folder, tmp_path):
    table = tmp_path / "reviews.csv"
    wide = "0" * 100_000  # so that the file goes in two pieces
    table.write_text("title;review;stars;code\n" + f"<b>thanks</b>;the soup was cold;1;{wide}\n" * 45)
    choose(page, bert_folder)
    expect(page.locator(".wb-facts")).to_contain_text("text-classification")
    page.get_by_label("Inputs", exact=True).select_option("My own")
    upload(page, table)
    expect(page.get_by_label("Text column")).to_have_value("review")
    page.get_by_label("Text column").select_option("title")
    page.get_by_label("Pair column").select_option("review")
    page.get_by_label("Label column").select_option("stars")
    expect(page.locator(".wb-summary")).to_have_text(
        "✓ 45 pairs from reviews.csv, with labels. Line 1 was taken as the header."
    )
    expect(page.locator(".wb-preview tr").first.locator("td")).to_have_text(
        ["<b>thanks</b>", "the soup was cold", "→ 1"]
    )
    page.get_by_label("Batch size", exact=True).fill("64")
    page.get_by_label("ONNX", exact=True).uncheck()
    press(page, "Run")
    expect(page.locator(".wb-panel .wb-results")).to_contain_text("45 inputs")
    expect(page.locator(".wb-panel .wb-table .wb-match").first).to_be_visible()
    page.locator(".wb-panel").get_by_role("button", name="Stop").click(force=True)  # it may have finished
    expect(page.locator(".wb-status").first).to_contain_text(re.compile("Stopped|Finished"))
    press(page, "Remove")
    expect(page.get_by_label("Your inputs")).to_be_visible()


@pytest.mark.hub
def test_uploaded_speech_with_a_banned_word(page):
    page.get_by_label("Suggestions by task").select_option("Speech to text · Whisper tiny")
    page.get_by_label("Inputs", exact=True).select_option("My own")
    upload(page, FOLDER / "directions.flac", "Upload audio")
    expect(page.get_by_label("Listen to")).to_have_value("directions.flac")
    page.wait_for_function("document.querySelector('.wb-panel audio').duration > 3")
    page.get_by_label("Language", exact=True).select_option("English")
    page.get_by_label("Words to ban", exact=True).fill("library")
    page.get_by_label("Beams").fill("2")
    for name in ("BetterTransformer", "Jagged kernels"):  # so that the first texts shown are the ONNX file's
        page.get_by_label(name, exact=True).uncheck()
    press(page, "Run")

    cells = page.locator(".wb-panel .wb-texts td")
    expect(cells.nth(4)).to_have_text("✓ same", timeout=120_000)
    expect(cells.nth(1).locator("mark", has_text="library")).to_be_visible()
    expect(cells.nth(3)).to_contain_text("second street")
    expect(cells.nth(3)).not_to_contain_text(re.compile(r"\blibrary\b"))
    press(page, "Stop")
    expect(page.locator(".wb-status").first).to_contain_text("Stopped")
    page.locator(".wb-panel .wb-results .wb-file summary", has_text="The onnx file").click()
    expect(page.locator(".wb-panel .wb-results .wb-file").get_by_text("prefix_vocab_mask")).to_be_visible()
    expect(page.locator(".wb-panel .wb-results .wb-file pre")).to_contain_text("'ban_words': ['library']")


def test_a_generator_shows_its_texts_side_by_side(page, tmp_path):
    whisper().save_pretrained(tmp_path)
    choose(page, tmp_path)
    expect(page.locator(".wb-facts")).to_contain_text("whisper")
    for name in ("BetterTransformer", "Jagged kernels"):
        page.get_by_label(name, exact=True).uncheck()
    page.get_by_label("Batch size").fill("4")
    press(page, "Run")
    expect(page.locator(".wb-panel .wb-texts .wb-match")).to_have_count(4)
    expect(page.locator(".wb-status").first).to_have_text(re.compile("Finished"))
    expect(page.locator(".wb-timing .barlayer .point")).to_have_count(2)
    expect(page.locator(".wb-heat")).to_have_count(0)


def test_the_panel_and_its_chart_outlive_a_reload(page, bert_folder):
    def read_as_saved(route):
        file = route.fetch().json()
        cell = file["content"]["cells"][1]
        if saved == "before the panel opened":
            cell["outputs"], cell["metadata"]["trusted"] = [], False
        elif saved == "with an earlier kernel's panel":
            cell["outputs"][0]["data"]["application/vnd.jupyter.widget-view+json"]["model_id"] = "0" * 32
        route.fulfill(json=file)

    finish_a_run(page, bert_folder)
    verdict = page.locator(".wb-panel .wb-verdict").inner_text()
    with page.expect_response(lambda response: response.request.method == "PUT" and "ipynb" in response.url):
        page.keyboard.press("Control+s")
    for saved in ("before the panel opened", "with an earlier kernel's panel", "just now"):
        with page.route(re.compile(r"/api/contents/workbench\.ipynb\?.*content=1"), read_as_saved):
            page.reload()
            expect(page.locator(".wb-panel .wb-verdict"), saved).to_have_text(verdict, use_inner_text=True)
        expect(page.locator(".wb-timing .barlayer .point"), saved).to_have_count(3)


def test_the_kernel_tab_from_lengths_to_bandwidth(page):
    press(page, "Kernel")
    tab = page.locator(".wb-kernel")
    tab.get_by_label("Run on").select_option("cpu")
    tab.get_by_label("Length distribution").select_option("a few long")
    for label, value in (("Segments", "20"), ("Mean length", "31")):
        tab.get_by_label(label).fill(value)
        tab.get_by_label(label).press("Enter")
    expect(tab).to_contain_text("of 240, they would be 4,800: 87% padding")
    expect(tab.locator(".wb-lengths .js-fill").first).to_be_visible()
    tab.get_by_role("button", name="Run").click()
    expect(tab.locator(".wb-verdict")).to_contain_text("jagged_softmax gives the right answers")
    expect(tab.locator(".wb-bandwidth g.ytick")).to_contain_text(
        ["workbench", "Python loop", "padded PyTorch", "torch.nested", "copy"]
    )
    plot = "document.querySelector('.wb-bandwidth .js-plotly-plot')"
    page.wait_for_function(f"{plot}._fullLayout.width > 0.9 * {tab.bounding_box()['width']}", timeout=10_000)


def test_the_tensorizer_tab_marks_what_differs_and_follows_edits(page, tmp_path):
    hub = xlm(tmp_path)
    for part in (hub, model_for("xlm", hub).config):
        part.save_pretrained(tmp_path)
    press(page, "Tensorizer")
    tab = page.locator(".wb-tab", has=page.get_by_label("Tokenizer of"))
    tab.get_by_label("Tokenizer of").fill(str(tmp_path))
    tab.get_by_label("Sentences.").fill("a <b> | a")
    tab.get_by_label("Language of second").select_option("fr")
    tab.get_by_role("button", name="Run").click()
    expect(tab.locator(".wb-verdict")).to_contain_text("the same 8 tokens as the original tokenizer. For all the rows")
    expect(tab.locator(".wb-sentences bdi")).to_have_text(["a <b>", "a"])
    expect(tab.locator(".wb-language")).to_have_text(list("11111122"))
    expect(tab.locator("mark")).to_have_count(0)

    tab.get_by_label("Layout").select_option("PyText's XLM")
    expect(tab.locator(".wb-piece mark")).to_have_text(["</s>", "<s>", "</s>", "–"])
    tab.get_by_label("Max length").fill("2")
    tab.get_by_label("Max length").press("Enter")
    expect(tab.locator(".wb-error")).to_contain_text("start and end, and Max length is 2. Make it")


def test_the_sweep_tab_draws_point_by_point(page, bert_folder):
    press(page, "Sweep")
    choose(page, bert_folder)
    tab = page.locator(".wb-tab", has=page.get_by_label("Batch sizes"))
    for label, values in {"Batch sizes": "1, 4", "Lengths in tokens": "16", "Padding in %": "0, 50"}.items():
        tab.get_by_label(label).fill(values)
    tab.get_by_role("button", name="Run").click()
    expect(tab.locator(".wb-verdict")).to_contain_text("So far")
    tab.get_by_label("Curves pass through").select_option("batch 1, length 16, 0% padding")
    expect(tab.locator(".wb-verdict")).to_contain_text("In this sweep")
    expect(tab.locator(".wb-verdict")).to_contain_text("gives the original's answers at every point")
    expect(tab.locator(".wb-sweep")).to_contain_text(re.compile("at batch 1,.?length 16"))
    expect(tab.locator(".heatmap-label")).to_have_count(4)
    expect(tab.locator(".wb-table tr")).to_have_count(5)
    click_in_passing(page, "map", 0.75, 0.75)
    expect(tab.locator(".wb-sweep")).to_contain_text(re.compile("at batch 4,.?length 16"))
