"""ONNX Runtime's real CUDA provider over a stub of the CUDA libraries.

Where nodes are placed, which kernels are chosen, their argument checks, launches and copies are real. Arithmetic is
not, so nothing here says that a result is right or fast on a GPU.
"""

import mmap
import os
import pickle
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

HERE = Path(__file__).parent
PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"


def _headers():
    """Triton ships CUDA's."""
    return Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "include"


def unavailable_reason():
    if not (PROVIDER.exists() and find_spec("triton") and shutil.which("gcc")):
        return "the stub needs onnxruntime-gpu, Triton and gcc, on Linux"
    versions = re.search(r"define CUDART_VERSION +13\d{3}\b", (_headers() / "cuda_runtime_api.h").read_text())
    return None if versions and onnxruntime.cuda_version.startswith("13.") else "the stub poses as CUDA 13"


def build(folder):
    """Every function that runtime.c lacks succeeds and does nothing, or gives out a handle."""

    def output_of(*command):
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout

    linked = re.findall(r" U ((?:__)?cu\w+)", output_of("nm", "-D", "--undefined-only", PROVIDER))
    with PROVIDER.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        looked_up = [name.decode() for name in re.findall(rb"(cudnn[A-Z]\w+)\0", image)]
    output_of("gcc", "-c", "-fPIC", "-O1", f"-I{_headers()}", HERE / "runtime.c")
    written = re.findall(r" T (\w+)", output_of("nm", "runtime.o"))
    rest = [
        f"int {name}(void **handle) {{ {'*handle = handle;' * ('Create' in name)} return 0; }}"
        for name in {*linked, *looked_up} - set(written)
    ]
    (folder / "rest.c").write_text("\n".join(rest))
    output_of("gcc", "-shared", "-fPIC", "-Wl,-soname,libcudastub.so", "-o", "libcudastub.so", "runtime.o", "rest.c")
    for name in (*re.findall(r"NEEDED.*\[(libcu\S+)\]", output_of("readelf", "-d", PROVIDER)), "libcudnn.so.9"):
        posing = f"-Wl,-soname,{name},--no-as-needed"
        output_of("gcc", "-shared", posing, "-o", name, "-L.", "-lcudastub")
    (folder / "libcudnn.so").symlink_to("libcudnn.so.9")


def without_convolutions(path):
    """cuDNN plans a convolution with code that the stub lacks. A product of the same shape takes its place."""
    model = onnx.load(path)
    weights, nodes = {tensor.name: tensor for tensor in model.graph.initializer}, []
    for node in model.graph.node:
        if node.op_type != "Conv":
            nodes.append(node)
            continue
        out, stride = node.output[0], helper.get_node_attr_value(node, "strides")[0]
        constants = {"start": [0], "end": [2**30], "axis": [2], "step": [stride]}
        constants["weight"] = numpy_helper.to_array(weights[node.input[1]])[..., 0]
        names = [f"{out}.{name}" for name in constants]
        model.graph.initializer.extend(map(numpy_helper.from_array, map(np.array, constants.values()), names))
        nodes.append(helper.make_node("Slice", [node.input[0], *names[:4]], [f"{out}.strided"]))
        nodes.append(helper.make_node("MatMul", [names[4], f"{out}.strided"], [out]))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    onnx.save(model, path)


def run(folder, calls):
    """Each of `calls` has the arguments of `process.run`."""
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)}
    done = subprocess.run(
        [sys.executable, HERE / "process.py"], input=pickle.dumps(calls), capture_output=True, env=environment
    )
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return pickle.loads(done.stdout)
