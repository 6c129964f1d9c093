"""The scripted tokenizers against transformers' own."""

import functools
import random

import pytest
import small_tokenizers as small
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from small_models import word_tokenizer
from small_tokenizers import TEXT, real, seeded
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors
from transformers import AutoConfig

import workbench as wb
from workbench.report import api
from workbench.runs import tokenization
from workbench.tensorizer.building import Source
from workbench.tensorizer.probe import split_words
from workbench.tensorizer.reading import read_layout, read_tokenizer
from workbench.tensorizer.torchscript import compiled

XLM_R, ROBERTA = "FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base"
LONG_WORD = "".join(random.Random(0).choices("aeinst", k=10_000))
CASES = [
    "Déjà vu",
    "東京タワー",
    "👨\u200d👩\u200d👧 🇫🇷",
    "\uff21\uff22\uff11",
    " a  b\u00a0\u3000c\n\n",
    "",
    " ",
    "a <mask> b",
]


@functools.cache
def built(name):
    """The Hub's tokenizer, and ours before and after scripting."""
    source = Source.of(name)
    eager = read_layout(source.hub, source.config, read_tokenizer(source.hub, None), None)
    return source.hub, eager, compiled(eager)


def subject(kind, hub, **changes):
    return wb.load(small.model_for(kind, hub, **changes), hub)


@pytest.mark.hub
def test_hello_world():
    assert real(built(XLM_R)[2]([["Hello World!"]], languages=[["en"]])) == [[0, 35378, 6661, 38, 2]]


@pytest.mark.hub
@pytest.mark.parametrize("name", [XLM_R, ROBERTA])
class TestAgainstTheHub:
    def test_awkward_texts(self, name):
        hub, *ours = built(name)
        expected = hub(CASES, padding=True, return_tensors="pt")
        for tensorizer in ours:
            ids, mask, languages, positions = tensorizer([[text] for text in CASES])
            assert torch.equal(ids, expected.input_ids) and torch.equal(mask, expected.attention_mask)
            assert not languages.any() and torch.equal(positions, (mask.cumsum(1) - 1) * mask)

    @seeded(300)
    @given(text=TEXT)
    @example(text=LONG_WORD)
    @example(text="a" * 10_000 + "\u0301" * 1000 + " " * 1000 + "東" * 1000)
    def test_any_text(self, name, text):
        hub, *ours = built(name)
        expected = hub(text, add_special_tokens=False, verbose=False).input_ids
        assert [tensorizer.tokenizer(text) for tensorizer in ours] == [expected] * 2

    def test_truncation_at_the_models_limit(self, name):
        hub, _, scripted = built(name)
        rows = [("a " * first, "b " * second) for first, second in [(600, 3), (3, 600), (600, 700), (700, 600)]]
        assert real(scripted(rows)) == hub(rows, truncation=True).input_ids


@pytest.mark.hub
def test_the_normaliser_on_every_character_that_takes_part_in_graphemes():
    hub, eager, _ = built(XLM_R)
    ours = eager.tokenizer.normalizer
    codes = [*(code for code in ours.kinds if not 0xAC40 < code < 0xD7A3), *(key for key in ours.rules if key < 2**21)]
    for context in ("ª{}", "{}\u0301", "{}ª\u0301", "{}\u200d™\u0301", "{}\u094d\u0958\u0301", "\u0915{}\u0958\u0301"):
        text = "|".join(context.format(chr(code)) for code in codes)
        expected = hub.backend_tokenizer.normalizer.normalize_str(text)
        assert "".join(map(chr, ours(list(map(ord, text))))).split("|") == expected.split("|")


@pytest.mark.parametrize("lowercase", [True, False])
@pytest.mark.slow
def test_xlm(tmp_path, lowercase):
    hub = small.xlm(tmp_path, do_lowercase_and_remove_accent=lowercase)
    scripted = wb.tensorizer.script(subject("xlm", hub, max_position_embeddings=12_000))

    @seeded(100)
    @given(TEXT | st.lists(st.sampled_from(small.WORDS)).map(" ".join))
    @example(LONG_WORD)
    @example("ΔΣ ΔΣ'Δ Σ a\U0001d16d\u0301\U0001d165 a\U0001d16d\ufe0f\U0001d165")
    def check(text):
        assert real(scripted(tokens=[[split_words(hub, text)]])) == [hub(text).input_ids]

    check()
    ids, _, languages, _ = scripted(tokens=[[["a"], ["a"]]], languages=[["fr", "de"]])
    assert (ids.tolist(), languages.tolist()) == ([hub("a", "a").input_ids], [[2, 2, 2, 0, 0]])


