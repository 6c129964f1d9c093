"""A saved folder, opened: its settings, its back end and its pipeline."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .cores import thread_count
from .errors import BadArgument, WorkbenchError, explain
from .forking import fork_safe_lock

if TYPE_CHECKING:
    from .backends import Backend
    from .pipelines import Pipeline

FORMAT, MANIFEST, TOKENIZER = 2, "bundle.json", "tokenizer.json"


def has_tokenizer(settings: Mapping[str, Any]) -> bool:
    """A model for images or for waveforms has none."""
    return not settings.keys() & {"image_steps", "sampling_rate"}


class Folder:
    """Nothing is read until `load` or the first answer. Threads may share it, and a forked worker may go on with it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._lock = Path(path).absolute(), fork_safe_lock()
        self._pipeline: Pipeline | None = None

    def answers(self, inputs: Iterable[Any], *arguments: Any, **options: Any) -> list[dict[str, Any]]:
        return (self._pipeline or self.load()).answers(inputs, *arguments, **options)

    def stream(self, given: Any, **options: Any) -> Iterator[str]:
        return (self._pipeline or self.load()).stream(given, **options)

    def load(self, threads: int | None = None) -> "Pipeline":
        """Open the model, unless it is open already on so many threads. With None, any number will do."""
        with self._lock:
            if self._pipeline is None or threads not in (None, self._pipeline.threads):
                threads = thread_count(threads)
                os.environ.setdefault("RAYON_NUM_THREADS", str(threads))  # the only way to size the tokenizer's pool
                self._pipeline = self.open(threads)
            return self._pipeline

    def settings(self) -> dict[str, Any]:
        try:
            settings = json.loads((self.path / MANIFEST).read_bytes())
            number = settings["format"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise self._damaged(error) from error
        if number != FORMAT:
            raise BadArgument(f"{self.path} has format {number}, and this runtime reads {FORMAT}. Use its own run.py.")
        return settings

    def open(self, threads: int) -> "Pipeline":
        """A new pipeline, which this object does not keep."""
        settings = self.settings()
        try:
            from .pipelines import pipeline_for

            tokenizer = (self.path / TOKENIZER).read_bytes() if has_tokenizer(settings) else b""
            return pipeline_for(settings)(settings, tokenizer, self._backend(settings, threads), threads)
        except ModuleNotFoundError as error:
            raise WorkbenchError(f"{error}. Install what {self.path / 'requirements.txt'} lists.") from error
        except WorkbenchError:
            raise
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise self._damaged(error) from error

    def _backend(self, settings: dict[str, Any], threads: int) -> "Backend":
        if settings["backend"] == "kernels" and "search" in settings:
            from .backends import KERNELS, VARIANT
            from .generation_backend import GeneratorKernels
            from .native.generator import NativeGenerator

            generator = NativeGenerator.load(self.path / VARIANT, threads, self.path / KERNELS)
            return GeneratorKernels(lambda: generator, settings["search"])
        if settings["backend"] == "kernels":
            from .backends import Kernels

            return Kernels(self.path, settings, threads)
        if settings["backend"] == "onnx":
            from .onnx_backend import OnnxRuntime

            return OnnxRuntime(self.path, settings, threads)
        # Any other model runs in PyTorch or in a plug-in, and only an installed workbench can load it.
        return import_module("workbench.saved").open_backend(self.path, threads)

    def _damaged(self, error: Exception) -> BadArgument:
        return BadArgument(f"{self.path} cannot be opened ({explain(error)}). Copy the whole folder, or save it again.")
