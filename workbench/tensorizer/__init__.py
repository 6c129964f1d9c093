"""From raw text to a model's inputs, or all the way to its outputs, in one TorchScript module."""

from workbench.tensorizer.building import script, tokenizer
from workbench.tensorizer.joining import join, save
from workbench.tensorizer.layouts import XLMTensorizer

__all__ = ["XLMTensorizer", "join", "save", "script", "tokenizer"]
