"""The two searches that must give `generate()`'s tokens, each made from a model and called as ONNX's runner is."""

import pytest
import torch
from small_models import features, ragged
from transformers import GenerationMixin

import workbench as wb
from workbench.kernels import machine
from workbench.models.generation import decoding_of

PROMPT = [41, 42, 45, 47]  # of the small Whisper, for English
ON_OUR_KERNELS = [pytest.mark.slow, pytest.mark.skipif(not machine.host(), reason="needs our kernels")]
SEARCHES = ["onnx", pytest.param("jagged", marks=ON_OUR_KERNELS)]


def prompts(model, lengths=(5, 11, 2, 11, 8)):
    return ragged(model, lengths, left=not model.config.is_encoder_decoder)


def reference(model, prompt=PROMPT, **settings):
    prompts = torch.as_tensor(prompt).expand(6, -1)
    return GenerationMixin.generate(model, features(model), decoder_input_ids=prompts, **settings)


def exported(model, folder, **options):
    return wb.onnx.load(wb.onnx.export(model, folder / "model.onnx", **options), device="cpu")


def searcher(kind, model, folder, **options):
    return exported(model, folder, **options) if kind == "onnx" else Converted(model, **options)


class Converted:
    """It fails a call that our own search should have taken, and did not."""

    def __init__(self, model, precision=None, generate=None, **_):
        self.model, self._baked = wb.jagged.substitute(model, precision), generate or {}
        self._processor = getattr(model, "processor", None)
        assert "with our own search" in wb.jagged.describe(self.model)

    def generate(self, inputs=None, **arguments):
        model, arguments = self.model, self._baked | arguments
        wants_scores = arguments.pop("return_dict_in_generate", False)
        extras = {"return_dict_in_generate": True, "output_scores": True} if wants_scores else {}
        if model.config.model_type == "whisper":
            decoding = decoding_of(model, arguments)
            found = decoding.generate(model, decoding.prompted(model, {"input_features": inputs}), **extras)
        else:
            found = model.generate(inputs, **arguments, **extras)
        assert model.generate.loops <= {"return_dict_in_generate"}
        assert all("holes" in reason for reason in model.generate.fallbacks)
        return found

    def transcribe(self, audio, *arguments, **settings):
        return wb.jagged.transcribe(self.model, self._processor, audio, *arguments, **settings)
