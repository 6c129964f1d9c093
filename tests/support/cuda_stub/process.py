"""Runs ONNX files on the real CUDA provider, over the stub. It has a process to itself, as the stub poses as CUDA.

It reads a pickled list of calls from standard input, and writes what each did to standard output.
"""

import ctypes
import json
import pickle
import sys
from pathlib import Path

import onnxruntime as ort

SHARED_BYTES = {75: 65536, 80: 166912, 90: 232448}
Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)
stub = ctypes.CDLL("libcudastub.so")


def run(path, feeds, capability, provider_options, steps, tokens):
    """Kernels compute nothing, so the two results that the host acts on are made up.

    A search goes on for `steps` steps. The first NonZero finds `tokens`, if there are any, and the others nothing.
    """
    events, found = [], [tokens] if tokens else []

    @Listener
    def listen(event, name, destination, size):
        if event == b"to_host" and size == 1:
            events.append(("step", ""))
            ctypes.c_bool.from_address(destination).value = events.count(("step", "")) < steps
        elif event == b"to_host" and size == 4 and events and "Scan" in events[-1][1]:
            ctypes.c_int.from_address(destination).value = found.pop() if found else 0
        events.append((event.decode(), name.decode()))

    ctypes.c_void_p.in_dll(stub, "listener").value = ctypes.cast(listen, ctypes.c_void_p).value
    ctypes.c_int.in_dll(stub, "capability").value = capability
    ctypes.c_int.in_dll(stub, "most_shared_bytes").value = SHARED_BYTES[capability]
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.enable_profiling, options.profile_file_prefix = True, str(path)
    session = ort.InferenceSession(path, options, [("CUDAExecutionProvider", provider_options)], enable_fallback=0)
    events.clear()
    try:
        session.run(None, feeds)
    except Exception as error:
        return {"error": str(error)}
    profile = json.loads(Path(session.end_profiling()).read_text())
    return {"events": events, "nodes": [event["args"] for event in profile if event["name"].endswith("_kernel_time")]}


if __name__ == "__main__":
    pickle.dump([run(**call) for call in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
