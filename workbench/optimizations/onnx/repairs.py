"""Changes to a traced graph, where it would fail in ONNX Runtime or answer an input that the model refuses."""

from typing import Any

import numpy as np
import onnx_ir as ir


class _Nodes:
    """Writes nodes whose outputs have names that start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self.tape = prefix, ir.tape.Tape()

    def add(self, operator: str, *inputs: ir.Value, name: str | None = None, **attributes: Any) -> ir.Value:
        output = ir.Value(name=f"{self._prefix}.{len(self.tape.nodes)}")
        return self.tape.op(operator, inputs, attributes, name=name, output=output)

    def constant(self, value: Any) -> ir.Value:
        return self.add("Constant", value=ir.tensor(np.array(value)))

    def reshape_input(self, graph: ir.Graph, shape: ir.Value, message: str) -> None:
        """Make all that reads the first input read it in this shape. Where it does not fit, the error has `message`."""
        given = graph.inputs[0]
        uses = [(node, index) for node, index in given.uses() if node.graph is not None]
        checked = self.add("Reshape", given, shape, name=message)
        checked.type = given.type
        graph.insert_before(graph[0], self.tape.nodes)
        for node, index in uses:
            node.replace_input_with(index, checked)


def refuse_longer(graph: ir.Graph, longest: int) -> None:
    """Make the graph itself fail on a longer first input, for callers that never read the metadata."""
    nodes = _Nodes("limit")
    shape = nodes.add("Min", nodes.add("Shape", graph.inputs[0]), nodes.constant([2**62, longest]))
    nodes.reshape_input(graph, shape, f"this file takes a length of {longest} at most")


def refuse_uneven_ends(graph: ir.Graph, end_token: int) -> None:
    """The classifiers of BART and T5 refuse rows with different numbers of end tokens, and a trace drops that check.

    Without it, a row could get the answer of another.
    """
    nodes, ids = _Nodes("ends"), graph.inputs[0]
    is_end = nodes.add("Cast", nodes.add("Equal", ids, nodes.constant(end_token)), to=ir.DataType.INT64)
    counts = nodes.add("ReduceSum", is_end, nodes.constant([1]), keepdims=0)
    spread = nodes.add("Sub", nodes.add("ReduceMax", counts), nodes.add("ReduceMin", counts))
    shape = nodes.add("Add", nodes.add("Shape", ids), spread)
    nodes.reshape_input(graph, shape, "every row must have the same number of end tokens")


def keep_channels_first(graph: ir.Graph) -> None:
    """ONNX Runtime moves a transpose past a cubic `Resize`, and then cannot scale down in the layout that this leaves.

    Vision transformers resize their position embeddings so. Flattening the input and shaping it again stops the move.
    """
    for node in list(graph):
        if node.op_type == "Resize" and node.attributes.get_string("mode") == "cubic" and (given := node.inputs[0]):
            nodes = _Nodes(f"{node.outputs[0].name}.layout")
            same = nodes.add("Reshape", nodes.add("Flatten", given), nodes.add("Shape", given))
            graph.insert_before(node, nodes.tape.nodes)
            node.replace_input_with(0, same)
