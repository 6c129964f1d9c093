"""A classifier's or a reranker's scores."""

import numpy as np

from workbench.optimizations.onnx.bundle.parts.model import CONFIG
from workbench.optimizations.onnx.bundle.parts.softmax import softmax


def scores_in(outputs: dict[str, np.ndarray]) -> np.ndarray:
    scores = outputs.get("scores", outputs["logits"])
    if CONFIG["activation"] == "sigmoid":
        return np.exp(-np.logaddexp(0, -scores))
    return softmax(scores) if CONFIG["activation"] == "softmax" else scores
