"""Jagged substitution: layers on packed tokens, with no work spent on padding."""

from functools import partial
from typing import Any, cast

from workbench.data.calibration import own_calibration
from workbench.errors import BadArgument
from workbench.measure.reference_pipeline import verify_conversion
from workbench.models.loading import Subject
from workbench.models.loading.adapters import merged
from workbench.optimizations.jagged import JAGGED
from workbench.optimizations.jagged.lossy import PRECISIONS, LossyJagged
from workbench.optimizations.packed.conversion import Model, describe, revert

__all__ = ["describe", "revert", "substitute"]


def substitute(model: Model | Subject, precision: str | None = None, calibration: Any = None) -> Model:
    """An eval-mode copy with its own weights, called the same way. Call it under `torch.no_grad()`.

    `model` is a transformers model, or a module that holds one, such as a `SentenceTransformer`. Given what
    `wb.load` returns, it converts the model inside, and calibrates with its processor.
    An adapter is merged into the copy.
    `precision` is "bf16" or "int8", for the linear layers of a float32 model on a CPU. Both are lossy.
    `calibration` is inputs for int8 to learn from, in any form that `compare` takes; None is a built-in sample.
    """
    if precision not in (None, *PRECISIONS):
        raise BadArgument(
            f"Unknown precision {precision!r}. Choose {' or '.join(PRECISIONS)}, or None for the model's."
        )
    if calibration is not None and precision != "int8":
        raise BadArgument("calibration is for precision='int8' only.")
    subject = model if isinstance(model, Subject) else None
    model = merged(cast(Model, subject.model if subject else model))
    if precision is None:
        converted = JAGGED.apply(model)
    else:
        converted = LossyJagged(precision).calibrated(model, partial(own_calibration, subject or model, calibration))
    verify_conversion(model, converted, is_lossy=precision is not None)
    return converted
