"""Converting a text encoder to run without its padding, proving the result, and going back."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedModel

from workbench.errors import BadArgument, Unsupported
from workbench.measure.environment import exclusive
from workbench.models.anatomy import departure
from workbench.models.copies import twin
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.models.parts import Stack, head_of
from workbench.models.tasks import FILL_MASK, OTHER_TEXT, Task, task_of
from workbench.optimizations.base import Optimization, Support, Variant, torch_variant
from workbench.optimizations.engine import Engine
from workbench.optimizations.forward import Override, PackedForward, PackedVocabularyHead
from workbench.optimizations.probe import probe_batch, prove

TEXT_ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert")


@dataclass
class Conversion(Optimization):
    name: str
    make_engine: Callable[[Stack], Engine]
    summary: str

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        if config.model_type not in TEXT_ENCODERS:
            kind = "generates tokens" if task.generates else "is unverified"
            covered = ", ".join(TEXT_ENCODERS)
            return Support(False, f"{config.model_type} {kind}; {self.name} covers the text encoders {covered}.")
        reason = departure(config)
        return Support(not reason, reason or self.summary)

    def build(self, subject: Subject, decoding: Decoding | None) -> Variant:
        model = self.apply(subject.model)
        return torch_variant(model, decoding, model.base_model.forward.describe)

    def apply(self, model: PreTrainedModel) -> PreTrainedModel:
        original = revert(model)
        task = task_of(original)
        if not (support := self.support(original.config, task)):
            raise Unsupported(support.reason)
        if not type(original.base_model).forward.__module__.startswith("transformers."):
            raise Unsupported(f"{type(original.base_model).__name__} has a forward of its own, which may differ.")
        with exclusive(original.device):
            converted = twin(original)
            base = converted.base_model
            base.forward = PackedForward(base, self.name, self.make_engine, _reads_first_position(converted))
            base.forward.engine()
            if task is FILL_MASK:
                converted.forward = PackedVocabularyHead(converted)
            if "MultipleChoice" in type(converted).__name__:  # its inputs are (batch, choices, length)
                prove(original.base_model, lambda batch: base(**batch), probe_batch(original))
            else:
                prove(original, lambda batch: converted(**batch), probe_batch(original))
        return converted


def _reads_first_position(model: PreTrainedModel) -> bool:
    """A head that the table does not describe may."""
    try:
        head = head_of(model)
    except Unsupported:
        return True
    return head.first_token if head else task_of(model) is OTHER_TEXT


def revert(model: PreTrainedModel) -> PreTrainedModel:
    """A plain transformers model with the same weights. `model` itself is left as it is."""
    if not isinstance(model, PreTrainedModel):
        raise BadArgument(
            f"Expected a transformers model, and got {type(model).__name__}. For a Hub id, pass wb.load(id).model."
        )
    plain = twin(model)
    for module in (plain, plain.base_model):
        if isinstance(vars(module).get("forward"), Override):
            del module.forward
    return plain


def packed_forward(model: object) -> PackedForward | None:
    """The fast path of a converted model."""
    forward = model.base_model.forward if isinstance(model, PreTrainedModel) else None
    return forward if isinstance(forward, PackedForward) else None