def test_merges_in_any_order_on_short_and_long_words(tmp_path):
    """A trained list rarely has a pair that outranks the merge that made it. There, XLM and the Hub's BPE part ways."""
    rng = random.Random(0)
    for _ in range(10):
        symbols, merges = ["a", "b"], []
        while len(merges) < 12:
            if (pair := tuple(rng.choices(symbols[:6], k=2))) not in merges:
                merges.append(pair)
                symbols.append("".join(pair))
        rng.shuffle(merges)
        for hub in (small.xlm(tmp_path, merges), small.roberta(merges)):
            ours = read_tokenizer(hub, None)
            for word in ("".join(rng.choices("ab", k=length)) for length in (2, 3, 9, 40, 300, 900)):
                assert ours(word) == hub(word, add_special_tokens=False).input_ids


@pytest.mark.parametrize("make", [small.roberta, small.xlm_roberta])
@pytest.mark.parametrize("add_prefix_space", [True, False])
def test_added_tokens_and_the_prefix_space(make, add_prefix_space):
    hub = make(add_prefix_space=add_prefix_space)
    hub.add_tokens([AddedToken("th", rstrip=True), AddedToken("the", lstrip=True), AddedToken("e1", normalized=False)])
    ours = read_tokenizer(hub, None)

    @seeded(40)
    @given(st.lists(st.sampled_from(["th", "e", "1", " ", "\n", "a", "▁", "<mask>", "<"]), max_size=12).map("".join))
    def check(text):
        assert ours(text) == hub(text, add_special_tokens=False).input_ids

    check()


@pytest.mark.parametrize("kind", ["xlm", "roberta"])
def test_pairs_are_cut_as_the_hub_cuts_them(kind, tmp_path):
    hub = small.xlm(tmp_path) if kind == "xlm" else small.roberta()
    rows = [(" a" * first, " b" * second) for first in range(1, 12) for second in range(1, 12)]
    call = {"tokens": [[text.split() for text in row] for row in rows]} if kind == "xlm" else {"texts": rows}
    for length in (10, 11):
        ours = read_layout(hub, AutoConfig.for_model(kind), read_tokenizer(hub, None), length)
        assert real(ours(**call)) == hub(rows, truncation=True, max_length=length).input_ids


