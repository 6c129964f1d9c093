"""The form's widgets in this process, driven by the messages that their browser halves send."""

import html
import io
import shutil
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import ipywidgets as widgets
import pytest
import soundfile
from architectures import build
from mock_hub import PATIENCE_S, mock_hub
from PIL import Image
from saved_files import SAVED
from small_models import encoder, whisper, word_tokenizer

import workbench as wb
from workbench.data.forms import from_lines
from workbench.hub.download import download
from workbench.report import views
from workbench.runs import catalog, memory
from workbench.runs.catalog import resolve
from workbench.runs.memory import Cached, ModelCache, run_on_model
from workbench.ui import picker
from workbench.ui.controls import FIELDS, Controls
from workbench.ui.tab import ModelTab, Shared
from workbench.ui.worker import Worker


def settle():
    """Wait for the form's threads, which must all end by themselves."""
    while threads := [thread for thread in threading.enumerate() if thread.name.startswith("workbench")]:
        for thread in threads:
            thread.join(PATIENCE_S)
            assert not thread.is_alive()


def open_form(model):
    form = Controls(Worker(), model)
    settle()
    return form


def pick(form, model):
    form.picker.box.value = str(model)
    settle()


def fetch(form, tell=lambda *_: None, stop=None, cache=None):
    return form.fetch(form.picker.check(), form.arguments(), cache or ModelCache(), tell, stop or threading.Event())


def browser(widget, message, *buffers):
    widget._handle_custom_msg(message, list(buffers))


def upload(form, files, finish=True):
    form.own.source.value = True
    browser(form.own.upload, {"step": "begin"})
    for name, content in files.items():
        for start in range(0, len(content) or 1, 50):
            piece = memoryview(content[start : start + 50])
            browser(form.own.upload, {"step": "piece", "name": name, "start": start}, piece)
    if finish:
        browser(form.own.upload, {"step": "end"})
    settle()


def png(colour):
    saved = io.BytesIO()
    Image.new("RGB", (300, 200), colour).save(saved, "PNG")
    return saved.getvalue()


@pytest.fixture(autouse=True)
def elsewhere(tmp_path_factory, monkeypatch):
    """A run keeps its uploads in the working directory."""
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))


@pytest.fixture
def form(bert_folder):
    return open_form(bert_folder)


@pytest.fixture
def hub(monkeypatch, tmp_path, bert_folder):
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.models["acme/bert"] = {file.name: file.read_bytes() for file in Path(bert_folder).iterdir()}
        yield hub


@pytest.fixture
def typing(monkeypatch):
    """A model box, and the answers that it sends."""
    monkeypatch.setattr(picker, "PAUSE_S", 0)
    box, answers = picker.ModelBox("", again=lambda: None), []
    monkeypatch.setattr(box, "send", answers.append)

    def ask(text):
        browser(box, {"typed": text})
        settle()
        return [match["name"] for match in answers[-1]["matches"]], answers[-1]["message"]

    return SimpleNamespace(box=box, answers=answers, ask=ask)


def test_only_the_text_at_a_pause_is_searched(hub, typing, monkeypatch):
    monkeypatch.setattr(picker, "PAUSE_S", 10 * PATIENCE_S)
    for text in ("b", "be", "ber"):
        browser(typing.box, {"typed": text})
    monkeypatch.setattr(picker, "PAUSE_S", 0)
    names, message = typing.ask("bert")
    assert hub.queries == ["bert"]
    assert names[0] == "acme/bert" and "dslim/bert-base-NER" in names and "From the Hub" in message
    assert typing.answers[-1]["matches"][0]["about"] == "fill-mask · 1,200 downloads a month"


def test_a_slow_search_holds_up_nothing_and_its_answer_is_dropped(hub, typing):
    browser(typing.box, {"typed": "slow"})
    assert hub.stalled.wait(PATIENCE_S)
    browser(typing.box, {"typed": "acme"})
    typing.box._search.join(PATIENCE_S)
    hub.release.set()
    settle()
    assert (typing.answers[-1]["query"], typing.answers[-1]["matches"][0]["name"]) == ("acme", "acme/bert")


