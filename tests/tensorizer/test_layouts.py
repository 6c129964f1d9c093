"""PyText's layout, before and after scripting."""

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.tensorizer.torchscript import compiled

VOCAB = {str(token): token - 100 for token in range(100, 200)}
LANGUAGES = {"ar": 0, "zh": 1, "en": 2}


class Spaces(nn.Module):
    def input_type(self) -> str:
        return "text"

    def tokenize(self, text: str) -> list[str]:
        return text.split()


def tensorizer(**changes):
    arguments = {"vocab": VOCAB, "languages": LANGUAGES, "max_length": 9, "eos_id": 202, "pad_id": 200, "unk_id": 203}
    return wb.tensorizer.XLMTensorizer(**arguments | changes)


@pytest.fixture(scope="module", params=["eager", "scripted"])
def make(request):
    return tensorizer if request.param == "eager" else lambda **changes: compiled(tensorizer(**changes))


@pytest.fixture(scope="module")
def takes(make):
    return {"tokens": make(), "text": make(tokenizer=Spaces(), bos_id=201)}


def test_a_pair_shares_the_length_and_rows_are_padded(takes):
    call = {"tokens": [[["101", "102", "103"], ["104"]], [["105", "what"]]], "languages": [["zh", "en"], ["zh"]]}
    for tensors in (takes["tokens"](**call), takes["tokens"].tensorize(**call)):
        assert {tensor.dtype for tensor in tensors} == {torch.int64}
        assert [tensor.tolist() for tensor in tensors] == [
            [[202, 1, 2, 202, 202, 4, 202], [202, 5, 203, 202, 200, 200, 200]],
            [[1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0, 0]],
            [[1, 1, 1, 1, 2, 2, 2], [1, 1, 1, 1, 0, 0, 0]],
            [[0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 0, 0, 0]],
        ]


def test_a_tokenizer_of_the_users_own_with_a_start_token_and_no_languages(takes):
    tokens, _, languages, _ = takes["text"]([["101 102", "", "103"]])
    assert tokens.tolist() == [[201, 1, 202, 201, 202, 201, 3, 202]]
    assert languages.unique().tolist() == [LANGUAGES["en"]]
    assert [module.input_type() for module in takes.values()] == list(takes)
    assert [tensor.shape for tensor in takes["text"]([])] == [(0, 0)] * 4


@pytest.mark.parametrize(
    ("form", "call", "message"),
    [
        ("tokens", {"tokens": [[["101"]]], "languages": [["élfique"]]}, "'élfique' is unknown. Use one of: ar, zh, en"),
        ("tokens", {"texts": [["101"]]}, "takes words that are already split"),
        ("tokens", {}, "takes words that are already split"),
        ("text", {"tokens": [[["101"]]]}, "takes raw text"),
        ("text", {"texts": [["101"]], "tokens": [[["101"]]]}, "takes raw text"),
        ("text", {"texts": ["101", "102"]}, "a list of rows"),
        ("text", {"texts": [["101"], []]}, "Row 2 has no sentences"),
        ("text", {"texts": [["101"] * 5]}, "5 sentences leaves no room"),
        ("text", {"texts": [["101", "102"]], "languages": [["en"]]}, "2 sentences and 1 languages"),
        ("text", {"texts": [["101"]], "languages": []}, "1 rows, and languages for 0"),
    ],
)
def test_a_bad_call_names_its_fault(takes, form, call, message):
    with pytest.raises((wb.WorkbenchError, torch.jit.Error)) as raised:
        takes[form](**call)
    assert message in str(raised.value).strip().splitlines()[-1]  # the lines above quote the source


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_length": 1}, "max_length"),
        ({"vocab": ["a"]}, "vocab must map"),
        ({"languages": {"en": "0"}}, "'en' is '0'"),
        ({"pad_id": None}, "'pad_id' is None"),
        ({"default_language": "xx"}, "'xx' is unknown"),
        ({"tokenizer": str.split}, "input_type"),
    ],
)
def test_a_bad_argument_names_its_fault(changes, message):
    with pytest.raises(ValueError, match=message):
        tensorizer(**changes)


@pytest.mark.parametrize("state", ["removed", "switched off"])
def test_it_says_when_torchscript_is_missing(monkeypatch, state):
    if state == "removed":
        monkeypatch.delattr(torch.jit, "script")
    else:
        monkeypatch.setattr(torch.jit, "script", lambda module: module)  # what PYTORCH_JIT=0 makes of it
    for step in (wb.tensorizer.script, wb.tensorizer.tokenizer, wb.tensorizer.join):
        with pytest.raises(wb.WorkbenchError, match="needs TorchScript, which does not work in torch"):
            step("a-model-that-is-never-read")
