"""Every conversion proves itself on a small ragged batch before it is handed over."""

from transformers import PreTrainedModel

from workbench.errors import Unsupported
from workbench.measure.parity import OutputJudge, Run
from workbench.models.inputs import Batch, place
from workbench.models.loading import Subject
from workbench.models.parts import encoder_of
from workbench.models.samples import random_tokens


def probe_batch(model: PreTrainedModel) -> Batch:
    stack = encoder_of(model)
    longest = min(13, stack.longest or 13)
    batch = random_tokens(model.config, [longest // 2 + 1, longest, 1])
    if stack.token_types is not None:
        batch["token_type_ids"] = batch["input_ids"] % len(stack.token_types)
    return place(batch, model.device, model.dtype)


def prove(original: PreTrainedModel, run: Run, batch: Batch, lossy_error: float | None = None) -> None:
    """Raise `Unsupported` unless `run` gives what the original gives, by the rules that a comparison uses.

    A lower precision may instead be off by the relative error `lossy_error`.
    """
    subject = Subject(original.name_or_path or type(original).__name__, original)
    finding = OutputJudge(subject, [batch], lambda batch: original(**batch)).judge(run)
    parity = finding.parity
    excused = lossy_error and parity.max_abs is not None and (parity.max_rel or 0) <= lossy_error
    if finding.status != "match" and not excused:
        raise Unsupported(f"The result differs from the original on a probe: {finding.reason}")
