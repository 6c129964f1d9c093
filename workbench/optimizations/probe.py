"""Every conversion proves itself on small ragged batches before it is handed over."""

from collections.abc import Callable
from operator import attrgetter, methodcaller

import torch
from transformers import PreTrainedModel

from workbench.data.batches import place
from workbench.data.preprocessing import position_count
from workbench.data.samples import random_inputs, random_tokens
from workbench.errors import Unsupported
from workbench.measure.parity.checker import Finding, Run
from workbench.measure.parity.outputs import ParityChecker
from workbench.measure.parity.reference import Reference
from workbench.models.anatomy import ANATOMY
from workbench.models.loading import Subject
from workbench.tasks import Batch, task_of

_LENGTH = 13
_WIDEST_WINDOW = 512  # that a probe passes. On a large model, a probe past a wider one would take many minutes.
# A tiny difference can round a value the other way, and that spreads through the layers. So a sound variant is not
# equal to its simulation, but lies about as far from it as the simulation lies from the original.
_ROUNDING_FACTOR = 2
_FEW_VALUES = 32  # an output with so many values gets one more factor, since their median is a rough estimate
_FLOAT32_ERROR, _RUINED = 1e-4, 0.5  # relative errors
_STEP_ERROR = 1e-3  # of a decoder's logits in float32, which has 1e-5 or less
RUINED = "This precision ruins the model: on a probe, rounding alone {}. Choose a higher precision."


