"""Our own variants, as one table. It needs no torch, so that the command line and a saved report can read it too."""

from dataclasses import dataclass

TITLES = {
    "bettertransformer": "BetterTransformer",
    "jagged": "Jagged kernels",
    "onnx": "ONNX",
    "compile": "torch.compile",
}
DEFAULT = ("bettertransformer", "jagged", "onnx")
PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int8": "int8"}  # by the name of the dtype
_DEVICES, FLOATS = ("cpu", "cuda"), ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Limit:
    """The devices that a variant runs on, and the dtypes that the original may have."""

    devices: tuple[str, ...] = _DEVICES
    dtypes: tuple[str, ...] = FLOATS
    reason: str = ""


@dataclass(frozen=True)
class VariantSpec:
    name: str  # an optimization, and after a colon its precision, where that is not the model's own
    colour: str  # in every chart; colour-blind readers can tell them apart
    marker: str
    limit: Limit = Limit()
    pays_on: tuple[str, ...] = _DEVICES  # where `optimize` tries it

    @property
    def optimization(self) -> str:
        return self.name.partition(":")[0]

    @property
    def precision(self) -> str:
        return self.name.partition(":")[2]

    def is_lossy(self, dtype: str) -> bool:
        """Whether it gives up precision that an original of this dtype has."""
        return self.precision not in ("", "fp32", PRECISIONS.get(dtype))

    def refusal(self, device: str, dtype: str) -> str:
        """Why it cannot run such an original, or nothing if it can."""
        return "" if device in self.limit.devices and dtype in self.limit.dtypes else self.limit.reason


_OUR_KERNELS = Limit(("cpu",), ("float32",), "bf16 and int8 are for a float32 model on the CPU.")
_ONNX = Limit(dtypes=FLOATS[:2], reason="ONNX Runtime lacks most bfloat16 operators. Choose float32, or onnx:fp16.")
_ONNX_INT8 = Limit(("cpu",), reason="ONNX Runtime has its int8 matmuls on the CPU only. Choose cpu, or fp16.")

# In the order that `optimize` tries them: a likely winner comes early, so that the others are dropped soon.
VARIANTS = {
    spec.name: spec
    for spec in (
        VariantSpec("jagged", "#009e73", "diamond"),
        VariantSpec("onnx", "#e69f00", "triangle-up", _ONNX),
        VariantSpec("bettertransformer", "#0072b2", "square"),
        VariantSpec("jagged:int8", "#cc79a7", "star", _OUR_KERNELS),
        VariantSpec("jagged:bf16", "#8877dd", "diamond-wide", _OUR_KERNELS),
        VariantSpec("onnx:int8", "#d55e00", "triangle-down", _ONNX_INT8),
        VariantSpec("onnx:fp16", "#ddcc77", "triangle-right", pays_on=("cuda",)),
        VariantSpec("onnx:fp32", "#b8860b", "triangle-left", pays_on=()),
        VariantSpec("compile", "#56b4e9", "hexagon", pays_on=()),
    )
}


def precisions_of(optimization: str) -> list[str]:
    """Those that it offers besides the model's own, widest first."""
    return [precision for precision in PRECISIONS.values() if f"{optimization}:{precision}" in VARIANTS]
