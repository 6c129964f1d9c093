"""The few lines that export a model again and run the file in plain ONNX Runtime."""

from collections.abc import Collection

from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.models.sentences import EMBEDDING
from workbench.models.tasks import CONTINUE


def snippet(subject: Subject, precision: str, decoding: Decoding | None, inputs: Collection[str]) -> str:
    """Whatever a user wrote goes in through `repr`, so it stays text."""
    name = repr(subject.origin or subject.name)
    settings = f", generate={decoding.asked!r}" if decoding and decoding.asked else ""
    loader = "AutoTokenizer" if "input_ids" in inputs else "AutoProcessor"
    side = ", padding_side='left'" if subject.task is CONTINUE else ""
    limit = f", truncation=True, max_length={subject.sentences.longest}" if subject.sentences.longest else ""
    lines = [
        "import workbench as wb",
        f"wb.onnx.export({subject.in_code}, 'model.onnx', {precision!r}{settings})",
        "",
        "# From here on, neither torch nor the workbench is needed.",
        "import numpy as np, onnxruntime",
        f"from transformers import {loader}",
        "session = onnxruntime.InferenceSession('model.onnx', providers=['CPUExecutionProvider'])",
        f"processor = {loader}.from_pretrained({name}{side})",
    ]
    if "input_ids" in inputs:
        lines += [
            f"batch = processor(['The soup was cold.']{limit}, return_tensors='np')",
            "names = {value.name for value in session.get_inputs()} & batch.keys()",
            f"feeds = {{name: batch[name].astype(np.{'int32' if decoding else 'int64'}) for name in names}}",
        ]
    elif "pixel_values" in inputs:
        lines += [
            "image = np.zeros((480, 640, 3), np.uint8)  # put yours here",
            "feeds = dict(processor(images=image, return_tensors='np'))",
        ]
    else:
        lines += [
            "audio = np.zeros(16000, np.float32)  # put yours here: mono, at 16 kHz",
            "feeds = dict(processor(audio, sampling_rate=16000, return_tensors='np'))",
        ]
    if subject.sentences.pooling:
        return "\n".join([*lines, f"print(session.run([{EMBEDDING!r}], feeds))"])
    if not decoding:
        return "\n".join([*lines, "print(session.run(None, feeds))"])
    lines.append("sequences, scores = session.run(None, feeds)")
    return "\n".join([*lines, "print(processor.batch_decode(sequences[:, 0], skip_special_tokens=True))"])
