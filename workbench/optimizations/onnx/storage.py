"""Writing a graph as an ONNX file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from workbench.optimizations.onnx.graph import RUNTIME_DOMAIN, Graph

OPSET, IR_VERSION = 18, 8
FORMAT, METADATA_KEY = 1, "workbench"  # of the JSON in the file's metadata
ONE_FILE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes
_PAGE = 65536  # external weights are aligned so that ONNX Runtime can map them


def save(graph: Graph, path: Path, about: Mapping[str, Any]) -> None:
    """Write `path`. Weights that do not fit in it go to the same name with `.data` added."""
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
    body = helper.make_graph(graph.nodes, "model", graph.inputs, graph.outputs, graph.constants)
    model = helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION, producer_name="optimization-workbench")
    helper.set_model_props(model, {METADATA_KEY: json.dumps({"format": FORMAT, "fused": graph.fused, **about})})

    room = ONE_FILE_BYTES
    for name, make in graph.weights.items():
        array = np.ascontiguousarray(make().numpy())
        tensor = model.graph.initializer.add(
            name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype)
        )
        if array.nbytes <= room:
            room -= array.nbytes
            tensor.raw_data = array.tobytes()
        else:
            _store_beside(tensor, array, path.with_name(f"{path.name}.data"))
    path.write_bytes(model.SerializeToString())


def _store_beside(tensor: onnx.TensorProto, array: np.ndarray, path: Path) -> None:
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _PAGE))
        place = {"location": path.name, "offset": file.tell(), "length": array.nbytes}
        file.write(array.data)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
