"""Writing a bundle's files around a model that is in a folder already, and finding them there again."""

import functools
import io
import json
import py_compile
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

import torch

from workbench import runtime
from workbench.errors import BadArgument
from workbench.measure.environment import hardware
from workbench.optimizations.onnx.runners import CUDA_OPTIONS
from workbench.runtime.backends import KERNELS, POOLING
from workbench.runtime.folder import FORMAT, MANIFEST, TOKENIZER, has_tokenizer
from workbench.runtime.ops import OperatorList, storage
from workbench.runtime.pipelines import Pipeline
from workbench.runtime.pipelines.generation import SAMPLING
from workbench.shipping import proof
from workbench.shipping.bundle import Bundle
from workbench.shipping.costs import WORKBENCH, Costs, folder_size, installed_sizes, version_of
from workbench.shipping.images import probe_pictures
from workbench.shipping.readme import readme

MODEL, RUNTIME = "model.onnx", "workbench_runtime"
SCRIPT = Path(__file__).with_name("run.py")
ON_KERNELS, IN_WORKBENCH = {"backend": "kernels", "batched": True}, {"backend": "workbench"}
_PACKAGES = {"kernels": ["llvmlite"], "onnx": ["onnxruntime"], "workbench": ["torch", "transformers"]}


def in_onnx_runtime(model: str, provider: str) -> dict[str, Any]:
    """That back end's settings. `model` is the file's path from the folder."""
    options = CUDA_OPTIONS if provider.startswith("CUDA") else {}
    return {"backend": "onnx", "model": model, "provider": provider, "options": options}


def write(
    folder: Path,
    bundle: Bundle,
    backend: Mapping[str, Any],
    here: Pipeline,
    is_rounded: bool,
    title: str,
    more_packages: Sequence[str] = (),
    verdict: str = "",
) -> Costs:
    """Add the bundle's files to a draft, and prove them. `here` is the pipeline over the model that the draft holds.

    `backend` has the settings of what runs it there, and `is_rounded` says whether that is in less than float32.
    """
    settings, packages = write_unproved(folder, bundle, backend, here, title, more_packages)
    arguments, kind = _example(settings)[0], backend["backend"]
    run = proof.prove(folder, bundle, here, arguments, kind, is_rounded)
    threads, example = torch.get_num_threads(), {"format": 1, "arguments": arguments, "output": run.output}
    costs = Costs(*installed_sizes(packages), folder_size(folder), run.cold_start_s, run.memory_bytes, threads)
    machine = hardware(torch.device("cpu")).partition(",")[0]
    text = readme(title, verdict, settings, example, run.runs, costs, machine, [*settings["notes"], *bundle.notes])
    manifest = _json(settings | {"costs": asdict(costs)})
    write_files(
        folder, {"example.json": _json(example), "README.md": text.encode(errors="replace"), MANIFEST: manifest}
    )
    return costs


