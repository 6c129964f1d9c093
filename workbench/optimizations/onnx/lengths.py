"""A trace keeps only the branches that its example took, so a traced file is limited to the length it was probed at."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from workbench.data.preprocessing import WINDOW_S, longest_input
from workbench.errors import BadArgument, Unsupported
from workbench.models.loading import Subject
from workbench.models.loading.sentences import Sentences

USUAL_TOKENS = 2048  # a probe's time and memory grow with the square of its length
USUAL_SAMPLES = WINDOW_S * 16_000
SHORT_TOKENS, SHORT_SAMPLES = 200, 64_320  # where every traced file is probed


def longest_probed(subject: Subject, wanted: int | None, verify: Callable[[int], None]) -> int:
    """In tokens or samples. With no length `wanted`, one at which `verify` raises is halved until it passes."""
    is_text = subject.task.takes_text
    most = longest_input(replace(subject, sentences=Sentences())) if is_text else None
    if wanted and most and wanted > most:
        raise BadArgument(f"max_length must be at most {most} for {subject.name}, not {wanted}.")
    length = wanted or (min(USUAL_TOKENS, most) if most else USUAL_SAMPLES)
    while True:
        try:
            verify(length)
            return length
        except Unsupported as error:
            if wanted or length <= (SHORT_TOKENS if is_text else SHORT_SAMPLES):
                raise Unsupported(f"At a length of {length:,}: {error}") from error
        length //= 2


def refuse_longer(graph: ir.Graph, longest: int) -> None:
    """Make the graph itself fail on a longer first input, for callers that never read the metadata.

    The input is reshaped to (batch, min(length, longest)), which a longer one does not fit.
    """
    given, tape = graph.inputs[0], ir.tape.Tape()
    uses = tuple(given.uses())

    most = tape.op("Constant", [], {"value": ir.tensor(np.array([2**62, longest]))}, output=ir.Value(name="limit.most"))
    sizes = tape.op("Shape", [given], output=ir.Value(name="limit.sizes"))
    shape = tape.op("Min", [sizes, most], output=ir.Value(name="limit.shape"))
    name = f"this file takes a length of {longest} at most"
    checked = tape.op("Reshape", [given, shape], name=name, output=ir.Value(name="limit.checked", type=given.type))
    graph.insert_before(graph[0], tape.nodes)
    for node, index in uses:
        node.replace_input_with(index, checked)
