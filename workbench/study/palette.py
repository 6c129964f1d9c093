"""Each variant's one colour and one marker, wherever it is shown. Colour-blind readers can tell the colours apart."""

import zlib

_OWN = {
    "baseline": ("#8c939d", "circle"),
    "sorted baseline": ("#b9bec6", "circle-open"),
    "bettertransformer": ("#0072b2", "square"),
    "jagged": ("#009e73", "diamond"),
    "onnx": ("#e69f00", "triangle-up"),
    "onnx:fp32": ("#b8860b", "triangle-left"),
    "onnx:fp16": ("#ddcc77", "triangle-right"),
    "onnx:int8": ("#d55e00", "triangle-down"),
    "compile": ("#56b4e9", "hexagon"),
}
_OTHERS = (("#cc79a7", "star"), ("#aa4499", "pentagon"), ("#999933", "cross"), ("#8877dd", "hourglass"))


def colour(name: str) -> str:
    return _look(name)[0]


def symbol(name: str) -> str:
    return _look(name)[1]


def _look(name: str) -> tuple[str, str]:
    return _OWN.get(name) or _OTHERS[zlib.crc32(name.encode(errors="replace")) % len(_OTHERS)]