@pytest.mark.parametrize(
    ("reply", "cause"), [((b"hf_not_for_showing", 503), "answered 503"), ((b"<html>Log in",), "could not be read")]
)
def test_without_search_the_suggestions_and_cached_models_are_offered(hub, typing, reply, cause):
    wb.load("acme/bert")
    hub.models["acme/bert-config-only"] = hub.models["acme/bert"]
    wb.check("acme/bert-config-only")
    (hub.cache / "models--acme--bert copy").mkdir()
    hub.search_reply = reply
    names, message = typing.ask("ACME bert")
    assert names == ["acme/bert"] and typing.answers[-1]["matches"][0]["cached"]
    assert cause in message and "suggestions and cached models" in message and "hf_" not in message
    names, message = typing.ask("nothing of the kind")
    assert {"acme/bert", "openai/whisper-tiny"} < set(names) and "showing them all" in message


def test_a_silent_hub_is_given_up(hub, typing, monkeypatch):
    monkeypatch.setattr("workbench.hub.search.PATIENCE_S", 0.05)
    assert "the Hub did not answer" in typing.ask("slow")[1]


def test_a_path_is_not_sent_to_the_hub(hub, typing):
    for path in ("/data/secret", "~/secret", "./secret", "runs/secret/best", r"C:\secret"):
        assert typing.ask(path) == ([], "Press Enter to read this folder.")
    assert not hub.queries


def test_size_and_support_come_before_the_download_of_one_format(hub, tmp_path):
    model = encoder()
    model.save_pretrained(tmp_path / "shards", max_shard_size=sum(p.nbytes for p in model.parameters()) * 2 // 3)
    files = {file.name: file.read_bytes() for file in (tmp_path / "shards").iterdir()}
    shards = sorted(name for name in files if name.endswith(".safetensors"))
    size = f"{sum(len(files[name]) for name in shards) / 1e3:.0f} kB"
    hub.models["acme/shards"] = files | {"pytorch_model.bin": bytes(10**6)}
    form = open_form("acme/shards")
    assert f"bert · feature-extraction · takes text · {size} to download" in form.picker.facts.value
    assert "✓ Supported" in form.cards.by_name["jagged"].support.value
    assert len(shards) > 1 and not set(shards) & set(hub.sent)

    form.budget.value = "soon"
    with pytest.raises(ValueError, match="Latency budget"):
        fetch(form)
    assert not set(shards) & set(hub.sent)
    form.budget.value = ""
    told = []
    assert fetch(form, lambda *news: told.append(news)) == "acme/shards"
    assert (told[0], told[-1]) == ((f"Downloading 0 kB of {size}", 0), (f"Downloading {size} of {size}", 1))
    assert f"{size}, cached" in form.picker.facts.value
    assert wb.load("acme/shards", processor=object()).model.pooler.dense.weight.equal(model.pooler.dense.weight)
    assert [name for name in hub.sent if not name.endswith(".json")] == shards


@pytest.mark.slow
def test_stop_ends_a_stalled_download_and_leaves_no_part_of_it(hub):
    hub.models["acme/bert"]["model.safetensors"] = bytes(30 * 10**6)
    hub.stall_at["model.safetensors"] = 25 * 10**6
    form, stop, partial = open_form("acme/bert"), threading.Event(), []
    before = set(hub.cache.glob("*/blobs/*"))

    def stop_part_way(message, fraction):
        if fraction and not stop.is_set():
            assert fraction < 1 and message.endswith("MB of 30 MB")
            partial.extend(set(hub.cache.glob("*/blobs/*")) - before)
            stop.set()

    with pytest.raises(wb.WorkbenchError, match="was stopped"):
        fetch(form, stop_part_way, stop)
    assert partial and set(hub.cache.glob("*/blobs/*")) == before
    assert "30 MB to download" in form.picker.facts.value


@pytest.mark.slow
def test_a_download_that_breaks_off_leaves_no_part_of_it(hub):
    hub.models["acme/bert"]["model.safetensors"] = bytes(30 * 10**6)
    hub.stall_at["model.safetensors"] = 25 * 10**6
    form, before = open_form("acme/bert"), set(hub.cache.glob("*/blobs/*"))

    def hang_up_part_way(message, fraction):
        if fraction:
            hub.refused.append("model.safetensors")
            hub.release.set()

    with pytest.raises(wb.WorkbenchError, match="download of acme/bert failed"):
        fetch(form, hang_up_part_way)
    assert hub.release.is_set() and set(hub.cache.glob("*/blobs/*")) == before


def test_markup_in_an_uploads_name_and_texts_stays_text(form):
    upload(form, {"<script>.csv": b"text,y\n</script> is long,<script>\n"})
    form.own.columns.fields["pair"].value = "y"
    settle()
    shown = form.own.summary.value + form.own.preview.value
    assert shown.count("script&gt;") == 3 and "script>" not in shown


def test_a_download_that_cannot_succeed_says_why(hub, monkeypatch):
    form = open_form("acme/bert")
    hub.refused.append("model.safetensors")
    with pytest.raises(wb.WorkbenchError, match=r"failed \(the Hub answered 403\)"):
        fetch(form)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2000))
    with pytest.raises(wb.WorkbenchError, match="has 2 kB free"):
        fetch(form)


