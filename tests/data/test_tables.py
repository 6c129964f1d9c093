"""Tables as people keep them give what a clean file gives, or say what to mend."""

import gzip
import io
import json
import pickle
import re
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from architectures import reading_words
from PIL import Image
from workbooks import workbook

import workbench as wb
from workbench.cli import main
from workbench.data.inputs import prepare
from workbench.data.tables import TABLE_SUFFIXES, read_table
from workbench.data.text_files import File

TEXTS, LABELS = ['Café, "hot"', "two; three"], ["1", "0"]
FRAME = pd.DataFrame({"id": [7, 8], "text": TEXTS, "label": [1, 0]})
CSV = FRAME.to_csv(index=False)
TABBED = 'id\ttext\tlabel\n7\tCafé, "hot"\t1\n8\ttwo; three\t0\n'


def arrow(open_writer):
    table, saved = pa.Table.from_pandas(FRAME), io.BytesIO()
    with open_writer(saved, table.schema) as writer:
        writer.write_table(table)
    return saved.getvalue()


ROWS = [list(FRAME), *FRAME.to_numpy().tolist()]
SAME = {
    "clean.csv": CSV,
    "index.csv": FRAME.to_csv(),
    "semicolons.csv": "\ufeff" + FRAME.to_csv(index=False, sep=";", lineterminator="\r\n") + ";;\r\n",
    "bars.csv": "sep=|\n" + FRAME.to_csv(index=False, sep="|"),
    "unannounced bars.csv": FRAME.to_csv(index=False, sep="|"),
    "upper case.csv": CSV.replace("text", "Text").replace("label", "LABEL"),
    "title.csv": f"My survey\n{CSV}",
    "padded title.csv": '"Reviews, March";;\n;;\n' + FRAME.to_csv(index=False, sep=";"),
    "preamble.csv": f"Reviews, March\nExported,2024-03-01\n\n{CSV}",
    "title and semicolons.csv": "Reviews, March\n\n" + FRAME.to_csv(index=False, sep=";"),
    "tabs.tsv": TABBED,
    "tabs.txt": TABBED,
    "title and tabs.txt": f"My survey\n\n{TABBED}",
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": FRAME.astype({"label": float}).to_json(orient="records", lines=True),
    "packed.jsonl.gz": gzip.compress(FRAME.to_json(orient="records", lines=True).encode()),
    "lines.json": FRAME.to_json(orient="records", lines=True),
    "array.json": FRAME.to_json(orient="records", indent=2),
    "array.jsonl": FRAME.to_json(orient="records"),
    **{f"{orient}.json": FRAME.to_json(orient=orient) for orient in ("columns", "split", "table")},
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "a.parquet": FRAME.to_parquet(),
    "a.parquet.gz": FRAME.to_parquet(compression="gzip"),
    "indexed.parquet": FRAME.set_index("text").to_parquet(),
    "a.psv": FRAME.to_csv(index=False, sep="|"),
    "a.feather": arrow(pa.ipc.new_file),
    "a.arrow": arrow(pa.ipc.new_stream),
    "a.xlsx": workbook(Data=ROWS),
    "title.XLSX": workbook(About=[["Made in March"]], Data=[["My survey"], [], *ROWS]),
}


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", SAME)
def test_each_gives_what_a_clean_file_does(saved, name):
    path = saved(name, SAME[name])
    inputs = wb.read_inputs(path, "text", label="label")
    assert (inputs, inputs.labels, wb.read_inputs(path)) == (TEXTS, LABELS, TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", '\ufeffCafé, "hot"\r\n\r\n two; three \r\n', TEXTS),
        ("a.txt.gz", gzip.compress(b"one\ntwo"), ["one", "two"]),
        ("a.txt", "It was hot.\tVery.\nA\tB\n", ["It was hot.\tVery.", "A\tB"]),
        ("a.csv", "review\nhot; cold\nup|down\nNA\n007\n", ["hot; cold", "up|down", "NA", "007"]),
        ("a.csv", "word\nbook\ntext\nline\n", ["book", "text", "line"]),
        ("a.csv", "My survey\n\nText\nhot\n", ["hot"]),
        ("a.csv", 'id, text\n1, "one,\ntwo"\n', ["one,\ntwo"]),
        ("a.csv", f"text\n{'ab ' * 70_000}\n", [("ab " * 70_000).strip()]),
        ("a.tsv", 'id\ttext\n1\t"Hi," she said\n2\t"No\n', ['"Hi," she said', '"No']),
        ("a.json", '["one", "two"]', ["one", "two"]),
        ("a.jsonl", '"one"\n"two"', ["one", "two"]),
        ("a.jsonl", '{"tokens": ["in", "Lisbon"]}', ["in Lisbon"]),
        ("a.parquet", pd.DataFrame({"tokens": [["in", "Lisbon"]]}).to_parquet(), ["in Lisbon"]),
        ("a.xlsx", workbook(Data=[["text"], ["NA"], [42]]), ["NA", "42"]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_texts_stay_as_they_were_written(saved, name, content, texts):
    assert wb.read_inputs(saved(name, content)) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("two.csv", "query,passage\nwho,me\n", "It has in line 1: query, passage"),
        ("unquoted.csv", "text\none, two\n", "line 2 has a cell"),
        ("unquoted.csv", 'id,review\n1,"a\nb"\n2,hot,cold\n3,up,down\n', "line 4 has a cell"),
        ("stray.csv", 'text\n"a\nb"\n"Hi" she said\n', "line 4 has a quote"),
        ("open.csv", 'text\n"Hi\nthere\n', "line 2 has a quote"),
        ("quotes.tsv", 'id\ttext\n1\t"one\n2\ttwo"\n', "spans whole rows"),
        ("latin.csv", "text\ncafé".encode("latin-1"), "“CSV UTF-8”"),
        ("wide.txt", "cafe".encode("utf-16-le"), "Save it as UTF-8"),
        ("cut.jsonl", '{"text": "a"}\n{"text', "line 2 is not JSON"),
        ("cut.json", '[\n{"text": "a"},\n{"text', "line 3 is not JSON"),
        ("gap.jsonl", '{"text": "a"}\n{"text": NaN}', "line 2 has no text"),
        ("gap.parquet", pd.DataFrame({"text": ["a", None]}).to_parquet(), "row 2 has no text"),
        ("splits.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "several tables: train, test"),
        ("total.csv", "text,stars\ngood,5\n,5\n", "line 3 has no text"),
        ("twice.csv", "text,text\none,two\n", "two columns named 'text'"),
        ("one.csv", "review\n", "no inputs below its header"),
        ("doubt.csv", "thanks\nthe soup\n", "line 1 may be a header or an input: 'thanks'. Set header=1 or"),
        ("log.csv", "thanks\n" + "the soup\n" * 9, "may be a header or an input"),
        ("survey.csv", "How was the soup?\nIt was cold.\n", "may be a header or an input"),
        ("deep.json", "[" * 100_000 + "]" * 100_000, "deep.json, line 1 .* nested too deeply"),
        ("long.jsonl", f'"a"\n{"1" * 5000}', "long.jsonl, line 2 .* thousands of digits"),
        ("cut.parquet", FRAME.to_parquet()[:-9], r"cut.parquet cannot be read as .parquet: it is damaged[a-z, ]+\."),
        ("a.arrow", CSV, "cannot be read as .arrow"),
        ("a.zip", workbook(), "a.zip is a zip archive"),
        ("files.json", '[{"a": {"bytes": "x", "path": 1}}]', "item 1 has no file"),
        ("book.xlsx", b"PK", "cannot be read as .xlsx"),
        ("cut.csv.gz", gzip.compress(CSV.encode())[:-9], "not a whole gzip file"),
        *((f"empty{suffix}", "\n\n", "no inputs") for suffix in (".txt", ".csv", ".json")),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 14 else "",
)
def test_files_that_need_mending(saved, name, content, message):
    with pytest.raises(ValueError, match=message):
        wb.read_inputs(saved(name, content))


@pytest.mark.slow
def test_a_header_can_be_denied_or_moved(saved, bert_folder, capsys):
    path = saved("a.csv", "thanks, the soup;1\nthe soup was cold;0\n")
    inputs = wb.read_inputs(path, 1, label=2, header=False)
    assert (inputs, inputs.labels) == (["thanks, the soup", "the soup was cold"], LABELS)
    exec(wb.compare(bert_folder, [], inputs, device="cpu").code, names := {})
    assert names["report"].inputs.count == 2

    command = ["compare", bert_folder, "--only", "jagged", "--inputs", str(saved("b.csv", "thanks\nthe soup, cold\n"))]
    assert main([*command, "--no-header"]) == 0 and "2 inputs" in capsys.readouterr().out
    assert wb.read_inputs(saved("d.csv", "Survey\nreview\nhot\n"), header=2) == ["hot"]
    with pytest.raises(ValueError, match="from 1"):
        wb.read_inputs(path, header=0)


SENTENCES = [f"Das war Teller {number}" for number in range(20)]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("The soup was cold.\nthanks\n", ["The soup was cold.", "thanks"]),
        ("The soup was cold.\nthanks, a lot!\nbye\n", ["The soup was cold.", "thanks, a lot!", "bye"]),
        ("thanks;1\nbye;0\n", ["thanks", "bye"]),
        ("7,question\n8,answer\n", ["question", "answer"]),
        ("Customer reviews\nthanks\n", ["thanks"]),
        ("Kommentar;Sterne\ndanke;5\n", ["danke"]),
        ("\n".join(["Kommentar;Stimmung", *(f"{x};1" for x in SENTENCES)]), SENTENCES),
        (pd.Series(["thanks", "bye"]).to_csv(), ["thanks", "bye"]),
        ("Our survey of the year 2024\n\nreview\nthanks\n", ["thanks"]),
    ],
)
def test_a_first_row_is_an_input_unless_the_file_shows_it_to_be_a_header(saved, content, texts):
    inputs = wb.read_inputs(saved("a.csv", content))
    (note,) = inputs.notes
    assert inputs == texts and ("There is no header" if texts[0] in content.split("\n")[0] else "was taken as") in note


