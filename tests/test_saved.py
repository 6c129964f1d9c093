"""Files that a released version wrote keep opening, whole."""

import base64
import copy
import json
import pickle
import pickletools
import subprocess
import sys
import zipfile
from dataclasses import asdict, replace

import onnx
import pytest
import torch
import transformers
from packaging.version import Version
from released_files import WINNERS, folder_of, logits, printed_by_bundle
from saved_files import CONVERTED, SAVED, TEXTS, converted_models, torchtext_encoder
from small_models import encoder, ragged, word_tokenizer
from small_speech import sound

import workbench as wb
from workbench.kernels import machine
from workbench.runtime.kernels.x86 import X86

# The stored logits differ by 0.1 from one text to the next, and int8 rounds them by 0.005, differently on each CPU.
FLOAT_ERROR, INT8_ERROR = 1e-4, 0.02
RUNS = ["labels", "searches", "entities", "generator", "recordings", "stopped", "sweep", "stopped_sweep"]


def extracted(name, folder):
    with zipfile.ZipFile(SAVED / name) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return extracted("format_1.zip", tmp_path_factory.mktemp("saved"))


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return extracted("release_0.1.0.zip", tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def answers(released):
    return json.loads((released / "answers.json").read_bytes())


@pytest.fixture(params=["this CPU", "no VNNI"])
def any_x86(request, monkeypatch):
    """The int8 files were written on a CPU with VNNI."""
    if not machine.host():
        pytest.skip("jagged:int8 needs x86")
    if request.param == "no VNNI":
        monkeypatch.setattr(machine, "host", lambda: X86(8))


@pytest.fixture
def pickled(folder):
    """The folder, for the files that hold transformers' own classes."""
    skip_if_older_than(torch.load(folder / "calls.pth")["transformers"])
    return folder


def skip_if_older_than(writer):
    if Version(transformers.__version__) < Version(writer):
        pytest.skip(f"an older transformers does not read the pickles of {writer}")


def assert_answers_as_it_did(run, file):
    arguments, expected = torch.load(file.with_name("calls.pth"))["calls"][file.name]
    output = run(**arguments)
    torch.testing.assert_close(
        output if isinstance(output, torch.Tensor) else output[0], expected, atol=1e-4, rtol=1e-4
    )


def assert_within(error, actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), torch.tensor(expected), atol=error, rtol=0)


def assert_holds(loaded, stored, path="run"):
    """Each stored field is an attribute of that name and value, but for a score, which is now among the qualities."""
    if isinstance(stored, dict):
        if score := stored.pop("score", None):
            found = [each for each in (loaded.quality, *loaded.quality.others) if each.labelled]
            kept = [(each.value, pytest.approx(each.value - each.baseline)) for each in found]
            assert (score["value"], score["change"]) in kept, path
        for name, value in stored.items():
            assert_holds(loaded[name] if isinstance(loaded, dict) else getattr(loaded, name), value, f"{path}.{name}")
    elif isinstance(stored, list):
        for index, pair in enumerate(zip(loaded, stored, strict=True)):
            assert_holds(*pair, f"{path}[{index}]")
    else:
        assert loaded == stored, path