def test_a_bad_name_is_explained_at_once_as_text(form, bert_folder):
    pick(form, "<script> model")
    assert "✗ &lt;script&gt; model is neither a folder" in form.picker.facts.value
    assert "Supported" not in form.cards.by_name["onnx"].support.value
    pick(form, bert_folder)
    assert "in this folder" in form.picker.facts.value


def test_a_folder_that_changed_is_checked_again(tmp_path):
    encoder().save_pretrained(tmp_path)
    before = (form := open_form(tmp_path)).state()
    fetch(form)
    assert form.state() == before
    encoder().save_pretrained(tmp_path)  # new weights under the same config
    browser(form.picker.box, {"again": True})
    settle()
    assert form.state() != before
    whisper().save_pretrained(tmp_path)
    fetch(form)
    assert form.task.takes == "audio" and form.arguments()["generate"]


def test_a_loaded_model_needs_no_files():
    model = encoder()
    form = open_form(model)
    assert fetch(form).model is model and "in memory" in form.picker.facts.value


def test_cards_precisions_and_plugins(bert_folder, tmp_path, monkeypatch):
    installed = tmp_path / "site" / "halve-1.0.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Name: halve\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[workbench.optimizations]\nhalve = halving\n")
    installed.with_name("halving.py").write_text('"""Halves the weights."""\noptimize = lambda model: model.half()\n')
    monkeypatch.syspath_prepend(installed.parent)
    form = open_form(bert_folder)
    cards, files = form.cards.by_name, form.cards.by_name["onnx"].precisions
    assert form.arguments()["optimizations"] == ["bettertransformer", "jagged", "onnx"]
    assert views.colour("jagged") in cards["jagged"].children[0].value
    assert "✓ Supported. Halves the weights." in cards["halve"].support.value
    files["onnx"].value = False
    with pytest.raises(ValueError, match="Tick a precision"):
        form.arguments()
    assert files["onnx:fp32"].layout.display == "none"  # the original is in float32 already
    for tick in (*list(files.values())[2:], cards["compile"].chosen, cards["halve"].chosen):
        tick.value = True
    cards["jagged"].chosen.value = False
    chosen = ["bettertransformer", "onnx:fp16", "onnx:int8", "compile", "halve"]
    assert list(catalog.resolve(form.arguments()["optimizations"])) == chosen

    whisper().config.save_pretrained(tmp_path)
    pick(form, tmp_path)
    assert "compile" not in form.arguments()["optimizations"] and "lacks its weights" in form.picker.facts.value
    pick(form, bert_folder)
    assert form.arguments()["optimizations"] == chosen


def test_the_budget_is_passed_only_when_filled(form):
    assert "budget_ms" not in form.arguments()
    form.budget.value = " 12.5 ms"
    assert form.arguments()["budget_ms"] == 12.5
    for text in ("0", "-3", "nan", "inf", "1,500"):
        form.budget.value = text
        with pytest.raises(ValueError, match=f"not “{text}”"):
            form.arguments()


