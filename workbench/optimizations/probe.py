"""Every conversion proves itself on small ragged batches before it is handed over."""

from collections.abc import Callable
from operator import attrgetter, methodcaller

from transformers import PreTrainedModel

from workbench.errors import Unsupported
from workbench.measure.parity import OutputJudge
from workbench.measure.reference import Run
from workbench.models.anatomy import ANATOMY
from workbench.models.inputs import place
from workbench.models.loading import Subject
from workbench.models.samples import random_inputs, random_tokens
from workbench.models.tasks import task_of
from workbench.models.texts import longest_input
from workbench.models.workload import Batch

_LENGTH = 13


def probe_batch(model: PreTrainedModel, left: bool = False) -> Batch:
    """Rows of three lengths; the longest passes any window, and has a hole. A costly input comes once."""
    config, anatomy = model.config, ANATOMY.get(model.config.model_type)
    window = getattr(config, anatomy.stacks[0].window or "", 0) if anatomy else 0
    longest = min(_LENGTH + window, longest_input(Subject("", model)))
    lengths = [longest // 2 + 1, longest, 1]
    if task_of(model).takes not in ("text", "pairs"):
        ragged = anatomy and anatomy.stacks[0].padding != "none"
        return place(random_inputs(model, lengths if ragged else [longest], True), model.device, model.dtype)
    batch = random_tokens(config, lengths, left)
    if not left and longest > 3:
        batch["attention_mask"][1, 2] = 0
    if isinstance(types := getattr(config, "type_vocab_size", None), int) and types > 1:
        batch["token_type_ids"] = batch["input_ids"] % types
    return place(batch, model.device, model.dtype)


def prove(subject: Subject, run: Run, batch: Batch, lossy_error: float | None = None) -> None:
    """Raise `Unsupported` unless `run` gives what the original gives, by the rules that a comparison uses.

    A lower precision may instead be off by the relative error `lossy_error`.
    """
    finding = OutputJudge(subject, [batch], lambda batch: subject.model(**batch)).judge(run)
    parity = finding.parity
    excused = lossy_error and parity.max_abs is not None and (parity.max_rel or 0) <= lossy_error
    if finding.status == "mismatch" and not excused:
        raise Unsupported(_DIFFERS + finding.reason)


_DIFFERS = "The result differs from the original on a probe: "


class Probe:
    """One part of a model, such as its encoder, with the original's outputs to hold a converted one to."""

    def __init__(self, original: PreTrainedModel, part: Callable[..., PreTrainedModel], batches: list[Batch]) -> None:
        self._part, model = part, part(original)
        self._judge = OutputJudge(Subject(type(model).__name__, model), batches, lambda batch: model(**batch))

    @classmethod
    def all_for(cls, original: PreTrainedModel) -> tuple["Probe", list["Probe | None"]]:
        """That of the base model or encoder; and that of the whole model, where its head might read padding.

        The second is None for a head that does not take the probe's inputs.
        """
        batches = [probe_batch(original)]
        if task_of(original).takes in ("text", "pairs"):
            batches.append(probe_batch(original, left=True))
        if original.config.is_encoder_decoder:  # a decoder masks what it reads
            if isinstance(original.get_encoder(), PreTrainedModel):
                return cls(original, methodcaller("get_encoder"), batches), []
            batches = [batch | {"decoder_input_ids": batches[0]["input_ids"][:, :1]} for batch in batches]
            return cls(original, attrgetter("base_model"), batches), []
        base = cls(original, attrgetter("base_model"), batches[:1])
        if "attention_mask" not in batches[0]:
            return base, []
        if "MultipleChoice" in type(original).__name__:
            batches = [{name: value[None] for name, value in batch.items()} for batch in batches]
        try:
            return base, [cls(original, lambda model: model, batches)]
        except Exception:
            return base, [None]

    def passes(self, converted: PreTrainedModel) -> bool:
        return self._judge.judge(lambda batch: self._part(converted)(**batch)).status != "mismatch"

    def require(self, converted: PreTrainedModel) -> None:
        finding = self._judge.judge(lambda batch: self._part(converted)(**batch))
        if finding.status == "mismatch":
            raise Unsupported(_DIFFERS + finding.reason)