REVIEWS = [[f"The soup was cold on day {day}.", ("bad", "good")[day % 2]] for day in range(24)]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize(
    ("rows", "header"),
    [
        ([["Great soup", "good"], *REVIEWS], 0),
        ([["Great soup", "n/a"], ["thanks", 4]], 0),
        ([["Great soup", "neutral"], *REVIEWS], None),
        ([["Great soup", "Good"], *REVIEWS], None),
        ([["Product review", "good"], *REVIEWS], None),
        ([["text", "good"], *REVIEWS], None),
        ([["It was cold.", "neutral"], ["thanks", 4]], None),
        ([["Thanks"], *(row[:1] for row in REVIEWS)], None),
        ([["Kommentar", "Stimmung"], *REVIEWS], 1),
        ([["What did you think of the soup?", "Sentiment"], *REVIEWS], 1),
    ],
)
def test_a_first_row_is_given_up_only_where_the_file_shows_it_to_be_a_header(saved, name, rows, header):
    content = workbook(Data=rows) if name == "a.xlsx" else "\n".join(",".join(map(str, row)) for row in rows)
    table = read_table(File(saved(name, content)))
    assert table.header == header and ("may be a header or an input" in table.problem) == (header is None)


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        (
            "a.xlsx",
            workbook(A=[["x"]], B=[["Survey"], [], ["text", "y"], ["a", 1], [], ["b", "?"]]),
            "sheet 'B', row 6",
        ),
        ("a.csv", 'text,y\n"a\nb",1\n\nc,?\n', "line 5 (row 4 in a spreadsheet)"),
        ("a.csv", "sep=;\ntext;y\na;?\n", "line 3 (row 2 in a spreadsheet)"),
        ("a.jsonl", '{"text": "a", "y": 1}\n\n{"text": "b", "y": "?"}', "line 3"),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
