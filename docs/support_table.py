"""Write the table in models.md from the anatomy table and from what `wb.check` answers."""

from itertools import chain
from pathlib import Path

from transformers import AutoConfig
from transformers.models.auto import modeling_auto

import workbench as wb
from workbench.models.anatomy import ANATOMY, GENERATORS
from workbench.models.anatomy.lowering import outline
from workbench.optimizations.bettertransformer import FUSED_LAYER, SDPA_TYPES
from workbench.optimizations.onnx.export import is_traced
from workbench.tasks import task_of

HEADER = "| type | `bettertransformer` | `jagged` | `onnx` |\n|---|---|---|---|\n"
GENERATING = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}


def cells(kind: str) -> tuple[str, str, str]:
    config, anatomy = AutoConfig.for_model(kind), ANATOMY.get(kind)
    if kind in GENERATING and (kind in GENERATORS or config.is_encoder_decoder or not anatomy):
        config.architectures = [GENERATING[kind]] if kind != "whisper" else None
    found, scope = wb.check(config), " (encoder)" if config.is_encoder_decoder else ""

    fused = "SDPA, as the original has"
    if kind not in SDPA_TYPES:
        layers = [layer for paths in ANATOMY[kind].stacks for layer in outline(config, paths).layers]
        missing = FUSED_LAYER.lacks(chain(*layers))
        fused = (f"fused attention only, for {missing}" if missing else "fused layer") + scope
    path = f"our kernels{scope}" if anatomy else "its own layers, unverified"
    path = "our kernels, with the whole search" if "each step of generation" in found["jagged"].reason else path
    task = task_of(config)
    graph = "whole search" if task.generates else "traced, unverified" if is_traced(config, task) else "packed graph"
    return (
        fused if found["bettertransformer"] else "–",
        path if found["jagged"] else "–",
        graph if found["onnx"] else "–",
    )


def table() -> str:
    groups: dict[tuple[str, str, str], list[str]] = {}
    for kind in dict.fromkeys([*ANATOMY, *SDPA_TYPES]):
        groups.setdefault(cells(kind), []).append(kind)
    return HEADER + "".join(f"| {', '.join(sorted(kinds))} | {' | '.join(row)} |\n" for row, kinds in groups.items())


if __name__ == "__main__":
    page = Path(__file__).with_name("models.md")
    before, _, rest = page.read_text(encoding="utf-8").partition(HEADER)
    page.write_text(before + table() + "\n" + rest.lstrip(" ").partition("\n\n")[2], encoding="utf-8")