def probe_batch(model: PreTrainedModel, left: bool = False, past_window: bool = True, shortest: int = 1) -> Batch:
    """Rows of three lengths; the longest passes a sliding window, and has a hole. A costly input comes once."""
    config, anatomy = model.config, ANATOMY.get(model.config.model_type)
    window = (anatomy and past_window and anatomy.stacks[0].given(config).window) or 0
    longest = min(_LENGTH + window * (window <= _WIDEST_WINDOW), position_count(config))
    lengths = [longest // 2 + 1, longest, shortest]
    ragged = anatomy and anatomy.stacks[0].padding != "none"
    if not task_of(model).takes_text or (anatomy and not ragged):
        return place(random_inputs(model, lengths if ragged else [longest], True), model.device, model.dtype)
    batch = random_tokens(config, lengths, left)
    if not left and longest > 3:
        batch["attention_mask"][1, 2] = 0
    if isinstance(types := getattr(config, "type_vocab_size", None), int) and types > 1:
        batch["token_type_ids"] = batch["input_ids"] % types
    return place(batch, model.device, model.dtype)


def verify(subject: Subject, run: Run, batch: Batch, lossy_error: float | None = None) -> None:
    """Raise `Unsupported` unless `run` gives what the original gives, by the rules that a comparison uses.

    Half precision may instead have a median relative error of `lossy_error` in each output.
    """
    finding = ParityChecker(subject, [batch], lambda batch: subject.model(**batch)).check(run)
    if not lossy_error or finding.is_broken or finding.typical_error > lossy_error:
        require(finding)


def verify_rounding(subject: Subject, run: Run, simulation: Run, batches: list[Batch]) -> None:
    """Raise `Unsupported` unless rounding explains how `run` differs from the original.

    `simulation` is the original with the same rounding in plain PyTorch.
    """
    with torch.no_grad():
        reference = Reference(subject, batches, lambda batch: subject.model(**batch), lambda *_: None)
        exact = [reference.expected(index) for index in range(len(batches))]
        names = list(exact[0])
        expected, actual = ([reference.outputs(f, i, names) for i in range(len(batches))] for f in (simulation, run))
    for name in names:
        if any(name not in a or a[name].shape != e[name].shape for a, e in zip(actual, exact, strict=True)):
            raise Unsupported(f"The result differs from the original on a probe: it lacks {name} in the same shape.")
        original, simulated, found = (
            [vector for outputs in each for vector in outputs[name].values] for each in (exact, expected, actual)
        )
        size = max(_median_distance(original, [0 * vector for vector in original]), 1e-12)
        rounding, error = _median_distance(simulated, original) / size, _median_distance(found, simulated) / size
        if not rounding <= _RUINED:
            raise Unsupported(RUINED.format(f"changes {name} by {rounding:.0%}"))
        factor = _ROUNDING_FACTOR + _FEW_VALUES / sum(map(len, original))
        if not error <= factor * rounding + _FLOAT32_ERROR:
            raise Unsupported(
                f"The result differs from the original on a probe by more than its rounding explains: {name} is off "
                f"by {error:.1e}, where rounding changes it by {rounding:.1e}."
            )


def verify_logits(found: torch.Tensor, exact: torch.Tensor, simulated: torch.Tensor | None = None) -> None:
    """As `verify`, or with the logits of a simulation as `verify_rounding`, for (steps, vocabulary) logits."""
    sides = found, exact, exact if simulated is None else simulated
    ours, original, meant = (list(logits - logits.mean(dim=1, keepdim=True)) for logits in sides)
    size = max(_median_distance(original, [0 * row for row in original]), 1e-12)
    rounding, error = _median_distance(meant, original) / size, _median_distance(ours, meant) / size
    if not rounding <= _RUINED:
        raise Unsupported(RUINED.format(f"changes the logits by {rounding:.0%}"))
    if not error <= (_ROUNDING_FACTOR + 1) * rounding + _STEP_ERROR:
        raise Unsupported(f"The logits differ from the original's on a probe, by {error:.1e}.")


def _median_distance(first: list[torch.Tensor], second: list[torch.Tensor]) -> float:
    """NaN if any value is not finite."""
    distances = torch.stack([(a - b).norm() for a, b in zip(first, second, strict=True)])
    return float(distances.median()) if distances.isfinite().all() else torch.nan


def require(finding: Finding) -> None:
    if finding.status == "mismatch":
        raise Unsupported(f"The result differs from the original on a probe: {finding.reason}")


class Probe:
    """One part of a model, such as its encoder, with the original's outputs to hold a converted one to."""

    def __init__(self, original: PreTrainedModel, part: Callable[..., PreTrainedModel], batches: list[Batch]) -> None:
        self._part, model = part, part(original)
        self._subject, self._batches = Subject(type(model).__name__, model), batches
        self._checker = ParityChecker(self._subject, batches, lambda batch: model(**batch))

    def finding(self, converted: PreTrainedModel) -> Finding:
        return self._checker.check(self._run(converted))

    def verify_rounding(self, converted: PreTrainedModel, simulation: PreTrainedModel) -> None:
        verify_rounding(self._subject, self._run(converted), self._run(simulation), self._batches)

    def _run(self, model: PreTrainedModel) -> Run:
        return lambda batch: self._part(model)(**batch)


def stack_probe(original: PreTrainedModel) -> Probe:
    """Of the base model, or of an encoder-decoder's encoder."""
    batches = _each_padding(original) if original.config.is_encoder_decoder else [probe_batch(original)]
    if "input_values" in batches[0]:  # with padding, a group norm keeps the front end off our kernels
        batches.append({"input_values": batches[0]["input_values"][1:2]})
    if "attention_mask" in batches[0]:  # on CUDA, a row of one token turns off the fused attention of nested tensors
        batches.append(probe_batch(original, past_window=False, shortest=2))
    if not original.config.is_encoder_decoder:
        return Probe(original, attrgetter("base_model"), batches)
    if isinstance(original.get_encoder(), PreTrainedModel):
        return Probe(original, methodcaller("get_encoder"), batches)
    start = {"decoder_input_ids": batches[0]["input_ids"][:, :1]}
    return Probe(original, attrgetter("base_model"), [batch | start for batch in batches])


def head_probe(original: PreTrainedModel) -> Probe | None:
    """Of the whole model. None where no head can read padding: there is no mask, or a decoder masks what it reads."""
    batches = _each_padding(original)
    if original.config.is_encoder_decoder or "attention_mask" not in batches[0]:
        return None
    if "MultipleChoice" in type(original).__name__:
        batches = [{name: value[None] for name, value in batch.items()} for batch in batches]
    return Probe(original, lambda model: model, batches)


def _each_padding(model: PreTrainedModel) -> list[Batch]:
    sides = (False, True) if task_of(model).takes_text else (False,)
    return [probe_batch(model, left, past_window=False) for left in sides]
