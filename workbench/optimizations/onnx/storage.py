"""Writing a graph as an ONNX file, and beside a generator's, what a caller in another language needs."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
from onnx import helper, numpy_helper
from torch import Tensor

from workbench.models.generation.bans import token_bytes
from workbench.optimizations.onnx.graph import RUNTIME_DOMAIN, Graph

OPSET, IR_VERSION = 18, 8
FORMAT, METADATA_KEY = 1, "workbench"  # of the JSON in the file's metadata
ONE_FILE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes and the metadata
_PAGE = 65536  # external weights are aligned so that ONNX Runtime can map them
SUFFIXES = (".tokens.json", ".example.json")


def metadata(about: Mapping[str, Any]) -> dict[str, str]:
    return {METADATA_KEY: json.dumps({"format": FORMAT, **about})}


def save(graph: Graph, path: Path, about: Mapping[str, Any]) -> None:
    """Write `path`. Weights that do not fit in it go to the same name with `.data` added.

    The weights are streamed, since building the whole message and then its bytes would hold them twice more.
    """
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
    model = onnx.ModelProto(opset_import=opsets, ir_version=IR_VERSION, producer_name="optimization-workbench")
    helper.set_model_props(model, metadata({"fused": graph.fused, **about}))
    body = helper.make_graph(graph.nodes, "model", graph.inputs, graph.outputs, graph.constants)
    with path.open("wb") as file:
        file.write(model.SerializeToString() + _graph_header(0))
        start = file.tell()
        file.write(body.SerializeToString())
        room = ONE_FILE_BYTES
        for name, make in graph.weights.items():
            array = make().contiguous().numpy()
            fits = array.nbytes <= room
            room -= array.nbytes * fits
            tensor = numpy_helper.from_array(array, name) if fits else _stored_beside(array, name, path)
            file.write(onnx.GraphProto(initializer=[tensor]).SerializeToString())  # one more field of the same graph
        header = _graph_header(file.tell() - start)
        file.seek(start - len(header))
        file.write(header)
    graph.weights.clear()  # a graph is in a reference cycle, and would hold its rounded weights until a collection


def save_traced(model: onnx_ir.Model, path: Path, about: Mapping[str, Any]) -> None:
    model.metadata_props.update(metadata(about))
    size = sum(weight.const_value.nbytes for weight in model.graph.initializers.values() if weight.const_value)
    onnx_ir.save(model, path, external_data=f"{path.name}.data" if size > ONE_FILE_BYTES else None)


def _graph_header(size: int) -> bytes:
    """protobuf's tag for a model's graph, then its size as a varint that is always five bytes long."""
    tag = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2
    return bytes([tag, *(size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)), size >> 28])


def _stored_beside(array: np.ndarray, name: str, path: Path) -> onnx.TensorProto:
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=kind, data_location=onnx.TensorProto.EXTERNAL)
    with path.with_name(f"{path.name}.data").open("ab") as file:
        file.write(bytes(-file.tell() % _PAGE))
        for key, value in {"location": f"{path.name}.data", "offset": file.tell(), "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        file.write(array.data)
    return tensor


def write_tokens(path: Path, tokenizer: Any, vocabulary: int) -> None:
    """For each id, its bytes in base64, or null; and the names of the special tokens."""
    spelled = [(text and base64.b64encode(text).decode()) or None for text in token_bytes(tokenizer, vocabulary)]
    special = {number: str(token) for number, token in tokenizer.added_tokens_decoder.items()}
    _write(path.with_suffix(SUFFIXES[0]), {"bytes_base64": spelled, "special": special})


def write_example(path: Path, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
    """One call: each tensor with its type, its shape, and its values in row order."""

    def plain(tensors: dict[str, Tensor]) -> dict[str, Any]:
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        return {  # by way of str, which gives the shortest decimal that is the same float32
            name: {"type": str(a.dtype), "shape": a.shape, "data": [json.loads(str(value)) for value in a.ravel()]}
            for name, a in arrays.items()
        }

    _write(path.with_suffix(SUFFIXES[1]), {"inputs": plain(inputs), "outputs": plain(outputs)})


def _write(path: Path, data: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format": 1, **data}, separators=(",", ":")), encoding="utf-8")
