"""Tracing is slow, so tests share each trace, and keep it until anything that it depends on changes."""

import hashlib
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

PACKAGE = Path(__file__).parents[2] / "workbench"
SOURCES = ("optimizations/onnx/tracing.py", "models/pooling.py", "data/batches.py")  # what a traced call runs


def cached(export, folder):
    def cached_export(module, args, *, kwargs, **options):
        import onnx_ir

        versions = [metadata.version(name) for name in ("torch", "transformers", "onnxscript")]
        inputs = {name: (value.shape, value.dtype) for name, value in kwargs["batch"].items()}
        config = module.model.config.to_dict() | {"_name_or_path": ""}
        ends = module.pooling, module.activation
        digest = hashlib.sha256(repr((versions, module, ends, config, inputs, options)).encode())
        for weight in module.state_dict().values():
            digest.update(weight.numpy().tobytes())
        for source in SOURCES:
            digest.update((PACKAGE / source).read_bytes())
        if not (file := folder / f"{digest.hexdigest()}.onnx").exists():
            onnx_ir.save(export(module, args, kwargs=kwargs, **options).model, draft := file.with_suffix(".draft"))
            draft.replace(file)
        return SimpleNamespace(model=onnx_ir.load(file))

    return cached_export
