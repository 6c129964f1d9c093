"""Files that a released version wrote keep opening, whole."""

import base64
import copy
import json
import pickle
import pickletools
import subprocess
import sys
import zipfile
from dataclasses import asdict

import onnx
import pytest
import torch
import transformers
from packaging.version import Version
from saved_files import CONVERTED, SAVED, converted_models, torchtext_encoder
from small_models import encoder, ragged, word_tokenizer

import workbench as wb


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with zipfile.ZipFile(SAVED / "format_1.zip") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.fixture
def pickled(folder):
    """The folder, for the files that hold transformers' own classes."""
    if Version(transformers.__version__) < Version(writer := torch.load(folder / "calls.pth")["transformers"]):
        pytest.skip(f"an older transformers does not read the pickles of {writer}")
    return folder


def assert_answers_as_it_did(run, file):
    arguments, expected = torch.load(file.with_name("calls.pth"))["calls"][file.name]
    output = run(**arguments)
    torch.testing.assert_close(
        output if isinstance(output, torch.Tensor) else output[0], expected, atol=1e-4, rtol=1e-4
    )


def holds(whole, part):
    """Whether `whole` has all of `part`, and perhaps more fields."""
    if isinstance(part, dict):
        return all(holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return all(holds(*pair) for pair in zip(whole, part, strict=True))
    return whole == part


@pytest.mark.filterwarnings("error:(jagged|bettertransformer)")
@pytest.mark.parametrize(("kind", "how"), [(kind, how) for kind, _, how in CONVERTED])
def test_converted_models_still_run_their_fast_path(pickled, kind, how):
    model = torch.load(file := pickled / f"{kind}-{how}.pkl", weights_only=False)
    for again in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_answers_as_it_did(again, file)
        assert ("packed tokens" if how == "jagged" else "SDPA" if kind == "gpt2" else "fused") in wb.jagged.describe(
            again
        )
    assert wb.jagged.describe(wb.jagged.revert(model)) == ""


@pytest.mark.slow
def test_a_pickle_opens_in_a_process_that_has_imported_nothing(pickled):
    code = "import sys, torch; print(type(torch.load(sys.argv[1], weights_only=False).forward).__name__)"
    assert "TaskForward" in subprocess.check_output(
        [sys.executable, "-c", code, pickled / "bert-jagged.pkl"], text=True
    )


def test_a_torchtext_encoder_and_a_torchscript_file(folder):
    assert_answers_as_it_did(torch.load(folder / "torchtext.pkl", weights_only=False), folder / "torchtext.pkl")
    assert_answers_as_it_did(torch.jit.load(folder / "joined.pt"), folder / "joined.pt")


@pytest.mark.parametrize("name", ["bert", "t5", "whisper"])
def test_onnx_files(folder, name):
    runner = wb.onnx.load(file := folder / f"{name}.onnx", "cpu")
    assert_answers_as_it_did(getattr(runner, "generate", runner), file)


def test_the_files_beside_a_generator(folder):
    example, tokens = (json.loads((folder / f"t5.{kind}.json").read_bytes()) for kind in ("example", "tokens"))
    inputs, outputs = (
        {name: torch.tensor(value["data"]).view(value["shape"]) for name, value in example[side].items()}
        for side in ("inputs", "outputs")
    )
    settings = {name: value if value.ndim > 1 else value.item() for name, value in inputs.items()}
    sequences = wb.onnx.load(folder / "t5.onnx", "cpu").generate(**settings)
    assert sequences.tolist() == outputs["sequences"][:, 0, : sequences.shape[1]].tolist()
    assert base64.b64decode(tokens["bytes_base64"][8]).decode() == word_tokenizer().convert_ids_to_tokens(8)


@pytest.mark.parametrize("name", ["classifier", "generator"])
def test_reports_keep_every_field(folder, name, tmp_path):
    report, saved = wb.Report.load(file := folder / f"{name}.json"), json.loads(file.read_bytes())
    del saved["verdict"]  # which is put in words anew from the fields
    assert holds(json.loads(report.save(tmp_path / "again.json").read_bytes()), saved)
    assert "onnx" in report.save(tmp_path / "page.html").read_text(encoding="utf-8")


def test_pickled_results(folder):
    report, curves, inputs = pickle.loads((folder / "results.pickle").read_bytes())
    assert asdict(report) == asdict(wb.Report.load(folder / "classifier.json"))
    assert [point["jagged"].status for point in curves] == ["match"] * 2 and "In this sweep" in repr(curves)
    assert inputs.labels == ["1"] * 3


def test_damage_that_still_parses(tmp_path):
    model, path = encoder(), tmp_path / "m.onnx"
    with pytest.raises(wb.WorkbenchError, match="token_type_ids must be from 0 to 1"):
        batch = ragged(model)
        wb.onnx.load(wb.onnx.export(model, path), "cpu")(**batch | {"token_type_ids": batch["input_ids"] + 99})
    graph = onnx.load(path)
    for metadata in ("{", "[]", '{"format": 1}'):
        graph.metadata_props[0].value = metadata
        onnx.save(graph, path)
        with pytest.raises(ValueError, match="damaged"):
            wb.onnx.load(path, "cpu")
    saved = json.loads((SAVED / "first_report.json").read_text()) | {"results": []}
    (tmp_path / "run.json").write_text(json.dumps(saved))
    with pytest.raises(ValueError, match="damaged"):
        wb.Report.load(tmp_path / "run.json")


def test_new_pickles_name_only_stable_names():
    for model in (*(model for _, model, _ in converted_models()), torchtext_encoder()):
        names = {name for _, name, _ in pickletools.genops(pickle.dumps(model, 2)) if "workbench" in str(name)}
        assert names and all(name.startswith("workbench.saved ") for name in names)