def test_every_control_has_a_label_and_tells_of_a_change(form):
    def controls(widget):
        if hasattr(widget, "children"):
            return [control for child in widget.children for control in controls(child)]
        return [widget] if widget.has_trait("disabled") and widget.has_trait("value") else []

    changes = []
    form.on_change.append(lambda: changes.append(1))
    upload(form, {"a.csv": b"title,body\nhot,cold\n"})
    assert changes
    form.device.options = ["cpu", "auto"]
    settings = [control for control in controls(form) if control.description not in ("Listen to", "Sheet")]
    assert len(settings) > 25
    for control in settings:
        assert control.description
        if control is not form.picker.suggestion:  # it sets the model box
            changes.clear()
            if control.has_trait("index"):
                control.index = (control.index + 1) % len(control.options)
            else:
                control.value = {bool: not control.value, int: 3, str: "3"}[type(control.value)]
            assert changes, control.description
    for change in (form.own.remove.click, lambda: pick(form, "")):
        changes.clear()
        change()
        assert changes


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,tag,review,y\n1,ok,<b>Café</b> was hot,1\n2,no,the soup was cold,0\n"),
        ("a.CSV", "\ufeffid;tag;review;y\r\n1;ok;<b>Café</b> was hot;1.0\r\n;;;\r\n2;no;the soup was cold;0.0\r\n"),
        ("a.tsv", "y\treview\ttag\n1\t<b>Café</b> was hot\tok\n0\tthe soup was cold\tno"),
        (
            "a.jsonl",
            '{"tag": "ok", "review": "<b>Café</b> was hot", "y": 1}\n'
            '{"tag": "no", "review": "the soup was cold", "y": 0}\n',
        ),
    ],
)
def test_a_table_and_its_columns(form, name, content):
    upload(form, {name: content.encode()})
    assert form.arguments()["inputs"] == ["<b>Café</b> was hot", "the soup was cold"]
    assert "&lt;b&gt;Café" in form.own.preview.value
    form.own.columns.fields["pair"].value, form.own.columns.fields["label"].value = "tag", "y"
    inputs = form.arguments()["inputs"]
    assert (inputs[1], inputs.labels) == (("the soup was cold", "no"), ["1", "0"])
    assert f"✓ 2 pairs from {name}, with labels" in form.own.summary.value


def test_pairs_are_proposed_query_first(tmp_path):
    encoder("bert", "SequenceClassification", num_labels=1).save_pretrained(tmp_path)
    form = open_form(tmp_path)
    upload(form, {"a.csv": b"passage,id,query\nIt is in Lisbon,7,Where is it\n"})
    assert form.arguments()["inputs"] == [("Where is it", "It is in Lisbon")]
    upload(form, {"a.txt": b"Who | She did\r\n"})
    assert form.arguments()["inputs"] == [("Who", "She did")]
    assert from_lines(["a|b | c", "a|b", "a\tb|c"], "pairs") == [("a|b", "c"), ("a", "b"), ("a", "b|c")]
    upload(form, {"a.csv": b"id,query\n7,Where is it\n"})
    with pytest.raises(ValueError, match="Choose a text and a pair column"):
        form.arguments()


@pytest.mark.parametrize(
    ("files", "finish", "message"),
    [
        ({"a.txt": "café".encode("latin-1")}, True, "^a.txt is not UTF-8"),
        ({"a.csv": b"text\none, two\n"}, True, "^a.csv, line 2"),
        ({"a.csv": b""}, True, "^a.csv holds no inputs"),
        ({"a.png": png("red")}, True, "takes texts"),
        ({"a.txt": b"half of it"}, False, "has not finished"),
    ],
)
def test_a_bad_upload_is_refused_and_the_typed_lines_are_kept(form, files, finish, message):
    form.own.typed.value = "thanks"
    upload(form, files, finish)
    with pytest.raises(ValueError, match=message) as refusal:
        form.arguments()
    assert not finish or str(refusal.value) in html.unescape(form.own.summary.value)
    form.own.remove.click()
    assert form.arguments()["inputs"] == ["thanks"]