def write_unproved(
    folder: Path, bundle: Bundle, backend: Mapping[str, Any], here: Pipeline, title: str, more_packages: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """All that the folder needs to run. Returns the settings of its manifest, and its packages."""
    settings, kind = {"format": FORMAT, "title": title, **bundle.settings, **backend}, backend["backend"]
    if settings["pipeline"] == "generate":
        settings["batched"] = bundle.settings["batched"]  # its search may see the padding, on any back end
        settings["call_options"] = ["max_new_tokens", *[*SAMPLING, "stream"] * here.backend.samples]
    packages = [*_packages(settings), *more_packages]
    files = _example(settings)[1]
    files |= {"run.py": SCRIPT.read_bytes(), "requirements.txt": _requirements(packages), **_runtime_files()}
    files |= {MANIFEST: _json(settings)} | ({TOKENIZER: bundle.tokenizer} if bundle.tokenizer else {})
    own = {name.partition("/")[0] for name in files} | {"example.json", "README.md", *[KERNELS] * (kind == "kernels")}
    own |= {file.name for file in folder.glob(f"{MODEL}*")}
    if bundle.pooling and kind != "onnx":  # an ONNX file pools by itself
        (folder / POOLING).mkdir()
        storage.save(OperatorList((), (), (), (), (), head=bundle.pooling), folder / POOLING)
        own.add(POOLING)
    settings["files"] = sorted(own)
    write_files(folder, files | {MANIFEST: _json(settings)})
    return settings, packages


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def written_in(folder: Path) -> list[str]:
    """The entries of a folder that its manifest lists as a bundle's."""
    if not (folder / MANIFEST).is_file():
        return []
    try:
        names = json.loads((folder / MANIFEST).read_bytes())["files"]
        return [entry.name for entry in folder.iterdir() if entry.name in names]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BadArgument(f"{folder / MANIFEST} is damaged, or is not a bundle's. Choose another folder.") from error


def costs_of(folder: Path) -> Costs:
    return Costs(**json.loads((folder / MANIFEST).read_bytes())["costs"])


def _example(settings: Mapping[str, Any]) -> tuple[list[str], dict[str, bytes]]:
    """Arguments for run.py, and the file that they name, if any."""
    if "image_steps" in settings:
        probe_pictures()[0].save(saved := io.BytesIO(), "JPEG")
        return ["example.jpg"], {"example.jpg": saved.getvalue()}
    if _takes_audio(settings):
        return ["example.flac"], {"example.flac": proof.RECORDING.read_bytes()}
    question = "When does the ferry leave? | " * (settings["pairs"] in ("always", "often"))
    limit = ["--max-new-tokens", str(proof.NEW_TOKENS)] * (settings["pipeline"] == "generate")
    return [*limit, f"{question}The ferry leaves at {settings.get('mask_token', 'seven')}."], {}


def _takes_audio(settings: Mapping[str, Any]) -> bool:
    return "long_form" in settings or "sampling_rate" in settings


def _packages(settings: Mapping[str, Any]) -> list[str]:
    kind = settings["backend"]
    names = ["onnxruntime-gpu"] if settings.get("provider", "").startswith("CUDA") else _PACKAGES[kind]
    if kind == "workbench":  # which brings all the others
        return [WORKBENCH, *names]
    names = [*names, *["pillow"] * ("image_steps" in settings), *["tokenizers"] * has_tokenizer(settings), "numpy"]
    return names + ["av", "soxr"] * _takes_audio(settings) + ["jinja2"] * bool(settings.get("chat_template"))


def _requirements(packages: Sequence[str]) -> bytes:
    """At the versions that were proved. The workbench is on no package index, where its name could be anyone's."""
    lines = []
    for name in packages:
        version, extras = version_of(name), "[cuda,cudnn]" * (name == "onnxruntime-gpu")
        if name == WORKBENCH:
            lines.append(
                f"# First install the optimization workbench, version {version or 'as it saved this'} or later."
            )
        else:
            lines.append(f"{name}{extras}=={version}" if version else name)
    return "\n".join([*lines, ""]).encode()


@functools.cache
def _runtime_files() -> dict[str, bytes]:
    """With bytecode that is checked by its source's hash, since a copy has new times and may be read-only."""
    root, files = Path(runtime.__file__).parent, dict[str, bytes]()
    sources = [file for file in sorted(root.rglob("*")) if file.is_file() and "__pycache__" not in file.parts]
    with tempfile.TemporaryDirectory() as scratch:
        for source in sources:
            name, compiled = Path(RUNTIME, source.relative_to(root)), Path(scratch, "compiled")
            files[name.as_posix()] = source.read_bytes()
            if source.suffix == ".py":
                checked = py_compile.PycInvalidationMode.CHECKED_HASH
                py_compile.compile(str(source), str(compiled), name.as_posix(), True, 0, checked)
                cached = name.parent / "__pycache__" / Path(cache_from_source(source, optimization="")).name
                files[cached.as_posix()] = compiled.read_bytes()
    return files


def _json(value: Mapping[str, Any]) -> bytes:
    """A line for each key."""
    lines = (f"  {json.dumps(key)}: {json.dumps(each)}" for key, each in value.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()
