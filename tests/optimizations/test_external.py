"""Plug-ins: the example package, installed from its wheel, and packages that are broken in each way."""

import copy
import sys

import pytest
import torch
from architectures import build, reading_words, speech_model
from small_models import encoder, word_tokenizer
from transformers import AutoConfig, T5Config, T5ForConditionalGeneration, ViTImageProcessorPil
from wheels import ROOT, install

import workbench as wb
from workbench.cli import main
from workbench.data.inputs import prepare
from workbench.runs.catalog import plugins

KEEP = "def optimize(model):\n    return model\n"
NUDGE = "def optimize(model):\n    model.classifier.weight *= 1.01\n    return model\n"


@pytest.fixture(scope="module")
def example_site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    install(ROOT / "extensions/dynamic-int8", tmp_path_factory.mktemp("wheel"), "--target", site)
    return site


@pytest.fixture
def example(example_site, monkeypatch):
    monkeypatch.syspath_prepend(example_site)
    return __import__("workbench_dynamic_int8")


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Install a package whose one module has this source."""

    def offer(name, source, package="acme"):
        (info := tmp_path / f"{package}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[workbench.optimizations]\n{name} = {package}\n")
        (tmp_path / f"{package}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield offer
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.mark.slow
def test_the_example_is_offered_and_is_close_but_no_match(example, bert_folder, tmp_path, capsys):
    assert main(["check", bert_folder]) == 0
    assert "dynamic-int8: supported. Linear layers in int8" in capsys.readouterr().out
    options = ["--only", "dynamic-int8", "--device", "cpu", "--json", str(tmp_path / "run.json")]
    assert main(["compare", bert_folder, *options]) == 0
    result = wb.Report.load(tmp_path / "run.json")["dynamic-int8"]
    assert result.status == "close"
    assert result.parity.max_rel > result.parity.tolerance
    assert "A lossy plug-in, from workbench-dynamic-int8 0.2.0." in result.ran
    names = {}
    exec(result.code, names)
    assert isinstance(names["model"].classifier, torch.ao.nn.quantized.dynamic.Linear)


def test_the_example_quantizes_a_generator_but_for_its_head(example):
    torch.manual_seed(0)
    model = T5ForConditionalGeneration(T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=64, num_layers=1)).eval()
    quantized, ids = example.optimize(copy.deepcopy(model)), torch.randint(50, (2, 6))
    assert [name for name, module in quantized.named_modules() if isinstance(module, torch.nn.Linear)] == ["lm_head"]
    found, expected = (each(ids, decoder_input_ids=ids).logits for each in (quantized, model))
    assert 0 < (found - expected).norm() / expected.norm() < 0.1


@pytest.mark.slow
def test_the_example_refuses_by_name(example):
    assert "Conv1D" in wb.check(AutoConfig.for_model("gpt2"))["dynamic-int8"].reason
    result = wb.compare(encoder("bert").bfloat16(), ["dynamic-int8"])["dynamic-int8"]
    assert (result.status, "needs float32 on the CPU" in result.reason) == ("unsupported", True)


@pytest.mark.slow
def test_only_a_plugin_that_says_it_is_lossy_is_excused(offer, bert_folder):
    offer("silent", NUDGE, "silent")
    offer("frank", f"LOSSY = True\n{NUDGE}", "frank")
    report = wb.compare(bert_folder, ["silent", "frank"])
    assert (report["silent"].status, report["frank"].status) == ("mismatch", "close")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_missing_library", "No module named 'a_missing_library'"),
        ("def optimize(model:", "SyntaxError"),
        ("raise SystemExit('no licence')", "SystemExit: no licence"),
        ("optimise = print", "optimize(model)"),
        (f"{KEEP}def refusal(config):\n    return config.no_such_field", "refusal() raised AttributeError"),
    ],
)
def test_a_broken_plugin_is_named_and_stops_nothing(offer, bert_folder, source, cause):
    offer("shaky", source)
    found = wb.check(bert_folder)
    assert (found["jagged"].ok, found["shaky"].ok) == (True, False)
    assert cause in found["shaky"].reason
    assert "acme 1.0" in found["shaky"].reason
    report = wb.compare(bert_folder, ["shaky", "jagged"], ["the soup was cold"])
    assert (report["shaky"].status, report["shaky"].reason) == ("failed", found["shaky"].reason)
    assert report["jagged"].status == "match"


@pytest.mark.parametrize(
    ("body", "cause"), [("1 / 0", "ZeroDivisionError"), ("raise SystemExit(3)", "SystemExit"), ("pass", "NoneType")]
)
def test_a_plugin_that_breaks_while_it_optimizes_has_failed(offer, bert_folder, body, cause, capsys):
    offer("shaky", f"def optimize(model):\n    {body}")
    assert main(["compare", bert_folder, "--only", "shaky"]) == 1
    assert cause in capsys.readouterr().out


def test_a_plugin_is_not_imported_until_it_is_asked_for(offer, bert_folder):
    offer("idle", KEEP)
    with pytest.raises(ValueError, match=r"Choose from .* idle"):
        wb.compare(bert_folder, ["idel"])
    assert "idle" in plugins()
    assert "acme" not in sys.modules


@pytest.mark.slow
def test_a_plugin_takes_no_name_that_is_in_use(offer, bert_folder):
    offer("jagged", NUDGE)
    offer("twin", KEEP, "first")
    offer("twin", KEEP, "second")
    assert plugins().keys() >= {"acme:jagged", "twin", "second:twin"}
    report = wb.compare(bert_folder, ["jagged", "acme:jagged"])
    assert (report["jagged"].status, report["acme:jagged"].status) == ("match", "mismatch")


def test_a_plugin_that_asks_gets_calibration_inputs(offer, bert_folder):
    offer("smooth", "def optimize(model, calibration):\n    global seen\n    seen = calibration\n    return model")
    result = wb.compare(bert_folder, ["smooth"], ["thanks"])["smooth"]
    assert result.status == "match" and [len(batch["input_ids"]) for batch in sys.modules["acme"].seen] == [8] * 4
    exec(result.code, {"your_batches": "mine"})
    assert sys.modules["acme"].seen == "mine"


@pytest.mark.parametrize("kind", ["texts", "pairs", "audio", "images", "tensors", "a generator"])
@pytest.mark.slow
def test_the_calibration_sample_shares_no_input_with_the_one_that_is_judged(kind):
    calibrated = []
    subject = {
        "pairs": lambda: reading_words("SequenceClassification", num_labels=1),
        "audio": speech_model,
        "images": lambda: wb.load(build("vit"), ViTImageProcessorPil(size={"height": 16, "width": 16})),
        "tensors": encoder,
        "a generator": lambda: wb.load(build("gpt2", "CausalLM", vocab_size=len(word_tokenizer())), word_tokenizer()),
    }.get(kind, lambda: reading_words(""))()

    def rows(batch):
        """Each one's real values."""
        first, mask = next(iter(batch.values())), batch.get("attention_mask")
        return [str((row if mask is None else row[mask[i] == 1]).flatten().tolist()) for i, row in enumerate(first)]

    def calibrating(model, calibration):
        for batch in calibration:
            model(**batch)
            calibrated.extend(rows(batch))
        return model

    def with_a_default(model, calibration="its own"):
        assert calibration == "its own"
        return model

    report = wb.compare(subject, [calibrating, with_a_default])
    judged = [row for batch in prepare(wb.load(subject), None, 32, None).batches for row in rows(batch)]
    assert {result.status for result in report} == {"match"}
    assert len(calibrated) >= 2
    assert len({*calibrated} & {*judged}) <= (
        "text" in kind
    )  # the small tokenizer reads both one-word texts as unknown