def assert_keeps_every_field(file, scratch):
    """As it is loaded, and after it is saved in today's format and loaded again."""
    stored = json.loads(file.read_bytes())
    del stored["format"], stored["verdict"]  # the verdict is put in words anew from the fields
    run = (wb.Curves if "points" in stored else wb.Report).load(file)
    assert_holds(run, stored)
    assert asdict(run.load(run.save(scratch / "again.json"))) == asdict(run)
    return run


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
    report = assert_keeps_every_field(folder / f"{name}.json", tmp_path)
    assert "onnx" in report.save(tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", RUNS)
def test_runs_that_set_every_optional_field(released, name, tmp_path):
    run = assert_keeps_every_field(released / f"{name}.json", tmp_path)
    assert run.variants and all(variant in repr(run) and variant in run._repr_html_() for variant in run.variants)


def optimized(folder, winner, scratch):
    best = wb.Optimized.load(folder)
    assert (best.name, best.verdict) == (winner, json.loads((folder / "optimized.json").read_bytes())["verdict"])
    assert assert_keeps_every_field(folder / "report.json", scratch).objective.max_drop == 0.9
    return best


@pytest.mark.filterwarnings("error:(jagged|bettertransformer)")
@pytest.mark.parametrize("winner", [winner for winner in WINNERS if winner != "jagged:int8"])
def test_optimize_folders(released, answers, unproved, winner, tmp_path):
    best = optimized(released / folder_of(winner), winner, tmp_path)
    error = INT8_ERROR if winner == "onnx:int8" else FLOAT_ERROR
    for each in (best, wb.Optimized.load(best.save(tmp_path / "again"))):
        assert_within(error, logits(each.model, each.processor), answers[folder_of(winner)])
        scores = [list(answer["scores"].values()) for answer in each.predict(TEXTS)]
        assert_within(error, scores, torch.tensor(answers[folder_of(winner)]).softmax(1).tolist())
    assert (tmp_path / "again/run.py").exists()
    if winner.startswith("onnx"):
        assert best.model.precision == ("int8" if winner == "onnx:int8" else "fp32")
    else:
        ran = wb.jagged.describe(best.model)
        assert (bool(ran), "fused encoder layer" in ran) == (winner != "baseline", winner == "bettertransformer")


@pytest.mark.filterwarnings("error:jagged")
@pytest.mark.slow
def test_an_int8_folder(released, answers, unproved, any_x86, tmp_path):
    best = optimized(released / "best-jagged-int8", "jagged:int8", tmp_path)
    for each in (best, wb.Optimized.load(best.save(tmp_path / "again"))):
        assert_within(INT8_ERROR, logits(each.model, each.processor), answers["best-jagged-int8"])
        assert "int8" in wb.jagged.describe(each.model)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:jagged")
def test_a_sentence_transformers_folder(released, answers, any_x86, tmp_path):
    best = optimized(released / "best-sentences", "jagged:int8", tmp_path)
    for embeddings in (best.model.encode(TEXTS), [answer["embedding"] for answer in best.predict(TEXTS)]):
        assert_within(2 * INT8_ERROR, embeddings, answers["best-sentences"])
    assert "int8" in wb.jagged.describe(best.model)


def test_a_folder_that_left_out_its_pooling_does_not_predict(released, tmp_path):
    best = wb.Optimized.load(released / "best-baseline")
    best.report = replace(best.report, notes=wb.Report.load(released / "best-sentences/report.json").notes)
    with pytest.warns(UserWarning, match=r"has no run\.py"):
        again = wb.Optimized.load(best.save(tmp_path))
    for each in (best, again):
        with pytest.raises(wb.WorkbenchError, match=r"left out the model's pooling.*Run optimize again"):
            each.predict(TEXTS)


@pytest.mark.slow
def test_a_folders_script_runs_after_it_is_saved_again(released, answers, tmp_path):
    printed = printed_by_bundle(wb.Optimized.load(released / "best-onnx").save(tmp_path))
    assert [line["scores"] for line in printed] == [pytest.approx(x["scores"], abs=1e-5) for x in answers["run.py"]]


@pytest.mark.filterwarnings("error:jagged")
def test_an_int8_pickle(released, answers, any_x86):
    skip_if_older_than(answers["transformers"])
    model = torch.load(released / "int8.pkl", weights_only=False)
    for again in (model, pickle.loads(pickle.dumps(model))):
        assert_within(INT8_ERROR, logits(again, word_tokenizer()), answers["int8.pkl"])
        assert "int8" in wb.jagged.describe(again)


def test_an_int8_file_and_a_whisper_that_transcribes(released, answers):
    runner = wb.onnx.load(released / "int8.onnx")
    assert runner.precision == "int8"
    assert_within(INT8_ERROR, logits(runner, word_tokenizer()), answers["int8.onnx"])
    transcript = wb.onnx.load(released / "whisper.onnx", "cpu").transcribe(sound(2.3))
    assert [[each.start, each.end, each.text] for each in transcript.segments] == answers["whisper.onnx"]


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


@pytest.mark.slow
def test_new_pickles_name_only_stable_names():
    for model in (*(model for _, model, _ in converted_models()), torchtext_encoder()):
        names = {name for _, name, _ in pickletools.genops(pickle.dumps(model, 2)) if "workbench" in str(name)}
        assert names and all(name.startswith("workbench.saved ") for name in names)
