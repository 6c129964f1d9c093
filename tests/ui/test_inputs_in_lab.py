"""What people upload and type, in real JupyterLab: it does what it says, or says why not."""

import re

import pytest
from panel_actions import choose, open_tab, press, saved, upload
from playwright.sync_api import expect
from small_models import encoder, generator, word_tokenizer
from small_tokenizers import model_for, xlm
from workbooks import workbook

pytestmark = pytest.mark.browser

REVIEWS = [[f"the soup was cold on day {day}", ("Negative", "Positive")[day % 2]] for day in range(12)]


def take_own_inputs(page, model, task):
    choose(page, model)
    expect(page.locator(".wb-facts")).to_contain_text(task)
    page.get_by_label("Inputs", exact=True).select_option("My own")


@pytest.fixture
def give(page, tmp_path):
    """With a classifier chosen, a function that uploads a file and returns the summary of it."""
    model = encoder("bert", "SequenceClassification", id2label={0: "NEGATIVE", 1: "POSITIVE"})
    take_own_inputs(page, saved(tmp_path / "classifier", model), "text-classification")

    def give(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else workbook(Reviews=content))
        upload(page, tmp_path / name)
        expect(summary := page.locator(".wb-summary")).to_contain_text(name)
        return summary

    return give


def test_choices_follow_the_file_and_the_model(page, give, tmp_path):
    label, rows = page.get_by_label("Label column"), [[*row, day % 2] for day, row in enumerate(REVIEWS)]
    summary = give("march.xlsx", [["Review", "Mood", "Liked"], *rows])
    expect(label).to_have_value("Mood")
    label.select_option("Liked")
    expect(page.locator(".wb-preview .wb-label").first).to_have_text("→ 0")
    expect(page.locator(".wb-preview table")).to_have_css("table-layout", "fixed")  # or a long text hides its label
    take_own_inputs(page, saved(tmp_path / "embedder", encoder()), "feature-extraction")
    expect(summary).to_contain_text("✓ 12 texts from march.xlsx.")
    expect(label).to_have_value("None")
    choose(page, tmp_path / "classifier")
    expect(label).to_have_value("Liked")

    give("april.csv", b"text,label\nthe soup was cold,0\nthnks,1\n")
    label.select_option("None")
    expect(summary).not_to_contain_text("with labels")
    expect(give("mended.csv", b"text,label\nthe soup was cold,0\nthanks,1\n")).not_to_contain_text("with labels")
    expect(give("may.csv", b"text,label\nit came at ten,0\nlovely,1\n")).to_contain_text("with labels")


def test_a_sheet_keeps_its_first_row_and_a_bad_file_says_what_to_mend(page, give):
    summary = give("bare.xlsx", [["Great soup", "Positive"], *REVIEWS])
    expect(summary).to_have_text(
        "✓ 13 texts from bare.xlsx, with labels. There is no header, so the first row is an input."
    )
    expect(give("doubt.xlsx", [["Great soup", "positive"], *REVIEWS])).to_contain_text("may be a header or an input")
    page.get_by_label("Header").select_option("None: every row is an input")
    expect(summary).to_contain_text("✓ 13 texts")

    typo = [["Review", "Sentiment"], *REVIEWS, [], ["thanks", "Postive"]]
    expect(give("typo.xlsx", typo)).to_contain_text("✗ typo.xlsx, row 15, column 'Sentiment': 'Postive' is not a label")
    expect(give("named.xlsx", typo[:-1])).to_contain_text("Row 1 was taken as the header.")
    expect(give("cut.xlsx", workbook(Reviews=typo)[:300])).to_contain_text("✗ cut.xlsx cannot be read as .xlsx: it is")
    expect(summary).not_to_contain_text("Error")


def test_a_phrase_in_quotes_is_banned_on_both_sides(page, tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    model = generator("gpt2", vocab_size=len(tokenizer))
    model.generation_config.suppress_tokens = [i for word, i in tokenizer.get_vocab().items() if not word.isalpha()]
    prompt = tokenizer("the soup", return_tensors="pt")
    phrase = tokenizer.decode(model.generate(**prompt, max_new_tokens=3)[0, -3:])
    take_own_inputs(page, saved(tmp_path, model, tokenizer), "text-generation")
    page.get_by_label("Your inputs").fill("the soup")
    for label, text in {"Beams": "1", "Most new tokens": "3 tokens", "Words to ban": f"“{phrase}”"}.items():
        page.get_by_label(label, exact=True).fill(text)
    for name in ("BetterTransformer", "Jagged kernels"):
        page.get_by_label(name, exact=True).uncheck()
    press(page, "Run")
    expect(page.locator(".wb-status").first).to_contain_text("Finished")
    cells = page.locator(".wb-texts td")
    expect(cells.nth(4)).to_have_text("✓ same", timeout=5000)
    expect(cells.nth(1)).to_contain_text(phrase)  # without the ban
    expect(cells.nth(3)).to_contain_text(phrase.rpartition(" ")[0])
    expect(cells.nth(3)).not_to_contain_text(phrase)
    expect(page.locator(".wb-results")).to_contain_text(f"“{phrase}” is banned as a phrase")


def test_the_tensorizer_tab_keeps_its_result_through_a_stop_and_a_mistake(page, tmp_path):
    hub, tab = xlm(tmp_path), open_tab(page, "Tensorizer")
    tab.get_by_label("Tokenizer of").fill(str(saved(tmp_path, hub, model_for("xlm", hub).config)))
    tab.get_by_label("Sentences.").fill("the soup was cold | thanks\n" * 5)
    size = page.viewport_size
    page.set_viewport_size({"width": 1280, "height": 800})
    try:
        tab.get_by_role("button", name="Run").click()
        expect(tab.locator(".wb-status")).to_contain_text("Finished")
        expect(tab.locator(".wb-token").first).to_be_in_viewport(ratio=1)
    finally:
        page.set_viewport_size(size)
    expect(verdict := tab.locator(".wb-verdict")).to_contain_text("ours takes")
    before, tokens = verdict.inner_text(), tab.locator(".wb-token").count()

    tab.evaluate(
        """tab => new Promise((stopped) => {
            const button = (name) => [...tab.querySelectorAll("button")].find((x) => x.textContent.includes(name));
            const stop = () => stopped(button("Stop").click());
            new MutationObserver(stop).observe(button("Stop"), { attributeFilter: ["disabled"] });
            button("Run").click();
        })"""
    )
    expect(tab.locator(".wb-status")).to_contain_text("Stopped")
    expect(verdict).to_have_text(before)
    for typed, error in {"1": "a whole number from 2 up, not “1”", "2 tokens": "Max length is 2. Make it 3"}.items():
        tab.get_by_label("Max length").fill(typed)
        tab.get_by_label("Max length").press("Enter")
        expect(tab.locator(".wb-error")).to_contain_text(error)
    expect(verdict).to_have_text(before)
    expect(tab.locator(".wb-token")).to_have_count(tokens)


def test_the_kernel_is_held_against_a_plain_loop(page):
    tab = open_tab(page, "Kernel")
    tab.get_by_label("Run on").select_option("cpu")
    tab.get_by_label("Segments", exact=True).fill("8")
    tab.get_by_role("button", name="Run").click()
    expect(tab.locator(".wb-verdict")).to_contain_text("the fastest other way that was timed")
    expect(tab.locator(".wb-bandwidth g.ytick")).to_contain_text(["Python loop"])
    expect(tab.locator(".wb-table tr", has_text="Python loop")).to_contain_text(re.compile(r"match.*×", re.DOTALL))