def test_sentencepiece_on_words_inside_pytexts_layout():
    hub = small.xlm_roberta()
    tokenizer = wb.tensorizer.tokenizer(subject("xlm-roberta", hub), "tokens")
    tensorizer = compiled(wb.tensorizer.XLMTensorizer(hub.get_vocab(), {"en": 0}, 64, 2, 1, 3, 0, tokenizer))
    words = ["The", "soup", "was", "東京", "<mask>"]
    assert real(tensorizer(tokens=[[words]])) == [hub(words, is_split_into_words=True).input_ids]
    with pytest.raises(torch.jit.Error, match="BadArgument: A text is not valid UTF-8"):
        tensorizer(tokens=[[[b"caf\xe9"]]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda hub: setattr(hub.backend_tokenizer, "normalizer", normalizers.NFKC()), "normalizer's type is NFKC"),
        (lambda hub: setattr(hub.backend_tokenizer, "pre_tokenizer", pre_tokenizers.Digits()), "type is Digits"),
        (lambda hub: setattr(hub.backend_tokenizer.model, "dropout", 0.5), "dropout is 0.5"),
        (lambda hub: setattr(hub.backend_tokenizer, "post_processor", processors.ByteLevel()), "lays a pair out"),
        (lambda hub: setattr(hub, "truncation_side", "left"), "truncation_side is left"),
        (lambda hub: hub.add_tokens([AddedToken("ing", single_word=True)]), "ing's single_word is True"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(change, message):
    hub = small.roberta()
    change(hub)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.tensorizer.script(subject("roberta", hub))


def test_other_refusals(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="type is WordPiece"):
        wb.tensorizer.script(subject("bert", word_tokenizer()))
    roberta = subject("roberta", small.roberta())
    with pytest.raises(ValueError, match="positions for 78 tokens"):
        wb.tensorizer.script(roberta, 79)
    with pytest.raises(ValueError, match="can only be text"):
        wb.tensorizer.script(roberta, input_type="tokens")
    roberta.model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no tokenizer"):
        wb.tensorizer.script(tmp_path)


def test_the_probe_catches_a_tokenizer_with_code_of_its_own():
    class Shouting(type(small.roberta())):
        def __call__(self, texts, *pairs, **options):
            return super().__call__(
                [text.upper() for text in texts] if isinstance(texts, list) else texts, *pairs, **options
            )

    hub = small.roberta()
    hub.__class__ = Shouting
    with pytest.raises(wb.WorkbenchError, match=r"differs from the Hub's on the probe .Hello"):
        wb.tensorizer.script(subject("roberta", hub))


@pytest.mark.slow
def test_side_by_side_marks_only_the_tokens_that_differ(tmp_path):
    both = tokenization.SideBySide(subject("xlm", small.xlm(tmp_path)))
    assert (
        both.report([["a b"], ["a", "b"]]).verdict
        == "Our tensorizer gives the same 9 tokens as the original tokenizer."
    )
    both.lay_out(None, pytext=True)
    rows = [["<script>a", "b"]]
    (row,) = (report := both.report(rows, [["de", "fr"]])).rows
    marked = [[token and token.piece for token in column] for column in row.columns if not column.same]
    assert marked == [["</s>", "<s>"], ["</s>", None]]
    assert row.columns[-1].scripted == ("</s>", 1, 2, len(row.columns) - 1)
    assert "differ from the original tokenizer's in 1 of 1 row," in report.verdict
    assert "<script>" not in report._repr_html_()
    *_, (share, report) = both.benchmark(rows * 30)
    assert share == 1 and len(report.scripted_ms) == len(report.hub_ms) >= 3
    assert "in 30 of 30 rows" in report.verdict and "20 of 30 rows are shown" in report._repr_html_()
    assert api.load(report.save(tmp_path / "run.json")) == report


@pytest.mark.parametrize("kind", ["xlm", "roberta", "xlm-roberta"])
def test_the_shortest_max_lengths_cut_as_the_original_does_or_are_refused(kind, tmp_path):
    hub = {"xlm": lambda: small.xlm(tmp_path), "roberta": small.roberta, "xlm-roberta": small.xlm_roberta}[kind]()
    both = tokenization.SideBySide(model := subject(kind, hub))
    with pytest.raises(wb.WorkbenchError, match="must be 2 or more, not 1"):
        wb.tensorizer.script(model, 1)
    for pytext in (False, True):
        with pytest.raises(wb.WorkbenchError, match="max_length must be from 2 to"):
            both.lay_out(1, pytext)
        for length in (2, 3, 4, 5):
            both.lay_out(length, pytext)
            rows = [["the soup was cold"], ["the soup", "was cold"]]
            if length < (3 if kind == "xlm" and not pytext else 4):
                with pytest.raises(wb.WorkbenchError, match="A pair needs"):
                    both.rows([rows.pop()])
            for row in both.rows(rows):
                assert sum(bool(column.scripted) for column in row.columns) <= length and (pytext or row.same), length


def test_times_name_the_faster_side():
    def timed(ours, original, **more):
        about = {"model": "", "inputs": "", "hardware": "", "rows": (), "count": 1, "differing": 0, "tokens": 2}
        return api.TokenizerReport(**about, scripted_ms=ours, hub_ms=original, **more)

    slower, faster = timed([4.0] * 3, [2.0] * 3), timed([1.0] * 3, [3.0] * 3)
    assert slower.verdict.endswith("original is 2.0× as fast (95% interval: 2.0–2.0×).")
    assert faster.verdict.endswith("ours is 3.0× as fast (95% interval: 2.9–3.1×).")
    assert slower.headline.endswith("but the original is 2.0× as fast") and faster.headline.endswith(
        "and is 3.0× as fast"
    )
    assert timed([1.0, 2.0, 3.0], [2.0] * 3).verdict.endswith("no measurable difference.")
    assert timed([1.0] * 3, [3.0] * 3, noisy=True).verdict.endswith("The run was noisy.")