def test_images_with_previews_and_audio_with_transcripts(tmp_path):
    build("vit", "ImageClassification").config.save_pretrained(tmp_path / "vit")
    whisper().config.save_pretrained(tmp_path / "whisper")
    form = open_form(tmp_path / "vit")
    upload(form, {"broken.png": b"no picture"})
    assert "✗ broken.png is not an image" in form.own.summary.value
    pictures = {"red's.png": png("red"), "blue.png": png("blue")}
    upload(form, pictures)
    assert form.own.preview.value.count("<img") == 2 and 'alt="red&#x27;s.png"' in form.own.preview.value

    pick(form, tmp_path / "whisper")
    table = {"said.csv": b"said,file\nit is fixed now,clips/fixed.flac\n"}
    upload(form, table)
    with pytest.raises(ValueError, match=r"fixed\.flac, which was not uploaded"):
        form.arguments()
    upload(form, {"notes.wav": b"no sound"})
    assert "✗ Cannot read notes.wav as audio" in form.own.summary.value
    soundfile.write(saved := io.BytesIO(), [0.0] * 800, 16_000, format="FLAC")
    clip = saved.getvalue()
    upload(form, table | {"fixed.flac": clip})
    form.own.columns.fields["label"].value = "said"
    inputs = form.arguments()["inputs"]
    assert ([path.read_bytes() for path in inputs], inputs.labels) == ([clip], ["it is fixed now"])
    assert form.own.clips.children[1].value == clip
    again = wb.read_inputs(**inputs.origin)
    assert (again, again.labels) == (inputs, inputs.labels) and inputs[0].is_relative_to(Path.cwd())

    pick(form, tmp_path / "vit")
    assert {path.name: path.read_bytes() for path in form.arguments()["inputs"]} == pictures


def test_the_model_in_the_cache_is_not_counted_twice(form, bert_folder, monkeypatch):
    cache, weights = ModelCache(), 4 * wb.load(bert_folder, device="cpu").model.num_parameters()
    monkeypatch.setattr(memory, "free_bytes", lambda device: 3 * weights - cache.held_bytes)
    form.device.value, form.cards.by_name["onnx"].chosen.value = "cpu", False
    plan = partial(memory.plan_memory, chosen=resolve(["jagged"]))
    subjects = [
        run_on_model(Cached(fetch(form, cache=cache), cache), "cpu", "auto", None, plan, lambda subject, _: subject)
        for _ in range(2)
    ]
    assert subjects[0] is subjects[1]
    form.dtype.value = "float32"  # the one that is held makes way
    assert fetch(form, cache=cache) == bert_folder and not cache.held_bytes


def said(text):
    return html.unescape(text.value)


def test_labels_are_proposed_and_a_persons_choices_outlast_a_mended_table(form):
    upload(form, {"a.csv": b"title,review,Label\nthanks,the soup was cold,good\n"})
    assert "✗ a.csv, line 2, column 'Label': 'good' is not a label" in said(form.own.summary)
    form.own.columns.fields["text"].value = "title"
    upload(form, {"a.csv": b"Title,review,Label,stars\nthanks,the soup was cold,1,0\n"})
    inputs = form.arguments()["inputs"]
    assert (inputs, inputs.labels, inputs.source) == (["thanks"], ["1"], "a.csv")
    form.own.columns.fields["label"].value = "stars"
    upload(form, {"a.csv": b"Title,review,Label,stars\ncold,the soup was cold,1,0\n"})
    assert form.arguments()["inputs"].labels == ["0"]
    assert wb.read_inputs(**inputs.origin) == ["thanks"]  # the first run's copy was not replaced
    assert form.arguments(FIELDS - {"labels"})["inputs"].labels is None


def label_column(form):
    settle()
    return form.own.columns.fields["label"].value


@pytest.mark.parametrize(
    ("head", "rows", "label"),
    [
        ("SequenceClassification", "Review,Mood\nthe soup was cold,Bad\nthanks,good\nthe soup,god", "Mood"),
        ("SequenceClassification", "Review,class,Mood\nthe soup was cold,economy,bad", "Mood"),
        ("SequenceClassification", "Review,guess,label\nthe soup was cold,good,0", "label"),
        ("SequenceClassification", "Review,id,Mood\nthe soup was cold,0,sad", ""),
        ("TokenClassification", "Review,Mood\nthe soup,good bad", "Mood"),
        ("", "Review,label\nthe soup was cold,very bad\nthanks,good", ""),
        ("", "Review,label\nthe soup was cold,we heat it again\nthanks,you are welcome", "label"),
    ],
)
def test_labels_are_proposed_by_what_a_column_holds(tmp_path, head, rows, label):
    for part in (encoder("bert", head, id2label={0: "BAD", 1: "GOOD"}), word_tokenizer()):
        part.save_pretrained(tmp_path)
    upload(form := open_form(tmp_path), {"a.csv": rows.encode()})
    assert (form.own.columns.fields["text"].value, label_column(form)) == ("Review", label)


