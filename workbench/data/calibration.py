"""The batches that int8 is calibrated on. A run and an export get the same ones, so what is measured is what ships."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from workbench.data import samples
from workbench.data.inputs import prepare
from workbench.data.preprocessing import longest_input
from workbench.errors import WorkbenchError
from workbench.models.copies import model_in
from workbench.models.loading import Subject, load, wrap
from workbench.tasks.tensors import Batch

CALIBRATION_ROWS, MOST_CALIBRATION = 8, 128  # in a batch, and in all
LEAST_CALIBRATION_TOKENS = 64  # MiniLM-L6 has twice the error from 12 tokens as from 64 or more
NEW_TOKENS = 20  # that a generator writes for each calibration input


def calibration_batches(subject: Subject, inputs: Any = None) -> list[Batch]:
    """From `inputs`, or else from the task's calibration sample. No setting of a run or an export changes them."""
    if inputs is None:
        _, inputs = samples.for_subject(subject, min(longest_input(subject), 512), calibration=True)
    new_tokens = min(NEW_TOKENS, longest_input(subject) // 2) * subject.task.generates
    return prepare(subject, inputs, CALIBRATION_ROWS, None, new_tokens, MOST_CALIBRATION).batches


def own_calibration(model: Any, inputs: Any) -> list[Batch]:
    """`calibration_batches` for a model as a user gave it, with a warning where they will serve poorly."""
    if not isinstance(model, Subject):
        wrapper = model if hasattr(model, "tokenizer") else model_in(model)
        model = wrap(wrapper)
        if not isinstance(inputs, Mapping):
            with suppress(WorkbenchError):  # what follows says that there is no processor
                model = load(wrapper)
    if inputs is None and model.processor is None:
        advice = "Give calibration, as the dict of tensors that its processor returns."
        warnings.warn(f"{model.name} has no processor, so int8 is calibrated on random tensors. {advice}", stacklevel=2)
    batches = calibration_batches(model, inputs)
    tokens = sum(int(batch["attention_mask"].sum()) for batch in batches if "attention_mask" in batch)
    if model.task.takes_text and inputs is not None and 0 < tokens < LEAST_CALIBRATION_TOKENS:
        advice = "Give more inputs, or leave calibration out for the built-in sample."
        warnings.warn(f"int8 is calibrated on only {tokens} tokens, which costs it accuracy. {advice}", stacklevel=2)
    return batches
