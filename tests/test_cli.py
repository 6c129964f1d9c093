import io
import json
import subprocess
import sys

import pytest
from small_models import whisper

import workbench as wb
from workbench.cli import main


def test_compare(bert_folder, tmp_path, capsys):
    (tmp_path / "texts.csv").write_text("title,body\na,the soup was cold\nb,thanks\n")
    options = ["--inputs", str(tmp_path / "texts.csv"), "--text", "body", "--json", str(tmp_path / "run.json")]
    assert main(["compare", bert_folder, "--only", "jagged,onnx", *options]) == 0
    report, printed = wb.Report.load(tmp_path / "run.json"), capsys.readouterr()
    assert ([result.name for result in report], report.inputs.count) == (["baseline", "jagged", "onnx"], 2)
    assert printed.out == f"{report!r}\n\n{report.headline}.\n"
    assert "Timing" in printed.err


@pytest.mark.slow
def test_a_closed_pipe_loses_no_report(bert_folder, tmp_path, monkeypatch):
    def closed(text):
        raise BrokenPipeError

    monkeypatch.setattr(sys.stdout, "write", closed)
    assert main(["compare", bert_folder, "--only", "jagged", "--json", str(tmp_path / "run.json")]) == 141
    assert wb.Report.load(tmp_path / "run.json")["jagged"].status == "match"


@pytest.mark.slow
def test_output_in_a_narrow_encoding(bert_folder, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252", write_through=True))
    assert main(["compare", bert_folder, "--only", "jagged"]) == 0 and b"? match" in printed.getvalue()


def test_a_failed_variant_exits_1(bert_folder, monkeypatch, without_our_kernels):
    monkeypatch.setattr("workbench.kernels.encoder.torch_ops.Segments.attend", lambda *_: 1 / 0)
    assert main(["compare", bert_folder, "--only", "jagged", "--device", "cpu"]) == 1


@pytest.mark.parametrize("options", [["--only", "nope"], ["--inputs", "missing.txt"], ["--json", f"{__file__}/a.json"]])
def test_bad_input_exits_2(bert_folder, options, capsys):
    assert main(["compare", bert_folder, *options]) == 2
    assert options[1] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_check_and_export(tmp_path, capsys):
    whisper().save_pretrained(tmp_path)
    assert main(["check", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "jagged: supported. Runs the encoder on our kernels." in printed
    assert "onnx: supported" in printed
    assert main(["export", str(tmp_path), str(tmp_path / "w.onnx"), "--beams", "3", "--precision", "fp16"]) == 0
    assert wb.onnx.load(tmp_path / "w.onnx", "cpu").precision == "fp16"


def test_importing_the_package_and_the_command_line_loads_nothing_heavy():
    code = "import sys, workbench.cli; assert not {'torch', 'transformers', 'plotly'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_sweep(bert_folder, tmp_path, capsys):
    files = ["--json", str(tmp_path / "s.json"), "--html", str(tmp_path / "s.html")]
    axes = ["--batch-size", "1,2", "--length", "8", "--padding", "0.25"]
    assert main(["sweep", bert_folder, "--only", "jagged", "--threads", "1", *axes, *files]) == 0
    assert "answers at every point" in capsys.readouterr().out
    assert [point["batch_size"] for point in json.loads((tmp_path / "s.json").read_bytes())["points"]] == [1, 2]
    assert "answers at every point" in (tmp_path / "s.html").read_text(encoding="utf-8")
    with pytest.raises(ValueError, match="a saved sweep"):
        wb.Report.load(tmp_path / "s.json")


@pytest.mark.slow
def test_compare_passes_on_threads_lengths_and_language(tmp_path, bert_folder):
    whisper().save_pretrained(tmp_path / "w")
    file, common = tmp_path / "run.json", ["--only", "bettertransformer", "--threads", "1", "--json"]
    assert main(["compare", str(tmp_path / "w"), "--language", "fr", "--max-new-tokens", "3", *common, str(file)]) == 0
    assert wb.Report.load(file).generate == {"language": "fr", "max_new_tokens": 3}
    assert main(["compare", bert_folder, "--max-length", "8", "--sort", "--max-drop", "0.1", *common, str(file)]) == 0
    assert all(part in wb.Report.load(file).code for part in ("max_length=8", "threads=1", "sort=True", "max_drop=0.1"))
