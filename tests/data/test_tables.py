"""Tables as people keep them give what a clean file gives, or say what to mend."""

import gzip
import io
import json
import pickle
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import workbench as wb
from workbench.cli import main
from workbench.data.inputs import prepare

TEXTS, LABELS = ['Café, "hot"', "two; three"], ["1", "0"]
FRAME = pd.DataFrame({"id": [7, 8], "text": TEXTS, "label": [1, 0]})
CSV = FRAME.to_csv(index=False)
TABBED = 'id\ttext\tlabel\n7\tCafé, "hot"\t1\n8\ttwo; three\t0\n'


def workbook(**sheets):
    """The least of an .xlsx file, with each sheet's rows."""
    office, saved = "http://schemas.openxmlformats.org/officeDocument/2006/relationships", io.BytesIO()

    def cell(value):
        return f"<c><v>{value}</v></c>" if isinstance(value, int) else f'<c t="inlineStr"><is><t>{value}</t></is></c>'

    with zipfile.ZipFile(saved, "w") as file:
        listed = "".join(f'<sheet name="{name}" sheetId="{n}" r:id="{name}"/>' for n, name in enumerate(sheets, 1))
        file.writestr("xl/workbook.xml", f'<workbook xmlns:r="{office}"><sheets>{listed}</sheets></workbook>')
        link = f'<Relationship Id="book" Type="{office}/officeDocument" Target="xl/workbook.xml"/>'
        file.writestr("_rels/.rels", f"<Relationships>{link}</Relationships>")
        links = (f'<Relationship Id="{s}" Type="{office}/worksheet" Target="worksheets/{s}.xml"/>' for s in sheets)
        file.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{''.join(links)}</Relationships>")
        for name, rows in sheets.items():
            cells = "".join(f'<row r="{n}">{"".join(map(cell, row))}</row>' for n, row in enumerate(rows, 1))
            file.writestr(f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{cells}</sheetData></worksheet>")
    return saved.getvalue()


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
        ("\n".join(["Kommentar", *SENTENCES]), SENTENCES),
        (pd.Series(["thanks", "bye"]).to_csv(), ["thanks", "bye"]),
        ("Our survey of the year 2024\n\nreview\nthanks\n", ["thanks"]),
    ],
)
def test_a_first_row_is_an_input_unless_the_file_shows_it_to_be_a_header(saved, content, texts):
    inputs = wb.read_inputs(saved("a.csv", content))
    assert (inputs, inputs.notes) == (texts, ())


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