@pytest.mark.parametrize(
    ("head", "classes"), [("SequenceClassification", 2), ("SequenceClassification", 1), ("TokenClassification", 2)]
)
def test_a_bad_label_names_its_row_and_column(saved, name, content, place, head, classes):
    path = saved(name, content)
    inputs = wb.read_inputs(path, "text", "text" if classes == 1 else None, "y")
    with pytest.raises(ValueError, match=re.escape(f"{path}, {place}, column 'y': '?' is not a label")):
        wb.compare(reading_words(head, num_labels=classes), [], inputs)


@pytest.mark.parametrize("suffix", sorted({".txt", ".csv.gz", *TABLE_SUFFIXES}))
def test_a_damaged_locked_empty_or_misnamed_file_is_explained_in_our_own_words(saved, suffix):
    locked = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600)  # a workbook with a password starts so
    whole = [SAME[name] for name in ("a.xlsx", "a.parquet", "a.feather", "packed.csv.gz")]
    for content in (b"", locked, b"%PDF-1.7\n\xe2\xe3", *(part[: len(part) // 2] for part in whole)):
        with pytest.raises(wb.WorkbenchError, match=rf"a\{suffix}") as refusal:
            wb.read_inputs(saved(f"a{suffix}", content))
        assert not re.search("Error|Exception|Invalid", str(refusal.value))


def test_a_cover_sheet_is_passed_over_and_a_title_above_bare_rows_is_pointed_out(saved):
    inputs = wb.read_inputs(saved("a.xlsx", workbook(Cover=[["Exported in May"]], Data=[["Review"], ["thanks"]])))
    assert inputs == ["thanks"] and inputs.notes[0].startswith("The sheet 'Data' of a.xlsx was read.")
    with pytest.raises(ValueError, match=r"the first has 1\. Remove any title"):
        wb.read_inputs(saved("a.csv", "Our survey\n" + "It was cold.,bad\n" * 6), header=False)


def test_numbered_columns_need_no_header_argument(saved):
    inputs = wb.read_inputs(saved("a.csv", "thanks,1\nbye,2\n"), 1, label=2)
    assert (inputs, inputs.labels) == (["thanks", "bye"], ["1", "2"])


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv.gz"])
def test_the_limit_is_on_the_unpacked_size(saved, monkeypatch, name):
    frame, packed = pd.DataFrame({"text": ["word " * 20_000]}), io.BytesIO()
    book = zipfile.ZipFile(io.BytesIO(workbook(Data=[["text"], [*frame["text"]]])))
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as file:
        for part in book.namelist():
            file.writestr(part, book.read(part))
    content = {"a.xlsx": packed.getvalue(), "a.parquet": frame.to_parquet(compression="gzip")}
    path = saved(name, content.get(name) or gzip.compress(frame.to_csv().encode()))
    assert len(wb.read_inputs(path)) == 1 and path.stat().st_size < 50_000
    monkeypatch.setattr("workbench.data.text_files.MOST_BYTES", 50_000)
    with pytest.raises(ValueError, match="the limit"):
        wb.read_inputs(path)


def test_arrays_have_numbered_columns_and_a_likely_header_is_named(saved):
    assert wb.read_inputs(saved("a.json", '[["a b", "c"], ["d", "e f"]]'), 1, 2) == [("a b", "c"), ("d", "e f")]
    path = saved("a.csv", "Exported by Ann, March 2024\nid,text\n1,one\n")
    with pytest.raises(ValueError, match="set header=2"):
        wb.read_inputs(path, "text")
    assert wb.read_inputs(path, "text", header=2) == ["one"]


def test_sheets(saved):
    path = saved("a.xlsx", workbook(March=[["text"], ["one"]], April=[["text"], ["two"]]))
    assert "The sheet 'March'" in wb.read_inputs(path).notes[0] and wb.read_inputs(path, sheet="april") == ["two"]
    with pytest.raises(ValueError, match="It has: March, April"):
        wb.read_inputs(path, sheet="May")


def test_tables_in_memory(bert_folder):
    subject = wb.load(bert_folder)
    for table in (FRAME, FRAME.set_index("id"), pa.Table.from_pandas(FRAME)):
        inputs = wb.read_inputs(table, "Text", "text", "label")
        assert (inputs[0], inputs.labels) == ((TEXTS[0], TEXTS[0]), LABELS)
        assert prepare(subject, table, 2, None).texts == TEXTS
    assert wb.read_inputs(FRAME["text"]) == wb.read_inputs(pd.Series(TEXTS)) == TEXTS
    with pytest.raises(ValueError, match=r"Choose the column of the DataFrame .* id, text, label, title"):
        wb.compare(subject, inputs=FRAME.assign(title="a"))


def test_conversations_and_images_in_parquet(saved):
    chats = [[{"role": "user", "content": "Hi"}], [{"role": "user", "content": "Who?", "name": "me"}]]
    assert wb.read_inputs(saved("a.parquet", pd.DataFrame({"id": ["a", "b"], "chat": chats}).to_parquet())) == chats
    Image.new("RGB", (3, 2)).save(png := io.BytesIO(), "PNG")
    frame = pd.DataFrame({"image": [{"bytes": png.getvalue(), "path": None}], "kind": ["cat"]})
    assert [Image.open(file).size for file in wb.read_inputs(saved("b.parquet", frame.to_parquet()))] == [(3, 2)]


def with_features(columns, **features):
    """As `datasets` describes its columns."""
    return pa.table(columns).replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


CLASSES = {"names": ["O", "B-PER", "B-LOC"], "_type": "ClassLabel"}


@pytest.mark.parametrize("tags", [[CLASSES], *({"feature": CLASSES, "_type": kind} for kind in ("Sequence", "List"))])
def test_class_labels_are_read_by_their_own_names(tmp_path, tags):
    table = with_features({"words": [["Anna", "left"]], "tags": [[1, 0]], "kind": [2]}, tags=tags, kind=CLASSES)
    pq.write_table(table, path := tmp_path / "a.parquet")
    for source in (table, path):
        (listed,) = pickle.loads(pickle.dumps(wb.read_inputs(source, "words", label="tags").labels))
        assert (listed, listed.parts, listed.parts[0].number) == ("B-PER O", ("B-PER", "O"), 1)
        assert wb.read_inputs(source, "words", label="kind").labels == ["B-LOC"]


def test_a_row_that_nobody_labelled_is_refused_only_where_labels_are_read():
    table = with_features({"review": ["hot", "cold"], "kind": [1, -1]}, kind=CLASSES)
    assert wb.read_inputs(table) == ["hot", "cold"]
    with pytest.raises(ValueError, match="row 2 has no label in the column 'kind', but -1"):
        wb.read_inputs(table, label="kind")


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize(
    "cell",
    [list, lambda texts: {"text": texts, "answer_start": [0] * len(texts)}, lambda texts: [{"text": x} for x in texts]],
)
def test_several_answers_stay_apart(saved, suffix, cell):
    answers = [("1990", "1990"), ("in 1990", "1990"), ()]
    frame = pd.DataFrame({"q": "When?", "c": "In 1990.", "a": [cell(list(texts)) for texts in answers]})
    path = saved(f"a{suffix}", frame.to_parquet() if suffix == ".parquet" else frame.to_json(orient="records"))
    labels = wb.read_inputs(path, "q", "c", "a").labels
    assert (labels, [label.parts for label in labels]) == (["1990 1990", "in 1990 1990", ""], answers)
