"""How a back end says which operators it translates. Whatever it does not list is refused by name."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import MISSING, dataclass, fields

from . import Operator

_IN_WORDS = {
    "Rotary": "rotary positions",
    "Multiply": "a gated feed-forward block",
    "Neighbours": "a convolution beside its first layer",
    "LayerScale": "a scale for each channel of a block's output",
    "Quantize": "rounded linear layers",
    "frequencies": "rotary positions",
    "table": "a table of rotary positions",
    "scale": "its own scale of attention scores",
    "causal": "causal attention",
    "window": "a sliding window",
    "bias": "a relative-position bias",
    "relative": "relative-position embeddings",
    "fills_cache": "a decoder that sees both ways",
}


@dataclass(frozen=True)
class Backend:
    name: str  # for a message, such as "the ONNX graph"
    kinds: Collection[type[Operator]]
    options: str = ""  # the names of those that it follows, with spaces between
    activations: Collection[str] | None = None  # None if it runs any of transformers'

    def lacks(self, operators: Iterable[Operator]) -> str:
        """What these operators need and this back end does not have, in words. It is empty if there is nothing."""
        *others, last = list(dict.fromkeys(words for op in operators for words in self._missing(op))) or [""]
        return f"{', '.join(others)} and {last}" if others else last

    def refusal(self, model_type: str, operators: Iterable[Operator]) -> str | None:
        return f"{model_type} has {missing}, which {self.name} lacks." if (missing := self.lacks(operators)) else None

    def _missing(self, op: Operator) -> Iterator[str]:
        kind, activation = type(op).__name__, getattr(op, "activation", None)
        if type(op) not in self.kinds:
            yield _IN_WORDS.get(kind, f"the operator {kind}")
            return
        for field in fields(op):
            is_option, value = not field.kw_only and field.default is not MISSING, getattr(op, field.name)
            is_set = is_option and (hasattr(value, "shape") or value != field.default)
            if is_set and field.name not in self.options.split():
                yield _IN_WORDS.get(field.name, f"the option {field.name} of {kind}")
        if activation and self.activations is not None and activation not in self.activations:
            yield f"the activation {activation}"
