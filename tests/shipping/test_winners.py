"""The folder of a winner that runs on our own kernels, against the calls that its user made before."""

import json
import re
import runpy
import select
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from architectures import build
from folders import run, saved
from small_models import encoder, generator, word_tokenizer

import workbench as wb
from workbench.errors import Unsupported
from workbench.kernels import machine
from workbench.models.generation import decoding_for
from workbench.runtime.ops import OperatorList
from workbench.shipping import bundle
from workbench.shipping import folder as shipping

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not machine.host(), reason="needs our kernels")]
TEXTS = ["The soup was cold.", "thanks café", "the ferry leaves at seven " * 30, "could you send me the invoice"]


def optimized(model, name):
    """Whichever wins, `save` is given the name."""
    return wb.optimize(model, TEXTS, max_drop=0.9, optimizations=[name], device="cpu")


def embeddings(answers):
    return np.array([answer["embedding"] for answer in answers])


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """It pools its first token, has a further layer and a prompt, and cuts texts sooner than its tokenizer does."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    root, _ = tmp_path_factory.mktemp("embedder"), torch.manual_seed(0)
    first = Transformer(saved(root / "bert"), max_seq_length=24)
    width = first.auto_model.config.hidden_size
    stages = [first, Pooling(width, "cls"), Dense(width, 20), Normalize()]
    model = SentenceTransformer(modules=stages, prompts={"query": "thanks: "}, device="cpu")
    model.save(str(root / "checkpoint"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("workbench.measure.timing.BUDGET_S", 0)
        best = optimized(root / "checkpoint", "jagged:int8")
    with pytest.warns(UserWarning, match="has the prompts"):
        return model, best, best.save(root / "out", name="jagged:int8")


def test_it_gives_the_embeddings_of_encode_with_no_torch(embedder):
    model, best, folder = embedder
    shipped, loaded = embeddings(run(folder, *TEXTS)), wb.Optimized.load(folder)
    assert np.abs(shipped - model.encode(TEXTS)).max() < 0.02
    assert np.abs(shipped - embeddings(loaded.predict(TEXTS))).max() < 1e-6
    queries = embeddings(run(folder, "--prompt-name", "query", "--threads", "2", *TEXTS))
    assert np.abs(queries - model.encode_query(TEXTS)).max() < 0.02 < np.abs(queries - shipped).max()
    assert re.findall(r"(?m)^\w+", (folder / "requirements.txt").read_text()) == ["llvmlite", "tokenizers", "numpy"]
    assert re.search(r"needs llvmlite, tokenizers and numpy \(\d+ MB installed\).* MB of memory", best.verdict)


def test_every_user_may_read_it_and_none_loads_half_a_checkpoint(embedder):
    folder = embedder[2]
    modes = {file.stat().st_mode for file in folder.rglob("*") if file.is_file()}
    assert modes == {(folder.parent / "bert/config.json").stat().st_mode}
    with pytest.raises(OSError, match=r"model\.safetensors"):
        transformers.AutoModel.from_pretrained(folder / "original")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")])
def test_standard_input_as_people_save_it(embedder, encoding, newline):
    texts = [text.strip() for text in TEXTS]
    expected = runpy.run_path(str(embedder[2] / "run.py"))["answers"](texts)
    assert run(embedder[2], piped=newline.join(texts).encode(encoding)) == expected


def test_a_line_is_answered_as_it_comes_and_a_bad_one_costs_only_itself(embedder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, embedder[2] / "run.py"], **pipes) as process:
        process.stdin.write(b"thanks\n")
        assert select.select([process.stdout], [], [], 60)[0] and "embedding" in json.loads(process.stdout.readline())
        rest = process.communicate(b"the soup\ncaf\xe9\nthe ferry\n")[0].splitlines()
    assert ["error" in json.loads(line) for line in rest] == [False, True, False] and process.returncode == 2


def test_the_web_service_of_the_manual(embedder, monkeypatch):
    from fastapi.testclient import TestClient

    manual = (Path(__file__).parents[2] / "docs/bundle.md").read_text(encoding="utf-8")
    monkeypatch.syspath_prepend(embedder[2])
    exec(re.search(r"```py\n(.*?)```", manual, re.DOTALL)[1], names := {})
    client, script = TestClient(names["app"]), sys.modules.pop("run")
    assert client.post("/answers", json=TEXTS).json() == script.answers(TEXTS)
    refused = client.post("/answers", json=[7])
    assert refused.status_code == 422 and "takes a text" in refused.json()["detail"]


def test_a_folder_that_answers_otherwise_is_not_written(embedder, tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "OperatorList", lambda *parts, head: OperatorList(*parts, head=head[:-1]))
    with pytest.raises(Unsupported, match=r"outputs in its run\.py differ"):
        embedder[1].save(tmp_path / "out", name="jagged:int8")
    assert not any(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:The model names no pooling", "ignore:The saved folder has no run")
@pytest.mark.parametrize("kind", ["a shared output table", "no pooler", "nomic_bert", "modernbert"])
def test_the_checkpoint_and_the_list_make_the_whole_model_again(kind, unproved, tmp_path):
    if kind == "a shared output table":
        model = encoder("roberta", "MaskedLM")
    else:
        model = encoder() if kind == "no pooler" else build(kind)
    if kind == "no pooler":
        model.pooler = None
    best = wb.optimize(model, {"input_ids": torch.randint(5, 20, (4, 9))}, optimizations=["jagged"])
    weights = wb.Optimized.load(best.save(tmp_path, name="jagged")).model.state_dict()
    assert (tmp_path / "original/model.rest.safetensors").stat().st_size < 2 * model.num_parameters()
    torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=0)


def test_a_limit_that_only_shortened_the_measurement_is_not_shipped():
    model, tokenizer = generator("llama"), word_tokenizer()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.generation_config.max_new_tokens = model.generation_config.max_length = None
    subject = wb.load(model, tokenizer)
    decoding = decoding_for(subject, {"max_new_tokens": 3})
    limits = [bundle.plan(subject, decoding, is_measured=each).settings["max_new_tokens"] for each in (False, True)]
    assert limits == [3, model.config.max_position_embeddings // 2]