def test_a_column_of_the_models_classes_is_not_proposed_as_the_texts(tmp_path):
    encoder("bert", "SequenceClassification", id2label={0: "BAD", 1: "GOOD"}).save_pretrained(tmp_path)
    upload(form := open_form(tmp_path), {"a.csv": b"Review,Sentiment\n,good\n,bad\n"})
    assert "✗ This model takes text. Choose a column of a.csv." in said(form.own.summary)


def test_a_label_column_belongs_to_a_kind_of_model_and_to_a_table_with_those_columns(form, bert_folder, tmp_path):
    encoder().save_pretrained(tmp_path)
    upload(form, {"a.csv": b"title,review,y\nthanks,the soup was cold,1\n"})
    form.own.columns.fields["text"].value, form.own.columns.fields["label"].value = "title", "y"
    pick(form, tmp_path)
    assert (inputs := form.arguments()["inputs"], inputs.labels) == (["thanks"], None)
    pick(form, bert_folder)
    upload(form, {"b.csv": b"y,Title,review\n0,late,it came at ten\n"})
    assert (inputs := form.arguments()["inputs"], inputs.labels) == (["late"], ["0"])
    upload(form, {"c.csv": b"title,text,y,label\nhot,we burnt our hands,0,1\n"})
    assert (inputs := form.arguments()["inputs"], inputs.labels) == (["we burnt our hands"], ["1"])


def test_none_is_kept_only_for_a_mended_version_of_the_file(form):
    upload(form, {"a.csv": b"text,label\nthe soup was cold,0\nthnks,1\n"})
    form.own.columns.fields["label"].value = ""
    upload(form, {"a (1).csv": b"text,label\nthanks,1\nthe soup was cold,0\n"})
    assert label_column(form) == ""
    upload(form, {"a (1).csv": b"text,label\nit came at ten,0\nthanks,1\n"})
    assert label_column(form) == "label"


def test_the_generation_fields_take_what_people_type(tmp_path):
    whisper().config.save_pretrained(tmp_path)
    form = open_form(tmp_path)
    fields = {field.description: field for field in form.search.fields}
    fields["Beams"].value, fields["Most new tokens"].value = " 2 beams", "30 tokens"
    fields["Words to ban"].value = "“soup”; second  street"
    expected = {"num_beams": 2, "max_new_tokens": 30, "ban_words": ["soup", "second street"]}
    assert repr(form.arguments()["generate"]) == repr(expected)
    for text in ("0", "2.5", "100"):
        fields["Beams"].value = text
        with pytest.raises(ValueError, match=f"Beams must be a whole number from 1 to 16, not “{text}”"):
            form.arguments()


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_table_with_no_header(form, name):
    rows = b"The soup was cold.\t0\nthanks\t1\n"
    upload(form, {name: rows})
    assert "✓ 2 texts" in said(form.own.summary) and form.own.columns.fields["header"].value == 0
    upload(form, {name: rows + b"the soup\t1\n"})
    inputs = form.arguments()["inputs"]
    assert inputs == wb.read_inputs(**inputs.origin) == ["The soup was cold.", "thanks", "the soup"]
    upload(form, {name: b"text\tlabel\n" + rows})
    assert said(form.own.summary) == f"✓ 2 texts from {name}, with labels. Line 1 was taken as the header."


@pytest.mark.parametrize(("header", "texts"), [(0, ["thanks", "the soup"]), (1, ["the soup"])])
def test_a_first_row_in_doubt_waits_for_a_choice(form, header, texts):
    upload(form, {"a.csv": b"thanks\nthe soup\n"})
    assert "✗ a.csv, line 1 may be a header or an input" in said(form.own.summary)
    form.own.columns.fields["header"].value = header
    settle()
    inputs = form.arguments()["inputs"]
    assert inputs == wb.read_inputs(**inputs.origin) == texts


def test_many_typed_lines_get_a_file_for_the_code(form):
    form.own.source.value, form.own.typed.value = True, "the soup was cold\n" * 500
    inputs = form.arguments()["inputs"]
    assert wb.read_inputs(**inputs.origin) == inputs == ["the soup was cold"] * 500


