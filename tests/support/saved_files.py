"""Small files of every kind that users keep, for later versions to open.

`python tests/support/saved_files.py FILE.zip` writes them with the installed workbench.
saved/format_1.zip is commit 9cd9db9's.
"""

import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import small_tokenizers
import torch
import transformers
from architectures import build, inputs_for
from small_models import features, generator, ragged, whisper, word_tokenizer

import workbench as wb

SAVED = Path(__file__).parents[1] / "saved"
# One of each way to convert: the model's type and head, and the conversion.
CONVERTED = [
    ("bert", "MaskedLM", "jagged"),
    ("bert", "SequenceClassification", "bettertransformer"),
    ("xlm", None, "jagged"),
    ("modernbert", None, "jagged"),
    ("clip", None, "bettertransformer"),
    ("fsmt", None, "jagged"),
    ("phi", "CausalLM", "jagged"),
    ("gpt2", "CausalLM", "bettertransformer"),
]
TEXTS = ["The soup was cold.", "Thanks!", "The ferry leaves at seven, so bring a warm coat."]


def coarse(model):
    """Weights of a few levels, so that the archive is small."""
    for weight in model.parameters():
        weight.copy_((weight * 5).round() / 5 + 0.0)
    return model


def without_source_paths(file):
    """TorchScript records where each line came from, which is of no use on another machine."""
    with zipfile.ZipFile(file) as archive:
        parts = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def converted_models():
    for kind, head, how in CONVERTED:
        model = coarse(build(kind, head))
        convert = wb.jagged.substitute if how == "jagged" else wb.bettertransformer.convert
        yield f"{kind}-{how}", convert(model), {name: value[:3] for name, value in inputs_for(model).items()}


def torchtext_encoder():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16)
    state = {f"layers.0.{name}": weight for name, weight in layer.state_dict().items()}
    state |= {"token_embedding.weight": torch.randn(9, 8), "positional_embedding.embedding.weight": torch.randn(9, 8)}
    state |= {"embedding_layer_norm.weight": torch.randn(8), "embedding_layer_norm.bias": torch.randn(8)}
    return wb.bettertransformer.from_torchtext_encoder(state, num_heads=2)


def write(folder):
    calls = {}  # for each file, the arguments of one call and its first output

    def keep(name, run, arguments):
        output = run(**arguments)
        calls[name] = arguments, output if isinstance(output, torch.Tensor) else output[0]

    for name, model, batch in converted_models():
        keep(f"{name}.pkl", model, batch)
        torch.save(model, folder / f"{name}.pkl")
    keep("torchtext.pkl", encoder := torchtext_encoder(), {"tokens": torch.tensor([[2, 3, 4], [5, 1, 1]])})
    torch.save(encoder, folder / "torchtext.pkl")

    tokenizer, speech = word_tokenizer(), coarse(whisper())
    classifier = wb.load(coarse(build("bert", "SequenceClassification", vocab_size=len(tokenizer))), tokenizer)
    keep("bert.onnx", wb.onnx.load(wb.onnx.export(classifier, folder / "bert.onnx"), "cpu"), ragged(classifier.model))
    for name, subject, batch in (
        ("t5.onnx", wb.load(coarse(generator("t5")), tokenizer), ragged(classifier.model)),
        ("whisper.onnx", speech, {"input_features": features(speech)}),
    ):
        keep(name, wb.onnx.load(wb.onnx.export(subject, folder / name), "cpu").generate, batch | {"num_beams": 2})

    hub = small_tokenizers.roberta()
    joined = wb.tensorizer.join(wb.load(coarse(small_tokenizers.model_for("roberta", hub, num_hidden_layers=1)), hub))
    keep("joined.pt", joined, {"texts": [[text] for text in TEXTS]})
    without_source_paths(wb.tensorizer.save(joined, folder / "joined.pt"))

    (table := folder / "labelled.csv").write_text("text,label\n" + "".join(f'"{text}",1\n' for text in TEXTS))
    inputs = wb.read_inputs(table, label="label")[:]  # a slice, so that the report's code names no folder
    report = wb.compare(classifier, inputs=inputs, batch_size=2, budget_ms=50)
    report.save(folder / "classifier.json")
    wb.compare(speech, ["onnx"]).save(folder / "generator.json")
    curves = wb.sweep(classifier, ["jagged"], batch_size=[1, 2], length=8)
    (folder / "results.pickle").write_bytes(pickle.dumps((report, curves, inputs)))
    table.unlink()
    torch.save({"transformers": transformers.__version__, "calls": calls}, folder / "calls.pth")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_LZMA) as archive:
        torch.set_grad_enabled(False)
        write(Path(folder))
        for file in sorted(Path(folder).iterdir()):
            archive.write(file, file.name)
