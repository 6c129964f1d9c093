"""Text encoders: the three optimizations beside transformers and a bare nn.TransformerEncoder, packing included.

On a CPU it runs MiniLM-L6 and BERT-base on 32 texts. On CUDA it runs BERT-base's shapes in float16 with random weights,
so it needs no network.
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from common import Times, announce, measure, target
from torch import nn
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel, PreTrainedModel

import workbench as wb
from workbench.data.batches import padding_share, place
from workbench.data.samples import FOLDER, random_tokens
from workbench.measure.parity.outputs import ParityChecker
from workbench.tasks import Batch

BARE = "nn.TransformerEncoder"


def bare_encoder(model: PreTrainedModel) -> Callable[..., Any]:
    """Of the model's shape, on its own fast path, behind the model's embeddings."""
    config = model.config
    sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
    layer = nn.TransformerEncoderLayer(*sizes, activation="gelu", batch_first=True)
    encoder = nn.TransformerEncoder(layer, config.num_hidden_layers).to(model.device, model.dtype).eval()
    return lambda input_ids, attention_mask, **_: encoder(
        model.embeddings(input_ids), src_key_padding_mask=attention_mask == 0
    )


def run_case(title: str, model: PreTrainedModel, batch: Batch, budget_s: float) -> Times:
    ours = {"bettertransformer": wb.bettertransformer.convert(model), "jagged": wb.jagged.substitute(model)}
    with tempfile.TemporaryDirectory() as folder:
        path = wb.onnx.export(model, Path(folder, "model.onnx"), "fp16" if model.dtype == torch.float16 else "fp32")
        try:
            ours["onnx"] = wb.onnx.load(path, str(model.device))
        except wb.WorkbenchError as error:
            print(f"onnx is left out: {error}")
    checker = ParityChecker(wb.load(model), [batch], lambda batch: model(**batch))
    statuses = [checker.check(lambda batch, run=run: run(**batch)).status for run in ours.values()]

    peers = {BARE: bare_encoder(model)}
    if model.device.type == "cuda":
        peers["torch.compile"] = torch.compile(model, mode="reduce-overhead", dynamic=False)
    for run in peers.values():
        for _ in range(3 if model.device.type == "cuda" else 1):
            run(**batch)
    calls = {name: partial(run, **batch) for name, run in {"transformers": model, **peers, **ours}.items()}
    title = f"{title}, {padding_share([batch]):.0%} padding; parity: {', '.join(statuses)}"
    return measure(title, calls, model.device, budget_s)


def on_cpu(path: Path) -> None:
    texts = wb.read_inputs(path)[:32]
    for name, budget_s in (("sentence-transformers/all-MiniLM-L6-v2", 45), ("google-bert/bert-base-uncased", 120)):
        batch = dict(AutoTokenizer.from_pretrained(name)(texts, padding=True, truncation=True, return_tensors="pt"))
        times = run_case(f"{name}, {len(texts)} texts", AutoModel.from_pretrained(name), batch, budget_s)
        target(times, "jagged", "transformers", 3.3)
        target(times, "bettertransformer", BARE, 0.9)


def on_cuda() -> None:
    torch.manual_seed(0)
    model = BertModel(BertConfig()).to("cuda", torch.float16).eval()
    spread = torch.randn(63).mul(0.8).exp()  # log-normal lengths with a mean of 128, and one of 512
    ragged = [512, *(128 * spread / spread.mean()).clamp(4, 512).int().tolist()]
    for title, lengths, least in (("1×32 tokens", [32], 15), ("64 ragged rows up to 512", ragged, 4.5)):
        batch = place(random_tokens(model.config, lengths), model.device, model.dtype)
        target(run_case(f"BERT-base fp16, {title}", model, batch, 20), "jagged", "transformers", least)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--texts", type=Path, default=FOLDER / "texts.txt", help="its first 32 lines are used")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    announce(torch.device(arguments.device))
    with torch.no_grad():
        on_cuda() if arguments.device == "cuda" else on_cpu(arguments.texts)