def test_a_field_is_shown_checked_and_passed_only_where_it_counts(form, tmp_path):
    form.budget.value, form.max_drop.value, form.sort.value = "soon", "1.5", True
    form.use(uses := FIELDS - {"budget_ms"})
    assert form.budget.layout.display == form.max_drop.layout.display == form.chat_template.layout.display == "none"
    assert not form.arguments(uses).keys() & {"budget_ms", "max_drop", "chat_template"} and form.arguments(uses)["sort"]
    form.cards.by_name["onnx"].precisions["onnx:int8"].value = True
    assert form.arguments(uses)["max_drop"] == 0.015 and form.max_drop.layout.display is None

    int8 = form.cards.by_name["jagged"].precisions["jagged:int8"]
    form.device.value, int8.value = "cpu", not int8.disabled
    form.dtype.value = "bfloat16"
    assert int8.disabled and "jagged:int8" not in form.arguments(uses)["optimizations"]
    half = form.cards.by_name["onnx"].precisions["onnx:fp16"]
    form.dtype.value = "float16"
    assert half.description == "fp16"
    form.dtype.value = "auto"
    assert half.description == "fp16 (lossy)"
    assert int8.value == bool(wb.check(form.picker.box.value)["jagged:int8"])

    tokenizer = word_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    for part in (tokenizer, build("gpt2", "CausalLM")):
        part.save_pretrained(tmp_path)
    pick(form, tmp_path)
    assert form.arguments(uses)["chat_template"] and form.chat_template.layout.display is None
    upload(form, {"a.jsonl": b'{"id": "a b c", "messages": [{"role": "user", "content": "Hi"}]}'})
    assert "✓ 1 conversation" in said(form.own.summary) and "user: Hi" in form.own.preview.value


def test_results_and_errors_follow_the_fields(form):
    class Counting(ModelTab):
        uses = FIELDS - {"budget_ms"}

        def work(self):
            self.run_with(run)

    def run(model, batch_size, **_):
        if batch_size == 13:
            raise wb.WorkbenchError("Not 13.")
        return replace(wb.Report.load(SAVED / "first_report.json"), model=f"batch {batch_size}")

    def press_run():
        tab._run_button.click()
        settle()

    shown, results = [], widgets.Box()
    results.draw = lambda report: shown.append(report and report.model)
    tab = Counting(Shared(Worker(), form), widgets.Box(), results)
    press_run()
    form.budget.value = "soon"
    assert shown[-1] == "batch 32" and not tab._stale.value
    form.batch_size.value = 13
    press_run()
    assert shown[-1] == "batch 32" and said(tab._error) == "Not 13." and "has changed" in tab._stale.value
    form.batch_size.value = 32
    assert not tab._error.value and not tab._stale.value


def test_a_pasted_address_becomes_its_id(hub, typing):
    address = "https://huggingface.co/acme/bert/blob/main/config.json?library=transformers"
    assert typing.ask(address)[0] == ["acme/bert"] and not hub.queries
    form = open_form("acme/typo")
    pick(form, address)
    assert form.picker.box.value == "acme/bert" and "takes text" in form.picker.facts.value
    assert wb.check("hf.co/acme/bert")["jagged"]
    for page, cause in {"datasets/acme/bert": "not the page of a model", "acme/bert/tree/v2": "revision v2"}.items():
        pick(form, f"https://huggingface.co/{page}")
        assert cause in form.picker.facts.value


@pytest.mark.slow
def test_a_rate_limit_is_told_and_not_waited_out(hub, capsys):
    hub.models["acme/other"] = hub.models["acme/third"] = hub.models["acme/bert"]
    wb.load("acme/bert")
    form = open_form("acme/other")
    hub.limited = lambda method, file: True
    with pytest.raises(wb.WorkbenchError, match="limiting requests from here, for 240 s"):
        download("acme/other", {"model.safetensors": 1}, lambda *_: None, threading.Event())
    pick(form, "acme/third")
    assert "✗ The Hub is limiting requests from here, for 240 s" in form.picker.facts.value
    pick(form, "acme/bert")
    assert "cached" in form.picker.facts.value and Worker().submit(partial(wb.load, "acme/bert")).result().tokenizer

    answers = iter([True, True])  # a script waits
    hub.limited, hub.limited_for = lambda method, file: next(answers, False), 0
    assert wb.check("acme/third")["jagged"] and "limiting requests" in capsys.readouterr().err
